"""The interface of a group of replicas, and all that does not depend on how bytes travel.

Every replica must make the same calls in the same order. Each call begins by *meeting*: replicas swap short
notes that say what they are about to do. So a disagreement is seen by all of them at once, before any tensor
moves, and a replica whose step has failed needs only to say so in its next note.
"""

import json
import math
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from shoal import plain_data
from shoal.errors import MismatchError
from shoal.runtime import memory
from shoal.runtime.interrupts import Aborted, shield

Route = tuple[int, int]
"""The replica that sends, and the one that receives."""

ON_HOST = "~"
"""Begins a call that only the replicas of one host make together."""

_FAILED = b"!"
_OPTIONAL = "?"
_SMALL = 32 << 10  # Bytes below which a tensor costs less to copy into a pack than to send by itself.
_PACK = 1 << 20
_IN_A_NOTE = 4 << 10
LIBRARIES = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))


class Plan(NamedTuple):
    """How a group adds tensors up."""

    rounds: Sequence[Sequence[Route]] | None = None
    """Routes that lead partial sums to the first replica, or None for the engine's own all-reduce."""
    num_packs: int | None = None
    """How many tensors a list is joined into: 0 joins nothing, and None joins the small ones."""
    bucket: int | None = None
    """If the group can `start_sum`, because a network or a GPU works meanwhile: the bytes to send at a time."""
    is_uniform: bool = True
    """False if devices of one kind may still round differently."""
    names: Sequence[str] | None = None
    """What errors call the members, if they are not replicas."""


class Notes(Protocol):
    """A way for notes, apart from that for tensors."""

    def swap(self, note: bytes) -> list[bytes]:
        """See `Group._swap`."""

    def close(self) -> None: ...


class Group(ABC):
    """This replica's end of a group."""

    def __init__(self, rank: int, devices: Sequence[torch.device], plan: Plan) -> None:
        self.rank, self.size, self.device = rank, len(devices), devices[rank]
        self.is_uniform = plan.is_uniform and len({device.type for device in devices}) == 1
        """Whether equal operations on equal inputs round alike on every replica."""
        self.is_on_cpus = all(device.type == "cpu" for device in devices)
        self.bucket = plan.bucket
        self.before_meeting: Callable[[], None] | None = None
        """Ends what `start_sum` has begun, since the engine must get every replica's calls in one order."""
        self.outer: Group | None = None
        """For the group of one host: that of the whole job, which deals with failure and disagreement."""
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

    def _sum_scatter(self, call: str, source: torch.Tensor, target: torch.Tensor) -> None:
        """Meets, and writes to `target` the sum over replicas of this replica's equal part of `source`."""
        self._sum(call, source, total := torch.empty_like(source), 1.0)
        target.copy_(total.view(self.size, -1)[self.rank])

    def _gather_into(self, call: str, source: torch.Tensor, target: torch.Tensor) -> None:
        """Meets, and fills `target` with every replica's `source`, which may be its own part of it."""
        parts = target.view(self.size, len(source)).unbind()
        if parts[self.rank].data_ptr() != source.data_ptr():
            parts[self.rank].copy_(source)
        self._spread(call, parts)

    def start_sum(self, vector: torch.Tensor, scale: float) -> Callable[[], None]:
        """With a `bucket`, after a meeting: begins `sum_into` in place, and returns what finishes it."""
        raise RuntimeError("The group has nothing that works in the background.")

    @property
    def world(self) -> "Group":
        """Every process that runs the step. On a mesh, a replica may be several."""
        return self

    def along(self, dimension: str) -> "Group":
        """The lane along one dimension of a mesh."""
        return self

    @property
    def host(self) -> "Group":
        """The replicas that may divide work between them, if it `shares_memory`."""
        return self

    def allocate_shared(self, call: str, size: int) -> int:
        """A descriptor of `size` zero bytes that every replica can map, if the group `shares_memory`."""
        raise RuntimeError("The replicas share no memory.")

    @property
    def shares_memory(self) -> bool:
        """Whether `allocate_shared` works."""
        return False

    def abandon(self) -> None:  # noqa: B027
        """Stops waiting for a replica that is lost. Any thread may call this."""

    def close(self) -> None:  # noqa: B027
        """Frees what the group holds."""

    # Meeting

    def begin(self) -> None:
        """Starts a step, and forgets the failure of the last."""
        self._failure = self.before_meeting = None

    def meet(self, call: str, payload: bytes = b"") -> list[bytes]:
        """Every replica's `payload`. `call` says in words what this replica is doing, and must be alike on all."""
        return self._meet(call, payload) or []

    def sized(self, call: str, tensor: torch.Tensor) -> str:
        """The call, for a collective in which every member's tensor has to be of one size and dtype."""
        return f"{call} of {tensor.numel()} {tensor.dtype}"

    def meet_if_all_do(self, call: str, payload: bytes) -> list[bytes] | None:
        """Like `meet`, but returns None if any other replica does something else next."""
        return self._meet(_OPTIONAL + call, payload)

    def fail(self) -> None:
        """Ends the step on every replica, at its next meeting. Only one replica need call this."""
        if self._failure is None:
            if self.before_meeting is not None:
                self.before_meeting()
            self._failure = Aborted()
            self._swap(_FAILED)

    def _meet(self, call: str, payload: bytes) -> list[bytes] | None:
        if self.outer is not None:
            return self.outer._meet(ON_HOST + call, payload)
        head = call.encode() + b"\0"
        note = head + payload
        with shield:
            if self.before_meeting is not None and not call.startswith(ON_HOST):
                self.before_meeting()
            while self._failure is None:
                notes = self._swap(note)
                if notes.count(note) == len(notes):
                    return [payload] * len(notes)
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
        frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(LIBRARIES)]
        in_step = frames and not call.startswith("the end")
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if in_step else ""
        side = f"\n  {self._name(self.rank)} reached {call.removeprefix(ON_HOST)}{place}"
        sides = b"".join(self._swap(side.encode(errors="backslashreplace"))).decode()
        if self._plan.names is not None:
            return MismatchError(
                f"The tasks disagree about what comes next:{sides}\n"
                "Every task must call run, reduce, gather and a checkpoint's methods, and iterate distributed "
                "datasets, in the same order. Under `if strategy.is_chief`, use only their results."
            )
        return MismatchError(
            f"The replicas disagree about what comes next:{sides}\n"
            "Every replica must call backward(), optimizer.step() and each collective in the same order, and with "
            "the same shapes. Base a condition around one of them on a value from all_reduce."
        )

    def _name(self, rank: int) -> str:
        return f"replica {rank}" if self._plan.names is None else self._plan.names[rank]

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
            if self.bucket is None:
                for pack in map(Pack, _packs(vectors, self._plan.num_packs)):
                    joined = pack.joined
                    self.sum_into(f"{call} on {joined.numel()} {joined.dtype}", joined, joined, scale)
                    pack.split()
            elif packs := list(map(Pack, _packs(vectors, None, self.bucket, self.bucket))):
                self.meet(f"{call} on {sum(pack.joined.nbytes for pack in packs)} bytes")
                for pack, finish in [(pack, self.start_sum(pack.joined, scale)) for pack in packs]:
                    finish()
                    pack.split()

    def sum_scatter(self, call: str, source: torch.Tensor, target: torch.Tensor) -> None:
        with shield:
            self._sum_scatter(call, source, target)

    def gather_into(self, call: str, source: torch.Tensor, target: torch.Tensor) -> None:
        with shield:
            self._gather_into(call, source, target)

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
            shapes = map(json.loads, self.meet(f"{call} of {tensor.dtype}", json.dumps(tensor.shape).encode()))
            parts = [tensor.new_empty(shape) for shape in shapes]
            parts[self.rank].copy_(tensor.detach())
            self._spread(call, [part.view(-1) for part in parts])
        return parts

    def exchange(self, call: str, value: Any, like: Any = None) -> list[Any]:
        """Every replica's plain data. The others' tensors are on the CPU, and their classes are those in `like`."""
        tree, tensors = plain_data.encode(value)
        layouts = [(path, str(tensor.dtype), tensor.shape) for path, tensor in tensors.items()]
        data = b"".join(memory.tensor_bytes(tensor.contiguous()) for tensor in tensors.values())  # type: ignore[union-attr]
        note = json.dumps([tree, layouts, len(data)]).encode() + b"\0" + (data if len(data) <= _IN_A_NOTE else b"")
        with shield:
            notes = self.meet(call, note)
            if not tensors and notes.count(note) == len(notes):
                return [value] * len(notes)
            heads, blobs = [], []
            for head, _, blob in (other.partition(b"\0") for other in notes):
                heads.append(json.loads(head))
                blobs.append(bytearray(blob or heads[-1][2]))
            if any(size > _IN_A_NOTE for *_, size in heads):
                blobs[self.rank][:] = data
                self._spread(call, [memory.bytes_as_tensor(blob, torch.uint8, (len(blob),)) for blob in blobs])
        return [
            value
            if rank == self.rank
            else plain_data.decode(tree, _tensors_in(blob, layouts), value if like is None else like)
            for rank, ((tree, layouts, _), blob) in enumerate(zip(heads, blobs, strict=True))
        ]


