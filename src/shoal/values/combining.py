"""`reduce` and `gather`: making one value of the replicas' parts, on the client."""

from collections.abc import Callable, Sequence
from itertools import compress
from numbers import Number
from operator import mul
from typing import Any

import numpy as np
import torch

from shoal import nest
from shoal.collectives.tasks import Team
from shoal.values.enums import ReduceOp
from shoal.values.per_replica import Counts, DistributedValue

Combine = Callable[[list[Any], Counts], Any]


def reduce(op: ReduceOp, value: Any, axis: int | None, team: Team) -> Any:
    """See `Strategy.reduce`."""

    def combine(parts: list[Any], counts: Counts) -> torch.Tensor:
        return _reduce_tensors(op, _as_tensors(parts), counts, axis)

    return _combine_distributed(f"strategy.reduce('{op}', axis={axis})", combine, value, team, is_leaf=lambda _: False)


def gather(value: Any, axis: int, team: Team) -> Any:
    """See `Strategy.gather`."""

    def combine(parts: list[Any], counts: Counts) -> Any:
        if isinstance(parts[0], list | tuple):
            return type(parts[0])(item for part in parts for item in part)
        tensors = _as_tensors(parts)
        check_gather(tensors, axis)
        return torch.cat(tensors, axis)

    return _combine_distributed(f"strategy.gather(axis={axis})", combine, value, team, is_leaf=is_list_of_examples)


def _combine_distributed(call: str, combine: Combine, value: Any, team: Team, is_leaf: Callable[[Any], bool]) -> Any:
    def combine_nests(nests: list[Any], counts: Counts) -> Any:
        if all(part is None for part in nests):
            return None
        if nest.kind(nests[0]) is None or is_leaf(nests[0]):
            return combine(nests, counts)
        if (difference := nest.difference(nests)) is not None:
            raise ValueError(f"The replicas' values cannot be combined: {difference}. Give each the same structure.")
        return nest.map_together(lambda children: combine_nests(children, counts), nests)

    def descend(mine: Any, nests: list[Any] | None) -> Any:
        """With several tasks, `nests` has what each replica of any has in the place of `mine`."""
        if nest.kind(mine) and not is_leaf(mine) and (nests is None or nest.difference(nests) is None):
            tables = list(map(nest.entries, nests or ()))
            children = nest.entries(mine).items()
            return nest.rebuild(
                mine, {key: descend(child, nests and [t[key] for t in tables]) for key, child in children}
            )
        known = (leaf.counts for leaf in nest.leaves(mine) if isinstance(leaf, DistributedValue))
        counts = next(known, None) or (1,) * team.size
        return combine_nests(list(compress(nests or _own_parts(mine, team), counts)), tuple(filter(None, counts)))

    return descend(value, _from_every_task(call, value, team) if team.tasks.size > 1 else None)


def _from_every_task(call: str, value: Any, team: Team) -> list[Any]:
    def select(position: int) -> Any:
        return nest.map_leaves(lambda leaf: _own_parts(leaf, team)[position], value)

    own = list(map(select, range(len(team.own))))
    nests = [each for task in team.tasks.exchange(call, own) for each in task]
    device = next((leaf.device for leaf in nest.leaves(own) if isinstance(leaf, torch.Tensor)), None)
    if device is None or device.type == "cpu":  # That is where the others' tensors arrive.
        return nests
    return list(nest.map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf, nests))


def _own_parts(leaf: Any, team: Team) -> list[Any]:
    if not isinstance(leaf, DistributedValue):  # Every replica has it.
        return [leaf] * len(team.own)
    if len(leaf.values) != len(team.own):
        raise ValueError(
            f"The value has {len(leaf.values)} parts, and this strategy has {len(team.own)} replicas here. "
            "Use it with the strategy that made it."
        )
    return list(leaf.values)


def _reduce_tensors(op: ReduceOp, parts: list[torch.Tensor], counts: Counts, axis: int | None) -> torch.Tensor:
    dtype = parts[0].dtype
    is_loss = dtype.is_floating_point and all(part.is_cpu and not part.ndim and part.dtype is dtype for part in parts)
    if is_loss and axis is None:  # Python adds a few numbers much sooner than PyTorch does.
        values = [part.item() for part in parts]
        mean = sum(map(mul, values, counts)) / sum(counts)
        return torch.tensor(mean if op is ReduceOp.MEAN else sum(values), dtype=dtype, device="cpu")
    for part in parts[1:]:
        dtype = torch.promote_types(dtype, part.dtype)
    dtype = dtype_for(op, dtype)
    precise = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    if axis is None:
        _check_shapes([part.shape for part in parts], "Give an axis to reduce along, or reduce them in the step.")
        weights, divisor = (counts, sum(counts)) if op is ReduceOp.MEAN else ((1,) * len(parts), 1)
    else:
        check_gather(parts, axis)
        weights, divisor = (1,) * len(parts), sum(part.shape[axis] for part in parts)
        parts = [part.sum(axis, dtype=precise) for part in parts]
    total = parts[0].to(precise) * weights[0]
    for part, weight in zip(parts[1:], weights[1:], strict=True):
        total.add_(part, alpha=weight)
    return (total.div_(divisor) if op is ReduceOp.MEAN else total).to(dtype)


def dtype_for(op: ReduceOp, dtype: torch.dtype) -> torch.dtype:
    """The dtype of a sum or mean."""
    if op is ReduceOp.MEAN and not (dtype.is_floating_point or dtype.is_complex):
        return torch.float64
    return torch.int64 if dtype is torch.bool else dtype


def _as_tensors(parts: list[Any]) -> list[torch.Tensor]:
    tensors = [as_tensor(part).detach() for part in parts]
    return [tensor.to(tensors[0].device) for tensor in tensors]


def as_tensor(value: Any) -> torch.Tensor:
    """A tensor of a number or an array, with no digit lost."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, Number | np.ndarray | np.bool_):
        return torch.from_numpy(np.array(value))
    raise TypeError(
        f"A {type(value).__name__} cannot be combined over replicas: only tensors, arrays and numbers can. "
        "Pass only the parts that you need, such as output.loss, or use strategy.local_results."
    )


def is_list_of_examples(value: Any) -> bool:
    """Whether `value` is a plain list or tuple of strings or numbers, such as a batch of texts."""
    return (
        type(value) in (list, tuple)
        and all(isinstance(item, str | bytes | Number | None) for item in value)
        and any(item is not None for item in value or [0])
    )


def check_gather(parts: Sequence[torch.Tensor], axis: int) -> None:
    """Raises unless the parts can be joined along `axis`."""
    for part in parts:
        if not -part.ndim <= axis < part.ndim:
            fix = "Use reduce with no axis for it, or unsqueeze it." if part.ndim == 0 else "Choose one that it has."
            raise ValueError(f"A tensor of shape {tuple(part.shape)} has no axis {axis}. {fix}")
    rest = [[size for index, size in enumerate(part.shape) if index != axis % part.ndim] for part in parts]
    if rest.count(rest[0]) != len(rest):
        _check_shapes([part.shape for part in parts], f"They may differ along axis {axis} only: pad the others.")


def _check_shapes(shapes: list[torch.Size], fix: str) -> None:
    if shapes.count(shapes[0]) != len(shapes):
        raise ValueError(f"The replicas' tensors have the shapes {[tuple(shape) for shape in shapes]}. {fix}")
