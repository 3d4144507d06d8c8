"""Memory that has no name, and so cannot outlive its processes, and semaphores to order access to it.

Python has no memory fences. Posting and waiting are, so what a process wrote before it posted is visible to the
process that takes the semaphore.
"""

import ctypes
import os
import time
from collections.abc import Callable
from functools import partial

from shoal.runtime.waiting import TICK, Patience

SEMAPHORE_BYTES = 128  # Room for any platform's sem_t, on cache lines of its own.
_FIRST_TRIES = range(500)

_quick, _blocking = ctypes.PyDLL(None), ctypes.CDLL(None)  # Only the second releases the GIL.


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


def has_anonymous_memory() -> bool:
    """Whether this platform has such memory."""
    try:
        os.close(os.memfd_create("shoal"))
    except (AttributeError, OSError):
        return False
    return True


def create_anonymous_memory(size: int) -> int:
    """A descriptor of `size` zero bytes. They are reserved now, since a shortage later would be a SIGBUS."""
    descriptor = os.memfd_create("shoal")
    try:
        os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        os.close(descriptor)
        raise MemoryError(
            f"No memory is left for {size:,} bytes that the replicas share ({error.strerror}). Use a smaller model."
        ) from error
    return descriptor


class Semaphore:
    """A POSIX semaphore at an address in shared memory."""

    @staticmethod
    def initialise(address: int, count: int = 0) -> None:
        """One process does this, before any other uses the semaphore."""
        _quick.sem_init(ctypes.c_void_p(address), 1, count)

    def __init__(self, address: int, patience: Patience) -> None:
        self._pointer, self._patience = ctypes.c_void_p(address), patience
        self.post: Callable[[], object] = partial(_quick.sem_post, self._pointer)
        self.fails_to_take: Callable[[], int] = partial(_quick.sem_trywait, self._pointer)

    def take(self) -> None:
        """Waits until the semaphore has been posted."""
        fails_to_take = self.fails_to_take
        if not fails_to_take():
            return
        for _ in _FIRST_TRIES if self._patience.spin else ():
            if not fails_to_take():
                return
        self._patience.wait(lambda: not fails_to_take(), self._take_within_a_tick)

    def _take_within_a_tick(self) -> bool:
        deadline = _Timespec(*divmod(time.time_ns() + int(TICK * 1e9), 10**9))
        return bool(_blocking.sem_timedwait(self._pointer, ctypes.byref(deadline)) == 0)
