"""The group of one replica."""

from collections.abc import Sequence
from typing import final

import torch

from shoal.collectives.group import Group, Plan, Route, scale_into


@final
class SoloGroup(Group):
    """Nobody to wait for."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(0, [device], Plan())

    def _meet(self, call: str, payload: bytes) -> list[bytes]:
        return [payload]

    def _swap(self, note: bytes) -> list[bytes]:
        return [note]

    def _sum(self, call: str, source: torch.Tensor, target: torch.Tensor, scale: float) -> None:
        scale_into(source, target, scale)

    def _spread(self, call: str, parts: Sequence[torch.Tensor]) -> None:
        """The one part is in place."""

    def _add_along(self, call: str, vector: torch.Tensor, routes: Sequence[Route]) -> None:
        """There are no routes."""
