"""Clusters that stay up from one test to the next, and the verdict on a test that has run in one."""

import os
import time
import warnings
from collections.abc import Callable, Set
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import final

import pytest

from shoal.testing.clusters import environment_of, local_cluster, tasks_of
from shoal.testing.combination import Combination, combinations_of
from shoal.testing.names import look_up
from shoal.testing.nursery import nursery
from shoal.testing.outcomes import GRACE, Outcome
from shoal.testing.pool_task import News, Order, identify, serve
from shoal.testing.processes import TaskProcess, abort_with_stacks

_TIME_TO_START = 120.0
_TIME_TO_CHECK = 30.0


@final
class Pools:
    """One for each combination. A pool is reused only while its tasks are known to be in step."""

    def __init__(self) -> None:
        self._pools: dict[object, _Pool] = {}

    def run(self, test: pytest.Function, combination: Combination) -> None:
        """Runs the test in the combination's tasks, and fails or skips it as they do."""
        __tracebackhide__ = True
        for key, other in list(self._pools.items()):
            if key != combination.key and other.holds and other.holds == combination.holds:
                self._stop(key)
        check, pool = Order("check", identify(test)), self._checked(combination.key)
        is_new, pool = pool is None, pool or _Pool(test, combination)
        try:
            if is_new:
                pool.ask(check, max(combination.timeout, _TIME_TO_START)).conclude()
            answers = pool.ask(Order("run", identify(test), Path(str(test.funcargs["tmp_path"]))), combination.timeout)
            if answers.are_alike():
                pool.tell(check)  # It is answered while pytest moves on to the next test.
                self._pools[combination.key] = pool
            answers.conclude()
        finally:
            if combination.key not in self._pools:
                pool.close()

    def close(self, sparing: Set[object] = frozenset()) -> None:
        for key in self._pools.keys() - sparing:
            self._stop(key)

    def _stop(self, key: object) -> None:
        if (pool := self._checked(key)) is not None:
            try:
                if (answers := pool.ask(Order("stop"), _TIME_TO_START)).failures:
                    warnings.warn(f"A pool's fixtures were not torn down. {answers.report()}", stacklevel=1)
            finally:
                pool.close()

    def _checked(self, key: object) -> "_Pool | None":
        """Takes out the pool, unless it has failed the check after its last test or has lost a task since."""
        if (pool := self._pools.pop(key, None)) is None:
            return None
        if pool.answers(_TIME_TO_CHECK).have_passed() and not any(process.poll() for process in pool.processes):
            return pool
        pool.close()
        return None


@final
class _Pool:
    def __init__(self, test: pytest.Function, combination: Combination) -> None:
        layout = combination.cluster() if callable(combination.cluster) else combination.cluster
        tasks = {task.name: task for task in tasks_of(local_cluster(layout or {}))}
        clients = [look_up(name.replace(":", " "), tasks, "task") for name in combination.runs_on] or tasks.values()
        invocation = test.config.invocation_params
        files = {
            os.path.relpath(item.path, invocation.dir): None
            for item in test.session.items
            if any(one.key == combination.key for one in combinations_of(item))
        }
        self.holds = combination.holds
        self.clients: list[TaskProcess] = []
        self.processes: list[TaskProcess] = []
        for task in tasks.values():
            environment = {**combination.env, **environment_of(task)}
            if task in clients:
                program = partial(serve, list(invocation.args), invocation.dir, list(files), nursery().new_folder())
                self.clients.append(TaskProcess(task.name, program, environment))
                self.processes.append(self.clients[-1])
            elif combination.serve is not None:
                self.processes.append(TaskProcess(task.name, partial(_call, combination.serve), environment))
        self._shown = dict.fromkeys(self.processes, 0)

    def ask(self, order: Order, timeout: float) -> "_Answers":
        self.tell(order)
        return self.answers(timeout)

    def tell(self, order: Order) -> None:
        for client in self.clients:
            with suppress(ConnectionError):  # Its death is reported with the answers.
                client.connection.send(order)

    def answers(self, timeout: float) -> "_Answers":
        """Waits until every client has done what it was told, or one has failed, or the time is up."""
        answers = _Answers(self.clients)
        try:
            is_in_time = self._listen(answers, time.monotonic() + timeout)
        except BaseException:  # Ctrl-C, or another plugin's timeout.
            abort_with_stacks(self.processes)
            answers.outputs = self._new_outputs()
            answers.show_outputs()
            raise
        if not is_in_time:
            late = " and ".join(client.name for client in answers.busy)
            answers.failures.append((late, News("failed", f"Timeout: not finished within {timeout:g} s")))
            abort_with_stacks(self.processes)
        answers.outputs = self._new_outputs()
        return answers

    def close(self) -> None:
        for process in self.processes:
            process.close()

    def _listen(self, answers: "_Answers", deadline: float) -> bool:
        watched, first_sign = list(self.processes), None
        while answers.busy:
            if first_sign is None and (answers.failures or answers.skips):
                first_sign = time.monotonic()
            limit = deadline
            if first_sign is not None and (answers.failures or not answers.were_cut):
                limit = min(deadline, first_sign + GRACE)
            sources = [client.connection.fileno() for client in answers.busy] + [one.fileno() for one in watched]
            if not (ready := wait(sources, max(0, limit - time.monotonic()))):
                if answers.failures or limit == deadline:
                    return bool(answers.failures)
                # The others may yet fail, or may be waiting for a task that has skipped. Its death tells them.
                answers.were_cut = True
                for process in [process for process in watched if process.name in dict(answers.skips)]:
                    process.destroy()
                    watched.remove(process)
                    answers.busy.pop(process, None)
                continue
            for process in list(watched):
                if process in answers.busy and process.connection.fileno() in ready:
                    try:
                        answers.add(process, process.connection.recv())
                        continue
                    except (EOFError, ConnectionError):
                        process.poll(None)
                if process.poll():
                    watched.remove(process)
                    answers.add_death(process)
        return True

    def _new_outputs(self) -> dict[str, str]:
        outputs = {}
        for process, shown in self._shown.items():
            if (size := process.output_size()) > shown:
                outputs[process.name], self._shown[process] = process.output(shown), size
        return outputs


