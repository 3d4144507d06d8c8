"""The ways in which a strategy can add up its replicas' tensors."""

import math
from abc import ABC
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, final

import torch

from shoal.collectives.group import Plan, Route
from shoal.runtime.shared_memory import has_anonymous_memory

Carrier = Literal["shared memory", "gloo", "nccl"]

NCCL_BUCKET, GLOO_BUCKET = 25 << 20, 2 << 20


@dataclass(frozen=True)
class CrossDeviceOps(ABC):  # noqa: B024
    """How tensors are added up.

    Args:
        num_packs: Gradients of one dtype are joined into this many tensors of about equal size before they are
            sent. 0 sends each by itself, and None joins only those that are small.
    """

    num_packs: int | None = None

    def __post_init__(self) -> None:
        if self.num_packs is not None and (type(self.num_packs) is not int or self.num_packs < 0):
            raise ValueError(f"num_packs={self.num_packs!r} is not valid. Give 1 or more, or 0 for no packing.")

    def carrier(self, devices: Sequence[torch.device]) -> Carrier:
        """What carries tensors between these devices. It raises `ValueError` if this way cannot."""
        if _are_distinct_gpus(devices) and torch.distributed.is_nccl_available():
            return "nccl"
        return "shared memory" if has_anonymous_memory() else "gloo"

    def plan(self, devices: Sequence[torch.device]) -> Plan:
        rounds = self.rounds(len(devices))
        can_overlap = rounds is None and self.num_packs is None and self.carrier(devices) == "nccl"
        return Plan(rounds, self.num_packs, NCCL_BUCKET if can_overlap else None)

    def rounds(self, replicas: int) -> list[list[Route]] | None:
        """See `Plan.rounds`."""
        return None


@final
@dataclass(frozen=True)
class FastestAllReduce(CrossDeviceOps):
    """What a strategy picks by itself: NCCL between distinct GPUs, else shared memory, else Gloo."""


@final
@dataclass(frozen=True)
class SharedMemoryAllReduce(CrossDeviceOps):
    """Every replica adds up the others' tensors in memory that they share."""

    def carrier(self, devices: Sequence[torch.device]) -> Carrier:
        if not has_anonymous_memory():
            raise ValueError(
                "SharedMemoryAllReduce needs memfd_create, which this platform lacks. "
                "Leave cross_device_ops out, and Gloo is used."
            )
        return "shared memory"


@final
@dataclass(frozen=True)
class NcclAllReduce(CrossDeviceOps):
    """NCCL's all-reduce. Each replica needs a GPU of its own."""

    num_packs: int | None = 1

    def carrier(self, devices: Sequence[torch.device]) -> Carrier:
        if super().carrier(devices) != "nccl":
            raise ValueError(
                f"NCCL needs a CUDA device for each replica, and the devices are {', '.join(map(str, devices))}. "
                "Leave cross_device_ops or all_reduce_alg out, and the strategy picks what works."
            )
        return "nccl"


@final
@dataclass(frozen=True)
class HierarchicalCopyAllReduce(CrossDeviceOps):
    """Neighbours copy to a leader, leaders copy to the first replica, and it sends the total back to all."""

    num_packs: int | None = 1

    def rounds(self, replicas: int) -> list[list[Route]]:
        width = math.isqrt(replicas - 1) + 1
        to_leaders = [(rank, rank - rank % width) for rank in range(replicas) if rank % width]
        to_first = [(leader, 0) for leader in range(width, replicas, width)]
        return [routes for routes in (to_leaders, to_first) if routes]


@final
@dataclass(frozen=True)
class ReductionToOneDevice(CrossDeviceOps):
    """Every replica copies to the first, which adds up and sends the total back."""

    def rounds(self, replicas: int) -> list[list[Route]]:
        return [[(rank, 0) for rank in range(1, replicas)]]


def _are_distinct_gpus(devices: Sequence[torch.device]) -> bool:
    return all(device.type == "cuda" for device in devices) and len(set(devices)) == len(devices)
