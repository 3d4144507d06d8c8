"""From an `input_fn` to batches: for replicas that are in step, and for workers that each go at their own pace."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, final

import torch

from shoal import nest
from shoal.collectives.tasks import OneTask, Team
from shoal.data.batches import Splitter, to_device
from shoal.data.datasets import DistributedDataset, InputContext
from shoal.data.map_style import MapLoader, is_map_style
from shoal.estimator.specs import InputFn, asks_for, call
from shoal.runtime import generators
from shoal.strategies.base import Strategy
from shoal.strategies.default import get_strategy
from shoal.values.per_replica import PerReplica

EMPTY = (
    "input_fn has given no batches. Check its paths and filters, that drop_last=True leaves a batch, and that it "
    "does not return an iterator that has been used up."
)

_END = object()


def distributed(strategy: Strategy, input_fn: InputFn, params: Any) -> DistributedDataset:
    """A function that takes the context makes per-replica batches. Any other makes global ones."""
    if asks_for(input_fn, "input_context"):
        return strategy.distribute_datasets_from_function(partial(_source, input_fn, params))
    return strategy.distribute_dataset(_source(input_fn, params, None))


def repeated(dataset: Iterable[Any]) -> Iterator[Any]:
    yield from dataset  # An epoch that is resumed at its end has nothing left.
    while (first := next(batches := iter(dataset), _END)) is not _END:
        yield first
        yield from batches
    raise ValueError(EMPTY)


def count_examples(batch: Any) -> int:
    """The examples in a batch, on all replicas if it is distributed."""
    for leaf in nest.leaves(batch):
        if isinstance(leaf, PerReplica):
            return sum(leaf.counts or ())
        if isinstance(leaf, torch.Tensor) and leaf.ndim:
            return leaf.shape[0]
    return Splitter(range(1), 1, is_stacked=False).count(batch)


def length_of(dataset: DistributedDataset) -> int | None:
    with suppress(TypeError):
        return len(dataset)
    return None


def _source(input_fn: InputFn, params: Any, context: InputContext | None) -> Any:
    build = partial(call, input_fn, params=params, input_context=context)
    source: Any = build()
    if isinstance(source, torch.Tensor | dict) or not isinstance(source, Iterable) or hasattr(source, "tensors"):
        raise TypeError(f"input_fn returned a {type(source).__name__}. Return a DataLoader, or an iterable of batches.")
    return _Rebuilt(build) if isinstance(source, Iterator) else source


@final
class _Rebuilt:
    """An iterator lasts for one epoch, so each epoch asks for another."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build

    def __iter__(self) -> Iterator[Any]:
        yield from self._build()


@final
class WorkerInput:
    """One asynchronous worker's part of the input. All draw the same order, and each takes every nth batch of it."""

    def __init__(self, input_fn: InputFn, params: Any, seed: int, context: InputContext) -> None:
        self.pipeline = context.input_pipeline_id
        is_own = asks_for(input_fn, "input_context")
        self._turn, self._stride = (0, 1) if is_own else (self.pipeline, context.num_input_pipelines)
        self._takers = context.num_input_pipelines // self._stride
        self._seed = hash((seed, is_own * self.pipeline))
        with generators.restoring():
            generators.seed_all(self._seed)
            self._source: Any = _source(input_fn, params, context)
        alone = Team(1, range(1), OneTask())
        self._loader = MapLoader(self._source, alone, is_shared=False) if is_map_style(self._source) else None
        self._batches: Iterator[Any] | None = None

    def batches(self, taken: int) -> Iterator[Any]:
        """They never end. A worker that starts or returns late passes over the `taken` that the job has had."""
        if self._batches is None:
            batches = self._own(taken // self._takers)
            if self._loader is not None:  # Those were only indices, so nothing is loaded in vain.
                batches = self._loader.load(batches, hash((self._seed, self.pipeline, taken)))
            self._batches = map(partial(to_device, device=get_strategy().device), batches)
        return self._batches

    def _own(self, skipped: int) -> Iterator[Any]:
        epoch = 0
        while True:
            length = 0
            for length, batch in enumerate(self._order(epoch), 1):
                # Turns move on with each epoch, so that the batches of a worker that is gone are not left out for good.
                if length > skipped and (length - 1 + epoch) % self._stride == self._turn:
                    yield batch
            if not length:
                raise ValueError(EMPTY)
            epochs, skipped = divmod(max(0, skipped - length), length)
            epoch += 1 + epochs

    def _order(self, epoch: int) -> Iterator[Any]:
        """Whenever it draws, it draws from a stream that all workers have."""
        with generators.restoring():
            generators.seed_all(hash((self._seed, epoch)))
            order = iter(self._source if self._loader is None else self._source.batch_sampler)
            stream = generators.get_state()
        while True:
            with generators.restoring():
                generators.set_state(stream)
                batch, stream = next(order, _END), generators.get_state()
            if batch is _END:
                return
            yield batch
