"""How a message travels: as a *payload*, which is cut into frames or left in memory that both ends map.

ZeroMQ limits the size of a frame, but buffers any number of them in one multipart message. So each piece is sent
by itself: first a head that states the payload's size, then pieces that each follow an empty frame.
"""

import mmap
import os
import secrets
import struct
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple, final

import numpy as np
import zmq

MESSAGE_LIMIT = 4 << 30
PIECE = 256 << 10  # CURVE encrypts these three times as fast as one large frame.
FRAME_LIMIT = PIECE + 1024
HEAD = struct.Struct("<B?Q")  # The kind, whether the payload is in shared memory, and its size.

_CONTENTS = struct.Struct("<QQ")  # The length of the body, and the number of blobs.
_ALIGNMENT = 64
_MORE = int(zmq.SNDMORE)

Blobs = Sequence[memoryview]


class Kind(IntEnum):
    OPEN = 0
    """A client names its service, and the server agrees."""
    DATA = 1
    ERROR = 2
    """A pickled exception, for the client to raise."""
    OUTPUT = 3
    """Something that the service has printed, logged or warned of."""
    PROBE = 4
    """It means nothing. Sending it tells a server whether the client is still there."""


class Message(NamedTuple):
    """Blobs in shared memory are valid until the same end sends another message that has any."""

    kind: int
    body: bytes
    blobs: Blobs


def pack(body: bytes, blobs: Blobs = (), into: memoryview | None = None) -> memoryview:
    """A payload, which is a copy of the body and the blobs."""
    start = _CONTENTS.pack(len(body), len(blobs))
    if not blobs:
        return memoryview(start + body)
    start += struct.pack(f"<{len(blobs)}Q", *map(len, blobs)) + body
    places, size = _lay_out(len(start), [len(blob) for blob in blobs])
    _check_size(size)
    payload = np.zeros(size, np.uint8).data if into is None else into[:size]
    payload[: len(start)] = start
    for place, blob in zip(places, blobs, strict=True):
        payload[place] = blob
    return payload


def unpack(kind: int, payload: memoryview) -> Message:
    """The inverse of `pack`. The blobs are views of the payload."""
    with suppress(struct.error):
        length, count = _CONTENTS.unpack_from(payload)
        start = _CONTENTS.size + 8 * count
        places, size = _lay_out(start + length, struct.unpack_from(f"<{count}Q", payload, _CONTENTS.size))
        if size == len(payload):
            return Message(kind, bytes(payload[start : start + length]), [payload[place] for place in places])
    raise ValueError(f"A message of {len(payload):,} bytes was refused, because it is truncated or malformed.")


def _lay_out(end: int, sizes: Sequence[int]) -> tuple[list[slice], int]:
    places = []
    for size in sizes:
        start = end + -end % _ALIGNMENT
        places.append(slice(start, end := start + size))
    return places, end


def _check_size(size: int) -> None:
    if size > MESSAGE_LIMIT:
        raise ValueError(
            f"A message of {size:,} bytes was refused, because the limit is {MESSAGE_LIMIT:,}. "
            "Have the task read large data by itself, or spread the model over more servers."
        )


@final
class Wire:
    """One end of one connection. On a server, `route` names the client."""

    def __init__(self, socket: Any, route: bytes | None = None) -> None:
        self._socket, self._route = socket, route
        self._outbox: memoryview | None = None
        self._inbox: memoryview | None = None
        self._kind, self._unfinished, self._received = 0, memoryview(b""), 0
        self._is_skipping = False

    @property
    def shares_memory(self) -> bool:
        return self._outbox is not None

    def share(self, descriptor: int) -> None:
        """From now on, blobs go through this memory. That suits only a client that waits for each reply."""
        memory = memoryview(mmap.mmap(descriptor, 2 * MESSAGE_LIMIT))
        halves = memory[:MESSAGE_LIMIT], memory[MESSAGE_LIMIT:]
        self._outbox, self._inbox = halves if self._route is None else halves[::-1]

    def send(self, kind: int, body: bytes = b"", blobs: Blobs = ()) -> None:
        """Queues a copy of the message, without waiting."""
        if blobs and self._outbox is not None:
            self._send_frame(HEAD.pack(kind, True, len(pack(body, blobs, self._outbox))))
        else:
            self.send_payload(kind, pack(body, blobs))

    def send_payload(self, kind: int, payload: memoryview) -> None:
        """Queues what `pack` made."""
        _check_size(len(payload))
        self._send_frame(HEAD.pack(kind, False, len(payload)) + payload[:PIECE])
        for start in range(PIECE, len(payload), PIECE):
            self._send_frame(b"", _MORE)
            self._socket.send(payload[start : start + PIECE], copy=False)

    def take(self, frames: Sequence[memoryview]) -> Message | None:
        """The message that these frames complete, if any. A bad one raises `ValueError`, and is skipped."""
        try:
            return self._continue(frames[1]) if len(frames) == 2 else self._begin(frames)
        except ValueError:
            self._unfinished, self._is_skipping = memoryview(b""), True
            raise

    def _send_frame(self, frame: bytes, flags: int = 0) -> None:
        if self._route is not None:
            self._socket.send(self._route, _MORE)
        self._socket.send(frame, flags)

    def _begin(self, frames: Sequence[memoryview]) -> Message | None:
        if self._unfinished or len(frames) != 1 or len(frames[0]) < HEAD.size:
            raise ValueError("A message was refused, because it is truncated or malformed.")
        kind, is_shared, size = HEAD.unpack_from(frames[0])
        _check_size(size)
        first, self._is_skipping = frames[0][HEAD.size :], False
        if is_shared and self._inbox is not None:
            return unpack(kind, self._inbox[:size])
        if len(first) < PIECE or size <= PIECE:
            return unpack(kind, memoryview(bytearray(first[: size + 1] if len(first) >= size else b"")))
        self._kind, self._unfinished, self._received = kind, np.empty(size, np.uint8).data, 0
        return self._continue(first)

    def _continue(self, piece: memoryview) -> Message | None:
        if self._is_skipping:
            return None
        if len(piece) != min(PIECE, len(self._unfinished) - self._received):
            raise ValueError("A message was refused, because it is truncated or malformed.")
        self._unfinished[self._received : self._received + len(piece)] = piece
        self._received += len(piece)
        if self._received < len(self._unfinished):
            return None
        payload, self._unfinished, self._received = self._unfinished, memoryview(b""), 0
        return unpack(self._kind, payload)


def receive_frames(socket: Any, flags: int = 0) -> list[memoryview] | None:
    """The next multipart message, or None if the socket's timeout passes first."""
    try:
        frames = [socket.recv(flags, copy=False)]
    except zmq.Again:
        return None
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return [frame.buffer for frame in frames]


class Offer(NamedTuple):
    """Where a process of the same user, on the same host, finds a client's shared memory."""

    process: int
    descriptor: int
    name: str

    @staticmethod
    def create() -> "Offer":
        """The memory takes up only the pages that messages come to use."""
        name = f"shoal-{secrets.token_hex(16)}"
        descriptor = os.memfd_create(name)
        os.ftruncate(descriptor, 2 * MESSAGE_LIMIT)
        return Offer(os.getpid(), descriptor, name)

    def accept(self, wire: Wire) -> None:
        """Maps the memory if it is here. On another host the path means something else, or nothing."""
        path = f"/proc/{self.process}/fd/{self.descriptor}"
        with suppress(OSError):
            if self.name in os.readlink(path):
                with open(path, "r+b", buffering=0) as file:
                    wire.share(file.fileno())
