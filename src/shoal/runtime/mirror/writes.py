"""Noticing that a storage has been written.

A tensor's version misses writes through `.data`, by fused optimizers and by batch normalisation. Marking its
storage copy-on-write misses none of those and costs a microsecond. Only memory that something outside
PyTorch can write, such as a NumPy array's, has to be hashed.
"""

import torch

from shoal.runtime.memory import digest, whole_storage
from shoal.torch_internals import is_unwritten, mark_unwritten, sparse_parts, storage_users, version

_WATCH = "_shoal_watch"


class Watch:
    """Counts the times that one storage was found written. Every strategy in the process shares the count."""

    __slots__ = ("_digest", "_markable", "shared_by", "writes")

    def __init__(self) -> None:
        self.writes = 0
        self.shared_by: object = None
        """The graph whose replicas all map this memory, and so see each write without being told."""
        self._markable = True
        self._digest: int | None = None

    @staticmethod
    def of(storage: torch.UntypedStorage) -> "Watch":
        """The storage's watch, which lives as long as it does."""
        watch: Watch | None = storage.__dict__.get(_WATCH)
        if watch is None:
            watch = storage.__dict__[_WATCH] = Watch()
        return watch

    def poll(self, tensor: torch.Tensor) -> None:
        """Brings the count up to date, given any tensor on the storage."""
        if is_unwritten(tensor):
            return
        storage = tensor.untyped_storage()
        # `numpy()` leaves a storage unresizable, and its array counts as a user for as long as it lives.
        if self._markable and (storage.resizable() or storage_users(storage) == 1):
            self._markable = _try_to_mark(tensor)
            if self._markable:
                self.writes, self._digest = self.writes + 1, None
                return
        if (current := digest(whole_storage(storage))) != self._digest:
            self.writes, self._digest = self.writes + 1, current


Stamp = tuple[int, int] | None


def stamp(gradient: torch.Tensor | None) -> Stamp:
    """Starts to watch a short-lived tensor, without keeping it alive."""
    if gradient is None:
        return None
    _try_to_mark(_values(gradient))
    return id(gradient), version(gradient)


def is_as_stamped(gradient: torch.Tensor | None, earlier: Stamp) -> bool:
    """Whether `gradient` is the tensor that was stamped, and has not been written since."""
    if gradient is None:
        return earlier is None
    return (id(gradient), version(gradient)) == earlier and is_unwritten(_values(gradient))


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return sparse_parts(tensor)[1] if tensor.is_sparse else tensor


def _try_to_mark(tensor: torch.Tensor) -> bool:
    try:
        mark_unwritten(tensor.detach())
    except RuntimeError:  # PyTorch did not allocate the memory.
        return False
    return True
