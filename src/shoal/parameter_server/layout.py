"""Which server has which rows of a tensor."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, final

import torch

from shoal import torch_internals
from shoal.plain_data import Rows

LAYOUT = "_shoal_layout"
"""The attribute of a stored tensor that has its layout, and so carries it to the workers."""

CHUNK = 16 << 20
"""Bytes in which a table is moved."""

PartitionFunction = Callable[[Sequence[int], torch.dtype], Sequence[int]]


class Shard(NamedTuple):
    key: str
    """A number that is unique in the job, a space, and the tensor's name."""
    server: int
    start: int
    stop: int


class Layout(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    shards: tuple[Shard, ...]

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def split(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        """Each shard's part of a tensor of this shape. The parts of a dense one are views."""
        if len(self.shards) == 1:
            return (tensor,)
        if not tensor.is_sparse:
            return [tensor[shard.start : shard.stop] for shard in self.shards]
        tensor, parts = coalesced(tensor), []
        for shard, span in self.spans(tensor.indices()[0]):
            indices = tensor.indices()[:, span].clone()
            indices[0] -= shard.start
            parts.append(sparse(indices, tensor.values()[span], (shard.stop - shard.start, *self.shape[1:])))
        return parts

    def spans(self, rows: torch.Tensor) -> Iterator[tuple[Shard, slice]]:
        """Each shard, with the part of a sorted vector of row numbers that falls in it."""
        cuts = [shard.start for shard in self.shards[1:]]
        cuts = torch.searchsorted(rows, rows.new_tensor(cuts)).tolist() if cuts else []
        return zip(self.shards, itertools.starmap(slice, itertools.pairwise([0, *cuts, len(rows)])), strict=True)

    def chunks(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Ranges that cover these rows. Filling them in turn draws the same numbers as filling all at once."""
        step = 16 * max(1, CHUNK * self.shape[0] // (16 * self.nbytes or 1))  # `normal_` works in blocks of 16.
        return itertools.pairwise([start, *range(start + step, stop - 15, step), stop])

    def overlaps(self, start: int, stop: int) -> Iterator[tuple[Shard, int, int]]:
        """Each shard that has some of these rows, with the range that it has."""
        for shard in self.shards:
            if (first := max(start, shard.start)) < (end := min(stop, shard.stop)):
                yield shard, first, end


def sparse(indices: torch.Tensor, values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A sparse tensor whose indices are known to be sorted, distinct and in range."""
    return torch.sparse_coo_tensor(indices, values, tuple(shape), is_coalesced=True, check_invariants=False)


def coalesced(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.coalesce()`. Autograd drops the flag of a gradient that is so already, and checking beats sorting."""
    indices, values = torch_internals.sparse_parts(tensor)
    is_sorted = len(indices) == 1 and bool((indices[0, 1:] > indices[0, :-1]).all())
    return sparse(indices, values, tensor.shape) if is_sorted else tensor.coalesce()


def has_rows(state: Any, weight: torch.Tensor) -> bool:
    """Whether an optimizer's value has a row for each of its weight's, and so is cut in the same way."""
    is_dense = isinstance(state, Rows) or (isinstance(state, torch.Tensor) and not state.is_sparse)
    return is_dense and state.shape == weight.shape and weight.ndim > 0 and weight.numel() > 0


def layout_of(tensor: Any) -> Layout:
    layout: Layout = tensor.__dict__[LAYOUT]
    return layout


@final
class Planner:
    """Gives each new shard to the server that has the fewest bytes."""

    def __init__(self, servers: int, partitioner: PartitionFunction | None) -> None:
        self._loads, self._partitioner = [0.0] * servers, partitioner
        self._serials = itertools.count()

    def emptiest(self) -> int:
        return self._loads.index(min(self._loads))

    def place(self, name: str, tensor: torch.Tensor, *, whole: bool = False, server: int | None = None) -> Layout:
        """The layout of a new tensor."""
        rows = len(tensor) if tensor.ndim else 1
        count = 1 if whole or not tensor.ndim else self._count(name, tensor)
        bounds = [index * (rows // count) + min(index, rows % count) for index in range(count + 1)]
        shards = []
        for start, stop in itertools.pairwise(bounds):
            chosen = self.emptiest() if server is None else server
            self._loads[chosen] += tensor.nbytes / count
            shards.append(Shard(f"{next(self._serials)} {name}", chosen, start, stop))
        return Layout(name, tuple(tensor.shape), tensor.dtype, tuple(shards))

    def free(self, layout: Layout) -> None:
        for shard in layout.shards:
            self._loads[shard.server] -= layout.nbytes / len(layout.shards)

    def _count(self, name: str, tensor: torch.Tensor) -> int:
        if self._partitioner is None:
            return 1
        partitions = list(self._partitioner(tensor.shape, tensor.dtype))
        if len(partitions) != tensor.ndim or not set(partitions[1:]) <= {1} or partitions[0] < 1:
            raise ValueError(
                f"variable_partitioner gave {partitions} for `{name}`, of shape {tuple(tensor.shape)}. Only the first "
                f"axis can be cut: return a list such as {[2] + [1] * (tensor.ndim - 1)}."
            )
        return max(1, min(partitions[0], len(tensor)))
