"""Notes between hosts: each host's leader collects its replicas', and the chief's hub relays them to the others."""

import struct
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import final

from shoal.collectives.group import ON_HOST, Group
from shoal.runtime.network.sockets import Hub, Spoke
from shoal.runtime.waiting import TICK, Patience

_ON_HOST = ON_HOST.encode()


@final
class Relay:
    """One replica's end."""

    def __init__(
        self, host: Group, hosts: Sequence[Sequence[int]], end: Hub | Spoke | None, patience: Patience
    ) -> None:
        """`hosts` has the ranks on each host, leader first. Only leaders have an `end`."""
        self._host, self._hosts, self._end, self._patience = host, hosts, end, patience
        self._ranks = list(chain.from_iterable(hosts))

    def swap(self, note: bytes) -> list[bytes]:
        """Every replica's note, or only this host's if all of those are for one call that stays on the host."""
        notes = self._host._swap(note)
        if len(self._hosts) == 1:
            return notes
        if note.startswith(_ON_HOST) and len({other.partition(b"\0")[0] for other in notes}) == 1:
            return notes
        if isinstance(self._end, Hub):
            everything = self._relay(self._end, notes)
        else:
            everything = self._ask(self._end, notes) if self._end else b""
        return _unpack(self._host._swap(everything)[0], len(self._ranks))

    def close(self) -> None:
        if self._end is not None:
            self._end.close()

    def _ask(self, spoke: Spoke, notes: list[bytes]) -> bytes:
        spoke.send(_pack(notes))
        self._patience.block(lambda: spoke.socket.poll(TICK * 1000))
        return bytes(spoke.socket.recv())

    def _relay(self, hub: Hub, own: list[bytes]) -> bytes:
        by_host = {0: own}

        def receive() -> bool:
            count = len(by_host)
            by_host.update((host, _unpack(packed, len(self._hosts[host]))) for host, packed in hub.receive(TICK))
            return len(by_host) > count

        while len(by_host) < len(self._hosts):
            self._patience.block(receive)
        notes = chain.from_iterable(by_host[host] for host in range(len(by_host)))
        everything = _pack([note for _, note in sorted(zip(self._ranks, notes, strict=True))])
        for host in range(1, len(self._hosts)):
            hub.send(host, everything)
        return everything


def _pack(notes: list[bytes]) -> bytes:
    """Notes are nearly always equal, so a meeting's bytes do not grow with the cluster."""
    if notes.count(notes[0]) == len(notes):
        return b"=" + notes[0]
    return b"".join([b"*", struct.pack(f"<{len(notes)}I", *map(len, notes)), *notes])


def _unpack(packed: bytes, count: int) -> list[bytes]:
    if packed.startswith(b"="):
        return [packed[1:]] * count
    bounds = accumulate(struct.unpack_from(f"<{count}I", packed, 1), initial=1 + 4 * count)
    return [packed[start:stop] for start, stop in pairwise(bounds)]
