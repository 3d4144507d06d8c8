"""Reading and writing a sharded tensor a few rows at a time, in steps of their own."""

from collections.abc import Callable
from typing import Any, final

import torch
from torch.distributed.tensor import DTensor

from shoal import torch_internals
from shoal.plain_data import Rows
from shoal.values import scope

Run = Callable[..., Any]
"""Calls a function with arguments on every position, and returns the client's result."""

_AT_A_TIME = 8 << 20


@final
class ShardedRows(Rows):
    """A sharded tensor, or its gradient. Every task reads the same rows in the same order."""

    def __init__(self, run: Run, tensor: torch.Tensor, *, of_gradient: bool = False) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self._run, self._tensor, self._of_gradient = run, tensor, of_gradient

    def read(self, start: int, stop: int) -> torch.Tensor:
        rows = torch.empty(stop - start, *self.shape[1:], dtype=self.dtype, device="cpu")
        for first, last in self._spans(start, stop):
            rows[first - start : last - start] = self._run(_read, self._tensor, self._of_gradient, first, last)
        return rows

    def write(self, source: torch.Tensor | Rows) -> None:
        """Sets all of it."""
        for first, last in self._spans(0, self.shape[0]):
            rows = source.read(first, last) if isinstance(source, Rows) else source[first:last].detach().clone()
            self._run(_write, self._tensor, self._of_gradient, first, rows)

    def _spans(self, start: int, stop: int) -> list[tuple[int, int]]:
        count = max(1, _AT_A_TIME // max(1, self.shape[1:].numel() * self.dtype.itemsize))
        return [(first, min(stop, first + count)) for first in range(start, stop, count)]


def holds_first_copy(tensor: torch.Tensor) -> bool:
    """Whether this position is the first of those that have the same piece of the tensor."""
    replica: Any = scope.current_replica()
    split = _splits(tensor) if isinstance(tensor, DTensor) else {}
    mesh = replica.strategy.mesh
    return not any(
        place for name, place in zip(mesh.mesh_dim_names, mesh.get_coordinate(), strict=True) if name not in split
    )


def _splits(tensor: DTensor) -> dict[str, tuple[int, int, int]]:
    """For each dimension of the mesh that splits it: the tensor's axis, this position's index, and how many."""
    mesh = tensor.device_mesh
    described = zip(mesh.mesh_dim_names or (), tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=True)
    return {name: (how.dim, index, count) for name, how, index, count in described if hasattr(how, "dim")}


def overlap(tensor: DTensor, start: int, stop: int) -> tuple[torch.Tensor, tuple[slice, ...]]:
    """The part of this position's piece that is in these rows, and where in them it belongs."""
    bounds = [range(size) for size in tensor.shape]
    for axis, index, count in reversed(_splits(tensor).values()):  # Layers are split first, and FSDP2 splits the parts.
        chunk = -(-len(bounds[axis]) // count)
        bounds[axis] = bounds[axis][index * chunk : (index + 1) * chunk]
    first = max(start, bounds[0].start)
    last = max(first, min(stop, bounds[0].stop))
    piece = torch_internals.local_part(tensor)[first - bounds[0].start : last - bounds[0].start]
    return piece, (slice(first - start, last - start), *(slice(each.start, each.stop) for each in bounds[1:]))


def _read(tensor: Any, of_gradient: bool, start: int, stop: int) -> torch.Tensor | None:
    replica: Any = scope.current_replica()
    tensor, world = tensor.grad if of_gradient else tensor, replica.group.world
    piece, place = overlap(tensor, start, stop)
    rows = piece.new_zeros(stop - start, *tensor.shape[1:])
    if piece.numel() and holds_first_copy(tensor):
        rows[place] = piece
    data = rows.view(-1).view(torch.uint8)  # Adding bytes to zeros changes no bit.
    world.sum_into("reading a sharded tensor", data, data)
    return rows if replica.replica_id_in_sync_group == replica.strategy._team.own[0] else None


def _write(tensor: Any, of_gradient: bool, start: int, rows: torch.Tensor) -> None:
    if of_gradient and start == 0:
        tensor.grad = torch.zeros_like(tensor)
    piece, place = overlap(tensor.grad if of_gradient else tensor, start, start + len(rows))
    if piece.numel():
        piece.copy_(rows[place])
