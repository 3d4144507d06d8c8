"""The program of a helper process."""

import gc
import marshal
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import tblib.pickling_support
import torch

from shoal import torch_internals
from shoal.collectives.tasks import OneTask
from shoal.runtime.ambient import Surroundings
from shoal.runtime.channel import Channel, Message
from shoal.runtime.devices import make_current
from shoal.runtime.interrupts import ABORT_SIGNAL, Aborted, shield
from shoal.runtime.mirror.pickling import Encoded
from shoal.runtime.mirror.reach import Reach
from shoal.runtime.mirror.receiver import Receiver
from shoal.runtime.output import forward_output
from shoal.runtime.pipes import SocketPipe, open_pipe
from shoal.runtime.tuning import Heap
from shoal.runtime.waiting import Patience
from shoal.strategies import setup as setting_up
from shoal.strategies.crew import replica_name
from shoal.strategies.participant import END_OF_STEP, MERGE_CALL, Participant
from shoal.strategies.protocol import Call, Failure, Order, Report, Setup, local_objects
from shoal.values import scope
from shoal.values.calls import detached

_TICKS_OF_GRACE = 5


def main(calls: int, link: int) -> None:
    """Serves the client until it ends."""
    setting_up.is_helper_process = True
    torch_internals.import_compiler()
    gc.freeze()  # What has been imported stays for good, and collections are quick without it.
    with suppress(ConnectionError):
        Helper(calls, link).serve()
    os._exit(0)  # Nothing here needs saving, and a step's threads must not keep the process.


