"""The coordinator's side of a job, from finding its tasks to ending them."""

import itertools
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple, final

from shoal.cluster.spec import Address
from shoal.cluster.task import Task
from shoal.cluster.timeouts import heartbeat_timeout, startup_timeout
from shoal.data.datasets import InputContext
from shoal.errors import UnavailableError
from shoal.parameter_server.calls import Calls, RemoteValue
from shoal.parameter_server.dispatcher import Dispatcher
from shoal.parameter_server.home import Home
from shoal.parameter_server.journal import Journal
from shoal.parameter_server.layout import PartitionFunction, Planner
from shoal.parameter_server.servers import COORDINATOR, Job, Servers
from shoal.parameter_server.worker import Assignment
from shoal.remote import keys
from shoal.remote.link import Link
from shoal.remote.local import LocalTask
from shoal.remote.server import Worker, end_job
from shoal.runtime.interrupts import shield
from shoal.runtime.mirror import origins
from shoal.runtime.tuning import threads_per_replica

_log = logging.getLogger("shoal")


class Cast(NamedTuple):
    """The tasks that serve a coordinator."""

    servers: list[Address]
    workers: list[Worker]
    first_worker: int
    """The lowest index that one can have."""
    pipelines: int
    local_tasks: list[LocalTask]

    @staticmethod
    def on_this_machine(num_workers: int, num_ps: int) -> "Cast":
        keys.key_pairs()  # A bad key is better reported here than by each task.
        threads = threads_per_replica(num_workers)
        servers = [LocalTask(f"ps {index}", threads) for index in range(num_ps)]
        workers = [LocalTask(f"worker {index}", threads) for index in range(num_workers)]
        listed = [Worker(index, task.address) for index, task in enumerate(workers)]
        return Cast([task.address for task in servers], listed, 0, num_workers, servers + workers)

    @staticmethod
    def around(task: Task, num_workers: int | None) -> "Cast":
        cluster, first = task.cluster, int(task.type == "worker")
        servers = [Address.parse(cluster.task_address("ps", index)) for index in cluster.task_indices("ps")]
        if not servers:
            raise ValueError(
                f"{task.name} knows of no parameter server: its cluster is {cluster.as_dict()}. List the 'ps' tasks "
                "with their addresses. With Kubeflow's dynamic workers, leave out the chief, so that worker 0 leads."
            )
        indices = [index for index in cluster.task_indices("worker") if index >= first]
        workers = [Worker(index, Address.parse(cluster.task_address("worker", index))) for index in indices]
        return Cast(servers, workers, first, num_workers or len(workers) or 1, [])


@final
class Driver:
    """Schedules functions for one strategy."""

    def __init__(
        self,
        strategy: Any,
        cast: Cast,
        on_worker: Callable[..., Any],
        partitioner: PartitionFunction | None,
        max_staleness: int | None,
        shared_memory: bool,
    ) -> None:
        def assign(worker: Worker, session: int) -> Assignment:
            context = InputContext(cast.pipelines, (worker.index - cast.first_worker) % cast.pipelines, 1)
            return Assignment(job, session, f"worker {worker.index}", worker.index, context, on_worker)

        origins.note_running_scripts()
        self._cast, self._process, self._scheduling = cast, os.getpid(), threading.Lock()
        self._serials, job = itertools.count(1), Job(cast.servers, shared_memory)
        self._servers = Servers(job, COORDINATOR, startup_timeout())
        if not cast.local_tasks:
            self._servers.ask({server: [] for server in range(len(cast.servers))})
        self.calls = Calls(job)
        self.home = Home(strategy, self._servers, Planner(len(cast.servers), partitioner), self.calls)
        self._journal = Journal(self.home, self.calls.tally)
        self._dispatcher = Dispatcher(job, self.calls, cast.workers, cast.local_tasks, assign, max_staleness)

    def schedule(self, strategy: Any, fn: Callable[..., Any], args: Any, kwargs: Any) -> RemoteValue:
        with self._scheduling:
            serial, generation = next(self._serials), self.calls.wait_for_room()
            snapshot = self._journal.record(strategy, (serial, generation, strategy._seeds.next()), fn, args, kwargs)
            return self.calls.add(serial, generation, snapshot)

    def run(self, strategy: Any, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """See `Strategy.run`."""
        return shield.exposed(lambda: self.schedule(strategy, fn, args, kwargs).fetch(), (), {})

    def join(self) -> None:
        self.calls.drain()
        self.calls.raise_error()

    def leave(self, error: BaseException | None, *, will_resume: bool) -> None:
        """Ends the job. One that has failed leaves the tasks of a cluster waiting for a coordinator to resume it."""
        if os.getpid() != self._process:
            return
        try:
            if error is None:
                self.join()
        except BaseException as failure:
            error = failure
            raise
        finally:
            workers = self._dispatcher.stop()
            with suppress(UnavailableError):  # What a lost server had raises that again when it is read.
                self.home.bring_back()
            if error is None and not will_resume and not self._cast.local_tasks:
                servers = [(f"ps {index}", address) for index, address in enumerate(self._cast.servers)]
                _end_job([(f"worker {index}", address) for index, address in workers] + servers)

    def close(self) -> None:
        if os.getpid() == self._process:
            self._servers.job.losses |= dict.fromkeys(range(len(self._cast.servers)), "The strategy has been closed.")
            self._servers.close()
            for task in self._cast.local_tasks:
                task.stop()


def _end_job(tasks: list[tuple[str, Address]]) -> None:
    """A task that is still starting, or is being restarted, is given a while to come up and be told."""
    deadline = time.monotonic() + heartbeat_timeout()
    with ExitStack() as stack:
        for link in [stack.enter_context(closing(Link(name, address, end_job))) for name, address in tasks]:
            try:
                link.wait_until_open(max(1.0, deadline - time.monotonic()))
            except (UnavailableError, PermissionError):
                _log.warning("%s could not be told that the job has ended.", link.name)
