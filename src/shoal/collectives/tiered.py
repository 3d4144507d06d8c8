"""Collectives over several hosts: in shared memory within each, and on Gloo between their leaders.

So a tensor crosses the network once for each host, however many replicas that has.
"""

from collections.abc import Callable, Sequence
from typing import final

import torch

from shoal.collectives.engines import Engine
from shoal.collectives.group import Group, Notes, Plan, Route

_BUCKET = "a bucket of gradients"


@final
class TieredGroup(Group):
    """Tensors on accelerators pass through the host."""

    def __init__(
        self,
        rank: int,
        devices: Sequence[torch.device],
        plan: Plan,
        tiers: tuple[Group, Notes, Engine | None],
        hosts: Sequence[Sequence[int]],
    ) -> None:
        """`tiers` are the group of this host, the way for notes, and a leader's engine."""
        super().__init__(rank, devices, plan)
        self._near, self._notes, self._engine = tiers
        self._hosts = hosts
        self._near.outer = self

    @property
    def host(self) -> Group:
        # Fused kernels round a slice otherwise than the whole, so every host has to cut the same slices.
        is_regular = self.is_uniform and len(set(map(len, self._hosts))) == 1
        return self._near if is_regular else self

    def begin(self) -> None:
        super().begin()
        self._near.begin()

    def start_sum(self, vector: torch.Tensor, scale: float) -> Callable[[], None]:
        staged = vector.cpu()
        self._near.sum_into(_BUCKET, staged, staged, scale)
        return self._cross(_BUCKET, staged, vector)

    def abandon(self) -> None:
        if self._engine is not None:
            self._engine.abandon()

    def close(self) -> None:
        self._notes.close()
        self._near.outer = self._engine = None

    def _swap(self, note: bytes) -> list[bytes]:
        return self._notes.swap(note)

    def _sum(self, call: str, source: torch.Tensor, target: torch.Tensor, scale: float) -> None:
        staged = target if target.is_cpu else torch.empty_like(target, device="cpu")
        self._near.sum_into(call, source.cpu(), staged, scale)
        self.meet(call)
        self._cross(call, staged, target)()

    def _cross(self, call: str, staged: torch.Tensor, target: torch.Tensor) -> Callable[[], None]:
        wait = self._engine and self._engine.start_sum(staged)

        def finish() -> None:
            if wait:
                wait()
            self._near.broadcast(call, staged)
            if staged is not target:
                target.copy_(staged)

        return finish

    def _spread(self, call: str, parts: Sequence[torch.Tensor]) -> None:
        sizes = [[parts[rank].nbytes for rank in ranks] for ranks in self._hosts]
        joined = torch.empty(sum(map(sum, sizes)), dtype=torch.uint8, device="cpu")
        by_host = joined.split(list(map(sum, sizes)))
        pieces = [piece.split(each) for piece, each in zip(by_host, sizes, strict=True)]
        own = next(each for each, ranks in zip(pieces, self._hosts, strict=True) if self.rank in ranks)
        if parts[self.rank].numel():
            own[self._near.rank].copy_(parts[self.rank].view(torch.uint8))
        self._near.spread(call, own)
        self.meet(call)
        if self._engine is not None:
            self._engine.spread(by_host)
        self._near.broadcast(call, joined)
        for ranks, each in zip(self._hosts, pieces, strict=True):
            for rank, piece in zip(ranks, each, strict=True):
                if rank != self.rank and piece.numel():
                    parts[rank].view(torch.uint8).copy_(piece)

    def _add_along(self, call: str, vector: torch.Tensor, routes: Sequence[Route]) -> None:
        raise NotImplementedError("A plan with rounds is for the devices of one machine.")
