"""Tensors that exist once, in memory that every replica of a host maps.

Every replica makes the same call. The memory is freed when the last tensor on it goes, in the last process.
"""

import mmap
import os
from collections.abc import Sequence
from itertools import accumulate

import torch

from shoal.collectives.group import Group
from shoal.runtime.drafts import Draft


def shared_like(group: Group, call: str, likes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Zeros like some dense tensors. Each has a storage of its own, so that saving one does not save all."""
    offsets, (memory,) = _allocate(group, call, [like.nbytes for like in likes], [mmap.MAP_SHARED])
    return [
        _view(memory, offset, like.dtype, like.numel()).as_strided(like.shape, like.stride()).detach()
        for like, offset in zip(likes, offsets, strict=True)
    ]


def shared_drafts(group: Group, call: str, sizes: Sequence[int]) -> list[Draft]:
    """Drafts of so many zero bytes."""
    offsets, (shared, private) = _allocate(group, call, sizes, [mmap.MAP_SHARED, mmap.MAP_PRIVATE])
    return [
        Draft(private, offset, _view(shared, offset, torch.uint8, size))
        for size, offset in zip(sizes, offsets, strict=True)
    ]


def _allocate(group: Group, call: str, sizes: Sequence[int], modes: list[int]) -> tuple[list[int], list[mmap.mmap]]:
    # A draft's page is copied whole, so it must not hold part of a tensor that is being written elsewhere.
    *offsets, total = accumulate((-(-size // mmap.PAGESIZE) * mmap.PAGESIZE for size in sizes), initial=0)
    descriptor = group.allocate_shared(call, total)
    try:
        return offsets, [mmap.mmap(descriptor, total, mode) for mode in modes]
    except OSError as error:
        raise MemoryError(f"No memory is left to map {total:,} bytes. Use a smaller model.") from error
    finally:
        os.close(descriptor)


def _view(memory: mmap.mmap, offset: int, dtype: torch.dtype, count: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
