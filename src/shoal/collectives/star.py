"""Sockets from the first replica to each of the others, over which a group is set up."""

import os
from collections.abc import Sequence
from marshal import dumps, loads

from shoal.runtime.channel import Channel
from shoal.runtime.waiting import Patience


class Star:
    """The first replica has a channel to every other. The others have one, to the first."""

    def __init__(self, rank: int, channels: Sequence[Channel], patience: Patience) -> None:
        self.rank, self.patience, self._channels = rank, patience, channels

    def swap(self, note: bytes) -> list[bytes]:
        """Every replica's note."""
        if self.rank:
            self._channels[0].send(0, note)
            notes: list[bytes] = loads(self._channels[0].receive().body)
            return notes
        notes = [note, *(channel.receive().body for channel in self._channels)]
        for channel in self._channels:
            channel.send(0, dumps(notes))
        return notes

    def share_descriptor(self, descriptor: int | None) -> int:
        """Gives every replica the open file that the first passes in."""
        if descriptor is None:
            return self._channels[0].receive_descriptor()
        for channel in self._channels:
            channel.send_descriptor(descriptor)
        return descriptor


def has_anonymous_memory() -> bool:
    """Whether this platform can share memory that has no name, and so cannot outlive its processes."""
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
