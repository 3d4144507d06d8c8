"""The state of sharded models and optimizers, in stock form."""

from typing import Any

import torch
from torch import nn

from shoal import nest, plain_data
from shoal.mesh.pieces import Run, ShardedRows
from shoal.torch_internals import is_sharded


def state_of(run: Run, obj: Any) -> Any:
    """See `Strategy._state_of`."""

    def stored(leaf: Any) -> Any:
        if is_sharded(leaf) and (not leaf.ndim or any(how.is_partial() for how in leaf.placements)):
            return run(_as_result, leaf)  # Such as a norm. It has no rows, or none that a position holds.
        if is_sharded(leaf):
            return rows.setdefault(id(leaf), ShardedRows(run, leaf))
        return leaf.detach() if isinstance(leaf, nn.Parameter) else leaf

    rows: dict[int, ShardedRows] = {}
    # A step can name the tensors themselves, and not detached views of them.
    return nest.map_leaves(stored, obj.state_dict(keep_vars=True) if isinstance(obj, nn.Module) else obj.state_dict())


def _as_result(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def load_state(run: Run, obj: Any, state: Any) -> None:
    """See `Strategy._load_state`."""
    if isinstance(obj, nn.Module):
        _load_module(run, obj, state)
    elif isinstance(obj, torch.optim.Optimizer):
        _load_optimizer(run, obj, state)
    else:
        obj.load_state_dict(plain_data.whole(state))


def _load_module(run: Run, model: nn.Module, state: Any) -> None:
    own = model.state_dict(keep_vars=True)
    if not (sharded := {name: tensor for name, tensor in own.items() if is_sharded(tensor)}):
        model.load_state_dict(plain_data.whole(state))
        return
    if differing := [*(own.keys() ^ state.keys())] or [
        name for name in sharded if own[name].shape != state[name].shape
    ]:
        raise ValueError(f"The state is another model's: it differs in {sorted(differing)[:5]}. Load this model's.")
    model.load_state_dict(plain_data.whole({name: state[name] for name in own.keys() - sharded}), strict=False)
    for name in {id(tensor): name for name, tensor in sharded.items()}.values():
        ShardedRows(run, sharded[name]).write(state[name])


def _load_optimizer(run: Run, optimizer: torch.optim.Optimizer, state: Any) -> None:
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    weights = dict(zip(numbers, (w for group in optimizer.param_groups for w in group["params"]), strict=False))
    split = {
        (number, key): value
        for number, entry in state["state"].items()
        for key, value in entry.items()
        if is_sharded(weights.get(number)) and getattr(value, "shape", None) == weights[number].shape
    }
    rest = {
        number: {key: None if (number, key) in split else value for key, value in entry.items()}
        for number, entry in state["state"].items()
    }
    optimizer.load_state_dict(plain_data.whole({**state, "state": rest}))
    for (number, key), value in split.items():
        optimizer.state[weights[number]][key] = tensor = torch.zeros_like(weights[number])
        ShardedRows(run, tensor).write(value)
