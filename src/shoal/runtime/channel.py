"""Messages between two processes of one client, over a socket pair that nobody else can reach."""

import select
import socket
import struct
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from shoal.runtime.memory import view_bytes
from shoal.runtime.waiting import TICK, Patience

_HEADER = struct.Struct("<BQI")  # The kind, the length of the body, the number of blobs.
_SOCKET_BUFFER = 4 << 20
_JOIN_BELOW = 16 << 10  # Copying this little is cheaper than one more system call.


class Message(NamedTuple):
    """A message as it arrives. Blobs are received straight into storages that tensors can use."""

    kind: int
    body: bytes
    blobs: Sequence[torch.UntypedStorage]
    error: MemoryError | None = None


class Channel:
    """One end of a connection. Every wait goes through `Patience`, so none outlasts the peer."""

    def __init__(self, connection: socket.socket, patience: Patience) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        self._socket = connection
        self._patience = patience
        self._unread = b""
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(connection, select.POLLIN)
        self._writable.register(connection, select.POLLOUT)
        self._until_readable = partial(self._readable.poll, 0), partial(self._readable.poll, TICK * 1000)
        self._until_writable = partial(self._writable.poll, 0), partial(self._writable.poll, TICK * 1000)

    def send(self, kind: int, body: bytes = b"", blobs: Sequence[memoryview] = ()) -> None:
        """Sends a message, or raises `ConnectionError`."""
        head = _HEADER.pack(kind, len(body), len(blobs))
        if not blobs:
            self._write(head + body)
            return
        sizes = [len(blob) for blob in blobs]
        head += struct.pack(f"<{len(sizes)}Q", *sizes) + body
        for piece in [b"".join((head, *blobs))] if sum(sizes) < _JOIN_BELOW else (head, *blobs):
            self._write(piece)

    def receive(self) -> Message:
        """The next message. One that does not fit in memory is skipped, and comes as its kind with an `error`."""
        kind, length, count = _HEADER.unpack(self._read(_HEADER.size))
        if not count:
            return Message(kind, self._read(length), ())
        sizes = struct.unpack(f"<{count}Q", self._read(8 * count))
        body = self._read(length)
        try:
            blobs = [torch.UntypedStorage(size) for size in sizes]
        except RuntimeError:
            for start in range(0, total := sum(sizes), _JOIN_BELOW):
                self._read(min(_JOIN_BELOW, total - start))
            advice = "Use fewer replicas, or a smaller model or batch."
            return Message(
                kind, b"", (), MemoryError(f"No memory is left for {total:,} bytes of tensors. {advice}")
            )
        for blob, size in zip(blobs, sizes, strict=True):
            self._read_into(view_bytes(blob, blob.data_ptr(), size))
        return Message(kind, body, blobs)

    def has_message(self) -> bool:
        """Whether `receive` would find the start of a message, or the end of the connection."""
        return bool(self._unread or self._readable.poll(0))

    def send_descriptor(self, descriptor: int) -> None:
        """Passes an open file to the peer, over a channel that carries no messages."""
        self._patience.wait(*self._until_writable)
        socket.send_fds(self._socket, [b"f"], [descriptor])

    def receive_descriptor(self) -> int:
        """The file that the peer passed to `send_descriptor`."""
        self._patience.wait(*self._until_readable)
        _, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not descriptors:
            raise ConnectionResetError("The other process has gone.")
        return descriptors[0]

    def close(self) -> None:
        """Closes this end."""
        self._socket.close()

    def _write(self, data: bytes | memoryview) -> None:
        while data:
            try:
                sent = self._socket.send(data)
            except BlockingIOError:
                self._patience.wait(*self._until_writable)
            else:
                data = memoryview(data)[sent:] if sent < len(data) else b""

    def _read(self, size: int) -> bytes:
        if size > _JOIN_BELOW:
            self._read_into(memoryview(long := bytearray(size)))
            return bytes(long)
        while len(self._unread) < size:
            self._patience.wait(*self._until_readable)
            if not (more := self._socket.recv(4096)):
                raise ConnectionResetError("The other process has gone.")
            self._unread += more
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    def _read_into(self, target: memoryview) -> None:
        filled = min(len(target), len(self._unread))
        target[:filled], self._unread = self._unread[:filled], self._unread[filled:]
        while filled < len(target):
            self._patience.wait(*self._until_readable)
            if not (received := self._socket.recv_into(target[filled:])):
                raise ConnectionResetError("The other process has gone.")
            filled += received
