"""The update of a stock optimizer, split between the replicas of a host and fused where that is safe.

The optimizer's own code does the arithmetic, on a stand-in whose parameters are this replica's slices.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import optim

from shoal import torch_internals
from shoal.collectives.group import Group
from shoal.collectives.shared_tensors import shared_drafts
from shoal.runtime import memory
from shoal.runtime.mirror.graph import Graph
from shoal.runtime.mirror.nodes import Node
from shoal.runtime.mirror.writes import Watch
from shoal.training.shared_state import unshare
from shoal.training.weight_store import WeightStore, stored_copy

ELEMENTWISE = frozenset(
    {optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW}
    | {optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD}
)
SPLIT_FROM = 64 << 10  # Bytes below which updating a parameter everywhere is quicker than sharing the work.

_FUSED = frozenset({optim.Adagrad, optim.Adam, optim.AdamW, optim.SGD})
_FUSED_DTYPES = (torch.float32, torch.float64)  # Fused SGD leaves 16-bit weights as they were.
_CALL = "optimizer.step()"


def can_take_over(optimizer: optim.Optimizer, own_hooks: int) -> bool:
    """Whether `SplitUpdate` can do this optimizer's step, with nobody the wiser."""
    return (
        type(optimizer) in ELEMENTWISE
        and torch_internals.count_step_hooks(optimizer) == own_hooks
        and not hasattr(optimizer, "found_inf")  # GradScaler is leaving the unscaling to a fused kernel.
        and not any(group.get("differentiable") for group in optimizer.param_groups)
    )


class _Job:
    """What this replica updates of one parameter: at first the whole of it."""

    __slots__ = ("is_regular", "options", "state", "target", "weight")

    def __init__(self, weight: Any, options: dict[str, Any], state: dict[str, Any]) -> None:
        self.weight = self.target = weight
        self.options, self.state = options, state
        stride = weight.stride() if weight.is_cpu and not weight.grad.is_sparse else None
        self.is_regular = stride == weight.grad.stride() and memory.is_dense(weight) if stride is not None else False
        """The weight, its gradient and its state are laid out alike, and densely."""
        for value in state.values():
            if _is_per_element(value) and (value.stride() != stride or value.shape != weight.shape):
                self.is_regular = False


