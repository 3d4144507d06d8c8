"""One process's copies of the stored tensors, and the transactions in which it changes them.

A copy's storage is marked copy-on-write, and a lazy clone of it is kept. Any write clears the mark and leaves the old
values in the clone, so writes by hand are found, with what they changed, at no cost to a step that makes none.
"""

import itertools
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, final

import torch

from shoal import torch_internals
from shoal.parameter_server.layout import Layout, layout_of
from shoal.parameter_server.servers import Servers
from shoal.parameter_server.shards import Counts, Operation

Update = tuple[str, list[tuple[int, Operation]]]
"""The key of what is updated, and what each server must do."""

copies: dict[int, "Copy"] = {}
"""By the id of the tensor."""


@final
class Copy:
    """What a process knows of one stored tensor. Its methods are called with `__torch_function__` turned off."""

    def __init__(self, tensor: torch.Tensor, store: "Store") -> None:
        self.store, self.layout, key = store, layout_of(tensor), id(tensor)
        self.get: Any = weakref.ref(tensor, lambda _: store.forget(copies.pop(key, None)))
        self.versions: dict[str, object] = dict.fromkeys(shard.key for shard in self.layout.shards)
        self.current_at: object = None
        self.last_write_wins = False
        """Writes by hand replace the stored value, rather than being added to those of others."""
        self._old: Any = None
        self.mark()
        copies[key] = self

    @property
    def is_outdated(self) -> bool:
        """Whether this process has changed the tensor since it last fetched it, or has never fetched it."""
        return None in self.versions.values()

    def mark(self) -> None:
        self._old = torch_internals.mark_unwritten(self.get().data)

    def receive(self, parts: dict[str, tuple[object, torch.Tensor]]) -> None:
        """Takes those of a pull's shards that are this tensor's."""
        if not parts.keys().isdisjoint(self.versions):
            self._old = None  # Or writing would copy the old values first.
            for shard, own in zip(self.layout.shards, self.layout.split(self.get().data), strict=True):
                if shard.key in parts:
                    self.versions[shard.key], values = parts[shard.key]
                    own.copy_(values)
            self.mark()

    def take_write(self) -> Update | None:
        """The update that repeats what has been written by hand, if anything has."""
        old, new = self._old, self.get().data
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise reshaped(self.layout, new)
        self.mark()
        if torch.equal(old, new):
            return None
        if self.last_write_wins:
            return self.update("assign", new)
        versions = self.versions
        target, operations = self.update("merge", old, new)
        return target, [(server, (name, key, versions[key], *parts)) for server, (name, key, *parts) in operations]

    def update(self, operation: str, *values: torch.Tensor) -> Update:
        """An operation on every shard. The copy counts as out of date afterwards."""
        layout, self.versions, self.current_at = self.layout, dict.fromkeys(self.versions), None
        parts = zip(layout.shards, *map(layout.split, values), strict=True)
        return layout.shards[0].key, [(shard.server, (operation, shard.key, *rest)) for shard, *rest in parts]


def reshaped(layout: Layout, new: torch.Tensor) -> ValueError:
    return ValueError(
        f"`{layout.name}` is on the parameter servers as {layout.dtype} {layout.shape}, and cannot become "
        f"{new.dtype} {tuple(new.shape)}. Convert the model before its first step, or convert a copy.deepcopy of it."
    )


def written(candidates: Iterable[Copy]) -> list[Copy]:
    """Those that may have been written by hand."""
    is_unwritten = torch_internals.is_unwritten
    return [copy for copy in candidates if (tensor := copy.get()) is not None and not is_unwritten(tensor)]


class Store(ABC):
    """The coordinator has one kind, and each worker another."""

    writes_tables: bool

    def __init__(self, servers: Servers) -> None:
        self.servers = servers
        self._serials = itertools.count(1)

    @abstractmethod
    def refresh(self, copy: Copy) -> None:
        """Makes a copy fit to be read."""

    @abstractmethod
    def prepare_to_write(self) -> None:
        """Comes before a write in place."""

    @abstractmethod
    def change(self, update: Update) -> None:
        """Makes an update before the next read."""

    @abstractmethod
    def step(self, update: Update) -> None:
        """Makes an optimizer's update at once."""

    @abstractmethod
    def forget(self, copy: Copy | None) -> None:
        """The tensor has gone. Any thread may call this, at any time."""

    def _exchange(
        self, updates: Sequence[Update], pulled: Sequence[Copy], call: int = 0, counts: Counts | None = None
    ) -> None:
        """Commits the updates as one transaction, and then brings some copies up to date."""
        operations, requests = defaultdict(list), defaultdict[int, list[Operation]](list)
        for server, operation in itertools.chain.from_iterable(parts for _, parts in updates):
            operations[server].append(operation)
        serial = next(self._serials)
        stages = {server: [("stage", serial, call, counts, operations[server])] for server in operations}
        versions = defaultdict[int, dict[str, object]](dict)
        for copy in pulled:
            for shard in copy.layout.shards:
                versions[shard.server][shard.key] = copy.versions[shard.key]
        with self.servers.lock:
            if len(stages) > 1:
                self.servers.ask(stages, waits_for_return=True)
            for server, stage in stages.items():
                requests[server] += [*stage, ("commit",)] if len(stages) == 1 else [("commit",)]
            for server in versions:
                requests[server].append(("pull", versions[server]))
            results = self.servers.ask(requests, waits_for_return=bool(stages))
            parts = {key: part for server in versions for key, part in results[server][-1].items()}
            for copy in pulled if parts else ():
                copy.receive(parts)
