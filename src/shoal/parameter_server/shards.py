"""What a parameter server does: it holds shards, runs optimizers on them, and applies each transaction once.

A transaction is first *staged* on every server that it touches, and only then committed on any. So the first commit
is the commit point. When a worker is lost, the coordinator *fences* its session everywhere, which also tells it
whether any server had committed, and has the others *settle* what they have staged in the same way.
"""

import itertools
import math
import pickle
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

import numpy as np
import torch

from shoal import nest, torch_internals
from shoal.errors import UnavailableError
from shoal.parameter_server.layout import has_rows
from shoal.parameter_server.stepping import Group, run_optimizer
from shoal.remote import values
from shoal.remote.server import Announcement, Peer, Service, Worker, extend_search_path
from shoal.remote.wire import Message
from shoal.runtime.memory import bytes_as_tensor
from shoal.runtime.tuning import Heap

IN_FLIGHT = 2
"""The most calls that a worker has been sent and has not answered."""

Counts = dict[str, int]
"""For each tensor and optimizer, how many of one call's updates to it have been committed, by any attempt."""
Slot = tuple[str, str] | None
"""An optimizer and a name in its state, to mean that tensor rather than the shard itself."""
Operation = tuple[Any, ...]
"""The name of a method, and its arguments."""


class Transaction(NamedTuple):
    serial: int
    call: int
    counts: Counts
    operations: list[Operation]


@dataclass
class _Ledger:
    """What a server knows of one session of one worker."""

    staged: Transaction | None = None
    last_committed: int = 0
    counts: dict[int, Counts] = field(default_factory=dict)
    is_fenced: bool = False


class NotRestoredError(UnavailableError):
    """A server is back, without something that it had."""


@final
class _Job:
    """One job's shards on this server. Its public methods are the operations that a transaction can have."""

    def __init__(self, token: str, server: str) -> None:
        self.token, self._server = token, server
        self.tensors: dict[str, torch.Tensor] = {}
        self.versions: dict[str, tuple[str, int]] = {}
        self.optimizers: dict[str, Any] = {}
        self.states: dict[str, dict[str, dict[str, Any]]] = {}
        self.ledgers: dict[int, _Ledger] = defaultdict(_Ledger)
        self._clock = itertools.count()

    def find(self, table: dict[str, Any], key: str) -> Any:
        if key not in table:
            raise NotRestoredError(
                f"{self._server} was lost, and with it `{key.partition(' ')[2]}`. Restore it from a checkpoint."
            )
        return table[key]

    def changing(self, key: str) -> torch.Tensor:
        tensor: torch.Tensor = self.find(self.tensors, key)
        self.versions[key] = self.token, next(self._clock)
        return tensor

    def assign(self, key: str, value: torch.Tensor) -> None:
        if key not in self.tensors:
            self.tensors[key] = torch.empty(value.shape, dtype=value.dtype)
        self.changing(key).copy_(value)

    def add(self, key: str, delta: torch.Tensor) -> None:
        self.changing(key).add_(delta)

    def merge(self, key: str, version: object, old: torch.Tensor, new: torch.Tensor) -> None:
        """A write by hand. If others have written since `old` was read, the change is added to theirs."""
        is_alone, tensor = self.versions.get(key) == version, self.changing(key)
        if is_alone or tensor.dtype is torch.bool:
            tensor.copy_(new)
        else:
            tensor.copy_(torch.where(old.isfinite(), tensor + (new - old), new))

    def step(self, key: str, groups: list[Group]) -> None:
        """Runs an optimizer."""
        optimizer = self.find(self.optimizers, key)
        weights = {shard: self.changing(shard) for _, gradients in groups for shard in gradients}
        run_optimizer(optimizer, groups, weights, self.states[key])


