"""Collectives between the processes of one host, through memory that they share.

Each replica has two slots for notes and two for data, and uses them in turn: once everyone has passed the next
barrier, nobody is still reading the older one. Tensors go through the slots in pieces that stay in cache, so
they can be anywhere in memory.
"""

import ctypes
import mmap
import os
import struct
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, final

import torch

from shoal.collectives.barrier import Barrier
from shoal.collectives.group import Group, Plan, Route, scale_into
from shoal.collectives.star import Star
from shoal.runtime.interrupts import shield
from shoal.runtime.shared_memory import create_anonymous_memory

PIECE = 1 << 20
_NOTE = 16 << 10
_LENGTH = struct.Struct("<Q")
_ROOM = _NOTE - _LENGTH.size
_SPLIT_SUM_FROM = 64 << 10  # Bytes from which it pays for each replica to add up one part only.
_CACHED_VIEWS = 512


class _Slots(NamedTuple):
    """One turn's slots, as vectors of one dtype and length."""

    whole: list[torch.Tensor]
    """Each replica's."""
    parts: list[torch.Tensor]
    """The part of each that this replica adds up, beginning with the one that takes the total."""
    totals: list[tuple[int, int, int]]
    """For each part: its offset in the vector, the address of its total, and its size."""


@final
class SharedMemoryGroup(Group):
    """Tensors on accelerators pass through the host."""

    def __init__(self, star: Star, devices: Sequence[torch.device], plan: Plan) -> None:
        super().__init__(star.rank, devices, plan)
        self._star = star
        slots = [(turn, rank) for turn in range(2) for rank in range(self.size)]
        notes_at = len(slots) * PIECE
        barrier_at = notes_at + len(slots) * _NOTE
        total = barrier_at + Barrier.bytes_for(self.size)

        descriptor = create_anonymous_memory(total) if self.rank == 0 else star.share_descriptor(None)
        self._memory = mmap.mmap(descriptor, total)
        self._bytes = torch.frombuffer(self._memory, dtype=torch.uint8)
        self._address = self._bytes.data_ptr()
        if self.rank == 0:
            Barrier.initialise(self._address + barrier_at, self.size)
            star.share_descriptor(descriptor)
        os.close(descriptor)

        self._barrier = Barrier(self._address + barrier_at, self.rank, self.size, star.patience)
        ranks = range(self.size)
        self._note_slots = [[notes_at + (turn * self.size + rank) * _NOTE for rank in ranks] for turn in range(2)]
        self._data_slots = [[(turn * self.size + rank) * PIECE for rank in ranks] for turn in range(2)]
        self._note_turn = self._data_turn = 0
        self._views: dict[tuple[int, torch.dtype, int], _Slots] = {}

    @property
    def shares_memory(self) -> bool:
        return True

    def allocate_shared(self, call: str, size: int) -> int:
        descriptor = create_anonymous_memory(size) if self.rank == 0 else None
        try:
            with shield:
                self.meet(f"{call} ({size} bytes)")
                return self._star.share_descriptor(descriptor)
        except BaseException:
            if descriptor is not None:
                os.close(descriptor)
            raise

    def begin(self) -> None:
        super().begin()
        self._data_turn = 0  # A failed step may have left the replicas on different turns.

    def _swap(self, note: bytes) -> list[bytes]:
        memory, length = self._memory, len(note)
        self._note_turn ^= 1
        slots = self._note_slots[self._note_turn]
        written = _LENGTH.pack(length) + note[:_ROOM]
        start, size = slots[self.rank], len(written)
        memory[start : start + size] = written
        self._barrier.wait()
        if length <= _ROOM:
            for start in slots:
                if memory[start : start + size] != written:
                    break
            else:
                return [note] * self.size
        return self._read_notes(note, slots)

    def _read_notes(self, note: bytes, slots: list[int]) -> list[bytes]:
        lengths = [_LENGTH.unpack_from(self._memory, start)[0] for start in slots]
        chunks: list[list[bytes]] = [[] for _ in slots]
        for done in range(0, max(lengths), _ROOM):
            if done:
                self._note_turn ^= 1
                slots, more = self._note_slots[self._note_turn], note[done : done + _ROOM]
                start = slots[self.rank] + _LENGTH.size
                self._memory[start : start + len(more)] = more
                self._barrier.wait()
            for received, slot, length in zip(chunks, slots, lengths, strict=True):
                start = slot + _LENGTH.size
                received.append(self._memory[start : start + max(0, min(_ROOM, length - done))])
        return [b"".join(received) for received in chunks]

    def _next_slots(self, dtype: torch.dtype, count: int) -> _Slots:
        self._data_turn ^= 1
        key = self._data_turn, dtype, count
        if (slots := self._views.get(key)) is None:
            if len(self._views) >= _CACHED_VIEWS:
                self._views.clear()
            with torch.inference_mode(False):
                slots = self._views[key] = self._view_slots(dtype, count)
        return slots

    def _view_slots(self, dtype: torch.dtype, count: int) -> _Slots:
        starts, unit = self._data_slots[self._data_turn], dtype.itemsize
        whole = [self._bytes[start : start + count * unit].view(dtype) for start in starts]
        bounds = list(pairwise(count * rank // self.size for rank in range(self.size + 1)))
        # A total is made in the next replica's slot: lines that change hands whole move between cores fastest.
        parts = [whole[(self.rank + step) % self.size][slice(*bounds[self.rank])] for step in range(1, self.size + 1)]
        totals = [
            (first * unit, self._address + starts[(rank + 1) % self.size] + first * unit, (last - first) * unit)
            for rank, (first, last) in enumerate(bounds)
        ]
        return _Slots(whole, parts, totals)

    def _sum(self, call: str, source: torch.Tensor, target: torch.Tensor, scale: float) -> None:
        if not source.is_cpu:
            on_host = source.cpu()
            self._sum(call, on_host, on_host, scale)
            target.copy_(on_host)
        elif source.nbytes < _SPLIT_SUM_FROM:
            slots = self._next_slots(source.dtype, source.numel()).whole
            scale_into(source, slots[self.rank], scale)
            self.meet(call)
            torch.add(slots[0], slots[1], out=target)  # In the order of replicas, so that all round alike.
            for slot in slots[2:]:
                target.add_(slot)
        else:
            address = target.data_ptr()
            for piece in _pieces(source):
                self._sum_in_parts(call, piece, address, scale)
                address += PIECE

    def _sum_in_parts(self, call: str, source: torch.Tensor, target_address: int, scale: float) -> None:
        slots = self._next_slots(source.dtype, source.numel())
        scale_into(source, slots.whole[self.rank], scale)
        self.meet(call)
        total, *others = slots.parts
        for part in others:
            total.add_(part)
        self.meet(call)
        for offset, address, size in slots.totals:
            ctypes.memmove(target_address + offset, address, size)

    def _sum_scatter(self, call: str, source: torch.Tensor, target: torch.Tensor) -> None:
        if not source.is_cpu:
            self._sum_scatter(call, source.cpu(), on_host := torch.empty_like(target, device="cpu"))
            target.copy_(on_host)
            return
        others = [rank for rank in range(self.size) if rank != self.rank]
        parts, count = source.view(self.size, len(target)), PIECE // source.element_size() // len(others)
        for start in range(0, max(1, len(target)), count):
            pieces, total = parts[:, start : start + count], target[start : start + count]
            slots = [
                slot.view(len(others), len(total))
                for slot in self._next_slots(source.dtype, len(others) * len(total)).whole
            ]
            for row, receiver in enumerate(others):
                slots[self.rank][row].copy_(pieces[receiver])
            self.meet(call)
            first, *rest = (slots[sender][self.rank - (self.rank > sender)] for sender in others)
            torch.add(pieces[self.rank], first, out=total)
            for piece in rest:
                total.add_(piece)

    def _spread(self, call: str, parts: Sequence[torch.Tensor]) -> None:
        on_host = [part if part.is_cpu else part.cpu() for part in parts]
        spans = [(part.data_ptr(), part.nbytes) for part in on_host]
        for done in range(0, max(1, *(size for _, size in spans)), PIECE):
            self._data_turn ^= 1
            copies = [
                (address + done, self._address + slot, max(0, min(PIECE, size - done)))
                for (address, size), slot in zip(spans, self._data_slots[self._data_turn], strict=True)
            ]
            own, slot, size = copies.pop(self.rank)
            ctypes.memmove(slot, own, size)
            self.meet(call)
            for copy in copies:
                ctypes.memmove(*copy)
        for part, staged in zip(parts, on_host, strict=True):
            if part is not staged:
                part.copy_(staged)

    def _add_along(self, call: str, vector: torch.Tensor, routes: Sequence[Route]) -> None:
        senders = [sender for sender, receiver in routes if receiver == self.rank]
        is_sender = any(sender == self.rank for sender, _ in routes)
        for piece in _pieces(vector):
            slots = self._next_slots(piece.dtype, piece.numel()).whole
            if is_sender:
                slots[self.rank].copy_(piece)
            self.meet(call)
            for sender in senders:
                piece.add_(slots[sender].to(piece.device))


def _pieces(vector: torch.Tensor) -> Sequence[torch.Tensor]:
    return (vector,) if vector.nbytes <= PIECE else vector.split(PIECE // vector.element_size())
