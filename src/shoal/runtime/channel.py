"""Messages on a pipe."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from shoal.runtime.memory import view_bytes
from shoal.runtime.pipes import Pipe

_HEADER = struct.Struct("<BQI")  # The kind, the length of the body, the number of blobs.


class Message(NamedTuple):
    """A message as it arrives. Blobs are received straight into storages that tensors can use."""

    kind: int
    body: bytes
    blobs: Sequence[torch.UntypedStorage]
    error: MemoryError | None = None
    """It did not fit in memory, and has been skipped."""


class Channel:
    """One end of a connection."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._unread = memoryview(b"")

    def send(self, kind: int, body: bytes = b"", blobs: Sequence[memoryview] = ()) -> None:
        """Sends a message."""
        head = _HEADER.pack(kind, len(body), len(blobs))
        if blobs:
            head += struct.pack(f"<{len(blobs)}Q", *map(len, blobs))
        self._pipe.write((head + body, *blobs))

    def receive(self, before_blobs: Callable[[int], None] | None = None) -> Message:
        """Waits for the next message. `before_blobs` is told its kind before memory is allocated for any."""
        kind, length, count = _HEADER.unpack(self._read(_HEADER.size))
        if not count:
            return Message(kind, self._read(length), ())
        sizes = struct.unpack(f"<{count}Q", self._read(8 * count))
        body = self._read(length)
        if before_blobs is not None:
            before_blobs(kind)
        try:
            blobs = [torch.UntypedStorage(size) for size in sizes]
        except RuntimeError:
            self._read_into(None, sum(sizes))
            advice = "Use fewer replicas, or a smaller model or batch."
            return Message(kind, b"", (), MemoryError(f"No memory is left for {sum(sizes):,} bytes. {advice}"))
        for blob, size in zip(blobs, sizes, strict=True):
            self._read_into(view_bytes(blob, blob.data_ptr(), size), size)
        return Message(kind, body, blobs)

    def has_message(self) -> bool:
        """Whether the start of a message has arrived."""
        return bool(self._unread) or self._pipe.has_data()

    def _read(self, size: int) -> bytes:
        unread = self._unread or (self._pipe.read() if size else self._unread)
        if size <= len(unread):
            self._unread = unread[size:]
            return unread[:size].tobytes()
        self._unread = unread
        self._read_into(memoryview(data := bytearray(size)), size)
        return bytes(data)

    def _read_into(self, target: memoryview | None, size: int) -> None:
        done = 0
        while done < size:
            unread = self._unread or self._pipe.read()
            piece, self._unread = unread[: size - done], unread[size - done :]
            if target is not None:
                target[done : done + len(piece)] = piece
            done += len(piece)
