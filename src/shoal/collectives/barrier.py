"""A barrier between processes that share memory. What any wrote before it is visible to all after it."""

from shoal.runtime.shared_memory import SEMAPHORE_BYTES, Semaphore
from shoal.runtime.waiting import Patience


def _rounds(size: int) -> int:
    return (size - 1).bit_length()


class Barrier:
    """In round k each replica signals the one 2**k after it, so all have heard from all in log2(size) rounds."""

    @staticmethod
    def bytes_for(size: int) -> int:
        """The memory that a barrier for `size` replicas takes."""
        return size * _rounds(size) * SEMAPHORE_BYTES

    @staticmethod
    def initialise(address: int, size: int) -> None:
        """Prepares the memory. One replica does this, before any other uses it."""
        for offset in range(0, Barrier.bytes_for(size), SEMAPHORE_BYTES):
            Semaphore.initialise(address + offset)

    def __init__(self, address: int, rank: int, size: int, patience: Patience) -> None:
        def semaphore(owner: int, turn: int) -> Semaphore:
            return Semaphore(address + (owner % size * _rounds(size) + turn) * SEMAPHORE_BYTES, patience)

        self._rounds = [
            (semaphore(rank + 2**turn, turn).post, semaphore(rank, turn).take) for turn in range(_rounds(size))
        ]

    def wait(self) -> None:
        """Returns once every replica has called this."""
        for post, take in self._rounds:
            post()
            take()
