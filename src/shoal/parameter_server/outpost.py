"""A worker's store. It fetches what a call reaches, and commits each of the call's updates exactly once."""

from collections import Counter
from collections.abc import Callable
from typing import Any, final

import torch

from shoal import torch_internals
from shoal.parameter_server.home import persistent_buffers
from shoal.parameter_server.layout import LAYOUT
from shoal.parameter_server.servers import Servers
from shoal.parameter_server.shards import Counts
from shoal.parameter_server.store import Copy, Store, Update, copies, reshaped, written
from shoal.parameter_server.tables import Table
from shoal.parameter_server.tensors import StoredVariable
from shoal.runtime.mirror.reach import Reach
from shoal.training.inventory import objects


@final
class Holdings:
    """The stored tensors that a call reaches."""

    def __init__(self, reach: Reach, store: Store) -> None:
        tensors = [tensor for tensor in objects(reach.tensors()) if LAYOUT in vars(tensor)]
        for tensor in tensors:
            if id(tensor) not in copies:
                Copy(tensor, store)
                if type(tensor) not in (Table, StoredVariable):
                    tensor.__class__ = tensor.plain
        dense = [tensor for tensor in tensors if type(tensor) is not Table]
        self.dense = [copies[id(tensor)] for tensor in dense]
        self.fetched = [copies[id(t)] for t in dense if type(t) is not StoredVariable or t.requires_grad]
        """All but the variables that take no gradient, which are fetched at each read."""
        self.optimizers = [node for node in reach.owners() if isinstance(node.get(), torch.optim.Optimizer)]
        self.buffers: list[tuple[Any, str, Copy]] = []
        for module in objects(reach.owners()):
            for name, buffer in persistent_buffers(module).items() if isinstance(module, torch.nn.Module) else ():
                if (copy := copies.get(id(buffer))) is not None:
                    self.buffers.append((module, name, copy))
                    # Workers' moves towards their batches, added up, would overshoot, even to a negative variance.
                    copy.last_write_wins = isinstance(module, torch_internals.NORMALIZATION_LAYER) and buffer.ndim > 0

    def put_back_buffers(self) -> None:
        """Turns `self.average = ...` into a write to the buffer."""
        for module, name, copy in self.buffers:
            if (new := getattr(module, name)) is not (buffer := copy.get()):
                if (new.shape, new.dtype) != (buffer.shape, buffer.dtype):
                    raise reshaped(copy.layout, new)
                buffer.data.copy_(new.detach())
                setattr(module, name, buffer)


@final
class Outpost(Store):
    """Updates wait for the next `optimizer.step()`, the next read of a variable, or the end of the call."""

    writes_tables = False

    def __init__(self, servers: Servers, is_call_waiting: Callable[[], bool]) -> None:
        super().__init__(servers)
        self._is_call_waiting = is_call_waiting
        self._holdings: Holdings
        self._fresh: Holdings | None = None
        """What was fetched after the next call had been sent, and so is new enough for it."""
        self._pending: list[Update] = []
        self._call, self._made, self._committed = 0, Counter[str](), Counter[str]()

    def begin(self, call: int, committed: Counts, holdings: Holdings) -> None:
        """Starts an attempt at a call, of whose updates some may have been committed by earlier ones."""
        self._call, self._made, self._committed, self._pending = call, Counter(), Counter(committed), []
        self._holdings, fresh, self._fresh = holdings, self._fresh, None
        if holdings is not fresh and holdings.fetched:
            self._exchange([], holdings.fetched)

    def end(self) -> None:
        self._holdings.put_back_buffers()
        self._take_writes(self._holdings.dense)
        if self._pending:
            self._fresh = None if any(copy.is_outdated for copy in self._holdings.fetched) else self._fresh
            self._commit([])

    def refresh(self, copy: Copy) -> None:
        self._take_writes([copy])
        if copy.is_outdated or not copy.get().requires_grad:
            self._commit([copy])

    def prepare_to_write(self) -> None:
        """The write is found afterwards."""

    def change(self, update: Update) -> None:
        self._pending.append(update)

    def step(self, update: Update) -> None:
        self._holdings.put_back_buffers()
        self._take_writes(self._holdings.dense)
        self.change(update)
        self._fresh = self._holdings if self._is_call_waiting() else None
        self._commit(self._holdings.fetched)

    def forget(self, copy: Copy | None) -> None:
        """The coordinator decides what the servers keep."""

    def _take_writes(self, candidates: list[Copy]) -> None:
        self._pending += [update for copy in written(candidates) if (update := copy.take_write())]

    def _commit(self, pulled: list[Copy]) -> None:
        pending, self._pending, updates = self._pending, [], []
        for update in pending:
            self._made[target := update[0]] += 1
            if self._made[target] > self._committed[target]:
                updates.append(update)
        self._exchange(updates, pulled, self._call, dict(self._made))
