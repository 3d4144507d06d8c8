"""Sockets from the first replica to each of the others, over which a group is set up."""

from collections.abc import Sequence
from marshal import dumps, loads

from shoal.runtime.channel import Channel
from shoal.runtime.pipes import SocketPipe
from shoal.runtime.waiting import Patience


class Star:
    """The first replica has a socket to every other, and the others have one, to the first.

    A group uses it either for notes or for descriptors.
    """

    def __init__(self, rank: int, sockets: Sequence[SocketPipe], patience: Patience) -> None:
        self.rank, self.patience, self._sockets = rank, patience, sockets
        self._channels = list(map(Channel, sockets))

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

    def close(self) -> None:
        """The sockets close with their processes."""

    def share_descriptor(self, descriptor: int | None) -> int:
        """Gives every replica the open file that the first passes in."""
        if descriptor is None:
            return self._sockets[0].receive_descriptor()
        for socket in self._sockets:
            socket.send_descriptor(descriptor)
        return descriptor
