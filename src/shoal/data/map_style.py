"""Epochs of a map-style DataLoader that can begin in the middle, and of which each task loads its own part."""

import copy
from collections import deque
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any, final

import torch
import xxhash
from torch.utils.data import DataLoader, IterableDataset

from shoal.collectives.tasks import Team
from shoal.data import workers
from shoal.data.batches import even_counts
from shoal.runtime import generators

NEXT_BATCH = "the next batch of a distributed dataset"


def is_map_style(source: object) -> bool:
    """Whether it is a DataLoader whose examples can be chosen before they are loaded."""
    return (
        isinstance(source, DataLoader)
        and type(source).__iter__ is DataLoader.__iter__
        and not isinstance(source.dataset, IterableDataset)
        and source.batch_sampler is not None
    )


@final
class MapLoader:
    """Drives a copy of a DataLoader, so that its workers, collation and prefetching stay, with indices of our own.

    What the dataset draws while it loads a batch depends on the epoch, the batch and the task alone. So tasks
    augment differently, and a resumed epoch draws what the whole one would have.
    """

    def __init__(self, loader: DataLoader[Any], team: Team, *, is_shared: bool) -> None:
        """If it `is_shared`, the loader's batches are global, and this task loads only its own examples."""
        self._loader, self._team, self._is_shared = loader, team, is_shared
        self._feed, self._copy = _Feed(), copy.copy(loader)
        vars(self._copy).update(batch_sampler=self._feed, generator=torch.Generator(), in_order=True, _iterator=None)
        self._is_busy = False

    def start(self, epoch: int, skipped: int) -> "MapEpoch":
        """Draws the order as the loader would, from the generators as they are now, and skips so many batches."""
        loader = self._loader
        if loader.persistent_workers and epoch:  # Such a loader draws its workers' seed once.
            seed = xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().tobytes())
        else:
            seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator))
        seeds = (
            hash((seed, epoch, batch, self._team.tasks.rank)) & (2**63 - 1) for batch in chain([-1], count(skipped))
        )
        order = iter(loader.batch_sampler)  # type: ignore[arg-type]
        deque(islice(order, skipped), maxlen=0)
        return MapEpoch(self, order, seeds)

    def load(self, indices: Iterator[list[Any]], seed: int) -> Iterator[Any]:
        """The batches of these indices."""
        if self._is_busy:  # Two iterations at once cannot share workers.
            yield from MapLoader(self._loader, self._team, is_shared=self._is_shared).load(indices, seed)
            return
        vars(self._copy).update(dataset=self._loader.dataset, collate_fn=self._loader.collate_fn)
        self._copy.generator.manual_seed(seed)
        self._feed.indices, self._is_busy = indices, True
        try:
            yield from workers.iterate(self._copy)
        finally:
            self._feed.indices, self._is_busy = iter(()), False  # A cycle would keep persistent workers alive.


@final
class MapEpoch:
    """One epoch of a `MapLoader`."""

    def __init__(self, owner: MapLoader, order: Iterator[Any], seeds: Iterator[int]) -> None:
        self._owner, self._team, self._order, self._seeds = owner, owner._team, order, seeds
        self._seed_of_workers = next(seeds)
        self._workers = owner._loader.num_workers
        self._agreed: deque[list[Any]] = deque()
        self._shares: deque[int] = deque()
        self._pending: list[list[Any]] = []
        if owner._is_shared:
            lookahead = 1 + self._workers * (owner._loader.prefetch_factor or 0)
            self._pending = list(map(list, islice(order, max(self._team.tasks.exchange(NEXT_BATCH, lookahead)))))

    def __iter__(self) -> Iterator[Any]:
        """This task's batches, if the loader is its own."""
        return self._load(map(list, self._order))

    def shares(self) -> Iterator[tuple[Any, bool]]:
        """This task's part of each global batch, and whether it is real. `agree` must be called after each."""
        self.agree(None)
        for batch in self._load(self._own_indices()):
            self._pending = list(map(list, islice(self._order, 1)))
            yield batch, bool(self._shares.popleft())

    def agree(self, note: Any) -> list[Any]:
        """Settles on the chief's next indices, in the exchange that returns every task's `note`."""
        digest = xxhash.xxh3_64_intdigest(repr(self._pending).encode(errors="replace"))
        notes, digests = zip(*self._team.tasks.exchange(NEXT_BATCH, [note, digest]), strict=True)
        if len(set(digests)) > 1:
            self._pending = self._team.tasks.exchange(NEXT_BATCH, None if self._team.tasks.rank else self._pending)[0]
        self._agreed.extend(self._pending)
        return list(notes)

    def _own_indices(self) -> Iterator[list[Any]]:
        own = self._team.own
        while self._agreed:
            indices = self._agreed.popleft()
            counts = even_counts(len(indices), self._team.size)
            mine = indices[sum(counts[: own.start]) : sum(counts[: own.stop])]
            self._shares.append(len(mine))
            yield mine or indices[:1]  # An idle task needs an example to repeat.

    def _load(self, indices: Iterator[list[Any]]) -> Iterator[Any]:
        if self._workers:
            yield from self._owner.load(map(_SeedingIndices, indices, self._seeds), self._seed_of_workers)
        elif self._team.tasks.size == 1:  # It draws from the script's generators, as a plain loader does.
            yield from self._owner.load(indices, 0)
        else:
            due: deque[list[Any]] = deque()
            batches = self._owner.load(iter(due.popleft, None), 0)
            for each, seed in zip(indices, self._seeds, strict=False):
                due.append(each)
                with generators.restoring():
                    generators.seed_all(seed)
                    batch = next(batches)
                yield batch


class _Feed:
    """A batch sampler."""

    indices: Iterator[list[Any]]

    def __iter__(self) -> Iterator[list[Any]]:
        return self.indices


class _SeedingIndices(list[Any]):
    """Seeds the DataLoader worker that unpickles it, which is about to load these examples."""

    def __init__(self, indices: list[Any], seed: int) -> None:
        super().__init__(indices)
        self._seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_return, (self._seed, list(self))


def _seed_and_return(seed: int, indices: list[Any]) -> list[Any]:
    generators.seed_all(seed)
    return indices
