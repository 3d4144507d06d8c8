"""A group in which every replica has an engine. Notes go another way, where a wait can notice a lost replica."""

from collections.abc import Callable, Sequence
from typing import final

import torch

from shoal.collectives.engines import Engine
from shoal.collectives.group import Group, Notes, Plan, Route, scale_into


@final
class TorchDistributedGroup(Group):
    """With Gloo, tensors on accelerators pass through the host."""

    def __init__(self, rank: int, devices: Sequence[torch.device], plan: Plan, notes: Notes, engine: Engine) -> None:
        super().__init__(rank, devices, plan)
        self._notes, self._engine = notes, engine

    def start_sum(self, vector: torch.Tensor, scale: float) -> Callable[[], None]:
        scale_into(vector, vector, scale)
        staged = vector.to(self._engine.device)
        wait = self._engine.start_sum(staged)

        def finish() -> None:
            wait()
            if staged is not vector:
                vector.copy_(staged)

        return finish

    def abandon(self) -> None:
        self._engine.abandon()

    def close(self) -> None:
        self._engine.close()
        self._notes.close()

    def _swap(self, note: bytes) -> list[bytes]:
        return self._notes.swap(note)

    def _sum(self, call: str, source: torch.Tensor, target: torch.Tensor, scale: float) -> None:
        scale_into(source, target, scale)
        self.meet(call)
        self.start_sum(target, 1.0)()

    def _sum_scatter(self, call: str, source: torch.Tensor, target: torch.Tensor) -> None:
        if self._engine.is_gloo:
            return super()._sum_scatter(call, source, target)
        self.meet(call)
        return self._engine.sum_scatter(source, target)

    def _gather_into(self, call: str, source: torch.Tensor, target: torch.Tensor) -> None:
        if self._engine.is_gloo:
            return super()._gather_into(call, source, target)
        self.meet(call)
        return self._engine.gather_into(source, target)

    def _spread(self, call: str, parts: Sequence[torch.Tensor]) -> None:
        staged = [part.to(self._engine.device) for part in parts]
        self.meet(call)
        self._engine.spread(staged)
        for part, copy in zip(parts, staged, strict=True):
            if copy is not part:
                part.copy_(copy)

    def _add_along(self, call: str, vector: torch.Tensor, routes: Sequence[Route]) -> None:
        staged = vector.to(self._engine.device)
        received = torch.empty_like(staged)
        self.meet(call)
        for sender, receiver in routes if vector.numel() else ():
            if sender == self.rank:
                self._engine.send(staged, receiver)
            elif receiver == self.rank:
                self._engine.receive(received, sender)
                vector.add_(received.to(vector.device))