class Helper:
    """One replica other than the first."""

    def __init__(self, calls: int, link: int) -> None:
        patience = Patience(0.0, self._on_tick)
        self._failing_ticks: int | None = None
        self._channel = Channel(open_pipe(calls, patience, is_client=False))
        self._sending = threading.RLock()
        setup: Setup
        rank, setup = pickle.loads(self._channel.receive().body)
        patience.spin, devices = Patience.unless(setup.is_crowded, self._on_tick).spin, setup.wiring.devices
        self._device, self._name = devices[rank], replica_name(rank // setup.grid.model, devices[rank])
        self._group = setup.wiring.connect(rank, [SocketPipe(link, patience)], patience)
        make_current(self._device)
        self._strategy = object.__new__(setup.strategy_class)
        setup.initialise(self._strategy, rank, OneTask())
        self._surroundings = Surroundings(setup.kinds)
        self._heap = Heap()
        self._forget_everything()
        forward_output(lambda record: self._send(Report.OUTPUT, record))

    def serve(self) -> None:
        """Runs one call after another."""
        shield.take_signals()
        while True:
            message = self._next_call()
            self._group.begin()
            try:
                self._send(Report.DONE, *self._run(message))
            except BaseException as error:
                self._report_failure(error)
            finally:
                del message
                self._me.end()
            with suppress(OSError):  # The client's working directory may have been deleted.
                self._surroundings.enforce()

    def _forget_everything(self) -> None:
        self._receiver = Receiver(local_objects(self._strategy, self._device), self._device)
        self._me = Participant(self._strategy, self._group, self._receiver.graph, self._heap)
        self._loading_error: BaseException | None = None

    def _next_call(self) -> Message:
        """Obeys orders until one is a call, or calls one off."""
        while True:
            message = self._channel.receive(self._before_blobs)
            if message.kind in (Order.CALL, Order.ABORT):
                return message
            try:
                self._obey(message)
            except BaseException as error:
                self._loading_error = self._loading_error or error

    def _before_blobs(self, kind: int) -> None:
        if kind == Order.CALL:
            self._heap.expect_input()

    def _obey(self, order: Message) -> None:
        has_dropped_much = False
        if order.kind == Order.RESET:
            self._forget_everything()
            has_dropped_much = True
        elif order.kind == Order.SETTINGS:
            self._surroundings.take(order.body)
        elif order.kind == Order.RELEASE:
            freed, kept, imports = marshal.loads(order.body)
            has_dropped_much = self._receiver.release(freed, kept)
            if imports is not None:
                sys.path[:], sys.argv[:] = imports
        elif self._loading_error is None:
            self._receiver.apply(order)
        if has_dropped_much:
            gc.collect()
            self._heap.trim()

    def _load(self, message: Message) -> tuple[Call, Reach, list[torch.Tensor], Any]:
        if self._loading_error is not None or message.kind == Order.ABORT:
            raise self._loading_error or Aborted
        if message.error is not None:
            raise message.error
        try:
            call, body = Call.unpack(message.body)
            value, copies, cached = self._receiver.decode(Message(message.kind, body, message.blobs))
            reach = self._receiver.reach(call.roots)
        except BaseException as error:
            self._loading_error = error
            raise
        scope.state.defers_gradients = call.defers_gradients
        scope.state.cached_reads = None if cached is None else {id(read[0]): read for read in cached}
        return call, reach, copies, value

    def _run(self, message: Message) -> Encoded:
        call, reach, copies, (fn, args, kwargs) = self._load(message)
        with self._surroundings.blocks():
            self._me.begin(self._strategy, call, self._merge)
            self._me.resume(call, reach, copies)
            return self._pause(END_OF_STEP, self._strategy._call_step(fn, args, kwargs))

    def _merge(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with shield:
            self._send(Report.DONE, *self._pause(MERGE_CALL, (args, kwargs)))
            self._me.reach = self._me.effects = None
            call, reach, copies, result = self._load(self._next_call())
            self._me.resume(call, reach, copies)
        return result

    def _pause(self, call: str, result: Any) -> Encoded:
        # Whatever can fail must do so before the replicas agree that all is well.
        result, copies = detached(result, copy=True), self._me.on_read_copies()
        try:
            encoded = self._receiver.encode((result, copies))
        except Exception as error:
            raise TypeError(
                f"The step's result cannot be sent to the client: {error}. "
                "Return tensors, numbers, strings, or nests of them."
            ) from error
        sys.stdout.flush()
        sys.stderr.flush()
        self._me.pause(call)
        self._accept_effects()
        return encoded

    def _accept_effects(self) -> list[int]:
        effects, reach = self._me.effects, self._me.reach
        if effects is None or reach is None:
            return []
        self._receiver.accept(effects, reach)
        return [node.handle for node in effects.nodes]

    def _report_failure(self, error: BaseException) -> None:
        self._failing_ticks = 0
        self._me.fail()
        self._failing_ticks = None
        sys.stdout.flush()
        sys.stderr.flush()
        is_loading_error = self._loading_error is not None
        failure = Failure(None, self._accept_effects(), is_loading_error or self._receiver.graph.is_broken)
        if not isinstance(error, Aborted):
            error.add_note(f"Raised on {self._name}{', as it loaded the step' if is_loading_error else ''}.")
            failure = failure._replace(error=self._sendable(error))
        self._send(Report.FAILED, *self._receiver.encode(failure))

    def _sendable(self, error: BaseException) -> BaseException:
        tblib.pickling_support.install(error)
        try:
            self._receiver.encode(error)
        except Exception:
            return RuntimeError("".join(traceback.format_exception(error)))
        return error

    def _send(self, kind: Report, body: bytes = b"", blobs: Sequence[memoryview] = ()) -> None:
        # A step's own threads may print too, and only the main thread can be interrupted.
        with shield if threading.current_thread() is threading.main_thread() else nullcontext(), self._sending:
            self._channel.send(kind, body, blobs)

    def _on_tick(self) -> None:
        if self._failing_ticks is not None:
            self._failing_ticks += 1
            if self._failing_ticks == 1:
                self._send(Report.FAILING)
            elif self._failing_ticks > _TICKS_OF_GRACE:  # The client may be deep in a long step of its own.
                os.kill(os.getppid(), ABORT_SIGNAL)
