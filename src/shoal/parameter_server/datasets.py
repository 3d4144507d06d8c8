"""Datasets of which each worker builds its own."""

import inspect
import io
import itertools
import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, final

import cloudpickle

from shoal.data.batches import to_device
from shoal.data.datasets import InputContext
from shoal.values import scope

_keys = itertools.count()
_alive: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def keys_in_use() -> tuple[int, ...]:
    """On the coordinator: the keys of the datasets and iterators that the script still has."""
    return tuple(_alive)


@final
class PerWorkerDataset:
    """In a scheduled function it is that worker's dataset. On the coordinator, `iter` gives a `PerWorkerIterator`."""

    def __init__(self, strategy: object, source: Callable[..., Iterable[Any]] | Iterable[Any]) -> None:
        if not (callable(source) or hasattr(source, "__iter__")):
            raise TypeError(f"A {type(source).__name__} is not a dataset. Pass a function that returns a DataLoader.")
        # As bytes, the data that the function refers to is not searched for changes at every call.
        pickler = _Pickler(file := io.BytesIO())
        pickler.strategy = strategy
        pickler.dump(source)
        self.key, self.pickled = next(_keys), file.getvalue()
        _alive[self.key] = self

    def __iter__(self) -> Iterator[Any]:
        return PerWorkerIterator(self) if scope.current_replica() is None else _inputs().iterate(self)


@final
class PerWorkerIterator:
    """In a scheduled function it is that worker's own iterator, which goes on from one call to the next."""

    def __init__(self, dataset: PerWorkerDataset) -> None:
        self.key, self.dataset = next(_keys), dataset
        _alive[self.key] = self

    def __iter__(self) -> "PerWorkerIterator":
        return self

    def __next__(self) -> Any:
        if scope.current_replica() is None:
            raise RuntimeError("A per-worker iterator has no batches on the coordinator. Pass it to schedule.")
        return _inputs().next(self)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    strategy: object

    def persistent_id(self, obj: object) -> str | None:
        return "strategy" if obj is self.strategy else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: object) -> object:
        return scope.current_strategy()


def _inputs() -> "Inputs":
    inputs: Inputs = scope.current_strategy()._inputs
    return inputs


@final
class Inputs:
    """On a worker: its datasets and iterators, which are built when they are first used."""

    def __init__(self, context: InputContext) -> None:
        self.context = context
        self._built: dict[int, Any] = {}

    def keep_only(self, keys: tuple[int, ...]) -> None:
        """Takes what `keys_in_use` returned. A call that runs again knows nothing of those made after it."""
        for key in self._built.keys() - keys:
            if key < max(keys, default=key + 1):
                del self._built[key]

    def iterate(self, dataset: PerWorkerDataset) -> Iterator[Any]:
        if dataset.key not in self._built:
            source = _Unpickler(io.BytesIO(dataset.pickled)).load()
            if callable(source):
                parameters = inspect.signature(source).parameters.values()
                wants_context = any(parameter.default is parameter.empty for parameter in parameters)
                source = source(self.context) if wants_context else source()
            self._built[dataset.key] = source
        device = scope.current_strategy().device
        return (to_device(batch, device) for batch in self._built[dataset.key])

    def next(self, iterator: PerWorkerIterator) -> Any:
        if iterator.key not in self._built:
            self._built[iterator.key] = self.iterate(iterator.dataset)
        try:
            return next(self._built[iterator.key])
        except StopIteration:
            raise StopIteration(
                "This worker's dataset has ended. Workers take different numbers of steps, so make it repeat."
            ) from None
