"""Where the replicas of a cluster are: each task introduces itself, and the chief decides for all."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import psutil
import torch

from shoal.collectives.communication import CommunicationImplementation
from shoal.errors import MismatchError
from shoal.runtime.devices import CPU, accelerators
from shoal.runtime.network import hosts
from shoal.runtime.waiting import usable_cores


class Introduction(NamedTuple):
    """What a task says of itself, in JSON."""

    machine: str
    host: str | None
    cores: str
    """Alike for tasks that may run on the same ones."""
    core_count: int
    threads: int
    arithmetic: str
    """Alike for tasks whose kernels round alike."""
    devices: list[tuple[str, str]]
    """Those it was given, or else all that it sees, each with an identity that does not depend on who looks."""
    is_given: bool
    options: dict[str, Any]

    @staticmethod
    def of_this_task(devices: Sequence[torch.device] | None, options: dict[str, Any]) -> "Introduction":
        process, seen = psutil.Process(), devices or accelerators() or [CPU]
        models = sorted({_properties(device).name for device in seen if device.type == "cuda"})
        return Introduction(
            hosts.machine_identity(),
            hosts.host_identity(),
            str(process.cpu_affinity() if hasattr(process, "cpu_affinity") else ""),
            usable_cores(),
            torch.get_num_threads(),
            f"{torch.__version__} {models or torch.backends.cpu.get_cpu_capability()}",
            [(str(device), str(_properties(device).uuid if device.type == "cuda" else device)) for device in seen],
            devices is not None,
            options,
        )


class Layout(NamedTuple):
    """What the chief decides, in JSON."""

    devices: list[list[str]]
    """Each task's."""
    hosts: list[int | None]
    """For each task, a number that it has in common with those that it can share memory with."""
    threads: int
    """For every replica, since sums round differently on other numbers of threads."""
    is_crowded: bool
    is_uniform: bool
    uses_nccl: bool

    @staticmethod
    def decide(
        tasks: list[Introduction], names: Sequence[str], implementation: CommunicationImplementation
    ) -> "Layout":
        """Raises `MismatchError` if the tasks cannot work together."""
        for name, task in zip(names, tasks, strict=True):
            if task.options != tasks[0].options:
                raise MismatchError(
                    f"{names[0]} built its strategy with {tasks[0].options}, and {name} with {task.options}. "
                    "Give every task the same options."
                )
        devices = _divide_devices(tasks)
        sharers: Counter[tuple[str, str]] = Counter()
        for task, own in zip(tasks, devices, strict=True):
            sharers[task.machine, task.cores] += len(own)
        cores_each = [task.core_count // sharers[task.machine, task.cores] for task in tasks]
        numbers: dict[str, int] = {}
        return Layout(
            [[name for name, _ in own] for own in devices],
            [None if task.host is None else numbers.setdefault(task.host, len(numbers)) for task in tasks],
            max(1, min(*cores_each, *(task.threads for task in tasks))),
            not all(cores_each),
            len({task.arithmetic for task in tasks}) == 1,
            _uses_nccl([device for own in devices for device in own], implementation),
        )

    def replicas(self) -> list[range]:
        """The ids of each task's replicas."""
        return [range(*bounds) for bounds in pairwise(accumulate(map(len, self.devices), initial=0))]

    def by_host(self, members: Sequence[Sequence[int]]) -> list[list[int]]:
        """Given each task's members of a group: those on each host."""
        found: dict[object, list[int]] = {}
        for host, own in zip(self.hosts, members, strict=True):
            for member in own:
                found.setdefault(("alone", member) if host is None else host, []).append(member)
        return list(found.values())


def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def _divide_devices(tasks: list[Introduction]) -> list[list[tuple[str, str]]]:
    """Tasks that were given no devices, and see the same accelerators, take equal runs of them."""
    rivals: dict[object, list[int]] = {}
    for rank, task in enumerate(tasks):
        rivals.setdefault(rank if task.is_given else (task.machine, str(task.devices)), []).append(rank)
    divided = {}
    for ranks in rivals.values():
        seen = tasks[ranks[0]].devices
        for turn, rank in enumerate(ranks):
            start, stop = (len(seen) * position // len(ranks) for position in (turn, turn + 1))
            divided[rank] = seen[start : max(stop, start + 1)]
    return [divided[rank] for rank in range(len(tasks))]


def _uses_nccl(devices: list[tuple[str, str]], implementation: CommunicationImplementation) -> bool:
    are_distinct_gpus = len({identity for name, identity in devices if name.startswith("cuda")}) == len(devices)
    is_possible = are_distinct_gpus and torch.distributed.is_nccl_available()
    if implementation is CommunicationImplementation.NCCL and not is_possible:
        raise MismatchError(
            f"NCCL needs a CUDA device of its own for each replica, and the devices are {[n for n, _ in devices]}. "
            "Leave the implementation out, and the strategy picks what works."
        )
    return is_possible and implementation is not CommunicationImplementation.RING