class SplitUpdate:
    """One update on one replica. Every replica makes it together, with equal gradients."""

    def __init__(self, optimizer: optim.Optimizer, group: Group, graph: Graph, store: WeightStore) -> None:
        self._optimizer, self._group, self._graph, self._store = optimizer, group, graph, store
        self._at_home: set[tuple[_Job, str]] = set()
        """The state that is in shared memory."""

    def run(self, splittable: Mapping[int, Node]) -> None:
        """Updates every parameter that has a gradient. Those whose ids are in `splittable` may be split."""
        jobs = [
            _Job(weight, options, dict.get(self._optimizer.state, weight) or {})
            for options in self._optimizer.param_groups
            for weight in options["params"]
            if weight.grad is not None
        ]
        split = []
        for job in jobs:
            if job.weight.nbytes < SPLIT_FROM:
                continue
            if job.is_regular and id(job.weight) in splittable and _is_whole_storage(job.weight):
                split.append(job)
            else:
                unshare(job.state.values(), self._graph)
        names = [splittable[id(job.weight)].name for job in split]
        are_stored = self._store.settle([job.weight for job in split], names)
        for job, is_stored in zip(split, are_stored, strict=True):
            self._split(job, stored_copy(job.weight) if is_stored else job.weight)

        # Memory is allocated before any weight changes, so that running out of it leaves the model as it was.
        if without_state := [job for job in jobs if not job.state]:
            torch_internals.create_state(self._stand_in(without_state, fuse=False))
        self._share_state(split)
        torch_internals.step_without_hooks(self._stand_in(jobs, fuse=True))
        self._publish([job.weight for job, is_stored in zip(split, are_stored, strict=True) if not is_stored])
        if any(are_stored):
            self._group.meet(_CALL)
        if without_state:
            self._share_state(split)  # SGD makes its momentum in its first step.
            for job in without_state:
                self._enter_state(job, {})
        torch.autograd.graph.increment_version([job.weight for job in jobs])

    def _split(self, job: _Job, home: torch.Tensor) -> None:
        rank = self._group.rank
        shared = (key for key, value in job.state.items() if _is_per_element(value) and self._graph.is_shared(value))
        self._at_home.update((job, key) for key in shared)
        job.target = self._slice(home.detach(), rank)
        job.target.grad = self._slice(job.weight.grad, rank)
        job.state = {
            key: self._slice(self._stored(value), rank) if _is_per_element(value) else value
            for key, value in job.state.items()
        }

    def _stored(self, state: torch.Tensor) -> torch.Tensor:
        draft: Any = Watch.of(state.untyped_storage()).entry
        return draft.stored.view(state.dtype) if self._graph.is_shared(state) else state

    def _slice(self, dense: torch.Tensor, rank: int) -> torch.Tensor:
        count, replicas = dense.numel(), self._group.size
        start = count * rank // replicas
        return dense.as_strided((count * (rank + 1) // replicas - start,), (1,), dense.storage_offset() + start)

    def _stand_in(self, jobs: Sequence[_Job], *, fuse: bool) -> optim.Optimizer:
        fuse = fuse and type(self._optimizer) in _FUSED
        groups: dict[tuple[int, bool], dict[str, Any]] = {}
        state: dict[torch.Tensor, Any] = defaultdict(dict)
        for job in jobs:
            is_fused = fuse and _can_fuse(job)
            if (key := (id(job.options), is_fused)) not in groups:
                groups[key] = {**job.options, "params": [], **({"fused": True} if is_fused else {})}
            groups[key]["params"].append(job.target)
            state[job.target] = job.state
        stand_in = object.__new__(type(self._optimizer))
        stand_in.__dict__.update(self._optimizer.__dict__, param_groups=list(groups.values()), state=state)
        return stand_in

    def _share_state(self, split: Sequence[_Job]) -> None:
        """Moves the state of sliced parameters into shared memory, if it is not there yet."""
        homeless = [
            (job, key)
            for job in split
            for key, value in job.state.items()
            if _is_per_element(value) and (job, key) not in self._at_home
        ]
        if not homeless:
            return
        sizes = [job.weight.numel() * job.state[key].element_size() for job, key in homeless]
        homes: dict[_Job, dict[str, torch.Tensor]] = defaultdict(dict)
        for (job, key), draft in zip(homeless, shared_drafts(self._group, _CALL, sizes), strict=True):
            with torch.inference_mode(False):
                home = memory.on_storage(
                    draft.new_storage(), job.state[key].dtype, 0, job.weight.shape, job.weight.stride()
                )
            Watch.of(home.untyped_storage()).entry = draft
            self._graph.share(home)
            self._optimizer.state.drafts.add(draft)  # type: ignore[attr-defined]
            job.state[key] = self._slice(self._stored(home), self._group.rank).copy_(job.state[key])
            homes[job][key] = home
            self._at_home.add((job, key))
        self._group.meet(_CALL)
        for job, shared in homes.items():
            self._enter_state(job, shared)

    def _enter_state(self, job: _Job, shared: dict[str, torch.Tensor]) -> None:
        """Gives the real optimizer what the stand-in has made."""
        if not job.state:
            return
        entry = dict.setdefault(self._optimizer.state, job.weight, {})
        for key, value in job.state.items():
            entry.setdefault(key, shared.get(key, value))
            if key in shared:
                entry[key].data = shared[key]  # Whoever holds the old tensor goes on seeing the state.

    def _publish(self, weights: Sequence[torch.Tensor]) -> None:
        """Gives every replica the slices that the others updated."""
        for weight in weights:
            self._group.spread(_CALL, [self._slice(weight.detach(), rank) for rank in range(self._group.size)])


def _can_fuse(job: _Job) -> bool:
    options = job.options
    lacks_momentum = options.get("momentum") and not job.state  # Fused SGD wants all its buffers, or none.
    return (
        job.is_regular
        and job.weight.dtype in _FUSED_DTYPES
        and options.get("fused") is None
        and options.get("foreach") is None
        and not (options.get("capturable") or lacks_momentum)
    )


def _is_whole_storage(weight: torch.Tensor) -> bool:
    return memory.is_ordinary(weight) and weight.nbytes == weight.untyped_storage().nbytes()


def _is_per_element(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0
