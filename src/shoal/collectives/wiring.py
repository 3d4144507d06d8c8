"""Forming a group. Every replica gets the same wiring, and calls its `connect`."""

import hashlib
import os
import socket
import struct
import tempfile
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, final

import torch
import torch.distributed as dist

from shoal.cluster.spec import Address
from shoal.collectives.cross_device_ops import Carrier
from shoal.collectives.engines import FOREVER, DeviceEngine, Engine
from shoal.collectives.group import Group, Plan
from shoal.collectives.relay import Relay
from shoal.collectives.shared_memory import SharedMemoryGroup
from shoal.collectives.solo import SoloGroup
from shoal.collectives.star import Star
from shoal.collectives.tiered import TieredGroup
from shoal.collectives.torch_distributed import TorchDistributedGroup
from shoal.runtime.network.hosts import LOOPBACK, listen
from shoal.runtime.network.sockets import Hub, Spoke
from shoal.runtime.pipes import SocketPipe
from shoal.runtime.waiting import TICK, Patience

_CREDENTIALS = struct.Struct("iII")  # The process, user and group at the other end of a Unix socket.


class Wiring(Protocol):
    @property
    def devices(self) -> Sequence[torch.device]:
        """Every replica's."""

    def connect(self, rank: int, links: Sequence[SocketPipe], patience: Patience) -> Group:
        """This replica's end. A client has `links` to its helpers, and a helper has one to its client."""


@final
@dataclass(frozen=True)
class LocalWiring:
    """For the replicas of one client."""

    devices: Sequence[torch.device]
    carrier: Carrier
    plan: Plan

    def connect(self, rank: int, links: Sequence[SocketPipe], patience: Patience) -> Group:
        star = Star(rank, links, patience)
        if self.carrier == "shared memory":
            return SharedMemoryGroup(star, self.devices, self.plan)
        star.swap(b"")  # No folder is made until every process has started.
        folder = None if rank else tempfile.TemporaryDirectory(prefix="shoal")
        path = os.fsdecode(star.swap(os.fsencode(folder.name if folder else ""))[0])
        store = dist.FileStore(os.path.join(path, "store"), -1)
        engine = Engine(self.carrier, store, (rank, len(self.devices)), self.devices[rank], LOOPBACK, patience)
        star.swap(b"")
        if folder:  # Gloo has connected every pair by now, while NCCL does so when it first sends.
            folder.cleanup() if engine.is_gloo else weakref.finalize(engine, folder.cleanup)
        return TorchDistributedGroup(rank, self.devices, self.plan, star, engine)


@final
@dataclass(frozen=True)
class ClusterWiring:
    """For the replicas, or the clients, of several tasks. Only `own_ip` differs between tasks."""

    name: str
    """Unique to the group, and known only to its members."""
    devices: Sequence[torch.device]
    hosts: Sequence[Sequence[int]]
    """The ranks that can share memory, in order."""
    engine: DeviceEngine | None
    """What joins the devices themselves. With none, tensors pass through the hosts."""
    plan: Plan
    store: Address | None
    """The chief's, unless shared memory carries everything."""
    own_ip: str

    def connect(self, rank: int, links: Sequence[SocketPipe], patience: Patience) -> Group:
        try:
            return self._connect(rank, patience)
        except (ConnectionError, dist.DistError) as error:
            raise patience.explain(error) from error

    def _connect(self, rank: int, patience: Patience) -> Group:
        number, near = next((number, ranks) for number, ranks in enumerate(self.hosts) if rank in ranks)
        is_alone = len(self.hosts) == 1 and self.engine is None
        host = self._connect_host(near, rank, self.plan._replace(bucket=None), patience)
        if is_alone:
            return host
        is_leader = rank == near[0] and len(self.hosts) > 1
        store: Any = patience.during(self._open_store) if is_leader or self.engine else None
        relay = Relay(host, self.hosts, self._relay_end(number, store, patience) if is_leader else None, patience)
        if self.engine is not None:
            engine = Engine(self.engine, store, (rank, len(self.devices)), self.devices[rank], self.own_ip, patience)
            return TorchDistributedGroup(rank, self.devices, self.plan, relay, engine)
        place = number, len(self.hosts)
        between = Engine("gloo", store, place, self.devices[rank], self.own_ip, patience) if is_leader else None
        return TieredGroup(rank, self.devices, self.plan, (host, relay, between), self.hosts)

    def _open_store(self) -> dist.Store:
        assert self.store is not None
        return dist.PrefixStore(self.name, dist.TCPStore(*self.store, timeout=FOREVER))

    def _relay_end(self, number: int, store: dist.Store, patience: Patience) -> Hub | Spoke:
        if number:
            return Spoke(Address.parse(patience.during(lambda: store.get("relay")).decode()), self.name, number)
        hub = Hub(self.own_ip, self.name)
        store.set("relay", str(Address(self.own_ip, hub.port)))
        return hub

    def _connect_host(self, ranks: Sequence[int], rank: int, plan: Plan, patience: Patience) -> Group:
        if len(ranks) == 1:
            return SoloGroup(self.devices[rank])
        # An abstract socket leaves no file behind, but anyone can list its name.
        name = f"\0shoal {hashlib.sha256(self.name.encode()).hexdigest()} {ranks[0]}"
        sockets = _accept(name, len(ranks) - 1, patience) if rank == ranks[0] else _call(name, patience)
        star = Star(ranks.index(rank), [SocketPipe(each.detach(), patience) for each in sockets], patience)
        return SharedMemoryGroup(star, [self.devices[other] for other in ranks], plan)


def open_store(ip: str) -> dist.TCPStore:
    """The server of a `ClusterWiring`'s store. By itself it would listen on every address."""
    listener = listen(ip)
    port = listener.getsockname()[1]
    return dist.TCPStore(ip, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _accept(name: str, count: int, patience: Patience) -> list[socket.socket]:
    accepted: list[socket.socket] = []

    def accept_one() -> bool:
        try:
            caller = listener.accept()[0]
        except TimeoutError:
            return False
        accepted.append(caller) if _is_own_user(caller) else caller.close()
        return True

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(name)
        listener.listen(count)
        listener.settimeout(TICK)
        while len(accepted) < count:
            patience.block(accept_one)
    return accepted


def _call(name: str, patience: Patience) -> list[socket.socket]:
    leader = socket.socket(socket.AF_UNIX)
    patience.block(lambda: leader.connect_ex(name) == 0 or time.sleep(TICK / 10))  # type: ignore[func-returns-value]
    if not _is_own_user(leader):
        raise PermissionError("Another user's process has taken the socket at which this job's replicas meet.")
    return [leader]


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
