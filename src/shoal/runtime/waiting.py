"""Waiting for another process: spin briefly, then sleep, and keep checking that it is still there."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

TICK = 0.05
_SPIN = 0.002


def usable_cores() -> int:
    """The physical cores that this process may run on, but no more than it is allowed threads."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return min(allowed or 1, psutil.cpu_count(logical=False) or allowed or 1)


@dataclass
class Patience:
    """How one replica waits for the others."""

    spin: float
    on_tick: Callable[[], None]
    """Called between sleeps. It raises if what is awaited will never come."""

    @classmethod
    def among(cls, replicas: int, on_tick: Callable[[], None]) -> "Patience":
        """Spinning only helps when it takes no core from the replica that is awaited."""
        return cls(_SPIN if replicas <= usable_cores() else 0.0, on_tick)

    def wait(self, attempt: Callable[[], object], attempt_for_a_tick: Callable[[], object]) -> None:
        """Returns once either kind of attempt has succeeded."""
        give_up_spinning = time.perf_counter() + self.spin
        while not attempt():
            if time.perf_counter() > give_up_spinning:
                while not attempt_for_a_tick():
                    self.on_tick()
                return
