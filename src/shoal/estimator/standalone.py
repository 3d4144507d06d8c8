"""A client that has each task of a cluster run one program.

A server runs it in a process of its own, as an independent worker in a copy of the cluster that has fresh ports. So
the two modes share all else, and whatever a job does, the server can take the next.
"""

import logging
import math
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, final

from shoal.checkpoint.preemption import EXIT_STATUS, notice
from shoal.cluster.ports import free_addresses
from shoal.cluster.spec import Address, ClusterSpec
from shoal.cluster.task import TRAINING_JOBS, Task
from shoal.cluster.tf_config import write_tf_config
from shoal.cluster.timeouts import startup_timeout
from shoal.errors import UnavailableError
from shoal.remote.functions import RemoteCall
from shoal.remote.link import Link
from shoal.remote.server import Peer, Service
from shoal.remote.wire import Message
from shoal.runtime import generators
from shoal.runtime.waiting import TICK

_SECONDS_FOR_THE_CAUSE = 3  # A task that has lost another may say so before that one's own error arrives.
_log = logging.getLogger("shoal")


def drive(cluster: ClusterSpec, program: Callable[[], Any]) -> dict[str, Any]:
    """Shows the tasks' output, and returns their results by name. The first error is raised, and ends them all."""
    tasks = [Task(cluster, job, index) for job in cluster.jobs for index in cluster.task_indices(job)]
    fresh = defaultdict[Any, dict[int, Address]](dict)
    for task in tasks:
        with closing(Link(task.name, _address_of(task), _FreePort)) as link:
            link.wait_until_open(startup_timeout())
            link.send(b"")
            fresh[task.type][task.index] = Address(_address_of(task).host, int(link.receive().body))
    fn = partial(_as_independent_worker, program, generators.get_state())
    with ExitStack() as stack:
        notice.listen(stack)
        stack.callback(notice.ignore, stack)
        calls = {}
        for task in tasks:
            environment = {"TF_CONFIG": write_tf_config(Task(ClusterSpec(fresh), task.type, task.index))}
            calls[task] = stack.enter_context(RemoteCall(task.name, _address_of(task), fn, environment))
        try:
            return _results(calls)
        except (KeyboardInterrupt, SystemExit):
            _wait_until_saved(calls)
            raise


def _results(running: dict[Task, RemoteCall]) -> dict[str, Any]:
    results, losses, deadline = {}, [], math.inf
    while running and time.monotonic() < deadline:
        if notice.pending is not None:
            raise SystemExit(EXIT_STATUS)
        time.sleep(TICK)
        for task, call in list(running.items()):
            try:
                if call.done():
                    results[task.name] = running.pop(task).result()
            except UnavailableError as error:
                running.pop(task, None)
                if task.type == "worker" and not _drives(task):
                    _log.warning("%s The job goes on without it.", error)
                else:
                    losses.append(error)
                    deadline = min(deadline, time.monotonic() + _SECONDS_FOR_THE_CAUSE)
    if losses:
        raise losses[0]
    return results


def _wait_until_saved(running: dict[Task, RemoteCall]) -> None:
    """Servers and their workers are left running meanwhile, since the chief needs them."""
    savers = [call for task, call in running.items() if _drives(task)]
    while savers:
        for call in list(savers):
            with suppress(UnavailableError):
                if not call.done():
                    call.send_sigterm()  # A process that is still starting lets one pass.
                    continue
            savers.remove(call)
        time.sleep(TICK)


def _drives(task: Task) -> bool:
    return task.type in TRAINING_JOBS and (task.is_chief or not task.num_ps)


def _address_of(task: Task) -> Address:
    return Address.parse(task.cluster.task_address(str(task.type), task.index))


@final
class _FreePort(Service):
    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    def handle(self, message: Message) -> None:
        self._peer.send(b"%d" % free_addresses(1)[0].port)


def _as_independent_worker(program: Callable[[], Any], random_state: generators.State) -> Any:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    generators.set_state(random_state)  # The task draws what the client would have.
    try:
        return program()
    except SystemExit as ending:
        if ending.code:
            raise UnavailableError(f"The task was told to stop, and has exited with status {ending.code}.") from None
        return None  # It has served until the end of the job.
