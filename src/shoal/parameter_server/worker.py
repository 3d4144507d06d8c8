"""What a worker does: it follows the coordinator's journal, and runs one call after another."""

import marshal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum
from typing import Any, NamedTuple, final

import torch

from shoal import nest, torch_internals
from shoal.cluster.timeouts import heartbeat_timeout
from shoal.data.datasets import InputContext
from shoal.errors import UnavailableError
from shoal.parameter_server.datasets import Inputs
from shoal.parameter_server.journal import Order, local_objects
from shoal.parameter_server.outpost import Holdings, Outpost
from shoal.parameter_server.schedulers import Follower
from shoal.parameter_server.servers import Job, Servers
from shoal.parameter_server.shards import Counts
from shoal.parameter_server.watcher import Options, Watcher
from shoal.remote import values
from shoal.remote.output import forwarding_output
from shoal.remote.server import Peer, Service, extend_search_path
from shoal.remote.wire import Message
from shoal.runtime.ambient import Surroundings
from shoal.runtime.devices import CPU, accelerators, make_current
from shoal.runtime.mirror.pickling import Encoded
from shoal.runtime.mirror.reach import Reach
from shoal.runtime.mirror.receiver import Receiver
from shoal.runtime.tuning import Heap
from shoal.training.randomness import Streams
from shoal.values import scope

_HOLDINGS_KEPT = 8


class Outcome(IntEnum):
    """The first byte of a reply."""

    DONE = 0
    FAILED = 1
    CANCELLED = 2
    """An earlier call has failed."""
    CUT_OFF = 3
    """The worker cannot reach a server, so its calls have to go to another."""


class Assignment(NamedTuple):
    """What a worker is told when the coordinator connects."""

    job: Job
    session: int
    name: str
    index: int  # type: ignore[assignment]
    context: InputContext
    strategy: Callable[[torch.device, Inputs], Any]
    """Builds what the coordinator's strategy stands for on a worker."""


@final
class Session(Service):
    """A worker's work for one coordinator. A newer connection from the same one takes over."""

    _assignment: Assignment
    _is_open: bool
    _loading_error: Exception | None

    def __init__(self, assignment: Assignment, peer: Peer) -> None:
        for other in peer.server.services():
            if type(other) is Session and other._is_open:
                if other._assignment.job.id != assignment.job.id:
                    raise UnavailableError(f"{assignment.name} is busy with another coordinator's job.")
                other.close()
        self._assignment, self._peer, self._is_open = assignment, peer, True
        devices = accelerators() or [CPU]
        make_current(device := devices[assignment.index % len(devices)])
        self._inputs = Inputs(assignment.context)
        self._strategy = assignment.strategy(device, self._inputs)
        self._servers = Servers(assignment.job, assignment.session, heartbeat_timeout())
        self._store = Outpost(self._servers, lambda: peer.server.is_next(peer))
        self._streams, self._heap, self._watcher = Streams(0, device), Heap(), Watcher()
        self._resumption: tuple[Counts, list[int]] = {}, []
        self._failed_generation = -1
        self._resources = ExitStack()
        self._resources.enter_context(forwarding_output(peer))
        self._resources.callback(self._servers.close)
        self._reset()

    def handle(self, message: Message) -> None:
        order, content = message.body[0], marshal.loads(message.body[1:])
        if not self._is_open:
            raise UnavailableError(f"{self._assignment.name} has a newer connection.")
        if order == Order.CALL:
            outcome, (body, blobs) = self._attempt(message, *content)
            self._resumption = {}, []
            sys.stdout.flush()
            sys.stderr.flush()
            self._peer.send(bytes([outcome]) + body, blobs)
        elif order == Order.RESUME:
            self._resumption = content
        elif order == Order.RESET:
            self._reset()
        elif self._loading_error is None:
            try:
                self._follow(message, *content)
            except Exception as error:
                self._loading_error = error

    def close(self) -> None:
        self._is_open = False
        self._resources.close()
        self._inputs.keep_only(())
        self._reset()

    def _reset(self) -> None:
        device = self._strategy.device
        self._receiver = Receiver(local_objects(self._strategy, device), device)
        self._surroundings = Surroundings({"cpu"}, shares_host=False)
        self._holdings: dict[object, Holdings] = {}
        self._follower, self._loading_error = Follower(), None

    def _follow(
        self, entry: Message, settings: bytes | None, freed: list[int], paths: list[str], body: Any, blanks: Any
    ) -> None:
        extend_search_path(paths)
        if settings is not None:
            self._surroundings.take(settings)
        if self._receiver.release(freed, []):
            self._holdings.clear()
        if body is not None:
            update = values.with_storages(entry._replace(body=body))
            blobs = [torch.UntypedStorage(blanks[i]) if i in blanks else blob for i, blob in enumerate(update.blobs)]
            self._receiver.apply(update._replace(blobs=blobs))

    def _attempt(
        self, message: Message, head: Any, roots: list[int], keys: Any, body: bytes
    ) -> tuple[Outcome, Encoded]:
        call, generation, seeds = head
        if generation == self._failed_generation:
            return Outcome.CANCELLED, Encoded(b"", [])
        try:
            if self._loading_error is not None:
                raise self._loading_error
            self._inputs.keep_only(keys)
            reach = self._receiver.reach(roots)
            fn, args, kwargs, cached, schedulers = self._receiver.decode(
                values.with_storages(message._replace(body=body))
            )
            committed, owed = self._resumption
            self._follower.catch_up(schedulers, owed)
            with torch_internals.no_torch_function():
                self._store.begin(call, committed, holdings := self._holdings_in(reach))
            options = Options(holdings.optimizers)
            scope.state.cached_reads = None if cached is None else {id(read[0]): read for read in cached}
            outcome, reply = Outcome.DONE, self._run(seeds, fn, args, kwargs)
            self._receiver.graph.walk(reach.roots, self._watcher)
            options.check_unchanged(self._follower.stepped())
        except (Exception, SystemExit) as error:
            error.add_note(f"Raised on {self._assignment.name}.")
            outcome, self._failed_generation = Outcome.FAILED, generation
            reply = self._receiver.encode(values.sendable(error, self._receiver.encode))
        return Outcome.CUT_OFF if self._servers.is_cut_off else outcome, reply

    def _run(self, seeds: Any, fn: Callable[..., Any], args: Any, kwargs: Any) -> Encoded:
        self._streams.start(seeds)
        self._heap.begin_step()
        try:
            scope.set_replica(self._strategy._context)
            with self._surroundings.blocks():
                result = nest.map_leaves(_value_of, fn(*args, **kwargs))
            try:
                return self._receiver.encode((result, self._follower.steps_taken()))
            except Exception as error:
                raise TypeError(
                    f"The function's result cannot be sent to the coordinator: {error}. "
                    "Return tensors, numbers, strings, or nests of them."
                ) from error
        finally:
            scope.set_replica(None)
            self._streams.stop()
            self._heap.end_step()
            self._surroundings.enforce()
            if not self._servers.is_cut_off:  # What a function did before it raised stays done, as in plain PyTorch.
                with torch_internals.no_torch_function():
                    self._store.end()

    def _holdings_in(self, reach: Reach) -> Holdings:
        if (signature := reach.signature()) not in self._holdings:
            if len(self._holdings) >= _HOLDINGS_KEPT:
                self._holdings.clear()
            self._holdings[signature] = Holdings(reach, self._store)
        return self._holdings[signature]


def _value_of(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.detach() if type(leaf) in (torch.Tensor, torch.nn.Parameter) else leaf.detach().clone()