@final
class _Answers:
    """What the tasks have said to one order."""

    def __init__(self, clients: list[TaskProcess]) -> None:
        self.busy = dict.fromkeys(clients)
        self.failures: list[tuple[str, News]] = []
        self.skips: list[tuple[str, News]] = []
        self.outputs: dict[str, str] = {}
        self.were_cut = False
        """Tasks that skipped have been killed, so it is no failure if another finds them lost."""
        self._clients = len(clients)
        self._warnings: dict[News, None] = {}

    def add(self, process: TaskProcess, news: News) -> None:
        if news.kind == "done":
            del self.busy[process]
        elif news.kind == "warned":
            self._warnings[news] = None
        elif news.kind in ("skipped", "xfailed"):
            self.skips.append((process.name, news))
        elif not (news.kind == "lost" and self.were_cut):
            self.failures.append((process.name, news))

    def add_death(self, process: TaskProcess) -> None:
        self.busy.pop(process, None)
        self.failures.append((process.name, News("failed", f"Crash: {Outcome(process.name, process.status, '')}")))

    def have_passed(self) -> bool:
        return not (self.failures or self.skips)

    def are_alike(self) -> bool:
        """Whether all have passed, or all have skipped."""
        return not (self.failures or self.were_cut) and len(self.skips) in (0, self._clients)

    def conclude(self) -> None:
        """Ends the test in this process as it ended in the tasks."""
        __tracebackhide__ = True
        if self.failures:
            pytest.fail(self.report(), pytrace=False)
        self.show_outputs()
        for warning in self._warnings:
            warnings.warn_explicit(warning.summary, *warning.details)
        for _, news in self.skips:
            (pytest.skip if news.kind == "skipped" else pytest.xfail)(news.summary)

    def report(self) -> str:
        """The cause, and then each failure's traceback and each task's output."""
        failures = sorted(self.failures, key=lambda failure: failure[1].kind == "lost")
        parts = [f"{task}: {news.summary}" for task, news in failures]
        parts += [f"{client.name} was still running, and has been ended." for client in self.busy]
        parts += [f"\n--- Traceback of {task} ---\n{news.details}" for task, news in failures if news.details]
        return "\n".join([*parts, *self._titled_outputs()])

    def show_outputs(self) -> None:
        for output in self._titled_outputs():
            print(output)

    def _titled_outputs(self) -> list[str]:
        return [f"\n--- Output of {task} ---\n{text.rstrip()}" for task, text in self.outputs.items()]


def _call(function: Callable[[], object], connection: Connection) -> None:
    function()
