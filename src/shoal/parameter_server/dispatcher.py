"""The coordinator's thread that gives calls to workers, and takes them back from those that are lost."""

import itertools
import logging
import marshal
import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import final

import zmq

from shoal.cluster.timeouts import startup_timeout
from shoal.errors import UnavailableError
from shoal.parameter_server.calls import Call, Calls
from shoal.parameter_server.journal import Era, Order
from shoal.parameter_server.schedulers import Tally
from shoal.parameter_server.servers import COORDINATOR, Job, Servers
from shoal.parameter_server.shards import IN_FLIGHT
from shoal.parameter_server.worker import Assignment, Outcome, Session
from shoal.remote.link import Link
from shoal.remote.local import LocalTask
from shoal.remote.server import Worker
from shoal.remote.wire import Kind, Message
from shoal.runtime.waiting import TICK

MOST_WORKERS_LOST = 10
"""A function that has taken down this many workers is given up, as the likely cause."""

_ROLL_CALL_EVERY = 0.5
_PATIENCE_BEFORE_LOGGING = 20
_log = logging.getLogger("shoal")


@final
class _Connection:
    """One session of one worker."""

    def __init__(self, assignment: Assignment, worker: Worker) -> None:
        self.worker, self.session = worker, assignment.session
        self.link = Link(assignment.name, worker.address, partial(Session, assignment))
        self.calls: deque[Call] = deque()
        self._era: Era | None = None
        self._position = 0

    def send(self, call: Call, tally: Tally) -> None:
        era, position, payload, _, schedulers = call.snapshot
        self.calls.append(call)
        if era is not self._era or position < self._position:
            self.link.send(bytes([Order.RESET]) + marshal.dumps(None))
            self._era, self._position = era, 0
        for entry in era.entries[self._position : position]:
            self.link.wire.send_payload(Kind.DATA, entry)
        self._position = position
        if call.committed or schedulers:
            owed = [tally.owed[scheduler] for scheduler in schedulers]
            self.link.send(bytes([Order.RESUME]) + marshal.dumps((dict(call.committed), owed)))
        self.link.wire.send_payload(Kind.DATA, payload)


