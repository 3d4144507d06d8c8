"""Waiting for another process: spin briefly, then sleep, and keep checking that it is still there."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import TypeVar

import psutil

from shoal.errors import UnavailableError

T = TypeVar("T")

TICK = 0.05
_TIME_TO_NAME_A_LOSS = 3.0
_SPIN = 0.002


def usable_cores() -> int:
    """The physical cores that this process may run on, but no more than it is allowed threads."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return min(allowed or 1, psutil.cpu_count(logical=False) or allowed or 1)


class _Stopwatch(threading.local):
    """Adds up the time that each thread spends in its blocks."""

    seconds = _began = 0.0

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._began


waits = _Stopwatch()
"""How long the calling thread has waited for other processes."""


@dataclass
class Patience:
    """How one replica waits for the others."""

    spin: float
    on_tick: Callable[[], None]
    """Called between sleeps. It raises if what is awaited will never come."""
    waited = 0.0
    """For `on_tick`: about how many seconds the present wait has lasted."""

    @classmethod
    def unless(cls, is_crowded: bool, on_tick: Callable[[], None]) -> "Patience":
        """Spinning only helps when it takes no core from the replica that is awaited."""
        return cls(0.0 if is_crowded else _SPIN, on_tick)

    def wait(self, attempt: Callable[[], object], attempt_for_a_tick: Callable[[], object]) -> None:
        """Returns once either kind of attempt has succeeded."""
        if attempt():
            return
        with waits:
            give_up_spinning = time.perf_counter() + self.spin
            while time.perf_counter() < give_up_spinning:
                if attempt():
                    return
        self.block(attempt_for_a_tick)

    def block(self, attempt_for_a_tick: Callable[[], object]) -> None:
        """Returns once the attempt has succeeded, without spinning."""
        began = time.monotonic()
        with waits:
            while not attempt_for_a_tick():
                self.waited = time.monotonic() - began
                self.on_tick()

    def explain(self, broken: Exception) -> UnavailableError:
        """For a connection that has broken. That shows a moment before `on_tick` can raise, and say who is lost."""
        for _ in range(round(_TIME_TO_NAME_A_LOSS / TICK)):
            time.sleep(TICK)
            self.on_tick()
        return UnavailableError(f"The connection between the replicas has failed: {broken}")

    def during(self, blocking: Callable[[], T]) -> T:
        """The result of a call that cannot be interrupted. If `on_tick` raises, the call is left to itself."""
        future: Future[T] = Future()

        def call() -> None:
            try:
                future.set_result(blocking())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        self.block(lambda: wait([future], TICK).done)
        return future.result()
