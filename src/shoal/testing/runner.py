"""A cluster of real processes, for a test that kills, freezes and restarts them."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from signal import SIGKILL
from typing import Any, Self, final

from shoal.cluster.spec import job_name
from shoal.testing.clusters import Layout, environment_of, local_cluster, tasks_of
from shoal.testing.names import look_up
from shoal.testing.outcomes import GRACE, Outcome, first_cause, with_outputs
from shoal.testing.processes import abort_with_stacks
from shoal.testing.runs import Run

Function = Callable[..., Any]


@final
class MultiProcessRunner:
    """Calls a function in a process for each task of a cluster, which it describes in `TF_CONFIG`.

    Entering a `with` block on it starts the tasks. Leaving the block kills those that still run, and raises any
    failure that the test has not seen. Tasks have names such as `worker 1`, which may be written `worker:1`.

    Args:
        fn: What every task calls, or a function for each job.
        cluster: For each job, its number of tasks or their addresses, such as `{"chief": 1, "worker": 2}`.
        args: For `fn`. Each task gets a copy.
        kwargs: Likewise.
        env: Further environment variables.
        absent: Tasks that entering the block does not start.
        timeout: Seconds for which any one method waits. Then it ends the tasks, and raises `TimeoutError` with the
            stacks of all their processes.
    """

    def __init__(
        self,
        fn: Function | Mapping[str, Function],
        cluster: Layout,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        env: Mapping[str, object] | None = None,
        absent: Iterable[str] | str = (),
        timeout: float = 120.0,
    ) -> None:
        self.cluster = local_cluster(cluster)
        """The `ClusterSpec`. A restarted task keeps its address."""
        self._places = {task.name: task for task in tasks_of(self.cluster)}
        self.tasks = tuple(self._places)
        """The name of every task."""
        jobs = self.cluster.jobs
        by_job = {job_name(job): fn[job] for job in fn} if isinstance(fn, Mapping) else dict.fromkeys(jobs, fn)
        if missing := [job for job in jobs if not callable(by_job.get(job))]:
            raise TypeError(f"fn has no function for {missing[0]!r}. Pass one function, or a dict with one a job.")
        self._calls = {job: partial(by_job[job], *args, **kwargs or {}) for job in jobs}
        self._environment = {name: str(value) for name, value in (env or {}).items()}
        self._absent = self._named([absent] if isinstance(absent, str) else absent)
        self.timeout = timeout
        self._runs: dict[str, Run] = {}

    def __enter__(self) -> Self:
        try:
            for task in self.tasks:
                if task not in self._absent:
                    self.start(task)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._raise_unseen_failure()
            elif not any(note.startswith("--- ") for note in getattr(error, "__notes__", ())):
                with_outputs(error, self._outcomes())
        finally:
            self.close()

    def run(self) -> dict[str, Any]:
        """Starts the tasks, and returns what `join` does."""
        with self:
            return self.join()

    def start(self, *tasks: str, env: Mapping[str, object] | None = None) -> None:
        """Starts these tasks, or all, with further environment variables. None of them may be running."""
        names = self._named(tasks) or self.tasks
        if running := [name for name in names if name in self._runs and not self._runs[name].process.poll()]:
            raise RuntimeError(f"{running[0]} is running already. Call restart to replace it.")
        further = {name: str(value) for name, value in (env or {}).items()}
        for name in names:
            if name in self._runs:
                self._runs.pop(name).close()
            task = self._places[name]
            environment = {**environment_of(task), **self._environment, **further}
            self._runs[name] = Run(name, self._calls[str(task.type)], environment)

    def restart(self, *tasks: str, env: Mapping[str, object] | None = None) -> None:
        """Kills these tasks, or all, if they still run, and starts them again. Their old outcomes are dropped."""
        for name in self._named(tasks) or self.tasks:
            if name in self._runs:
                self._runs.pop(name).close()
        self.start(*tasks, env=env)

    def wait_for(self, point: str, *tasks: str) -> None:
        """Lets the cluster run until these tasks, or all, have called `point` with this name, and holds them there."""
        runs = self._started(tasks)
        for run in runs:
            if point not in run.points.held.values():
                run.points.release()

        def missing() -> list[Run]:
            return [run for run in runs if point not in run.points.held.values()]

        self._advance(
            lambda: not missing() or any(run.has_ended for run in missing()) or bool(self._unexplained()),
            lambda: f"{_names(missing())} did not reach the point {point!r}",
            dict.fromkeys(runs, point),
        )
        if missing():
            self._raise_unseen_failure()
            run = next(run for run in missing() if run.has_ended)
            passed = ", ".join(map(repr, run.points.passed[-10:])) or "none"
            message = f"{run.process.name} ended without reaching the point {point!r}. Its last points: {passed}."
            raise with_outputs(AssertionError(message), self._outcomes())

    def kill(self, task: str, *, at: str | None = None, signal: int = SIGKILL) -> None:
        """Sends a signal to a task, now or at a point.

        After SIGKILL it returns once the task has ended. After any other signal, the task goes on from its point.
        """
        run = self._catch(task, at)
        run.process.send_signal(signal)
        run.signals.add(signal)
        if signal == SIGKILL:
            run.process.poll(None)
        run.points.release()

    def freeze(self, task: str, *, at: str | None = None) -> None:
        """Stops a task and every process that it has started, now or at a point. Its connections stay open."""
        self._catch(task, at).process.freeze()

    def resume(self, *tasks: str) -> None:
        """Lets these tasks, or all, go on after `freeze` or `wait_for`."""
        for run in self._started(tasks):
            run.process.thaw()
            run.points.release()

    def wait(self, *tasks: str) -> dict[str, Outcome]:
        """Lets these tasks, or all, run to their end, and says how each ended. A failure is not raised."""
        runs = self._finish(tasks, stops_at_failure=False)
        for run in runs:
            run.is_seen = True
        return {run.process.name: run.outcome() for run in runs}

    def join(self, *tasks: str) -> dict[str, Any]:
        """Lets these tasks, or all, run to their end, and returns what each function returned.

        As soon as any task fails, its exception is raised here, with its traceback and every task's output. A crash
        or an exit status is a `ChildProcessError`. A task that the test killed has no result, and is no failure.
        """
        runs = self._finish(tasks, stops_at_failure=True)
        for run in runs:
            run.is_seen = False
        self._raise_unseen_failure()
        return {run.process.name: run.outcome().value for run in runs if not run.was_killed}

    def output(self, task: str) -> str:
        """What a task has written to stdout and stderr since it was last started."""
        return self._started([task])[0].process.output()

    def pid(self, task: str) -> int:
        """The id of a task's process."""
        return self._started([task])[0].process.pid

    def close(self) -> None:
        """Kills the tasks, and whatever they have started."""
        while self._runs:
            self._runs.popitem()[1].close()

    def _named(self, tasks: Iterable[str]) -> list[str]:
        names = {name: name for name in self.tasks}
        return list(dict.fromkeys(look_up(str(task).replace(":", " "), names, "task") for task in tasks))

    def _started(self, tasks: Sequence[str]) -> list[Run]:
        names = self._named(tasks) or [name for name in self.tasks if name in self._runs] or self.tasks
        if missing := [name for name in names if name not in self._runs]:
            raise RuntimeError(f"{missing[0]} has not been started. Enter a `with` block on the runner, or call start.")
        return [self._runs[name] for name in names]

    def _catch(self, task: str, point: str | None) -> Run:
        if point is not None:
            self.wait_for(point, task)
        return self._started([task])[0]

    def _finish(self, tasks: Sequence[str], stops_at_failure: bool) -> list[Run]:
        runs = self._started(tasks)
        for run in runs:
            run.points.release()

        def running() -> list[Run]:
            return [run for run in runs if not run.has_ended]

        self._advance(
            lambda: not running() or (stops_at_failure and bool(self._unexplained())),
            lambda: f"{_names(running())} did not end",
        )
        return runs

    def _advance(
        self, is_done: Callable[[], bool], lack: Callable[[], str], wanted: Mapping[Run, str] | None = None
    ) -> None:
        if not self._serve(is_done, self.timeout, wanted or {}):
            error, before = TimeoutError(f"{lack()} within {self.timeout:g} s."), self._outcomes()
            abort_with_stacks([run.process for run in self._runs.values()])
            for run in self._runs.values():
                run.is_seen = True
            raise with_outputs(error, [replace(outcome, output=self.output(outcome.task)) for outcome in before])

    def _serve(self, is_done: Callable[[], bool], seconds: float, wanted: Mapping[Run, str]) -> bool:
        """Answers the tasks at their points, until `is_done()` or for so many seconds."""
        deadline = time.monotonic() + seconds
        while True:
            for run in self._runs.values():
                run.refresh()
            if is_done():
                return True
            if (left := deadline - time.monotonic()) <= 0:
                return False
            ready = wait([source for run in self._runs.values() for source in run.sources()], left)
            for run in self._runs.values():
                if run.points.fileno() in ready:
                    run.points.meet(wanted.get(run))

    def _unexplained(self) -> list[Run]:
        """The failures that the test has neither caused nor looked at, in the order in which they came to light."""
        runs = [run for run in self._runs.values() if run.has_failed and not (run.is_seen or run.was_killed)]
        return sorted(runs, key=lambda run: run.over_since)

    def _raise_unseen_failure(self) -> None:
        for run in self._runs.values():
            run.refresh()
        if self._unexplained():
            self._serve(lambda: all(run.has_ended for run in self._runs.values()), GRACE, {})
            runs = self._unexplained()
            for run in self._runs.values():
                run.is_seen = True
            cause = first_cause(run.outcome() for run in runs)
            # A task's KeyboardInterrupt must not stop the tests.
            error = cause.error if isinstance(cause.error, Exception) else ChildProcessError(f"{cause}.")
            raise with_outputs(error, self._outcomes())

    def _outcomes(self) -> list[Outcome]:
        return [self._runs[name].outcome() for name in self.tasks if name in self._runs]


def _names(runs: Iterable[Run]) -> str:
    return " and ".join(run.process.name for run in runs)
