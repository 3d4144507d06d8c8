"""Into how many shards a tensor is cut."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import final

import torch


@dataclass(frozen=True)
class Partitioner(ABC):
    """The strategy cuts along the first axis, into shards whose lengths differ by at most one."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not (type(value) is int and value > 0) and not (value is None and field.default is None):
                raise ValueError(f"{field.name}={value!r} is not valid. Give a whole number, at least 1.")

    def __call__(self, shape: Sequence[int], dtype: torch.dtype, axis: int = 0) -> list[int]:
        """The number of shards along each axis."""
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"axis={axis} is out of range for the shape {tuple(shape)}.")
        length, partitions = shape[axis], [1] * len(shape)
        if size := math.prod(shape) * dtype.itemsize:
            partitions[axis] = max(1, min(length, self._count(length, size // length)))
        return partitions

    @abstractmethod
    def _count(self, rows: int, row_bytes: int) -> int: ...


@final
@dataclass(frozen=True)
class FixedShardsPartitioner(Partitioner):
    """Cuts each tensor into `num_shards`, or into single rows if it has fewer."""

    num_shards: int

    def _count(self, rows: int, row_bytes: int) -> int:
        return self.num_shards


@final
@dataclass(frozen=True)
class MinSizePartitioner(Partitioner):
    """Cuts each tensor into as many shards of at least `min_shard_bytes` as it can, up to `max_shards`."""

    min_shard_bytes: int = 256 << 10
    max_shards: int = 1

    def _count(self, rows: int, row_bytes: int) -> int:
        return min(self.max_shards, rows // math.ceil(self.min_shard_bytes / row_bytes))


@final
@dataclass(frozen=True)
class MaxSizePartitioner(Partitioner):
    """Cuts each tensor into as few shards of at most `max_shard_bytes` as it can. `max_shards` overrules that."""

    max_shard_bytes: int
    max_shards: int | None = None

    def _count(self, rows: int, row_bytes: int) -> int:
        return min(self.max_shards or rows, math.ceil(rows / max(1, self.max_shard_bytes // row_bytes)))
