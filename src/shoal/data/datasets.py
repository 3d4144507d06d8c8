"""Iterables of distributed batches."""

import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any, final

import torch
from torch.utils.data import DistributedSampler, default_collate

from shoal.collectives.tasks import Team
from shoal.data import workers
from shoal.data.batches import Splitter, even_counts, to_device
from shoal.data.map_style import NEXT_BATCH, MapEpoch, MapLoader, is_map_style
from shoal.data.ordering import loading_state, ordering_state, set_ordering_state
from shoal.runtime import generators
from shoal.runtime.mirror import pickling
from shoal.runtime.mirror.bindings import ClientOnly
from shoal.values import scope
from shoal.values.calls import Arguments, part_for
from shoal.values.enums import ReduceOp

_ENDED = object()


@final
@dataclass(frozen=True)
class InputContext:
    """What the function given to `distribute_datasets_from_function` learns. There is a pipeline for each client."""

    num_input_pipelines: int
    input_pipeline_id: int
    num_replicas_in_sync: int

    def get_per_replica_batch_size(self, global_batch_size: int) -> int:
        """The size of each replica's batch."""
        size, rest = divmod(global_batch_size, self.num_replicas_in_sync)
        if rest:
            raise ValueError(
                f"A global batch of {global_batch_size} cannot be divided evenly between {self.num_replicas_in_sync} "
                "replicas. Choose a multiple, or use distribute_dataset, which splits batches of any size."
            )
        return size


@dataclass
class _Epoch:
    """An iteration that has begun and not ended."""

    start: dict[str, Any]
    """The random state from which its order was drawn."""
    steps: int = 0


