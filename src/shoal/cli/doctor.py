"""`shoal doctor`: what this task has resolved, which of its peers answer, and how fast the link to them is."""

import logging
import os
import re
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, final

import torch
import typer

from shoal.cluster.discovery import find_resolver
from shoal.cluster.resolvers import ClusterResolver
from shoal.cluster.spec import Address, ClusterSpec
from shoal.cluster.task import Task
from shoal.cluster.timeouts import heartbeat_timeout, startup_timeout
from shoal.errors import MismatchError, UnavailableError
from shoal.runtime.devices import accelerators
from shoal.runtime.network.hosts import host_identity
from shoal.strategies.base import Strategy
from shoal.strategies.default import get_replica_context, get_strategy
from shoal.strategies.multi_worker import MultiWorkerMirroredStrategy

_SMALL, _LARGE = 4, 16_000_000
_PROBE_SECONDS = 5


@final
class _Known(ClusterResolver):
    def __init__(self, task: Task) -> None:
        self._task = task

    def task(self) -> Task:
        return self._task


def examine(timeout: float) -> None:
    """Raises `UnavailableError` if a peer does not answer."""
    resolver = find_resolver()
    task = resolver.task()
    _show("Resolver", type(resolver).__name__ if task.cluster else "none, so this process works alone")
    for label, fact in _facts(task):
        _show(label, fact)
    members = {
        f"{job} {index}": task.cluster.address(job, index)
        for job in task.cluster.jobs
        for index in task.cluster.task_indices(job)
    }
    if task.name not in members or not task.sees_whole_cluster or any(map(task.cluster.is_sparse, task.cluster.jobs)):
        _probe({name: address for name, address in members.items() if address and name != task.name}, timeout)
    elif len(members) > 1:
        with _meet(task, members, timeout) as strategy:
            _compare_and_measure(strategy, list(members))


def _show(label: str, fact: object) -> None:
    typer.echo(f"{label + ':':<16}{fact}")


def _facts(task: Task) -> Iterator[tuple[str, object]]:
    if task.cluster:
        yield "Cluster", ", ".join(f"{job} ({task.cluster.num_tasks(job)})" for job in task.cluster.jobs)
        yield "This task", task.name + (f" at {task.address}" if task.address else "")
    if task.meeting_point is not None:
        yield "Meeting point", task.meeting_point
    yield "Host", _about_this_host()
    yield "Timeouts", f"{startup_timeout():g} s at start-up, {heartbeat_timeout():g} s for a heartbeat"
    yield "SHOAL_KEY", "set" if os.environ.get("SHOAL_KEY") else "not set"


def _about_this_host() -> str:
    devices = " ".join(map(str, accelerators())) or "no accelerator"
    return f"{socket.gethostname()}, torch {torch.__version__}, {devices}"


def _probe(peers: dict[str, Address], timeout: float) -> None:
    """A task that the others do not know of cannot meet them, but it can see whether they listen."""

    def fault_of(address: Address) -> str | None:
        try:
            socket.create_connection(address, min(timeout, _PROBE_SECONDS)).close()
        except OSError as error:
            return error.strerror or str(error)
        return None

    with ThreadPoolExecutor(64) as pool:
        faults = dict(zip(peers, pool.map(fault_of, peers.values()), strict=True))
    for name, fault in faults.items():
        _show(name, f"{peers[name]} " + (f"does not answer: {fault}" if fault else "answers"))
    if silent := sum(map(bool, faults.values())):
        raise UnavailableError(f"No answer from {silent} of {len(peers)} tasks. Check that they are serving.")


def _meet(task: Task, members: dict[str, Address | None], timeout: float) -> Strategy:
    """Every task, whatever its job, joins as a worker. So this tries just what training would."""
    names = list(members)
    workers = ClusterSpec({"worker": list(members.values())})
    as_worker = replace(task, cluster=workers, type="worker", index=names.index(task.name))

    def with_real_names(message: str) -> str:
        return re.sub(r"\bworker (\d+)", lambda match: names[int(match[1])], message)

    def translate(record: logging.LogRecord) -> bool:
        record.msg, record.args = with_real_names(record.getMessage()), None
        return True

    logging.getLogger("shoal").addFilter(translate)
    os.environ["SHOAL_STARTUP_TIMEOUT"] = str(timeout)
    try:
        return MultiWorkerMirroredStrategy(_Known(as_worker))
    except (UnavailableError, MismatchError) as error:
        raise UnavailableError(with_real_names(str(error)).replace("SHOAL_STARTUP_TIMEOUT", "--timeout")) from None
    finally:
        logging.getLogger("shoal").removeFilter(translate)


def _compare_and_measure(strategy: Strategy, names: list[str]) -> None:
    answers = strategy._tasks.exchange("shoal doctor", [_about_this_host(), host_identity() or str(os.getpid())])
    for name, (about, _) in zip(names, answers, strict=True):
        _show(name, f"answers from {about}")
    hosts = len({host for _, host in answers})
    small, large = (float(strategy.reduce("mean", strategy.run(_time_sum, args=(size,)))) for size in (_SMALL, _LARGE))
    _show("All-reduce", f"{small * 1e3:.3g} ms for {_SMALL} bytes, {large * 1e3:,.0f} ms for {_LARGE / 1e6:g} MB")
    if hosts == 1:
        _show("Link", f"{_LARGE * 8 / large / 1e9:.3g} Gbit/s, within one host")
    else:
        sent = 2 * (hosts - 1) / hosts * _LARGE  # By each host, in a ring.
        _show("Link", f"{sent * 8 / large / 1e9:.3g} Gbit/s each way, between {hosts} hosts")


def _time_sum(size: int) -> torch.Tensor:
    """The seconds of the quickest of a few sums."""
    replica: Any = get_replica_context()
    tensor, times = torch.zeros(size // 4, device=get_strategy().device), []
    for _ in range(4):
        began = time.perf_counter()
        replica.all_reduce("sum", tensor).sum().item()  # Reading the result waits for an accelerator.
        times.append(time.perf_counter() - began)
    return torch.tensor(min(times))