@final
class Dispatcher:
    """Only its own thread touches it, from when it is built until `stop`."""

    def __init__(
        self,
        job: Job,
        calls: Calls,
        listed: Sequence[Worker],
        local_tasks: Sequence[LocalTask],
        assign: Callable[[Worker, int], Assignment],
        max_staleness: int | None,
    ) -> None:
        self._job, self._calls, self._listed, self._local_tasks = job, calls, set(listed), local_tasks
        self._assign, self._max_staleness = assign, math.inf if max_staleness is None else max_staleness
        self._timeout, self._sessions = startup_timeout(), itertools.count(COORDINATOR + 1)
        self._servers, self._tokens = Servers(job, COORDINATOR, self._timeout), list(job.tokens)
        self._announced: set[Worker] = set()
        self._connections: dict[Worker, _Connection] = {}
        self._refusals: dict[Worker, Exception] = {}
        self._poller = zmq.Poller()
        self._poller.register(calls.doorbell, zmq.POLLIN)
        self._next_roll_call, self._stuck_since, self._has_logged = 0.0, math.inf, False
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="shoal dispatcher", daemon=True)
        self._thread.start()

    def stop(self) -> set[Worker]:
        """Ends the thread, which gives up whatever is unfinished. Returns the job's workers."""
        self._is_stopping = True
        self._calls.ring()
        self._thread.join()
        self._calls.close()
        return self._listed | self._announced

    def _run(self) -> None:
        next_tick = 0.0
        while not self._is_stopping:
            try:
                ready = dict(self._poller.poll(int(TICK * 1000)))
                if self._calls.doorbell in ready:
                    os.read(self._calls.doorbell, 4096)
                if is_tick := time.monotonic() > next_tick:
                    next_tick = time.monotonic() + TICK
                    self._watch_cluster()
                for connection in list(self._connections.values()):
                    if is_tick or connection.link.socket in ready:
                        self._listen_to(connection, is_tick)
                self._dispatch()
            except Exception as error:
                self._give_up(error)
        with suppress(UnavailableError):
            self._take_roll_call()
        self._give_up(RuntimeError("The strategy was closed before the function had ended."))
        self._servers.close()

    def _dispatch(self) -> None:
        queue = self._calls.queue
        connections = [connection for connection in self._connections.values() if connection.link.is_open]
        while queue and connections:
            connection = min(connections, key=lambda connection: len(connection.calls))
            # A second call saves the worker a wait, but the last few are better left to whoever is free first.
            is_plenty = len(queue) >= self._calls.workers and self._max_staleness == math.inf
            if len(connection.calls) >= (IN_FLIGHT if is_plenty else 1) or not self._admit(queue[0], connections):
                return
            connection.send(queue.popleft(), self._calls.tally)

    def _admit(self, call: Call, connections: list[_Connection]) -> bool:
        """Whether the call can start with no call, itself included, running beside more than `max_staleness`."""
        if self._max_staleness < math.inf:
            running = [other for connection in connections for other in connection.calls]
            if any(other.overlaps >= self._max_staleness for other in running) or len(running) > self._max_staleness:
                return False
            call.overlaps = len(running)
            for other in running:
                other.overlaps += 1
        return True

    def _listen_to(self, connection: _Connection, checks: bool) -> None:
        try:
            while (reply := connection.link.poll()) is not None:
                self._take(connection, reply)
            if checks:
                connection.link.check()
        except Exception as error:
            self._lose(connection, error)

    def _take(self, connection: _Connection, reply: Message) -> None:
        outcome, call = reply.body[0], connection.calls[0]
        if outcome == Outcome.CUT_OFF:
            raise UnavailableError(f"{connection.link.name} cannot reach a parameter server.")
        connection.calls.popleft()
        if outcome == Outcome.CANCELLED:
            return self._calls.cancel(call)
        try:
            value = call.snapshot.era.decode(reply._replace(body=reply.body[1:]))
        except Exception as error:
            outcome, value = Outcome.FAILED, error
        return self._calls.succeed(call, *value) if outcome == Outcome.DONE else self._calls.fail([call], value)

    def _lose(self, connection: _Connection, cause: Exception) -> None:
        """Settles what the worker had begun, and queues its calls again."""
        if not connection.link.is_open:
            if type(self._refusals.get(connection.worker)) is not type(cause):
                _log.warning("%s", cause)
            self._refusals[connection.worker] = cause
        elif connection.calls:
            self._fence(connection, range(len(self._tokens)))
            _log.warning("%s Its functions will run elsewhere.", cause)
            connection.calls[0].workers_lost += 1
            if connection.calls[0].workers_lost >= MOST_WORKERS_LOST:
                error = UnavailableError(f"{MOST_WORKERS_LOST} workers were lost as they ran this function. {cause}")
                self._calls.fail([connection.calls.popleft()], error)
            while connection.calls:
                self._calls.requeue(connection.calls.pop(), self._calls.queue.appendleft)
        self._disconnect(connection)

    def _fence(self, connection: _Connection, servers: Sequence[int]) -> None:
        results = self._servers.ask({server: [("fence", connection.session)] for server in servers})
        answers = [answer for (answer,) in results.values()]
        last_committed = max((serial for serial, _ in answers), default=0)
        self._servers.ask({server: [("settle", connection.session, last_committed)] for server in servers})
        for call, (_, counts) in itertools.product(connection.calls, answers):
            call.committed |= Counter(counts.get(call.serial, {}))

    def _disconnect(self, connection: _Connection) -> None:
        self._poller.unregister(connection.link.socket)
        connection.link.close()
        del self._connections[connection.worker]

    def _give_up(self, error: Exception) -> None:
        """Fails every call, once no worker can change the servers that are left."""
        failed = list[Call]()
        for connection in list(self._connections.values()):
            if connection.calls:
                with suppress(Exception):  # The first error is the one to report.
                    self._fence(connection, [server for server in range(len(self._tokens)) if self._is_up(server)])
            failed += connection.calls
            self._disconnect(connection)
        with self._calls.lock:
            failed += self._calls.queue
            self._calls.queue.clear()
            self._calls.fail(failed, error)
        self._tokens, self._stuck_since = list(self._job.tokens), math.inf

    def _is_up(self, server: int) -> bool:
        with suppress(UnavailableError, PermissionError):
            return self._servers.check(server)
        return False

    def _watch_cluster(self) -> None:
        for task in self._local_tasks:
            task.restart_if_ended()
        are_up = [self._servers.check(server) for server in range(len(self._tokens))]
        if self._tokens != self._job.tokens or (self._job.losses and self._calls.queue):
            raise UnavailableError(next(iter(self._job.losses.values()), "A parameter server was lost."))
        if all(are_up) and time.monotonic() > self._next_roll_call:
            self._next_roll_call = time.monotonic() + _ROLL_CALL_EVERY
            self._take_roll_call()
            self._connect()
        self._check_progress()

    def _take_roll_call(self) -> None:
        if self._is_up(0):
            self._announced = set(self._servers.ask({0: [("workers",)]})[0][0])

    def _connect(self) -> None:
        workers = self._listed | self._announced
        for connection in list(self._connections.values()):
            if connection.worker not in workers and not connection.link.is_open:
                self._disconnect(connection)
        for worker in workers - self._connections.keys():
            connection = self._connections[worker] = _Connection(self._assign(worker, next(self._sessions)), worker)
            connection.link.on_output = self._calls.show
            self._poller.register(connection.link.socket, zmq.POLLIN)
        self._calls.workers = len(self._connections)

    def _check_progress(self) -> None:
        working = {worker for worker, connection in self._connections.items() if connection.link.is_open}
        self._refusals = {worker: cause for worker, cause in self._refusals.items() if worker not in working}
        if working or not self._calls.queue:
            self._stuck_since, self._has_logged = math.inf, False
            return
        lasting = [cause for cause in self._refusals.values() if not isinstance(cause, UnavailableError)]
        if lasting and len(lasting) >= self._calls.workers:
            self._refusals = {}
            raise lasting[0]
        self._stuck_since = min(self._stuck_since, time.monotonic())
        missing = [f"ps {server}" for server in range(len(self._tokens)) if not self._is_up(server)]
        awaited = ", ".join(missing or [each.link.name for each in self._connections.values()]) or "a worker"
        if (waited := time.monotonic() - self._stuck_since) > self._timeout:
            raise UnavailableError(
                f"Nothing could run for {self._timeout:g} s. Start {awaited} with this task's SHOAL_KEY, "
                "or set SHOAL_STARTUP_TIMEOUT to wait for longer."
            )
        if waited > _PATIENCE_BEFORE_LOGGING and not self._has_logged:
            self._has_logged = True
            _log.warning("Nothing can run yet. Waiting for %s.", awaited)
