"""The update of a stock optimizer on sharded weights. It works on the plain pieces, which is several times quicker."""

from collections import defaultdict
from typing import Any

import torch
from torch import optim
from torch.utils.weak import WeakIdKeyDictionary

from shoal.torch_internals import is_sharded, local_part, sharded_like

replaced_by_shards = WeakIdKeyDictionary()
"""The weights that models had before they were sharded."""

_NEED_WHOLE_WEIGHTS = (optim.Adafactor, optim.LBFGS, optim.Muon, optim.SparseAdam)


def check_can_step(optimizer: optim.Optimizer, weights: list[torch.Tensor]) -> None:
    if replaced_by_shards and any(weight in replaced_by_shards for weight in weights):
        raise ValueError(
            f"This {type(optimizer).__name__} was built before strategy.shard(model), which gives the model new "
            "weights, so it would train nothing. Build it afterwards."
        )
    if isinstance(optimizer, _NEED_WHOLE_WEIGHTS) and any(map(is_sharded, weights)):
        raise ValueError(
            f"{type(optimizer).__name__} needs whole weights or sparse gradients, and these are sharded. "
            "Use an optimizer that works element by element, such as AdamW or SGD."
        )


class OnPieces:
    """A stand-in for the optimizer, whose weights, gradients and state are this position's pieces."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._pieces: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.stand_in: Any = object.__new__(type(optimizer))
        vars(self.stand_in).update(vars(optimizer), state=defaultdict(dict))
        self.stand_in.param_groups = [
            {**group, "params": [self._piece(weight) for weight in group["params"] if weight.grad is not None]}
            for group in optimizer.param_groups
        ]

    def take_new_state(self) -> None:
        """Gives the optimizer what the stand-in has made in its first step."""
        for weight, piece in self._pieces:
            for key, value in self.stand_in.state[piece].items():
                entry = dict.setdefault(self._optimizer.state, weight, {})
                if key not in entry:
                    is_split = is_sharded(weight) and isinstance(value, torch.Tensor) and value.ndim
                    entry[key] = sharded_like(weight, value) if is_split else value

    def _piece(self, weight: Any) -> torch.Tensor:
        piece, gradient = local_part(weight), weight.grad
        if is_sharded(weight) and gradient.placements != weight.placements:
            gradient = gradient.redistribute(placements=weight.placements)
        piece.grad = local_part(gradient)
        entry: dict[str, Any] = dict.get(self._optimizer.state, weight, {})
        self.stand_in.state[piece] = {
            key: local_part(each) if is_sharded(each) else each for key, each in entry.items()
        }
        self._pieces.append((weight, piece))
        return piece