@final
class Shards(Service):
    """Answers one client of a job, which lasts while it has any. Each public method is a request."""

    def __init__(self, token: str, session: int, peer: Peer) -> None:
        jobs = (service.job for service in peer.server.services() if type(service) is Shards)
        self.job: _Job = next((job for job in jobs if job.token == token), None) or _Job(token, peer.server.name)
        self._peer, self._ledger = peer, self.job.ledgers[session]
        self._heap = Heap()

    def handle(self, message: Message) -> None:
        if self._ledger.is_fenced:
            raise UnavailableError("This worker was given up for lost.")
        results = [getattr(self, name)(*arguments) for name, *arguments in values.decode(message)]
        self._peer.send(*values.encode(results))

    def close(self) -> None:
        del self.job
        self._heap.trim()

    # Reading

    def pull(self, versions: dict[str, object]) -> dict[str, tuple[object, torch.Tensor]]:
        """Those of the shards that have changed since these versions."""
        job = self.job
        shards = {key: job.find(job.tensors, key) for key in versions}
        return {key: (job.versions[key], shard) for key, shard in shards.items() if job.versions[key] != versions[key]}

    def look_up(self, key: str, rows: torch.Tensor, renorm: tuple[float, float] | None) -> torch.Tensor:
        shard: torch.Tensor = self.job.find(self.job.tensors, key)
        if renorm is not None:  # Doing this twice changes nothing, so it needs no transaction.
            torch.embedding_renorm_(shard, rows, *renorm)
        return shard.index_select(0, rows)

    def read(self, key: str, slot: Slot, start: int, stop: int) -> torch.Tensor:
        shard: torch.Tensor = self.job.find(self._holder(key, slot), slot[1] if slot else key)
        return shard[start:stop]

    def state(self, optimizer: str) -> dict[str, dict[str, Any]]:
        """An optimizer's state for each shard. A tensor that has a row for each of the shard's is only a dtype."""
        job = self.job
        return {
            key: {
                name: value.dtype if has_rows(value, job.find(job.tensors, key)) else value
                for name, value in state.items()
            }
            for key, state in job.find(job.states, optimizer).items()
        }

    def workers(self) -> list[Worker]:
        """Those that have made themselves known."""
        return [service.worker for service in self._peer.server.services() if type(service) is Announcement]

    # What only the coordinator does, while nothing else is using the tensor

    def allocate(self, key: str, slot: Slot, shape: tuple[int, ...], fill: torch.Tensor) -> None:
        holder, name = self._holder(key, slot), slot[1] if slot else key
        holder.pop(name, None)
        memory = np.empty(math.prod(shape) * fill.itemsize, np.uint8)  # NumPy asks for huge pages, which lookups need.
        holder[name] = bytes_as_tensor(memory.data, fill.dtype, shape).fill_(fill)

    def write(self, key: str, slot: Slot, start: int, rows: torch.Tensor) -> None:
        self.read(key, slot, start, start + len(rows)).copy_(rows)

    def add_optimizer(self, key: str, paths: list[str], pickled: bytes, states: dict[str, dict[str, Any]]) -> None:
        extend_search_path(paths)
        cls, attributes = pickle.loads(pickled)
        optimizer = self.job.optimizers[key] = object.__new__(cls)
        optimizer.__dict__.update(attributes)
        torch_internals.enable_step_hooks(optimizer)
        self.job.states[key] = nest.map_leaves(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, states)

    def drop(self, key: str) -> None:
        for table in (self.job.tensors, self.job.versions, self.job.optimizers, self.job.states):
            table.pop(key, None)

    # Transactions

    def stage(self, *transaction: Any) -> None:
        self._ledger.staged = Transaction(*transaction)

    def commit(self) -> None:
        self._apply(self._ledger)

    def fence(self, session: int) -> tuple[int, dict[int, Counts]]:
        """Refuses all that the session sends from now on. Returns its last commit here, and its calls' counts."""
        ledger = self.job.ledgers[session]
        ledger.is_fenced = True
        return ledger.last_committed, ledger.counts

    def settle(self, session: int, last_committed: int) -> None:
        """Commits what a fenced session had staged if any server has, and drops it otherwise."""
        ledger = self.job.ledgers[session]
        if ledger.staged is not None and ledger.staged.serial == last_committed:
            self._apply(ledger)
        ledger.staged = None

    def _apply(self, ledger: _Ledger) -> None:
        transaction, ledger.staged = ledger.staged, None
        assert transaction is not None
        ledger.last_committed, ledger.counts[transaction.call] = transaction.serial, transaction.counts
        if len(ledger.counts) > IN_FLIGHT:
            del ledger.counts[next(iter(ledger.counts))]
        self._heap.begin_step()
        try:
            for name, *arguments in transaction.operations:
                getattr(self.job, name)(*arguments)
        finally:
            self._heap.end_step()

    def _holder(self, key: str, slot: Slot) -> dict[str, Any]:
        return self.job.find(self.job.states, slot[0]).setdefault(key, {}) if slot else self.job.tensors
