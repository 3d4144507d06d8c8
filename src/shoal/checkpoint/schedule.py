"""When `maybe_save` saves."""

import math
import numbers
import time
from enum import Enum, auto
from typing import Any, final

from shoal.checkpoint.preemption import notice
from shoal.collectives.tasks import Tasks

_DEFAULT_SECONDS = 600.0
_POLL_SECONDS = 0.2
_LONGEST_STRIDE = 50


class Verdict(Enum):
    """What every task does at one call."""

    GO_ON = auto()
    SAVE = auto()
    SAVE_AND_EXIT = auto()


@final
class Schedule:
    """Steps are alike on every task. Clocks and signals are not, so tasks compare those, a few times a second."""

    def __init__(self, tasks: Tasks, every_steps: int | None, every_seconds: float | None) -> None:
        self._tasks = tasks
        self._every_steps = None if every_steps is None else whole_number("every_steps", every_steps, 1)
        if every_seconds is None:
            every_seconds = _DEFAULT_SECONDS if every_steps is None else math.inf
        elif not (isinstance(every_seconds, numbers.Real) and every_seconds >= 0):
            raise ValueError(f"every_seconds={every_seconds!r} is not a number of seconds. Write 600, for example.")
        self._every_seconds = every_seconds
        self._stride = self._calls_left = 1
        self._polled_at = time.monotonic()
        self.restart(0)

    def restart(self, step: int) -> None:
        """Counts from a step that has just been saved or restored."""
        self._step, self._saved_at = step, time.monotonic()

    def verdict(self, step: int) -> Verdict:
        """The same on every task."""
        is_due = self._every_steps is not None and step // self._every_steps != self._step // self._every_steps
        self._calls_left -= 1
        if self._calls_left and not is_due:
            return Verdict.GO_ON
        now = time.monotonic()
        mine = notice.pending is not None, now - self._saved_at >= self._every_seconds, self._next_stride(now)
        signalled, late, strides = zip(*self._tasks.exchange(f"checkpoint.maybe_save({step})", mine), strict=True)
        self._stride = self._calls_left = min(strides)
        self._polled_at = now
        return Verdict.SAVE_AND_EXIT if any(signalled) else Verdict.SAVE if is_due or late[0] else Verdict.GO_ON

    def _next_stride(self, now: float) -> int:
        if self._tasks.size == 1:
            return 1
        per_call = max(now - self._polled_at, 1e-9) / (self._stride - self._calls_left)
        return max(1, min(int(_POLL_SECONDS / per_call), 2 * self._stride, _LONGEST_STRIDE))


def whole_number(name: str, value: Any, least: int) -> int:
    """The value as an `int`. It may be a NumPy number, a tensor of one element, or a float such as 1e4."""
    number = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
    if isinstance(number, bool) or not isinstance(number, int | float) or number % 1 != 0 or number < least:
        raise ValueError(f"{name}={value!r} is not a whole number of at least {least}.")
    return int(number)
