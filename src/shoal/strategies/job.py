"""This task's membership of a synchronous job, from the rendezvous to the last meeting."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, final

import torch
import torch.distributed as dist

from shoal.cluster.spec import Address
from shoal.cluster.task import Task
from shoal.collectives.communication import CommunicationOptions
from shoal.collectives.cross_device_ops import GLOO_BUCKET, NCCL_BUCKET
from shoal.collectives.engines import DeviceEngine
from shoal.collectives.group import Plan
from shoal.collectives.wiring import ClusterWiring, open_store
from shoal.errors import MismatchError, UnavailableError
from shoal.runtime import generators
from shoal.runtime.devices import CPU
from shoal.runtime.interrupts import shield
from shoal.runtime.network import rendezvous
from shoal.runtime.network.roster import Roster
from shoal.runtime.waiting import Patience
from shoal.strategies.layout import Introduction, Layout


@final
class Job:
    """It is the `Tasks` of a strategy that has several. Building it waits for them all."""

    def __init__(
        self, task: Task, devices: Sequence[torch.device] | None, communication: CommunicationOptions, **options: Any
    ) -> None:
        """`options` must be alike on every task."""
        self.rank, self.size, self._names = task.id_in_cluster or 0, len(task.trainers), task.trainers
        self._communication, self._process_id = communication, os.getpid()
        self._store: dist.TCPStore | None = None
        self._on_news: Callable[[int, bool], None] | None = None
        options |= {"implementation": communication.implementation, "bytes_per_pack": communication.bytes_per_pack}
        meeting = rendezvous.meet(task, Introduction.of_this_task(devices, options), self._decide)
        self._roster = Roster(meeting.end, self._names, self._pass_news_on)
        *decided, store_port = meeting.plan
        self.layout = layout = Layout(*decided)
        store = store_port and Address(meeting.chief_ip, store_port)

        def wiring(name: str, members: Any, on: list[torch.device], uses_nccl: bool, plan: Plan) -> ClusterWiring:
            by_host = layout.by_host(members)
            engine: DeviceEngine | None = "nccl" if uses_nccl else None
            return ClusterWiring(f"{meeting.token} {name}", on, by_host, engine, plan, store, meeting.own_ip)

        bucket = communication.bytes_per_pack or (NCCL_BUCKET if layout.uses_nccl else GLOO_BUCKET)
        every_device = [torch.device(name) for names in layout.devices for name in names]
        plan = Plan(bucket=bucket, is_uniform=layout.is_uniform)
        self.wiring = wiring("replicas", layout.replicas(), every_device, layout.uses_nccl, plan)
        ranks = [[rank] for rank in range(self.size)]
        clients = wiring("clients", ranks, [CPU] * self.size, False, Plan(names=self._names))
        self._patience = Patience.unless(layout.is_crowded, self._on_tick)
        try:
            self._group = clients.connect(self.rank, (), self._patience)
            # From here on the script draws alike on every task, as it would if there were one.
            own = generators.get_state() if self.rank == 0 else None
            generators.set_state(self.exchange("the building of the strategy", own)[0])
        except BaseException:
            self._roster.close()
            raise

    def exchange(self, call: str, value: Any, like: Any = None) -> list[Any]:
        self.check()
        with shield.deferring():
            self._group.begin()
            return self._group.exchange(call, value, like)

    def fail(self) -> None:
        self._group.fail()

    def check(self, waited: float = 0.0) -> None:
        if (timeout := self._communication.timeout_seconds) is not None and waited > timeout:
            self.report_loss(f"it has waited for the other tasks for more than timeout_seconds={timeout:g}.")
        if self._roster.loss is not None:
            raise UnavailableError(self._roster.loss)

    def report_loss(self, loss: str) -> None:
        self._roster.report_loss(f"{self._names[self.rank]} has stopped: {loss}")

    def report_failure(self, call: int) -> None:
        self._roster.report_failure(call)

    def listen(self, on_news: Callable[[int, bool], None]) -> None:
        self._on_news = on_news

    def close(self, error: BaseException | None) -> None:
        """Waits for the others to end too, unless the script is ending with an error."""
        if os.getpid() != self._process_id:
            return
        try:
            if error is not None:
                self.report_loss(f"{type(error).__name__}: {error}"[:1000])
            with suppress(UnavailableError, MismatchError):  # It is for those that still need this task to raise.
                self.exchange("the end of the script, or close()", None)
        finally:
            if self._roster.loss is not None:
                self._group.abandon()
            self._roster.close()
            self._group.close()
            self._store = None

    def _decide(self, introductions: list[Any], own_ip: str) -> list[Any]:
        tasks = [Introduction(*introduction) for introduction in introductions]
        layout = Layout.decide(tasks, self._names, self._communication.implementation)
        if len(layout.by_host(layout.replicas())) == 1 and not layout.uses_nccl:
            return [*layout, None]
        self._store = open_store(own_ip)
        return [*layout, self._store.port]

    def _pass_news_on(self) -> None:
        if self._on_news is not None:
            self._on_news(self._roster.failed_call, self._roster.loss is not None)

    def _on_tick(self) -> None:
        if shield.presses > 1:
            self.report_loss("Ctrl-C was pressed twice.")
        self.check(self._patience.waited)
