"""Tensors that exist once, in memory that every replica of a host maps."""

import mmap
import os
from collections.abc import Sequence
from itertools import accumulate

import torch

from shoal.collectives.group import Group

_CACHE_LINE = 64


class Segment:
    """Room for one tensor like each of some dense tensors. Every replica creates it, with the same shapes.

    The memory is freed when the last tensor on it goes, in the last process.
    """

    def __init__(
        self, group: Group, call: str, likes: Sequence[torch.Tensor], *, with_draft: bool = False
    ) -> None:
        self._layouts = [(like.dtype, like.shape, like.stride()) for like in likes]
        # A draft's page is copied whole, so it must not hold part of a tensor that is being written elsewhere.
        unit = mmap.PAGESIZE if with_draft else _CACHE_LINE
        *self._offsets, size = accumulate((-(-like.nbytes // unit) * unit for like in likes), initial=0)
        descriptor = group.allocate_shared(call, size)
        if descriptor is None:
            raise RuntimeError("This group has no shared memory.")
        try:
            self._shared = mmap.mmap(descriptor, size)
            self._draft = mmap.mmap(descriptor, size, mmap.MAP_PRIVATE) if with_draft else None
        except OSError as error:
            raise MemoryError(f"No memory is left to map {size:,} bytes. Use a smaller model.") from error
        finally:
            os.close(descriptor)

    def tensors(self) -> list[torch.Tensor]:
        """The tensors. Each has a storage of its own, so that saving one does not save all."""
        return self._tensors_on(self._shared)

    def drafts(self) -> list[torch.Tensor]:
        """Tensors that read the same memory, except that a page becomes this process's own when it is written."""
        return self._tensors_on(self._draft)

    def discard_drafts(self) -> None:
        """Drops the pages that were written through `drafts`."""
        if self._draft is not None:
            self._draft.madvise(mmap.MADV_DONTNEED)

    def _tensors_on(self, memory: mmap.mmap | None) -> list[torch.Tensor]:
        with torch.inference_mode(False):
            return [
                torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=offset)
                .as_strided(shape, stride)
                .detach()
                for (dtype, shape, stride), offset in zip(self._layouts, self._offsets, strict=True)
            ]
