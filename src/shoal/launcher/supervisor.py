"""Runs a job: starts its tasks, passes signals on, restarts after a failure, and says how it ended."""

import math
import os
import queue
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import final

from shoal.cluster.task import Task
from shoal.cluster.tf_config import write_tf_config
from shoal.launcher.endings import PREEMPTED, Ending, cause_among
from shoal.launcher.job import Job
from shoal.launcher.output import TaskOutput, announce, write
from shoal.launcher.slots import STDERR, Slot, local_slots

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_SECONDS_TO_END_UNASKED = 3
_SECONDS_BEFORE_KILLING = 10
_TICK = 0.1

Slots = Callable[[int], AbstractContextManager[Sequence[Slot]]]


def launch(job: Job, slots: Slots = local_slots) -> int:
    """Runs the job to its end, from the main thread, and returns the status with which to exit."""
    # With one hash seed, every task goes through a set of strings in the same order, after a pre-emption too.
    variables = {"SHOAL_KEY": secrets.token_hex(32), "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or "0"}
    variables |= {name: value for name, value in os.environ.items() if name.startswith("SHOAL_") and value}
    restarts = 0
    while True:
        with slots(job.size) as reserved:
            attempt = _Attempt(job, reserved, variables, restarts)
            cause = attempt.run()
        if cause is None:
            return 0
        if cause.was_interrupted(attempt.signals):
            announce(f"The job was interrupted: {cause}.")
            return cause.exit_status
        announce(f"The first failure: {cause}." + (" Its last errors:" if cause.last_errors else ""))
        write(STDERR, cause.last_errors)
        if not attempt.may_restart:
            return cause.exit_status
        restarts = attempt.restarts + 1
        announce(f"Restarting every task (restart {restarts} of {job.max_restarts}).")


@final
class _Attempt:
    """One cluster, from its start until its last process has gone."""

    def __init__(self, job: Job, slots: Sequence[Slot], variables: dict[str, str], restarts: int) -> None:
        self._job, self._variables, self.restarts = job, variables, restarts
        self._tasks = job.tasks([slot.address() for slot in slots])
        self._slots = {task.name: slot for task, slot in zip(self._tasks, slots, strict=True)}
        self._running: dict[str, Task] = {}
        self._events: queue.SimpleQueue[Ending | int] = queue.SimpleQueue()
        self._failures: list[Ending] = []
        self._stop_at: dict[str, float] = {}
        self._stopped: set[str] = set()
        self.signals: list[int] = []

    @property
    def may_restart(self) -> bool:
        is_interrupted = self.signals or any(ending.status == PREEMPTED for ending in self._failures)
        return self.restarts < self._job.max_restarts and not is_interrupted

    def run(self) -> Ending | None:
        """Returns the ending that kept the job from succeeding, if one did."""
        with _queueing_signals(self._events):
            for task in self._tasks:
                self._start(task)
            while self._running or not self._events.empty():
                with suppress(queue.Empty):
                    event = self._events.get(timeout=_TICK)
                    if isinstance(event, Ending):
                        self._on_ending(event)
                    else:
                        self._on_signal(event)
                self._stop_those_overdue()
        return cause_among(self._failures, self.signals)

    def _start(self, task: Task) -> None:
        slot = self._slots[task.name]
        variables = {**self._variables, "TF_CONFIG": write_tf_config(task), "SHOAL_RESTART_COUNT": str(self.restarts)}
        slot.start(self._job.arguments, variables, os.getcwd())
        self._running[task.name] = task
        threading.Thread(target=self._follow, args=(task, slot), name=f"shoal {task.name}", daemon=True).start()

    def _follow(self, task: Task, slot: Slot) -> None:
        shown, status = TaskOutput(task.name), None
        while status is None:
            output, status = slot.report()
            for stream, data in output.items():
                shown.add(stream, data)
        shown.finish()
        self._events.put(Ending(task, status, b"".join(shown.last_errors)))

    def _on_signal(self, number: int) -> None:
        """A pre-empted chief needs its servers and their workers until it has saved, so they are stopped later."""
        is_urgent = number == signal.SIGINT and number in self.signals
        self.signals.append(number)
        for name, task in self._running.items():
            if number == signal.SIGINT or self._job.drives(task) or task.type == "evaluator":
                self._slots[name].send_signal(signal.SIGKILL if is_urgent else number)
        if is_urgent:
            self.signals.append(signal.SIGKILL)

    def _on_ending(self, ending: Ending) -> None:
        task, job = ending.task, self._job
        del self._running[task.name]
        if ending.status and task.name not in self._stopped:
            self._on_failure(ending)
        if not any(map(job.drives, self._running.values())):
            has_trained = all(failure.task.type == "evaluator" for failure in self._failures)
            self._wind_up(spare_evaluator=has_trained)

    def _on_failure(self, ending: Ending) -> None:
        task, job = ending.task, self._job
        is_evaluator = task.type == "evaluator"
        if ending.status == PREEMPTED and job.drives(task):
            self._failures.append(ending)  # The others may be saving, for as long as that takes.
        elif job.can_spare(task) and self.may_restart and task.name not in self._stop_at:
            self.restarts += 1
            announce(f"{ending}. Restarting it (restart {self.restarts} of {job.max_restarts}).")
            self._start(task)
        elif is_evaluator or (job.can_spare(task) and self._has_other_workers()):
            announce(f"{ending}. The job goes on without it.")
            if is_evaluator:
                self._failures.append(ending)
        else:
            self._failures.append(ending)
            self._wind_up(spare_evaluator=False)

    def _has_other_workers(self) -> bool:
        return any(task.type == "worker" and not task.is_chief for task in self._running.values())

    def _wind_up(self, *, spare_evaluator: bool) -> None:
        """Tasks first get a moment to end by themselves, since one of them may hold the real error."""
        for name, task in self._running.items():
            if not (spare_evaluator and task.type == "evaluator"):
                self._stop_at.setdefault(name, time.monotonic() + _SECONDS_TO_END_UNASKED)

    def _stop_those_overdue(self) -> None:
        for name in self._running:
            if time.monotonic() > self._stop_at.get(name, math.inf):
                self._slots[name].send_signal(signal.SIGKILL if name in self._stopped else signal.SIGTERM)
                self._stopped.add(name)
                self._stop_at[name] = time.monotonic() + _SECONDS_BEFORE_KILLING


@contextmanager
def _queueing_signals(events: "queue.SimpleQueue[Ending | int]") -> Iterator[None]:
    """A signal that is being ignored, as under nohup, stays so."""
    numbers = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, _: events.put(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
