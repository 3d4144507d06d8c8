"""How a task ended, and which of a job's failures caused the others."""

import re
import signal
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import final

from shoal.cluster.task import Task
from shoal.errors import UnavailableError

PREEMPTED = 128 + signal.SIGTERM

# Every uncaught exception is status 1, so only the traceback tells a task that failed from one that noticed.
_LOST_A_PEER = re.compile(rf"\] {UnavailableError.__module__}\.{UnavailableError.__name__}\b".encode())


@final
@dataclass(frozen=True)
class Ending:
    """`status` is negative for death by a signal, as in `subprocess`."""

    task: Task
    status: int
    last_errors: bytes

    @property
    def exit_status(self) -> int:
        """The status as a shell gives it."""
        return 128 - self.status if self.status < 0 else self.status

    @property
    def lost_a_peer(self) -> bool:
        return self.status == 1 and _LOST_A_PEER.search(self.last_errors) is not None

    def was_interrupted(self, signals: Collection[int]) -> bool:
        """Whether it was pre-empted, or ended by one of the signals that the launcher passed on."""
        return self.status == PREEMPTED or self.exit_status - 128 in signals

    def __str__(self) -> str:
        if self.status >= 0:
            return f"{self.task.name} exited with status {self.status}"
        names = {int(number): number.name for number in signal.Signals}
        return f"{self.task.name} was killed by {names.get(-self.status, f'signal {-self.status}')}"


def cause_among(failures: Sequence[Ending], signals: Collection[int]) -> Ending | None:
    """By rank: a task's own failure, a pre-emption, a signal, the loss of a peer, the evaluator's failure."""

    def remoteness(ending: Ending) -> int:
        if ending.task.type == "evaluator":
            return 4
        return 3 if ending.lost_a_peer else 1 if ending.status == PREEMPTED else 2 * ending.was_interrupted(signals)

    return min(failures, key=remoteness, default=None)
