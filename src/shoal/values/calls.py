"""How the arguments of a call are shared out between replicas, and their results put together."""

from collections.abc import Callable, Iterator
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np
import torch

from shoal import nest
from shoal.collectives.tasks import Team
from shoal.runtime.mirror.pickling import SIMPLE
from shoal.values.combining import is_list_of_examples
from shoal.values.enums import ReduceOp
from shoal.values.per_replica import Counts, DistributedValue, PerReplica
from shoal.values.structures import is_distributed_variable, regroup


class Arguments:
    """A nest that may hold distributed values."""

    def __init__(self, named: list[tuple[str, Any]], team: Team) -> None:
        self.distributed: list[DistributedValue] = []
        self.captured: list[tuple[str, Any]] = []
        """The rest, which is the same for every replica, with names for errors."""
        self._replicas, self._own = team.size, len(team.own)
        for name, value in named:
            if type(value) not in SIMPLE:
                self._sort(name, value)

    def counts(self, loss_reduction: ReduceOp) -> Counts:
        """The examples on each replica. Without a batch, or results computed from one, they count as equal."""
        if not self.distributed:
            return (1,) * self._replicas
        batches = {value.counts for value in self.distributed if value.is_batch and value.counts}
        found = batches or {value.counts for value in self.distributed if value.counts}
        total = tuple(map(sum, zip(*found, strict=True))) or (1,) * self._replicas
        if len(found) > 1 and loss_reduction is ReduceOp.MEAN and not all(_is_multiple(total, one) for one in found):
            raise ValueError(
                f"The arguments hold batches that are split in different proportions, {sorted(found)} examples per "
                "replica, so no one weight for each replica gives the mean of all. Pass them to separate calls, make "
                "their sizes multiples of the number of replicas (drop_last=True), or use loss_reduction='sum' "
                "with shoal.global_mean."
            )
        return total

    def _sort(self, name: str, value: Any) -> None:
        if isinstance(value, DistributedValue):
            if len(value.values) != self._own:
                raise ValueError(
                    f"{name} has parts for {len(value.values)} replicas, and this strategy has {self._own} here. "
                    "Use it with the strategy that made it."
                )
            self.distributed.append(value)
            self.captured += [(name, cls) for cls in _classes_of_containers(value.values[0])]
        elif nest.kind(value) and any(isinstance(leaf, DistributedValue) for leaf in nest.leaves(value)):
            if type(value) not in (tuple, list, dict):
                self.captured.append((name, type(value)))
            for key, child in nest.entries(value).items():
                self._sort(f"{name}[{key!r}]", child)
        else:
            self.captured.append((name, value))


def part_for(rank: int, value: Any, counts: Counts, place: Callable[[Any], Any], own: range = range(1)) -> Any:
    """One replica's arguments. An idle replica repeats another's, since many models cannot take an empty batch.

    `place` is applied to each part, to put it on the replica's device. `own` are the ids of the client's replicas.
    """

    def select(leaf: Any) -> Any:
        if not isinstance(leaf, DistributedValue):
            return leaf
        if counts[rank] or not leaf.counts or leaf.counts[rank]:
            return place(leaf.values[rank - own.start])
        return place(
            next((part for part, other in zip(leaf.values, own, strict=True) if leaf.counts[other]), leaf.spare)
        )

    return nest.map_leaves(select, value)


def detached(result: Any, *, copy: bool) -> Any:
    """A step's result without its graph. A copy, like a helper's result, is safe from later steps."""

    def detach(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or is_distributed_variable(leaf):
            return leaf
        return leaf.detach().clone() if copy else leaf.detach()

    return nest.map_leaves(detach, result)


def regroup_results(results: list[Any], counts: Counts | None = None, own: range = range(0)) -> Any:
    """What `run` returns, given what each of the client's `own` replicas returned."""
    if results[0] is None and not any(result is not None for result in results):
        return None

    def wrap(parts: list[Any]) -> PerReplica | None:
        if all(part is None for part in parts):
            return None
        if counts is None or all(counts):
            return PerReplica(parts, counts)
        blanked = [part if counts[rank] else _blank(part) for part, rank in zip(parts, own, strict=True)]
        return PerReplica(blanked, counts, spare=parts[0])

    return regroup(results, wrap, always_wrap=True, wrap_whole=_is_one_value)


def regroup_arguments(arguments: list[Any], counts: Counts, own: range) -> Any:
    """What a `merge_call`'s function gets. A constant, or an object that every replica names, stays as it is."""

    def unwrap(leaf: Any) -> Any:
        if type(leaf) is not PerReplica:
            return leaf
        first, *others = [part for part, rank in zip(leaf.values, own, strict=True) if counts[rank]] or [leaf.spare]
        is_constant = isinstance(first, str | Enum) or (all(counts) and type(first) in SIMPLE)
        if len(own) < len(counts):  # A number may differ on another task, and code and variables cannot.
            is_constant = isinstance(first, str | Enum)
            if not others:
                return first if is_constant or callable(first) else leaf
        return first if all(part is first or (is_constant and part == first) for part in others) and others else leaf

    return nest.map_leaves(unwrap, regroup_results(arguments, counts, own))


def _is_one_value(parts: list[Any]) -> bool:
    if type(parts[0]) is torch.Size or (type(parts[0]) is list and is_list_of_examples(parts[0])):
        return True
    return nest.kind(parts[0]) is None or nest.difference(parts) is not None


def _blank(part: Any) -> Any:
    """Removes from an idle replica's result the example that it repeated."""
    if isinstance(part, torch.Tensor | np.ndarray) and part.ndim == 0:
        return torch.zeros_like(part) if isinstance(part, torch.Tensor) else np.zeros_like(part)
    if isinstance(part, torch.Tensor | np.ndarray | list) and len(part) == 1:
        return part[:0]
    return type(part)() if isinstance(part, Number) else part


def _is_multiple(total: Counts, counts: Counts) -> bool:
    return all(whole * sum(counts) == count * sum(total) for whole, count in zip(total, counts, strict=True))


def _classes_of_containers(part: Any) -> Iterator[type]:
    if nest.kind(part) and type(part) not in (tuple, list, dict):
        yield type(part)
