"""A barrier between processes, on POSIX semaphores in memory that they share.

Python has no memory fences. Posting and waiting are, so what one replica wrote before the barrier is visible to
every other after it.
"""

import ctypes
import time
from functools import partial

from shoal.runtime.waiting import TICK, Patience

_SEMAPHORE = 128  # Room for any platform's sem_t, on cache lines of its own.


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


def _rounds(size: int) -> int:
    return (size - 1).bit_length()


class Barrier:
    """In round k each replica signals the one 2**k after it, so all have heard from all in log2(size) rounds."""

    @staticmethod
    def bytes_for(size: int) -> int:
        """The memory that a barrier for `size` replicas takes."""
        return size * _rounds(size) * _SEMAPHORE

    @staticmethod
    def initialise(address: int, size: int) -> None:
        """Prepares the memory. One replica does this, before any other uses it."""
        for offset in range(0, Barrier.bytes_for(size), _SEMAPHORE):
            ctypes.CDLL(None).sem_init(ctypes.c_void_p(address + offset), 1, 0)

    def __init__(self, address: int, rank: int, size: int, patience: Patience) -> None:
        def semaphore(owner: int, round_: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(address + (owner % size * _rounds(size) + round_) * _SEMAPHORE)

        quick, self._blocking = ctypes.PyDLL(None), ctypes.CDLL(None)  # Only the second releases the GIL.
        self._patience = patience
        self._rounds = [
            (
                partial(quick.sem_post, semaphore(rank + 2**round_, round_)),
                partial(quick.sem_trywait, semaphore(rank, round_)),
                partial(self._wait_a_tick, semaphore(rank, round_)),
            )
            for round_ in range(_rounds(size))
        ]
        self._spins = range(20 if patience.spin else 1)

    def wait(self) -> None:
        """Returns once every replica has called this."""
        for post, fails_to_take, wait_a_tick in self._rounds:
            post()
            for _ in self._spins:
                if not fails_to_take():
                    break
            else:
                self._patience.wait(lambda: not fails_to_take(), wait_a_tick)  # noqa: B023

    def _wait_a_tick(self, semaphore: ctypes.c_void_p) -> bool:
        deadline = _Timespec(*divmod(time.time_ns() + int(TICK * 1e9), 10**9))
        return bool(self._blocking.sem_timedwait(semaphore, ctypes.byref(deadline)) == 0)
