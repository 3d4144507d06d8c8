"""What the coordinator's objects were like when each function was scheduled.

The mirror turns the script's changes into a sequence of updates, which are kept. A call notes how many there were.
A worker is sent those that it lacks, and starts again from the first if it is new, or already past the call.
"""

import ctypes
import marshal
import threading
import weakref
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple, final

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from shoal import nest, torch_internals
from shoal.parameter_server.datasets import keys_in_use
from shoal.parameter_server.home import Home
from shoal.parameter_server.schedulers import Tally, schedulers_in
from shoal.remote import values
from shoal.remote.server import search_path
from shoal.remote.wire import Message, pack
from shoal.runtime.ambient import Surroundings
from shoal.runtime.devices import CPU
from shoal.runtime.generators import NUMPY, PYTHON
from shoal.runtime.mirror.nodes import Node
from shoal.runtime.mirror.pickling import SIMPLE
from shoal.runtime.mirror.reach import Reach
from shoal.runtime.mirror.sender import Sender
from shoal.training.inventory import Inventory
from shoal.values import scope

_DATA = SIMPLE | {np.ndarray, torch.Tensor}
_LONGEST = 10_000
_SPARE_BYTES = 64 << 20
_FIRST_ENTRIES = 16


class Order(IntEnum):
    """The first byte of a message to a worker."""

    RESET = 0
    ENTRY = 1
    RESUME = 2
    """What earlier attempts at the next call have committed, and the steps that its schedulers owe."""
    CALL = 3


def local_objects(strategy: object, device: torch.device) -> list[object]:
    """What stands for the worker's own counterpart when a function refers to it."""
    return [strategy, device, torch.default_generator, PYTHON, NUMPY]


@final
class Era:
    """One sequence of updates, from nothing. A new one begins when replaying this one has become wasteful."""

    def __init__(self, strategy: object, in_use: threading.Lock) -> None:
        self.entries: list[memoryview] = []
        self.sender = Sender(local_objects(strategy, CPU), CPU, in_use)
        self.surroundings = Surroundings({"cpu"}, shares_host=False)
        self.is_over = False
        self._strategy, self._bytes_left = weakref.ref(strategy), _SPARE_BYTES

    def add(self, entry: memoryview) -> None:
        self.entries.append(entry)
        self._bytes_left += len(entry) if len(self.entries) <= _FIRST_ENTRIES else -len(entry)
        self.is_over |= self._bytes_left < 0 or len(self.entries) >= _LONGEST

    def decode(self, reply: Message) -> Any:
        return self.sender.decode(values.with_storages(reply), local_objects(self._strategy(), CPU))


class Snapshot(NamedTuple):
    """A call that any worker can run, however much later."""

    era: Era
    position: int
    payload: memoryview
    roots: list[Node]
    """They keep known the classes that the result may be of."""
    schedulers: list[LRScheduler]


@final
class Journal:
    """Only one thread at a time records."""

    def __init__(self, home: Home, tally: Tally) -> None:
        self._home, self._tally, self._in_use = home, tally, threading.Lock()
        self._era: Era | None = None
        self._adopted: set[object] = set()

    def record(self, strategy: Any, head: Any, fn: Callable[..., Any], args: Any, kwargs: Any) -> Snapshot:
        """Puts on the servers what the call needs, and takes a snapshot. `head` has builtin values for the worker."""
        with self._in_use, torch_internals.no_torch_function():
            self._home.send_edits()
            if self._era is None or self._era.is_over or self._era.sender.graph.is_broken:
                self._era, self._adopted = Era(strategy, self._in_use), set()
            era, cache = self._era, scope.state.cached_reads
            named = [("self" if hasattr(fn, "__self__") else getattr(fn, "__name__", "fn"), fn)]
            for name, value in (*((f"args[{index}]", arg) for index, arg in enumerate(args)), *kwargs.items()):
                named += ((name, part) for part in _resident_parts(value))
            roots = era.sender.roots(named)
            reach = self._scan(era.sender, roots)
            self._add_entry(era, reach)
            cached = None if cache is None else [read for read in cache.values() if _is_in(read[0], era, reach)]
            described = list(map(self._tally.describe, schedulers := schedulers_in(reach)))
            body, blobs = era.sender.encode((fn, args, kwargs, cached, described), reach)
            handles = [node.handle for node in reach.roots if node.is_sent]
            message = bytes([Order.CALL]) + marshal.dumps((head, handles, keys_in_use(), body))
            return Snapshot(era, len(era.entries), pack(message, blobs), roots, schedulers)

    def _scan(self, sender: Sender, roots: list[Node]) -> Reach:
        reach = sender.scan(roots)
        if reach.signature() not in self._adopted:
            if self._home.adopt(reach, Inventory(reach)):
                reach = sender.scan(roots)
            if len(self._adopted) > _FIRST_ENTRIES:
                self._adopted.clear()
            self._adopted.add(reach.signature())
        return reach

    def _add_entry(self, era: Era, reach: Reach) -> None:
        settings, update = era.surroundings.changes(), era.sender.take_update(reach)
        if settings is None and update is None:
            return
        freed, (body, blobs) = update.freed if update else [], (update and update.changes) or (None, [])
        # A worker fetches the values of stored tensors from the servers, and needs only their sizes from here.
        stored = self._home.addresses() if blobs else set()
        blanks = {index: len(blob) for index, blob in enumerate(blobs) if blob and _address(blob) in stored}
        blobs = [blob[:0] if index in blanks else blob for index, blob in enumerate(blobs)]
        paths = search_path() if update and update.has_new_objects else []
        try:
            era.add(pack(bytes([Order.ENTRY]) + marshal.dumps((settings, freed, paths, body, blanks)), blobs))
        except BaseException:  # The mirror takes the update for sent.
            era.is_over = True
            raise


def _resident_parts(argument: Any) -> Iterator[Any]:
    """An argument's data goes to one worker, with the call. Whatever else is in it goes to all, and stays."""
    if nest.kind(argument):
        if type(argument) not in (tuple, list, dict):
            yield type(argument)
        for child in nest.entries(argument).values():
            yield from _resident_parts(child)
    elif type(argument) not in _DATA or getattr(argument, "requires_grad", False):
        yield argument


def _is_in(variable: object, era: Era, reach: Reach) -> bool:
    return era.sender.graph.find_id(id(variable)) in reach


def _address(blob: memoryview) -> int:
    return ctypes.addressof(blob.obj)  # type: ignore[arg-type]
