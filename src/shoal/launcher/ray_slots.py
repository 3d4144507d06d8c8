"""Slots on a Ray cluster: each is a `LocalSlot` inside an actor, and so ends with the launcher that owns it."""

import logging
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, final

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError

from shoal.cluster.spec import Address
from shoal.cluster.timeouts import startup_timeout
from shoal.errors import UnavailableError
from shoal.launcher.output import announce
from shoal.launcher.slots import STDERR, LocalSlot, Report, Slot

_QUIET_SECONDS = 10


@final
class _Actor:
    def __init__(self) -> None:
        self._slot = LocalSlot(ray.util.get_node_ip_address())

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._slot, method)(*arguments)


@final
class _RaySlot(Slot):
    def __init__(self, actor: Any, address: Address) -> None:
        self._actor, self._address = actor, address
        self._fault: RayError | None = None

    def address(self) -> Address:
        return self._address

    def start(self, arguments: Sequence[str], variables: Mapping[str, str], directory: str) -> None:
        self._fault = None
        try:
            ray.get(self._actor.call.remote("start", arguments, variables, directory))
        except RayError as error:
            self._fault = error

    def report(self) -> Report:
        if self._fault is None:
            try:
                report: Report = ray.get(self._actor.call.remote("report"))
                return report
            except RayError as error:
                self._fault = error
        message = f"Ray could not run this task on {self._address.host}: {self._fault}\n"
        return Report({STDERR: message.encode()}, -signal.SIGKILL if isinstance(self._fault, RayActorError) else 1)

    def send_signal(self, number: int) -> None:
        self._actor.call.remote("send_signal", int(number))


@contextmanager
def connected(address: str) -> Iterator[None]:
    with ray.init(address, logging_level=logging.ERROR, log_to_driver=False):
        yield


@contextmanager
def ray_slots(count: int, *, cpus: float, gpus: float) -> Iterator[list[Slot]]:
    """Waits until the cluster has room for every task."""
    remote: Any = ray.remote(_Actor)
    actors = [remote.options(num_cpus=cpus, num_gpus=gpus, max_concurrency=2).remote() for _ in range(count)]
    wanted = f"{count} tasks of {cpus:g} CPUs and {gpus:g} GPUs each"
    try:
        addresses = [actor.call.remote("address") for actor in actors]
        _, pending = ray.wait(addresses, num_returns=count, timeout=min(_QUIET_SECONDS, startup_timeout()))
        if pending:
            announce(f"Waiting for Ray to place {len(pending)} of {wanted}.")
        try:
            placed = ray.get(addresses, timeout=max(startup_timeout() - _QUIET_SECONDS, 0))
        except GetTimeoutError:
            raise UnavailableError(
                f"Ray had no room for {wanted} within {startup_timeout():g} s. Add nodes, lower --cpus-per-task or "
                "--gpus-per-task, or raise SHOAL_STARTUP_TIMEOUT."
            ) from None
        except RayError as error:
            raise UnavailableError(
                f"Ray could not place the tasks. Is Shoal installed on every node? {error}"
            ) from None
        yield [_RaySlot(actor, address) for actor, address in zip(actors, placed, strict=True)]
    finally:
        for actor in actors:
            ray.kill(actor)
