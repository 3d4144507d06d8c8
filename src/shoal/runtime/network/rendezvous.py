"""Start-up: every task introduces itself to the chief, which makes the plan that all then follow."""

import json
import logging
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import zmq

from shoal.cluster.task import Task
from shoal.cluster.timeouts import startup_timeout
from shoal.errors import MismatchError, UnavailableError
from shoal.runtime.network.door import Door, knock
from shoal.runtime.network.sockets import Hub, Spoke

_RETRY, _ROLL_CALL = 0.1, 1.0
_FIRST_REPORT, _LONGEST_SILENCE = 5.0, 60.0
_MOST_NAMES = 20

logger = logging.getLogger("shoal")


class Meeting(NamedTuple):
    """What one task has when all are there."""

    end: Hub | Spoke
    token: str
    own_ip: str
    chief_ip: str
    plan: Any


def meet(task: Task, introduction: Any, make_plan: Callable[[list[Any], str], Any]) -> Meeting:
    """Waits for every trainer. The chief calls `make_plan` with their introductions and its own address.

    Both of those are JSON. If `make_plan` raises `MismatchError`, every task does.
    """
    deadline = _Deadline(task)
    if task.id_in_cluster == 0:
        return _gather(task, introduction, make_plan, deadline)
    while True:
        try:
            return _join(task, introduction, deadline)
        except _Unreachable as error:
            deadline.note(f"{task.trainers[0]} at {task.meeting_point} ({error})")
            time.sleep(_RETRY)


class _Unreachable(Exception):
    pass


class _Deadline:
    def __init__(self, task: Task) -> None:
        self._name, self._timeout, self._began = task.name, startup_timeout(), time.monotonic()
        self._next_report = min(_FIRST_REPORT, self._timeout / 2)

    def note(self, awaited: str) -> None:
        """Says now and then what the task is waiting for, and in the end gives up."""
        waited = time.monotonic() - self._began
        if waited > self._timeout:
            raise UnavailableError(
                f"{self._name} has waited {self._timeout:g} s for {awaited}. Start every task with the same cluster "
                "and addresses that the others can reach, or raise SHOAL_STARTUP_TIMEOUT."
            )
        if waited > self._next_report:
            logger.warning("%s is waiting for %s.", self._name, awaited)
            self._next_report = waited + min(waited, _LONGEST_SILENCE)


def _gather(task: Task, introduction: Any, make_plan: Callable[[list[Any], str], Any], deadline: _Deadline) -> Meeting:
    door = _open_door(task, deadline)
    token, present = door.token, {0: introduction}
    with ExitStack() as on_failure:
        with door:
            hub = Hub(door.address.host, token)
            on_failure.callback(hub.close)
            try:
                _wait_for_all(task, door, hub, present, deadline)
                plan = make_plan([present[rank] for rank in sorted(present)], door.address.host)
            except (UnavailableError, MismatchError) as error:
                _tell(hub, present, {"error": str(error), "is_mismatch": isinstance(error, MismatchError)})
                raise
        _tell(hub, present, {"plan": plan})
        on_failure.pop_all()
    return Meeting(hub, token, door.address.host, door.address.host, plan)


def _open_door(task: Task, deadline: _Deadline) -> Door:
    while True:
        try:
            return Door(task)
        except socket.gaierror as error:
            deadline.note(f"its own name in {task.meeting_point} to resolve ({error})")
            time.sleep(_RETRY)


def _wait_for_all(task: Task, door: Door, hub: Hub, present: dict[int, Any], deadline: _Deadline) -> None:
    names, poller = task.trainers, zmq.Poller()
    for source in (door.socket, hub.socket):
        poller.register(source, zmq.POLLIN)
    next_roll_call = 0.0
    while len(present) < len(names):
        poller.poll(int(_RETRY * 1000))
        door.answer(hub.port)
        for rank, message in hub.receive(0):
            with suppress(ValueError, TypeError):
                size, theirs = json.loads(message)
                if size == len(names) and 0 < rank < size:
                    present[rank] = theirs
                else:
                    error = f"{names[0]} has a cluster of {len(names)} trainers, and this task has one of {size}."
                    _tell(hub, [rank], {"error": f"{error} Give every task the same cluster.", "is_mismatch": True})
        if time.monotonic() > next_roll_call or len(present) == len(names):
            next_roll_call = time.monotonic() + _ROLL_CALL
            missing = _listed([name for rank, name in enumerate(names) if rank not in present])
            for rank in _tell(hub, present, {"missing": missing}):
                del present[rank]  # It may yet be restarted.
            if missing:
                deadline.note(missing)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + (f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else "")


def _tell(hub: Hub, ranks: Iterable[int], news: dict[str, Any]) -> list[int]:
    """Returns those that have gone."""
    message = json.dumps(news).encode()
    return [rank for rank in ranks if rank and not hub.send(rank, message)]


def _join(task: Task, introduction: Any, deadline: _Deadline) -> Meeting:
    try:
        directions = knock(task)
    except OSError as error:
        raise _Unreachable(error.strerror or error) from None
    with ExitStack() as on_failure:
        spoke = Spoke(directions.hub, directions.token, task.id_in_cluster or 0)
        on_failure.callback(spoke.close)
        spoke.send(json.dumps([len(task.trainers), introduction]).encode())
        missing = task.trainers[0]
        while "plan" not in (news := json.loads(spoke.receive(_RETRY) or "{}")):
            if "error" in news:
                raise (MismatchError if news["is_mismatch"] else UnavailableError)(news["error"])
            if not news and not spoke.socket.poll(0) and spoke.has_lost_a_connection():
                raise _Unreachable("the connection has ended")
            deadline.note(missing := news.get("missing") or missing)
        on_failure.pop_all()
    return Meeting(spoke, directions.token, directions.own_ip, directions.hub.host, news["plan"])