@final
class DistributedDataset(ClientOnly):
    """Yields what `strategy.run` takes. Each iteration is a new one of the source, so it reshuffles as that does.

    Every task iterates it, and all get the same number of steps.
    """

    _not_in_a_step = "A distributed dataset is iterated outside strategy.run. Pass each batch in the args of run."

    def __init__(self, source: Iterable[Any], team: Team, device: torch.device, *, is_global: bool) -> None:
        if isinstance(source, str | bytes) or not (hasattr(source, "__iter__") or hasattr(source, "__getitem__")):
            raise TypeError(f"A {type(source).__name__} is not an iterable of batches. Pass a DataLoader or a list.")
        sampler = getattr(source, "sampler", None)
        if is_global and isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise ValueError(
                "The loader has a DistributedSampler, so it yields only a part of the data, which would be split "
                "again. Remove the sampler, and give the loader the global batch size."
            )
        self._source, self._team, self._device, self._is_global = source, team, device, is_global
        self._is_shared = is_global and team.tasks.size > 1
        self._splitter = Splitter(team.own, team.size, getattr(source, "collate_fn", None) is default_collate)
        self._loader = MapLoader(source, team, is_shared=self._is_shared) if is_map_style(source) else None  # type: ignore[arg-type]
        self._length: int | None = None
        if not is_global and team.tasks.size > 1:
            lengths = team.tasks.exchange("distribute_datasets_from_function", _length_or_none(self))
            self._length = None if None in lengths else max(lengths)
        self._epochs = 0
        self._running: _Epoch | None = None
        self._to_resume: _Epoch | None = None
        self._is_used_up = False

    def __len__(self) -> int:
        batches = len(self._source)  # type: ignore[arg-type]
        return batches if self._is_global else self._length or -(-batches // len(self._team.own))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        if scope.current_replica() is not None and self._team.size > 1:
            raise RuntimeError(self._not_in_a_step)
        if self._is_used_up:
            raise RuntimeError(
                f"The dataset was made from a {type(self._source).__name__}, which can be iterated only once. "
                "For several epochs, distribute a DataLoader or a list, or a new generator for each."
            )
        return self._iterate()

    def padded(self) -> Iterator[tuple[Any, Any]]:
        """Iterates pairs of a batch and its mask, in which no replica's part is shorter than any part before it.

        So a short batch brings no new shape to compile for. Parts are filled up with repeated examples, which are
        False in the mask: a step leaves them out with `global_mean(losses, mask)`.
        """
        team, splitter, size = self._team, self._splitter, 0
        for batch in self:
            counts = Arguments([("batch", batch)], team).counts(ReduceOp.SUM)
            parts = [part_for(rank, batch, counts, lambda part: part, team.own) for rank in team.own]
            if not (examples := splitter.count(parts[0])):
                continue
            counts = counts if team.size > 1 else (examples,)
            size = max(size, *counts)
            parts = [splitter.pad(part, size) for part in parts]
            masks, even = [torch.arange(size) < counts[rank] for rank in team.own], (size,) * team.size
            if team.size == 1:
                yield parts[0], masks[0].to(self._device)
            else:
                yield splitter.join(parts, parts[0], even), splitter.join(masks, masks[0], even)

    def state_dict(self) -> dict[str, Any]:
        """How far the latest iteration has come, as plain data. Every task calls this."""
        epoch = self._to_resume or self._running
        own = {"start": epoch and epoch.start, "ordering": ordering_state(self._source)}
        pipelines = [own] if self._is_global else self._team.tasks.exchange("a dataset's state_dict", own)
        return {"epochs": self._epochs, "steps": epoch.steps if epoch else 0, "pipelines": pipelines}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Has the next iteration go on from there. A map-style loader does not load what it skips."""
        own = state["pipelines"][self._team.tasks.rank % len(state["pipelines"])]
        set_ordering_state(self._source, own["ordering"])
        self._epochs, self._running = state["epochs"], None
        self._to_resume = own["start"] and _Epoch(own["start"], state["steps"])

    def _iterate(self) -> Iterator[Any]:
        resumed, self._to_resume = self._to_resume, None
        if self._running is not None:  # The last iteration was left before its end.
            self._epochs += 1
        epoch = self._running = resumed or _Epoch(self._agree_on_start())
        # A map-style dataset does not draw again for the examples that are skipped.
        loading = loading_state(self._source) if resumed and self._loader else {}
        with generators.restoring() if resumed else nullcontext():
            if resumed or self._is_shared:
                generators.set_state(epoch.start["generators"])
                set_ordering_state(self._source, epoch.start["ordering"])
            batches = self._open(epoch.steps * (1 if self._is_global else len(self._team.own)))
        set_ordering_state(self._source, loading)
        for batch in self._distribute(batches):
            epoch.steps += 1
            yield batch
        self._is_used_up = batches is self._source
        if self._running is epoch:
            self._epochs, self._running = self._epochs + 1, None

    def _agree_on_start(self) -> dict[str, Any]:
        start = {"generators": generators.get_state(), "ordering": ordering_state(self._source)}
        if self._is_shared:
            start = self._team.tasks.exchange(NEXT_BATCH, None if self._team.tasks.rank else start)[0]
        return start

    def _open(self, skipped: int) -> Any:
        if self._loader is not None:
            return self._loader.start(self._epochs, skipped)
        batches = workers.iterate(self._source)
        deque(islice(batches, skipped), maxlen=0)
        return batches

    def _distribute(self, batches: Any) -> Iterator[Any]:
        if self._team.size == 1:
            return (to_device(batch, self._device) for batch in batches)
        if not self._is_global:
            return self._join(iter(batches))
        if not self._is_shared:
            return map(self._splitter.split, batches)
        return self._split_shares(batches) if isinstance(batches, MapEpoch) else self._split_agreed(batches)

    def _split_shares(self, epoch: MapEpoch) -> Iterator[Any]:
        """Each task has loaded its own examples. Collation may have made more or fewer rows of them."""
        for batch, is_real in epoch.shares():
            own = even_counts(self._splitter.count(batch) if is_real else 0, len(self._team.own))
            counts = tuple(count for counts in epoch.agree(list(own)) for count in counts)
            yield self._splitter.split(batch, counts)

    def _split_agreed(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Each task has read the whole global batch. If they differ, that of the first task to have one counts."""
        tasks, has_warned = self._team.tasks, False
        while True:
            batch = next(batches, _ENDED)
            digests = tasks.exchange(NEXT_BATCH, None if batch is _ENDED else pickling.digest(batch, lambda _: None))
            if (first := next((rank for rank, digest in enumerate(digests) if digest is not None), None)) is None:
                return
            if len(set(digests)) > 1:
                if len(set(digests) - {None}) > 1 and not has_warned:
                    warnings.warn(_STREAMS_DIFFER, stacklevel=3)
                    has_warned = True
                batch = tasks.exchange(NEXT_BATCH, batch if tasks.rank == first else None, like=batch)[first]
            yield self._splitter.split(batch)

    def _join(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A task whose pipeline has ended is idle until all have."""
        tasks, model = self._team.tasks, None
        while True:
            pieces = list(islice(batches, len(self._team.own)))
            model = pieces[0] if pieces else model
            own = [*map(self._splitter.count, pieces), *[0] * (len(self._team.own) - len(pieces))]
            said = tasks.exchange(NEXT_BATCH, [own, bool(pieces), model is None])
            if (first := next((rank for rank, (_, has_more, _) in enumerate(said) if has_more), None)) is None:
                return
            if any(lacks_model for *_, lacks_model in said):
                lent = tasks.exchange(NEXT_BATCH, model if tasks.rank == first else None)[first]
                model = lent if model is None else model
            yield self._splitter.join(pieces, model, tuple(count for counts, *_ in said for count in counts))


_STREAMS_DIFFER = (
    "distribute_dataset takes global batches, and the tasks read different ones, so the chief's are sent to all. "
    "If each task reads its own part of the data, use distribute_datasets_from_function."
)


def _length_or_none(dataset: DistributedDataset) -> int | None:
    try:
        return len(dataset)
    except TypeError:
        return None
