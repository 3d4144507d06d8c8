"""The functions that have been scheduled and have not ended. The script's threads and the dispatcher's meet here."""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, final

from shoal.parameter_server.journal import Snapshot
from shoal.parameter_server.schedulers import Tally
from shoal.parameter_server.servers import Job
from shoal.runtime.mirror.bindings import ClientOnly
from shoal.runtime.output import Backlog

MOST_CALLS, MOST_BYTES = 1024, 256 << 20
"""With this much unfinished, `schedule` waits."""
_ROOM_WORTH_WAKING_FOR = 16


@final
class RemoteValue(ClientOnly):
    """The result of a scheduled function, which may not have run yet."""

    _not_in_a_step = "A RemoteValue cannot be used in a scheduled function. Pass what its fetch() returns."

    def __init__(self, calls: "Calls") -> None:
        self._calls, self._has_ended = calls, False
        self._result: Any = None
        self._error: BaseException | None = None

    def fetch(self) -> Any:
        """Waits for the function, and returns its result or raises its exception.

        Raises:
            concurrent.futures.CancelledError: It was not run, because another function had failed.
        """
        self._calls.wait(lambda: self._has_ended)
        if self._error is not None:
            self._calls.note_as_raised(self._error)
            raise self._error
        return self._result


@final
class Call:
    """One scheduled function, through all attempts at it."""

    def __init__(self, serial: int, generation: int, snapshot: Snapshot, value: RemoteValue) -> None:
        self.serial, self.generation, self.snapshot, self.value = serial, generation, snapshot, value
        self.committed = Counter[str]()
        self.workers_lost = 0
        self.overlaps = 0
        """How many other calls have run beside its present attempt."""


@final
class Calls:
    """The first error cancels what is queued, and begins a new *generation*. The script is told of it once."""

    def __init__(self, job: Job) -> None:
        self.queue: deque[Call] = deque()
        self.generation = 0
        self.lock = threading.Condition()
        self.doorbell, self._ring = os.pipe()
        self.workers = 0
        """How many are known, whether or not they are up."""
        os.set_blocking(self._ring, False)
        self._job, self._added, self._unfinished, self._bytes = job, 0, 0, 0
        self._error: BaseException | None = None
        self._awaited: list[Callable[[], object]] = []
        self._output, self.tally = Backlog(), Tally()

    # For the script

    def add(self, serial: int, generation: int, snapshot: Snapshot) -> RemoteValue:
        call = Call(serial, generation, snapshot, RemoteValue(self))
        with self.lock:
            self._added, self._unfinished = self._added + 1, self._unfinished + 1
            self._bytes += len(snapshot.payload)
            self.requeue(call, self.queue.append)
            if len(self.queue) <= self.workers + 1:  # With more, no worker had room.
                self.ring()
        return call.value

    def wait_for_room(self) -> int:
        """Raises an error that the script has not been told of. Returns the generation."""
        if self._unfinished >= MOST_CALLS or self._bytes >= MOST_BYTES:
            self.wait(lambda: self._unfinished <= MOST_CALLS - _ROOM_WORTH_WAKING_FOR and self._bytes < MOST_BYTES)
        with self.lock:
            self.raise_error()
            return self.generation

    def wait(self, condition: Callable[[], object]) -> None:
        with self.lock:
            self._awaited.append(condition)
            try:
                self.lock.wait_for(condition)
            finally:
                self._awaited.remove(condition)
            if not self._unfinished:
                self.tally.settle()
            self._output.show()

    def drain(self) -> None:
        self.wait(lambda: not self._unfinished)

    def quiet_since(self) -> object:
        with self.lock:
            return None if self._unfinished else (self._added, *self._job.tokens)

    def raise_error(self) -> None:
        """If there has been an error, waits for the functions that are still running, and raises it."""
        if (error := self._error) is not None:
            self.drain()
            self.note_as_raised(error)
            raise error

    def note_as_raised(self, error: BaseException) -> None:
        with self.lock:
            self._error = None if self._error is error else self._error

    def ring(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._ring, b"!")

    def close(self) -> None:
        os.close(self.doorbell)
        os.close(self._ring)

    # For the dispatcher

    def requeue(self, call: Call, put: Callable[[Call], None]) -> None:
        with self.lock:
            put(call) if call.generation == self.generation else self.cancel(call)

    def succeed(self, call: Call, result: Any, scheduler_steps: list[int]) -> None:
        with self.lock:
            for scheduler, steps in zip(call.snapshot.schedulers, scheduler_steps, strict=True):
                self.tally.owed[scheduler] += steps
            self._end(call, result)

    def _end(self, call: Call, result: Any = None, error: BaseException | None = None) -> None:
        with self.lock:
            call.value._result, call.value._error, call.value._has_ended = result, error, True
            self._unfinished, self._bytes = self._unfinished - 1, self._bytes - len(call.snapshot.payload)
            if any(condition() for condition in self._awaited):  # Waking the script for nothing slows the workers.
                self.lock.notify_all()

    def fail(self, failed: list[Call], error: BaseException) -> None:
        with self.lock:
            if any(call.generation == self.generation for call in failed):
                self._error, self.generation = self._error or error, self.generation + 1
                while self.queue:
                    self.cancel(self.queue.popleft())
            for call in failed:
                call.snapshot.era.is_over = True  # A worker's copies may be in any state.
                self._end(call, error=error)

    def cancel(self, call: Call) -> None:
        error = CancelledError("The function was cancelled, because an earlier one had failed. Schedule it again.")
        error.__cause__ = self._error
        self._end(call, error=error)

    def show(self, record: bytes) -> None:
        with self.lock:
            self._output.add(record)
            self._output.show_text()
