"""The interface of a group of replicas, and all that does not depend on how bytes travel.

Every replica must make the same calls in the same order. Each call begins by *meeting*: replicas swap short
notes that say what they are about to do. So a disagreement is seen by all of them at once, before any tensor
moves, and a replica whose step has failed needs only to say so in its next note.
"""

import pickle
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shoal.errors import MismatchError
from shoal.runtime.interrupts import Aborted, shield

Route = tuple[int, int]
"""The replica that sends, and the one that receives."""

_FAILED = b"!"
_OPTIONAL = "?"
_SMALL = 32 << 10  # Bytes below which a tensor costs less to copy into a pack than to send by itself.
_PACK = 1 << 20
_LIBRARIES = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))


class Plan(NamedTuple):
    """How a group adds tensors up."""

    rounds: Sequence[Sequence[Route]] | None = None
    """Routes that lead partial sums to the first replica, or None for the engine's own all-reduce."""
    num_packs: int | None = None
    """How many tensors a list is joined into: 0 joins nothing, and None joins the small ones."""


class Group(ABC):
    """This replica's end of a group."""

    def __init__(self, rank: int, devices: Sequence[torch.device], plan: Plan) -> None:
        self.rank, self.size, self.device = rank, len(devices), devices[rank]
        self.is_uniform = len({device.type for device in devices}) == 1
        """Whether equal operations on equal inputs round alike on every replica."""
        self.is_on_cpus = all(device.type == "cpu" for device in devices)
        self._plan = plan
        self._failure: BaseException | None = None

    # What an engine provides. Tensors are contiguous vectors.

    @abstractmethod
    def _swap(self, note: bytes) -> list[bytes]:
        """Waits for every replica's note. It is never interrupted, unless a replica is lost."""

    @abstractmethod
    def _sum(self, call: str, source: torch.Tensor, target: torch.Tensor, scale: float) -> None:
        """Meets, and writes the sum of every replica's `source` times its `scale` to `target`."""

    @abstractmethod
    def _spread(self, call: str, parts: Sequence[torch.Tensor]) -> None:
        """Meets, and fills `parts[rank]` on every replica with the values that it has on replica `rank`."""

    @abstractmethod
    def _add_along(self, call: str, vector: torch.Tensor, routes: Sequence[Route]) -> None:
        """Meets, and adds each sender's vector to its receiver's."""

    def allocate_shared(self, call: str, size: int) -> int:
        """A descriptor of `size` zero bytes that every replica can map, if the group `shares_memory`."""
        raise RuntimeError("The replicas share no memory.")

    @property
    def shares_memory(self) -> bool:
        """Whether `allocate_shared` works."""
        return False

    def close(self) -> None:  # noqa: B027
        """Frees what the group holds."""

    # Meeting

    def begin(self) -> None:
        """Starts a step, and forgets the failure of the last."""
        self._failure = None

    def meet(self, call: str, payload: bytes = b"") -> list[bytes]:
        """Every replica's `payload`. `call` says in words what this replica is doing, and must be alike on all."""
        return self._meet(call, payload) or []

    def meet_if_all_do(self, call: str, payload: bytes) -> list[bytes] | None:
        """Like `meet`, but returns None if any other replica does something else next."""
        return self._meet(_OPTIONAL + call, payload)

    def fail(self) -> None:
        """Ends the step on every replica, at its next meeting. Only one replica need call this."""
        if self._failure is None:
            self._failure = Aborted()
            self._swap(_FAILED)

    def _meet(self, call: str, payload: bytes) -> list[bytes] | None:
        head = call.encode() + b"\0"
        note = head + payload
        with shield:
            while self._failure is None:
                notes = self._swap(note)
                if notes.count(note) == self.size:
                    return [payload] * self.size
                if all(other.startswith(head) for other in notes):
                    return [other[len(head) :] for other in notes]
                if _FAILED in notes:
                    self._failure = Aborted()
                elif not any(other.startswith(_OPTIONAL.encode()) for other in notes):
                    self._failure = self._mismatch(call)
                elif call.startswith(_OPTIONAL):
                    return None
            raise self._failure

    def _mismatch(self, call: str) -> MismatchError:
        frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_LIBRARIES)]
        in_step = frames and not call.startswith("the end")
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if in_step else ""
        sides = self._swap(f"\n  replica {self.rank} reached {call}{place}".encode(errors="backslashreplace"))
        return MismatchError(
            f"The replicas disagree about what comes next:{b''.join(sides).decode()}\n"
            "Every replica must call backward(), optimizer.step() and each collective in the same order, and with "
            "the same shapes. Base a condition around one of them on a value from all_reduce."
        )

    # Collectives. Those that take a `call` pass it to `meet`.

    def sum_into(self, call: str, source: torch.Tensor, target: torch.Tensor, scale: float = 1.0) -> None:
        """Writes the sum over replicas of `source * scale` to `target`, which may be `source`.

        Both are contiguous vectors. With a scale of 0, even NaN counts for nothing.
        """
        with shield:
            if self._plan.rounds is None:
                self._sum(call, source, target, scale)
                return
            scale_into(source, target, scale)
            for routes in self._plan.rounds:
                self._add_along(call, target, routes)
            self.broadcast(call, target)

    def sum_all(self, call: str, vectors: Sequence[torch.Tensor], scale: float = 1.0) -> None:
        """`sum_into` for each vector, in place."""
        with shield:
            for pack in _packs(vectors, self._plan.num_packs):
                joined = pack[0] if len(pack) == 1 else torch.cat(pack)
                self.sum_into(f"{call} on {joined.numel()} {joined.dtype}", joined, joined, scale)
                if len(pack) > 1:
                    torch.split_with_sizes_copy(joined, [vector.numel() for vector in pack], out=pack)

    def spread(self, call: str, parts: Sequence[torch.Tensor]) -> None:
        """Fills the vector `parts[rank]`, on every replica, with the values that it has on replica `rank`."""
        with shield:
            self._spread(call, parts)

    def broadcast(self, call: str, vector: torch.Tensor, source: int = 0) -> None:
        """Fills a vector with the values that it has on replica `source`."""
        self.spread(call, [vector if rank == source else vector[:0] for rank in range(self.size)])

    def all_gather(self, call: str, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Every replica's tensor. They may differ in shape."""
        with shield:
            shapes = self.all_gather_objects(f"{call} of {tensor.dtype}", tuple(tensor.shape))
            parts = [tensor.new_empty(shape) for shape in shapes]
            parts[self.rank].copy_(tensor.detach())
            self._spread(call, [part.view(-1) for part in parts])
        return parts

    def all_gather_objects(self, call: str, value: Any) -> list[Any]:
        """Every replica's value."""
        return [pickle.loads(note) for note in self.meet(call, pickle.dumps(value))]


def scale_into(source: torch.Tensor, target: torch.Tensor, scale: float) -> None:
    """`target[:] = source * scale`, where a scale of 0 also removes NaN."""
    if scale == 0:
        target.zero_()
    elif scale != 1:
        torch.mul(source, scale, out=target)
    elif target is not source:
        target.copy_(source)


def _packs(vectors: Sequence[torch.Tensor], count: int | None) -> Iterator[list[torch.Tensor]]:
    """Lists of vectors of one dtype, to be joined. The rule is `Plan.num_packs`."""
    by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
    for vector in vectors:
        if count == 0 or (count is None and vector.nbytes >= _SMALL):
            yield [vector]
        else:
            by_dtype.setdefault(vector.dtype, []).append(vector)
    for alike in by_dtype.values():
        limit = _PACK if count is None else max(1, sum(vector.nbytes for vector in alike)) / count
        packs: dict[int, list[torch.Tensor]] = {}
        filled = 0
        for vector in alike:
            packs.setdefault(int((filled + vector.nbytes / 2) / limit), []).append(vector)
            filled += vector.nbytes
        yield from packs.values()
