"""Streams of bytes between two processes of one client, which nobody else can reach."""

import ctypes
import mmap
import os
import select
import socket
import stat
import struct
from collections.abc import Sequence
from functools import partial
from typing import Protocol, final

from shoal.runtime.shared_memory import SEMAPHORE_BYTES, Semaphore, create_anonymous_memory, has_anonymous_memory
from shoal.runtime.waiting import TICK, Patience

_CHUNK = 256 << 10
_SLOTS = 8
_LENGTH = struct.Struct("<Q")
_RING = _SLOTS * _CHUNK


class Pipe(Protocol):
    """One end of a stream. Every wait goes through `Patience`, so none outlasts the other process."""

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        """Sends the pieces, one after another."""

    def read(self) -> memoryview:
        """Waits for some bytes, which are valid until the next call of any method but `write`."""

    def has_data(self) -> bool:
        """Whether `read` would return at once."""


def create_pipe() -> tuple[int, int]:
    """A descriptor for the client's end of a pipe, and one for the helper's."""
    if not has_anonymous_memory():
        ours, theirs = socket.socketpair()
        return ours.detach(), theirs.detach()
    descriptor = create_anonymous_memory(2 * _RING + 4 * SEMAPHORE_BYTES)
    with mmap.mmap(descriptor, 0) as memory:
        for position, count in enumerate((0, _SLOTS, 0, _SLOTS)):
            Semaphore.initialise(_address_of(memory) + 2 * _RING + position * SEMAPHORE_BYTES, count)
    return descriptor, os.dup(descriptor)


def open_pipe(descriptor: int, patience: Patience, *, is_client: bool) -> Pipe:
    """One end of what `create_pipe` made. It takes the descriptor over."""
    if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        return SocketPipe(descriptor, patience)
    return RingPipe(descriptor, patience, int(is_client))


@final
class RingPipe:
    """A ring of slots in shared memory for each direction. It takes no system call while both ends are awake."""

    def __init__(self, descriptor: int, patience: Patience, side: int) -> None:
        memory = mmap.mmap(descriptor, 0)
        os.close(descriptor)
        semaphores = [
            Semaphore(_address_of(memory) + 2 * _RING + position * SEMAPHORE_BYTES, patience) for position in range(4)
        ]
        self._sent, self._room = semaphores[2 * side : 2 * side + 2]
        self._arrived, self._consumed = semaphores[2 - 2 * side : 4 - 2 * side]
        slots = [memoryview(memory)[start : start + _CHUNK] for start in range(0, 2 * _RING, _CHUNK)]
        self._outgoing, self._incoming = slots[side::2], slots[1 - side :: 2]
        self._writes = self._reads = 0
        self._has_arrived = False

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        slot, end = self._free_slot(), _LENGTH.size
        for piece in pieces:
            while len(piece) > _CHUNK - end:
                piece = memoryview(piece)
                slot[end:], piece = piece[: _CHUNK - end], piece[_CHUNK - end :]
                self._publish(slot, _CHUNK)
                slot, end = self._free_slot(), _LENGTH.size
            slot[end : end + len(piece)] = piece
            end += len(piece)
        self._publish(slot, end)

    def read(self) -> memoryview:
        if self._reads:
            self._consumed.post()  # The slot that the last call returned.
        if not self._has_arrived:
            self._arrived.take()
        slot = self._incoming[self._reads % _SLOTS]
        self._reads, self._has_arrived = self._reads + 1, False
        return slot[_LENGTH.size : _LENGTH.unpack_from(slot)[0]]

    def has_data(self) -> bool:
        self._has_arrived = self._has_arrived or not self._arrived.fails_to_take()
        return self._has_arrived

    def _free_slot(self) -> memoryview:
        self._room.take()
        self._writes += 1
        return self._outgoing[(self._writes - 1) % _SLOTS]

    def _publish(self, slot: memoryview, end: int) -> None:
        _LENGTH.pack_into(slot, 0, end)
        self._sent.post()


@final
class SocketPipe:
    """A Unix socket. It raises `ConnectionError` once the other process has gone."""

    def __init__(self, descriptor: int, patience: Patience) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(False)
        self._patience = patience
        self._buffer = memoryview(bytearray(_CHUNK))
        readable, writable = select.poll(), select.poll()
        readable.register(descriptor, select.POLLIN)
        writable.register(descriptor, select.POLLOUT)
        self._until_readable = partial(readable.poll, 0), partial(readable.poll, TICK * 1000)
        self._until_writable = partial(writable.poll, 0), partial(writable.poll, TICK * 1000)

    def __del__(self) -> None:
        self._socket.close()

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        for whole in pieces:
            piece = memoryview(whole)
            while piece:
                try:
                    piece = piece[self._socket.send(piece) :]
                except BlockingIOError:
                    self._patience.wait(*self._until_writable)

    def read(self) -> memoryview:
        self._patience.wait(*self._until_readable)
        if not (size := self._socket.recv_into(self._buffer)):
            raise ConnectionResetError("The other process has gone.")
        return self._buffer[:size]

    def has_data(self) -> bool:
        return bool(self._until_readable[0]())

    def send_descriptor(self, descriptor: int) -> None:
        """Passes an open file, over a pipe that carries nothing else."""
        self._patience.wait(*self._until_writable)
        socket.send_fds(self._socket, [b"f"], [descriptor])

    def receive_descriptor(self) -> int:
        """The file that the other end passed to `send_descriptor`."""
        self._patience.wait(*self._until_readable)
        _, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not descriptors:
            raise ConnectionResetError("The other process has gone.")
        return descriptors[0]


def _address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
