"""The process-wide settings that Shoal changes for speed: threads, the garbage collector and the C allocator."""

import ctypes
import gc
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from shoal.runtime.waiting import usable_cores

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # From glibc's malloc.h.
_DEFAULT_MMAP_MAX = 65536
_LARGEST_MMAP_THRESHOLD = 32 << 20
_SPARING_MMAP_THRESHOLD = 1 << 20
_NEVER = 2**31 - 1
_TOLERATED_GROWTH = 16 << 20
_CHECK_EVERY = 0.1

_glibc = ctypes.PyDLL(None) if platform.libc_ver()[0] == "glibc" else None


_thread_sharers: set[int] = set()
_threads_before = 0


def threads_per_replica(replicas: int) -> int:
    """An equal share of the cores, within the limit that the user set."""
    return max(1, min(torch.get_num_threads(), usable_cores() // replicas))


def share_threads(client: object, threads: int) -> None:
    """Keeps this process to one replica's threads. Switching for each step would empty oneDNN's cache of kernels."""
    global _threads_before
    if not _thread_sharers:
        _threads_before = torch.get_num_threads()
    _thread_sharers.add(id(client))
    torch.set_num_threads(min(threads, torch.get_num_threads()))


def unshare_threads(client: object) -> None:
    """Gives the threads back, once every client that called `share_threads` has called this."""
    if id(client) in _thread_sharers:
        _thread_sharers.remove(id(client))
        if not _thread_sharers:
            torch.set_num_threads(_threads_before)


@contextmanager
def collector_paused() -> Iterator[None]:
    """A block that makes and keeps very many objects. Searching them for garbage would take a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Heap:
    """Keeps the pages that a step frees, so that the next step's tensors cost no page faults.

    glibc would hand each large block back to the kernel, and faulting it in again can take a third of a step.
    Other C libraries are left alone.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._settled_size: int | None = 0
        self._next_check = 0.0
        self._pause = _CHECK_EVERY
        self._tuned = self._is_sparing = False

    def begin_step(self) -> None:
        """Large blocks come from the heap until `end_step`. The script's own are still mapped and returned."""
        if _glibc is not None:
            if not self._tuned:
                _glibc.mallopt(_TRIM_THRESHOLD, _NEVER)
                self._tuned = True
            _glibc.mallopt(_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
            _glibc.mallopt(_MMAP_MAX, 0)
        self._is_sparing = False

    def expect_input(self) -> None:
        """The next step's batch can have the pages of the last one's, unless that step spared memory."""
        if not self._is_sparing:
            self.begin_step()

    def spare_memory(self) -> None:
        """Until the next `begin_step`, large blocks go back at once. In the heap, their holes can double the peak."""
        self._is_sparing = True
        if _glibc is not None:
            _glibc.mallopt(_MMAP_THRESHOLD, _SPARING_MMAP_THRESHOLD)
            _glibc.mallopt(_MMAP_MAX, _DEFAULT_MMAP_MAX)

    def end_step(self) -> None:
        """Returns the free pages if the heap has grown: an aligned block often does not fit its old place."""
        if _glibc is None:
            return
        _glibc.mallopt(_MMAP_MAX, _DEFAULT_MMAP_MAX)
        if (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + _CHECK_EVERY
        size = self._process.memory_info().rss
        if self._settled_size is None:
            self._settled_size = size  # A step has faulted in all that steps need.
        elif size > self._settled_size + max(_TOLERATED_GROWTH, self._settled_size >> 4):
            self.trim()
            self._pause *= 2  # Faulting pages in again is slow, and the heap's holes do come to be reused.
            self._next_check = now + self._pause

    def trim(self) -> None:
        """Returns every free page to the system."""
        if _glibc is not None:
            _glibc.malloc_trim(0)
            self._settled_size = None

    def release(self) -> None:
        """Goes back to the largest thresholds that glibc would have chosen by itself."""
        if _glibc is not None and self._tuned:
            _glibc.mallopt(_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
            _glibc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_THRESHOLD)
            self._tuned = False
            self.trim()