class Pack:
    """Vectors of one dtype, joined to be sent as one."""

    def __init__(self, vectors: list[torch.Tensor]) -> None:
        self._vectors = vectors
        self.joined = vectors[0] if len(vectors) == 1 else torch.cat(vectors)

    def split(self) -> None:
        """Writes the joined values back."""
        if len(self._vectors) > 1:
            torch.split_with_sizes_copy(self.joined, [vector.numel() for vector in self._vectors], out=self._vectors)


def scale_into(source: torch.Tensor, target: torch.Tensor, scale: float) -> None:
    """`target[:] = source * scale`, where a scale of 0 also removes NaN."""
    if scale == 0:
        target.zero_()
    elif scale != 1:
        torch.mul(source, scale, out=target)
    elif target is not source:
        target.copy_(source)


def _tensors_in(blob: bytearray, layouts: list[tuple[str, str, list[int]]]) -> dict[str, torch.Tensor]:
    tensors, rest = {}, memoryview(blob)
    for path, dtype, shape in layouts:
        size = math.prod(shape) * plain_data.DTYPES[dtype].itemsize
        tensors[path], rest = memory.bytes_as_tensor(rest[:size], plain_data.DTYPES[dtype], shape).clone(), rest[size:]
    return tensors


def _packs(
    vectors: Sequence[torch.Tensor], count: int | None, small: int = _SMALL, most: int = _PACK
) -> Iterator[list[torch.Tensor]]:
    """Lists of vectors of one dtype, to be joined. The rule is `Plan.num_packs`."""
    by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
    for vector in vectors:
        if count == 0 or (count is None and vector.nbytes >= small):
            yield [vector]
        else:
            by_dtype.setdefault(vector.dtype, []).append(vector)
    for alike in by_dtype.values():
        limit = most if count is None else max(1, sum(vector.nbytes for vector in alike)) / count
        packs: dict[int, list[torch.Tensor]] = {}
        filled = 0
        for vector in alike:
            packs.setdefault(int((filled + vector.nbytes / 2) / limit), []).append(vector)
            filled += vector.nbytes
        yield from packs.values()
