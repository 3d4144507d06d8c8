"""One stored copy of each weight, in memory that every replica maps.

During a step a replica works on a *draft*. On the CPU that is a copy-on-write mapping of the stored copy, which
takes no memory until the step writes to it. So an update written by hand, which every replica makes, is made to
each draft and then stored once. On an accelerator the draft is a copy that is fetched for the step.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from shoal import torch_internals
from shoal.collectives.group import Group
from shoal.collectives.shared_tensors import Segment
from shoal.errors import MismatchError
from shoal.runtime import memory
from shoal.runtime.mirror.effects import explain_drift
from shoal.runtime.mirror.graph import Graph
from shoal.training.inventory import Inventory

_PLACE = "_shoal_place"
_CALL = "storing the weights"


class _Place(NamedTuple):
    """It is kept on the weight's storage, and lives as long."""

    segment: Segment
    spare: torch.Tensor
    """The bytes of the mapping that the storage is not using: the draft between steps, and the store during one."""


class _Loan(NamedTuple):
    name: str
    storage: torch.UntypedStorage
    place: _Place
    fetched: list[tuple[torch.Tensor, torch.Tensor]]
    """On an accelerator: each weight on the storage, with its stored value."""


class CentralStore:
    """One replica's access to the store. Every replica makes the same calls."""

    def __init__(self, group: Group, graph: Graph) -> None:
        self._group, self._graph = group, graph
        self._loans: dict[int, _Loan] = {}

    def lend(self, inventory: Inventory) -> None:
        """Switches the weights to drafts, after storing those that are new."""
        named = [(node.name, weight) for node in inventory.weights if (weight := node.get()) is not None]
        named = [(name, weight) for name, weight in named if memory.is_ordinary(weight) and weight.numel()]
        if new := [weight for _, weight in named if not self._graph.is_shared(weight)]:
            self._store(new)
        for name, weight in named:
            if self._graph.is_shared(weight):
                storage = weight.untyped_storage()
                if id(storage) not in self._loans:
                    self._loans[id(storage)] = loan = _Loan(name, storage, storage.__dict__[_PLACE], [])
                    _switch(loan)
                if self._group.device.type != "cpu":
                    self._loans[id(storage)].fetched.append((weight, weight.data))
                    weight.data = weight.data.to(self._group.device)

    def commit(self) -> None:
        """Stores what the step has written to the drafts, which must be alike on every replica."""
        loans = list(self._loans.values())
        for loan in loans:
            for weight, draft in loan.fetched:
                draft.copy_(weight.detach())
        drafts = [memory.whole_storage(loan.storage) for loan in loans]
        written = {
            position: memory.digest(draft)
            for position, (loan, draft) in enumerate(zip(loans, drafts, strict=True))
            if not memory.are_bytes_equal(draft, loan.place.spare)
        }
        tables = self._group.all_gather_objects(_CALL, written)
        for position in set().union(*tables) if self._group.is_uniform else ():
            if len({table.get(position) for table in tables}) > 1:
                raise MismatchError(explain_drift(loans[position].name))
        if tables[0]:
            for position in written if self._group.rank == 0 else ():
                loans[position].place.spare.copy_(drafts[position])
            self._group.meet(_CALL)
        self._discard_drafts()

    def take_back(self) -> None:
        """Switches the weights back to the store. What has not been committed is dropped."""
        self._discard_drafts()
        for loan in self._loans.values():
            _switch(loan)
            for weight, stored in loan.fetched:
                weight.data = stored
        self._loans = {}

    @contextmanager
    def writing_through(self, weights: Sequence[torch.Tensor]) -> Iterator[None]:
        """A block in which each replica writes its own slice of `weights` straight to the store."""
        loans = [
            self._loans[key]
            for key in {id(weight.untyped_storage()) for weight in weights} & self._loans.keys()
        ]
        if not loans:
            yield
            return
        self.commit()
        for loan in loans:
            _switch(loan)
        try:
            yield
        finally:
            for loan in loans:
                _switch(loan)
        self._group.meet(_CALL)

    def _discard_drafts(self) -> None:
        for segment in {loan.place.segment for loan in self._loans.values()}:
            segment.discard_drafts()

    def _store(self, weights: list[torch.Tensor]) -> None:
        for weight in weights:
            if not weight.is_cpu:
                weight.data = weight.data.cpu()
        storages = [weight.untyped_storage() for weight in weights]
        # Memory that a NumPy array points to cannot move. Such a weight keeps a copy on each replica.
        movable = bytes(
            storage.resizable() or torch_internals.storage_users(storage) == 1 for storage in storages
        )
        verdicts = zip(storages, *self._group.meet(_CALL, movable), strict=True)
        moving = list({id(storage): storage for storage, *allowed in verdicts if all(allowed)}.values())
        if not moving:
            return
        contents = [memory.whole_storage(storage) for storage in moving]
        segment = Segment(self._group, _CALL, contents, with_draft=True)
        homes = segment.tensors()
        for home, content in zip(homes, contents, strict=True) if self._group.rank == 0 else ():
            home.copy_(content)
        self._group.meet(_CALL)
        for storage, content, home, draft in zip(moving, contents, homes, segment.drafts(), strict=True):
            torch_internals.swap_memory(storage, home.untyped_storage())
            storage.__dict__[_PLACE] = _Place(segment, draft)
            self._graph.share(content)


def _switch(loan: _Loan) -> None:
    torch_internals.swap_memory(loan.storage, loan.place.spare.untyped_storage())
