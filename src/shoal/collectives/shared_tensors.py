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


def shared_drafts(group: Group, call: str, sizes: Sequence[int]) -> list[Draft]:
    """Drafts of so many zero bytes. Each has a storage of its own, so that saving one does not save all."""
    # A draft's page is copied whole, so it must not hold part of a tensor that is being written elsewhere.
    *offsets, total = accumulate((-(-size // mmap.PAGESIZE) * mmap.PAGESIZE for size in sizes), initial=0)
    descriptor = group.allocate_shared(call, total)
    try:
        shared, private = (mmap.mmap(descriptor, total, mode) for mode in (mmap.MAP_SHARED, mmap.MAP_PRIVATE))
    except OSError as error:
        raise MemoryError(f"No memory is left to map {total:,} bytes. Use a smaller model.") from error
    finally:
        os.close(descriptor)
    with torch.inference_mode(False):
        return [
            Draft(private, offset, torch.frombuffer(shared, dtype=torch.uint8, count=size, offset=offset))
            for size, offset in zip(sizes, offsets, strict=True)
        ]
