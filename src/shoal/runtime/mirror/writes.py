"""Noticing that a storage has been written.

A tensor's version misses writes through `.data`, by fused optimizers and by batch normalisation. Marking its
storage copy-on-write misses none of those and costs a microsecond. Only memory that something outside
PyTorch can write, such as a NumPy array's, has to be hashed.

PyTorch corrupts a marked storage when it grows. So small tensors, which operators grow by themselves, are hashed
too, and `resize_` is made to clear the mark of a large one.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import xxhash

from shoal.runtime.drafts import Draft
from shoal.runtime.memory import checksum, digest, is_ordinary, view_bytes, whole_storage
from shoal.torch_internals import (
    is_sharded,
    is_unwritten,
    mark_unwritten,
    sparse_parts,
    storage_address,
    storage_users,
    swap_memory,
    version,
)

COUNTED_FROM = 1 << 20
"""Bytes from which stamping a gradient keeps its watch's count right."""

_WATCH = "_shoal_watch"


class Watch:
    """Counts the times that one storage was found written. Every strategy in the process shares the count."""

    __slots__ = ("_digest", "draft", "entry", "is_foreign", "keeps_its_size", "shared_by", "writes")

    def __init__(self) -> None:
        self.writes = 0
        self.shared_by: object = None
        """The graph whose replicas all map this memory, and so see each write without being told."""
        self.is_foreign = False
        """PyTorch did not allocate the memory, so it cannot be marked."""
        self.keeps_its_size = False
        self.draft: Draft | None = None
        self.entry: object = None
        """What the maker of the draft wants to remember."""
        self._digest: int | None = None

    @staticmethod
    def of(storage: torch.UntypedStorage) -> "Watch":
        """The storage's watch, which lives as long as it does."""
        watch: Watch | None = storage.__dict__.get(_WATCH)
        if watch is None:
            watch = storage.__dict__[_WATCH] = Watch()
        return watch

    def follow(self, draft: Draft | None) -> None:
        """Says that the storage, with the same values, is now on an unwritten draft or in PyTorch's own memory."""
        self.draft, self._digest, self.is_foreign = draft, None, False

    def move_to_own_memory(self, storage: torch.UntypedStorage) -> None:
        """Gives the storage ordinary memory with the same values, which does not count as a write."""
        swap_memory(storage, storage.clone())
        self.follow(None)
        try_to_mark(whole_storage(storage))

    def poll(self, tensor: torch.Tensor) -> None:
        """Brings the count up to date, given any tensor on the storage."""
        if self.draft is not None or not is_unwritten(tensor):
            self.poll_written(tensor, tensor.untyped_storage())

    def poll_written(self, tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
        """`poll`, for a storage that is known not to be marked."""
        if self.draft is not None:
            if storage_address(tensor) != self.draft.address:
                self.follow(None)
            elif not self.draft.is_written():
                return
        may_grow = not self.keeps_its_size and tensor.is_cpu and storage.nbytes() < COUNTED_FROM
        if not (may_grow or self.draft or self.is_foreign) and (
            storage.resizable() or not is_aliased_by_numpy(storage)
        ):
            self.is_foreign = not try_to_mark(tensor)
            if not self.is_foreign:
                self.writes, self._digest = self.writes + 1, None
                return
        if tensor.is_cpu:
            current = xxhash.xxh3_64_intdigest(view_bytes(storage, storage_address(tensor), storage.nbytes()))
        else:
            current = (digest if can_be_marked(tensor) else checksum)(whole_storage(storage))
        if current != self._digest:
            self.writes, self._digest = self.writes + 1, current


def is_aliased_by_numpy(storage: torch.UntypedStorage) -> bool:
    """Whether it may be. `numpy()` leaves a storage unresizable, and its array counts as a user while it lives."""
    return not storage.resizable() and storage_users(storage) > 1


def unmark(tensor: torch.Tensor) -> None:
    """Clears the mark, as a write would."""
    if is_unwritten(tensor):
        tensor.data_ptr()


@functools.cache
def protect_resizing() -> None:
    """Called before a process marks any storage."""

    def unmarking(resize: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(resize)
        def unmark_and_resize(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and is_ordinary(tensor):
                unmark(tensor)
            return resize(tensor, *args, **kwargs)

        return unmark_and_resize

    for name in ("resize_", "resize_as_"):
        setattr(torch.Tensor, name, unmarking(getattr(torch.Tensor, name)))


Stamp = tuple[int, int] | None


def stamp(gradient: torch.Tensor | None) -> Stamp:
    """Starts to watch a short-lived tensor, without keeping it alive."""
    if gradient is None:
        return None
    if type(gradient) is not torch.Tensor and is_sharded(gradient):
        return id(gradient), 0
    if not can_be_marked(gradient):
        return id(gradient), checksum(gradient)
    if gradient.is_sparse:
        try_to_mark(sparse_parts(gradient)[1])
    elif gradient.nbytes < COUNTED_FROM:
        try_to_mark(gradient)
    else:
        Watch.of(gradient.untyped_storage()).poll(gradient)
    return id(gradient), version(gradient)


def is_as_stamped(gradient: torch.Tensor | None, earlier: Stamp) -> bool:
    """Whether `gradient` is the tensor that was stamped, and has not been written since."""
    if gradient is None or earlier is None:
        return gradient is None and earlier is None
    if id(gradient) != earlier[0]:
        return False
    if type(gradient) is not torch.Tensor and is_sharded(gradient):
        return True
    if not can_be_marked(gradient):
        return checksum(gradient) == earlier[1]
    return version(gradient) == earlier[1] and is_unwritten(
        sparse_parts(gradient)[1] if gradient.is_sparse else gradient
    )


def can_be_marked(tensor: torch.Tensor) -> bool:
    """TorchTPU lets a storage be marked, and then refuses to write to it."""
    return tensor.is_cpu or tensor.device.type != "tpu"


def try_to_mark(tensor: torch.Tensor) -> bool:
    """Marks the storage as unwritten, without counting a write."""
    if not can_be_marked(tensor):
        return False
    try:
        mark_unwritten(tensor.detach() if tensor.requires_grad else tensor)
    except RuntimeError:  # PyTorch did not allocate the memory.
        return False
    return True
