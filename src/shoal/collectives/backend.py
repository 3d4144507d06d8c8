"""`init_process_group("shoal")`: the shared-memory collectives, for any script's processes on one host."""

import secrets
import time
from datetime import timedelta

import psutil
import torch.distributed as dist

from shoal.collectives.group import Plan
from shoal.collectives.process_group import ProcessGroup
from shoal.collectives.wiring import ClusterWiring
from shoal.errors import UnavailableError
from shoal.runtime.devices import CPU
from shoal.runtime.network.hosts import host_identity
from shoal.runtime.waiting import Patience, usable_cores

_TIME_TO_CATCH_UP = 1.0  # A rank may end after the last barrier while another has yet to see it passed.


def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    """What PyTorch calls for each group."""
    store.set(f"shoal/{rank}", f"{psutil.Process().pid}/{secrets.token_hex(16)}/{host_identity()}")
    said = [store.get(f"shoal/{other}").decode().split("/", 2) for other in range(size)]
    process_ids, tokens, hosts = zip(*said, strict=True)
    if len(set(hosts)) > 1 or host_identity() is None:
        raise RuntimeError(
            f"The shoal backend needs Linux and every rank on one host, and these {size} are on {len(set(hosts))}. "
            "Use 'gloo' or 'nccl' for this group."
        )
    watch = _Watch(list(map(int, process_ids)), timeout.total_seconds(), is_crowded=size > usable_cores())
    wiring = ClusterWiring(tokens[0], [CPU] * size, [range(size)], None, Plan(), None, "")
    group = wiring.connect(rank, (), watch.patience)
    return ProcessGroup(rank, size, lambda: group)


class _Watch:
    def __init__(self, process_ids: list[int], timeout: float, *, is_crowded: bool) -> None:
        self.patience, self._timeout = Patience.unless(is_crowded, self._on_tick), timeout
        # One in a container of its own cannot be seen, and is left to the timeout.
        self._ranks = {rank: psutil.Process(pid) for rank, pid in enumerate(process_ids) if psutil.pid_exists(pid)}
        self._ended_at: dict[int, float] = {}

    def _on_tick(self) -> None:
        for rank, process in self._ranks.items():
            if _has_ended(process):
                since = time.monotonic() - self._ended_at.setdefault(rank, time.monotonic())
                if min(since, self.patience.waited) > _TIME_TO_CATCH_UP:
                    raise UnavailableError(f"Rank {rank} has ended, and this rank is waiting for it in a collective.")
        if self.patience.waited > self._timeout:
            raise UnavailableError(f"A collective has waited for the group's timeout of {self._timeout:g} s.")


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
