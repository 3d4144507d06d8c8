"""Groups within a mesh. A *lane* is the positions that differ only in some of its dimensions.

Every position makes the same calls, each on its own lane. So a call begins with a meeting of the whole mesh, which
deals with failure and disagreement, and only then do the lanes move their tensors, each at its own pace.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch

from shoal.cluster.grid import DATA, Grid
from shoal.collectives.group import Group, Plan, Route
from shoal.collectives.solo import SoloGroup
from shoal.collectives.wiring import ClusterWiring
from shoal.runtime.pipes import SocketPipe
from shoal.runtime.waiting import Patience


@final
class Lane(Group):
    """A replica's own group is the lane along which the batch is split, and it holds the others."""

    def __init__(self, world: Group, members: Sequence[int], devices: Sequence[torch.device], inner: Group) -> None:
        super().__init__(members.index(world.rank), devices, Plan(is_uniform=world.is_uniform))
        self._world, self._members, self._inner = world, members, inner
        self.others: dict[str, Lane] = {}

    @property
    def world(self) -> Group:
        return self._world

    def along(self, dimension: str) -> Group:
        return self.others[dimension]

    def sized(self, call: str, tensor: torch.Tensor) -> str:
        return call  # Sizes differ between lanes, and are checked within each.

    def begin(self) -> None:
        for group in self._groups():
            group.begin()

    def fail(self) -> None:
        self._world.fail()

    def abandon(self) -> None:
        for group in self._groups():
            group.abandon()

    def close(self) -> None:
        for group in self._groups():
            group.close()

    def _groups(self) -> list[Group]:
        return list(dict.fromkeys([self._world, self._inner, *(lane._inner for lane in self.others.values())]))

    def _meet(self, call: str, payload: bytes) -> list[bytes] | None:
        notes = self._world._meet(call, payload)
        return notes and [notes[member] for member in self._members]

    def _swap(self, note: bytes) -> list[bytes]:
        raise NotImplementedError("The whole mesh meets.")

    def _enter(self, call: str) -> Group:
        if self._inner is not self._world:
            self._world.meet(call)
        return self._inner

    def _sum(self, call: str, source: torch.Tensor, target: torch.Tensor, scale: float) -> None:
        self._enter(call)._sum(self._inner.sized(call, source), source, target, scale)

    def _sum_scatter(self, call: str, source: torch.Tensor, target: torch.Tensor) -> None:
        self._enter(call)._sum_scatter(self._inner.sized(call, source), source, target)

    def _gather_into(self, call: str, source: torch.Tensor, target: torch.Tensor) -> None:
        self._enter(call)._gather_into(self._inner.sized(call, source), source, target)

    def _spread(self, call: str, parts: Sequence[torch.Tensor]) -> None:
        self._enter(call)._spread(call, parts)

    def _add_along(self, call: str, vector: torch.Tensor, routes: Sequence[Route]) -> None:
        raise NotImplementedError("A plan with rounds is for a mesh of one dimension.")


@final
@dataclass(frozen=True)
class MeshWiring:
    """Connects the whole mesh, and then each lane of this position."""

    whole: ClusterWiring
    grid: Grid

    @property
    def devices(self) -> Sequence[torch.device]:
        return self.whole.devices

    def connect(self, rank: int, links: Sequence[SocketPipe], patience: Patience) -> Group:
        world = self.whole.connect(rank, links, patience)
        connected = {tuple(range(world.size)): world, (rank,): SoloGroup(world.device)}

        def lane(dimensions: tuple[str, ...]) -> Lane:
            members = self.grid.lane(rank, dimensions)
            wiring = self._among(members)
            if members not in connected:
                connected[members] = wiring.connect(members.index(rank), links, patience)
            return Lane(world, members, wiring.devices, connected[members])

        data = lane(DATA)
        data.others = {name: lane((name,)) for name in Grid._fields}
        return data

    def _among(self, members: Sequence[int]) -> ClusterWiring:
        hosts = [[members.index(rank) for rank in host if rank in members] for host in self.whole.hosts]
        return dataclasses.replace(
            self.whole,
            name=f"{self.whole.name} {members[0]} {members[-1]} {len(members)}",
            devices=[self.devices[rank] for rank in members],
            hosts=sorted(filter(None, hosts)),
        )
