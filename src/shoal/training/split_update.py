"""The update of a stock optimizer, split between the replicas of a host and fused where that is safe.

The optimizer's own code does the arithmetic, on a stand-in whose parameters are this replica's slices.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import optim

from shoal import torch_internals
from shoal.collectives.group import Group
from shoal.collectives.shared_tensors import Segment
from shoal.runtime import memory
from shoal.runtime.mirror.graph import Graph
from shoal.training.central_store import CentralStore
from shoal.training.shared_state import SharedState, unshare

ELEMENTWISE = frozenset(
    {optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW}
    | {optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD}
)
SPLIT_FROM = 64 << 10  # Bytes below which updating a parameter everywhere is quicker than sharing the work.

_FUSED = frozenset({optim.Adagrad, optim.Adam, optim.AdamW, optim.SGD})
_FUSED_DTYPES = (torch.float32, torch.float64)  # Fused SGD leaves 16-bit weights as they were.
_CALL = "optimizer.step()"


class _Job(NamedTuple):
    """What this replica updates of one parameter."""

    weight: torch.Tensor
    target: torch.Tensor
    """The weight, or this replica's slice of it."""
    state: dict[str, Any]
    options: dict[str, Any]
    is_regular: bool
    """The weight, its gradient and its state are laid out alike, and densely."""


def can_take_over(optimizer: optim.Optimizer, own_hooks: int) -> bool:
    """Whether `SplitUpdate` can do this optimizer's step, with nobody the wiser."""
    return (
        type(optimizer) in ELEMENTWISE
        and torch_internals.count_step_hooks(optimizer) == own_hooks
        and not hasattr(optimizer, "found_inf")  # GradScaler is leaving the unscaling to a fused kernel.
        and not any(group.get("differentiable") for group in optimizer.param_groups)
    )


class SplitUpdate:
    """One update on one replica. Every replica makes it together, with equal gradients."""

    def __init__(
        self, optimizer: optim.Optimizer, group: Group, graph: Graph, store: CentralStore | None
    ) -> None:
        self._optimizer, self._group, self._graph, self._store = optimizer, group, graph, store

    def run(self, splittable: Any) -> None:
        """Updates every parameter that has a gradient. Those whose ids are in `splittable` may be split."""
        jobs = [
            self._plan(weight, options, id(weight) in splittable)
            for options in self._optimizer.param_groups
            for weight in options["params"]
            if weight.grad is not None
        ]
        split = [job for job in jobs if job.target is not job.weight]
        # Memory is allocated before any weight changes, so that running out of it leaves the model as it was.
        if without_state := [job for job in jobs if not job.state]:
            torch_internals.create_state(self._stand_in(without_state, fuse=False))
        self._keep_state(jobs)
        weights = [job.weight for job in split]
        with self._store.writing_through(weights) if self._store else nullcontext():
            torch_internals.step_without_hooks(self._stand_in(jobs, fuse=True))
            self._publish(weights)
        self._keep_state(without_state)  # SGD makes its momentum in its first step.
        torch.autograd.graph.increment_version([job.weight for job in jobs])

    def _plan(self, weight: Any, options: dict[str, Any], may_split: bool) -> _Job:
        state = dict.get(self._optimizer.state, weight) or {}
        per_element = [value for value in state.values() if isinstance(value, torch.Tensor) and value.ndim]
        layout = weight.shape, weight.stride()
        is_regular = (
            weight.is_cpu
            and all(
                not other.is_sparse and (other.shape, other.stride()) == layout
                for other in (weight.grad, *per_element)
            )
            and memory.is_dense(weight)
        )
        if not (may_split and is_regular and weight.nbytes >= SPLIT_FROM and memory.is_ordinary(weight)):
            unshare(state, self._graph.is_shared)
            return _Job(weight, weight, state, options, is_regular)
        target = self._slice(weight, self._group.rank)
        target.grad = self._slice(weight.grad, self._group.rank)
        sliced = {
            key: self._slice(value, self._group.rank) if _is_per_element(value) else value
            for key, value in state.items()
        }
        return _Job(weight, target, sliced, options, True)

    def _slice(self, dense: torch.Tensor, rank: int) -> torch.Tensor:
        start, stop = dense.numel() * rank // self._group.size, dense.numel() * (rank + 1) // self._group.size
        return dense.detach().as_strided((stop - start,), (1,), dense.storage_offset() + start)

    def _stand_in(self, jobs: Sequence[_Job], *, fuse: bool) -> optim.Optimizer:
        groups: dict[tuple[int, bool], dict[str, Any]] = {}
        for job in jobs:
            is_fused = fuse and self._can_fuse(job)
            if (key := (id(job.options), is_fused)) not in groups:
                groups[key] = {**job.options, "params": [], **({"fused": True} if is_fused else {})}
            groups[key]["params"].append(job.target)
        stand_in = object.__new__(type(self._optimizer))
        stand_in.__dict__.update(
            self._optimizer.__dict__,
            param_groups=list(groups.values()),
            state=defaultdict(dict, {job.target: job.state for job in jobs}),
        )
        return stand_in

    def _can_fuse(self, job: _Job) -> bool:
        options = job.options
        return (
            type(self._optimizer) in _FUSED
            and job.is_regular
            and job.weight.dtype in _FUSED_DTYPES
            and options.get("fused") is None
            and options.get("foreach") is None
            and not options.get("capturable")
            and (
                bool(job.state) or not options.get("momentum")
            )  # Fused SGD wants all of its buffers, or none.
        )

    def _keep_state(self, jobs: Sequence[_Job]) -> None:
        """Enters new state into the real optimizer, after moving what is sliced into shared memory."""
        homeless = [
            (job, key)
            for job in jobs
            if job.target is not job.weight
            for key, value in job.state.items()
            if _is_per_element(value) and not self._graph.is_shared(value)
        ]
        homes = {}
        if homeless:
            likes = [
                torch.empty_like(job.weight, dtype=job.state[key].dtype, device="meta")
                for job, key in homeless
            ]
            for (job, key), home in zip(homeless, Segment(self._group, _CALL, likes).tensors(), strict=True):
                job.state[key] = self._slice(home, self._group.rank).copy_(job.state[key])
                homes[id(job.weight), key] = home
                self._graph.share(home)
            self._group.meet(_CALL)
            self._optimizer.state = SharedState(self._optimizer.state, self._graph)
        for job in jobs:
            if job.state and (
                homes
                or job.weight not in self._optimizer.state
                or not dict.get(self._optimizer.state, job.weight)
            ):
                self._enter_state(job, homes)

    def _enter_state(self, job: _Job, homes: dict[tuple[int, str], torch.Tensor]) -> None:
        entry = dict.get(self._optimizer.state, job.weight)
        if not entry:
            entry = self._optimizer.state[job.weight] = job.state if job.target is job.weight else {}
        for key, value in job.state.items():
            if (home := homes.get((id(job.weight), key))) is None:
                entry.setdefault(key, value)
            else:
                entry.setdefault(
                    key, home
                ).data = home  # Whoever holds the old tensor goes on seeing the state.

    def _publish(self, weights: Sequence[torch.Tensor]) -> None:
        """Gives every replica the slices that the others updated."""
        for weight in weights:
            if not self._graph.is_shared(weight):
                self._group.spread(_CALL, [self._slice(weight, rank) for rank in range(self._group.size)])


def _is_per_element(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0
