"""On a server: one step of the user's own optimizer, on shards."""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import optim

from shoal import torch_internals
from shoal.parameter_server.layout import has_rows, sparse
from shoal.runtime.memory import tensor_bytes

Group = tuple[dict[str, Any], dict[str, Any]]
"""A parameter group's options, and each shard's gradient. A sparse one is its indices, values and shape."""

_FUSED = optim.Adam, optim.AdamW, optim.Adagrad


def run_optimizer(
    optimizer: Any, groups: list[Group], weights: dict[str, torch.Tensor], states: dict[str, dict[str, Any]]
) -> None:
    """Updates `weights` and `states`, which are by shard."""
    is_stock = type(optimizer).__module__.startswith("torch.optim.")
    optimizer.param_groups, optimizer.state = [], defaultdict(dict)
    with ExitStack() as afterwards:
        for options, gradients in groups:
            members = []
            for shard, gradient in gradients.items():
                weight, state = weights[shard], states.setdefault(shard, {})
                if type(gradient) is tuple and len(gradient[0]) == 1 and _treats_rows_alike(optimizer, options, state):
                    weight, state = _gather(weight, state, gradient[0][0], afterwards)
                    gradient = gradient[1]
                gradient = sparse(*gradient) if type(gradient) is tuple else gradient
                weight.grad = gradient if is_stock else gradient.clone()  # Another might keep it.
                afterwards.callback(setattr, weight, "grad", None)
                optimizer.state[weight] = state
                members.append(weight)
            fused = {"fused": True} if _can_fuse(optimizer, options, members) else {}
            optimizer.param_groups.append({**options, **fused, "params": members})
        torch_internals.step_without_hooks(optimizer)
    if not is_stock:
        states.update((shard, optimizer.state[weight]) for shard, weight in weights.items())
        if any(map(_has_changed, optimizer.param_groups, (options for options, _ in groups))):
            raise TypeError(
                f"{type(optimizer).__name__} changes its param_groups as it steps, and a parameter server gets those "
                "afresh with each update. Keep such values in optimizer.state."
            )


def _treats_rows_alike(optimizer: Any, options: dict[str, Any], state: dict[str, Any]) -> bool:
    """Whether a sparse step is a dense step of the touched rows, which is several times as fast."""
    if type(optimizer) is optim.SGD:
        return not (options["momentum"] or options["weight_decay"])
    return type(optimizer) is optim.Adagrad and bool(state) and not options["weight_decay"]


def _gather(
    weight: torch.Tensor, state: dict[str, Any], rows: torch.Tensor, afterwards: ExitStack
) -> tuple[torch.Tensor, dict[str, Any]]:
    def take(whole: torch.Tensor) -> torch.Tensor:
        part = whole.index_select(0, rows)
        afterwards.callback(np.put, _records(whole), rows.numpy(), _records(part))  # Thrice as fast as `index_copy_`.
        return part

    return take(weight), {name: take(value) if has_rows(value, weight) else value for name, value in state.items()}


def _records(tensor: torch.Tensor) -> Any:
    """An array with one opaque element for each row."""
    return np.frombuffer(tensor_bytes(tensor), f"V{tensor.shape[1:].numel() * tensor.itemsize}")


def _can_fuse(optimizer: Any, options: dict[str, Any], weights: list[Any]) -> bool:
    return (
        type(optimizer) in _FUSED
        and options["fused"] is options["foreach"] is None
        and all(weight.dtype is torch.float32 and not weight.grad.is_sparse for weight in weights)
    )


def _has_changed(group: dict[str, Any], options: dict[str, Any]) -> bool:
    return any(value is not options.get(name) for name, value in group.items() if name != "params")
