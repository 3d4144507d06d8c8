"""One stored copy of a weight for all the replicas of a host, each of which reads it through a `Draft`.

To a step the weight is still the replica's own copy, which it may write by hand. The split update writes to the
store instead, so its result need not be sent to anyone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shoal import torch_internals
from shoal.collectives.group import Group
from shoal.collectives.shared_tensors import shared_drafts
from shoal.errors import MismatchError
from shoal.runtime import memory
from shoal.runtime.drafts import can_see_writes
from shoal.runtime.mirror.effects import explain_drift
from shoal.runtime.mirror.writes import Watch, is_aliased_by_numpy

_CLEAN, _WRITTEN, _ABSENT, _WRITTEN_OFTEN, _PRIVATE = range(5)  # The greatest on any replica decides.
_OFTEN = 8  # Updates between writes by hand, below which the page faults cost more than the store saves.
_CALL = "storing the weights"


@dataclass
class _Entry:
    """It is kept on the storage's watch."""

    store: object
    last_written: int = -_OFTEN
    is_evicted: bool = False


class _Job(NamedTuple):
    watch: Watch
    weight: torch.Tensor
    name: str
    status: int


class WeightStore:
    """One replica's access to the store."""

    def __init__(self, group: Group, *, is_central: bool) -> None:
        self.is_central = is_central
        """Whether every weight is to be stored, rather than those for which that is faster."""
        self._group = group
        is_possible = group.shares_memory and group.is_on_cpus and torch_internals.CAN_SWAP_MEMORY
        self._is_usable = is_possible and (is_central or can_see_writes())
        self._token = object()
        self._settlings = 0

    def settle(self, weights: Sequence[torch.Tensor], names: Sequence[str]) -> list[bool]:
        """Stores the weights' present values, and says which are in the store now. Every replica calls this."""
        if not (self._is_usable and weights):
            return [False] * len(weights)
        self._settlings += 1
        watches = [Watch.of(weight.untyped_storage()) for weight in weights]
        notes = self._group.meet(_CALL, bytes(map(self._status, weights, watches)))
        statuses = list(map(max, zip(*notes, strict=True)))
        if not any(statuses):
            return [True] * len(weights)
        # Views of one storage are settled together.
        jobs = {job.watch: job for job in map(_Job, watches, weights, names, statuses) if job.status}.values()
        for job in jobs:
            if job.status > _ABSENT and job.watch.draft is not None and _is_movable(job.weight, job.watch):
                job.watch.move_to_own_memory(job.weight.untyped_storage())
                job.watch.entry = _Entry(self._token, is_evicted=True)
        if stored := [job for job in jobs if job.status <= _ABSENT]:
            self._check_alike(stored)
            self._store(stored)
        return [status <= _ABSENT for status in statuses]

    def _status(self, weight: torch.Tensor, watch: Watch) -> int:
        watch.poll(weight)
        entry = watch.entry if isinstance(watch.entry, _Entry) and watch.entry.store is self._token else None
        if entry is None or watch.draft is None:
            return _ABSENT if _is_movable(weight, watch) and not (entry and entry.is_evicted) else _PRIVATE
        if not watch.draft.is_written():
            return _CLEAN
        is_often = self._settlings - entry.last_written < _OFTEN and not self.is_central
        entry.last_written = self._settlings
        return _WRITTEN_OFTEN if is_often else _WRITTEN

    def _check_alike(self, jobs: list[_Job]) -> None:
        mine = [memory.digest(memory.whole_storage(job.weight.untyped_storage())) for job in jobs]
        for job, *digests in zip(jobs, *self._group.exchange(_CALL, mine), strict=True):
            if len(set(digests)) > 1:
                raise MismatchError(explain_drift(job.name))

    def _store(self, jobs: list[_Job]) -> None:
        absent = {job.watch: job.weight.untyped_storage() for job in jobs if job.status == _ABSENT}
        sizes = [storage.nbytes() for storage in absent.values()]
        new = dict(zip(absent, shared_drafts(self._group, _CALL, sizes) if absent else (), strict=True))
        drafts = {job.watch: draft for job in jobs if (draft := new.get(job.watch, job.watch.draft)) is not None}
        for job in jobs if self._group.rank == 0 else ():
            drafts[job.watch].stored.copy_(memory.whole_storage(job.weight.untyped_storage()))
        self._group.meet(_CALL)
        for watch, draft in drafts.items():
            if watch in absent:
                torch_internals.swap_memory(absent[watch], draft.new_storage())
                watch.entry = _Entry(self._token)
            else:
                draft.discard()
            watch.follow(draft)


def stored_copy(weight: torch.Tensor) -> torch.Tensor:
    """The stored copy of a settled weight, as a vector of its whole storage, which the caller is going to write."""
    watch = Watch.of(weight.untyped_storage())
    assert watch.draft is not None
    watch.writes += 1  # For the other strategies that have a copy.
    return watch.draft.stored.view(weight.dtype)


def _is_movable(weight: torch.Tensor, watch: Watch) -> bool:
    """False if a NumPy array or another process may be using its memory."""
    return not (watch.is_foreign or is_aliased_by_numpy(weight.untyped_storage()))
