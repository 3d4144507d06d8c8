"""Nodes for objects whose state is hidden in C, but that have to stay one object wherever they are used."""

import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, final

import numpy as np
import torch

from shoal.runtime.mirror import pickling
from shoal.runtime.mirror.nodes import CONTENT, Node


class _Access(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _write_array(array: Any, values: Any) -> None:
    if array.shape != values.shape:
        array.resize(values.shape, refcheck=False)
    array[...] = values


ACCESS: dict[type, _Access] = {
    np.ndarray: _Access(np.ndarray.view, _write_array),
    np.random.Generator: _Access(
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
    np.random.RandomState: _Access(np.random.RandomState.get_state, np.random.RandomState.set_state),
    random.Random: _Access(random.Random.getstate, random.Random.setstate),
    torch.Generator: _Access(torch.Generator.get_state, lambda generator, state: generator.set_state(state.cpu())),
}


@final
class ValueNode(Node):
    """An array or a random generator. It is hashed on every walk."""

    has_links = False
    _digest: int | None = None

    def keys(self) -> Iterable[Any]:
        return [CONTENT]

    def is_stale(self) -> bool:
        return self._hash() != self._digest

    def take_snapshot(self) -> list[Any]:
        before, self._digest = self._digest, self._hash()
        return [] if before == self._digest else [CONTENT]

    def read(self, key: Any) -> Any:
        return ACCESS[type(self.get())].read(self.get())

    @classmethod
    def write(cls, target: Any, key: Any, value: Any) -> None:
        ACCESS[type(target)].write(target, value)

    def _hash(self) -> int:
        return pickling.digest(self.read(CONTENT), lambda _: None)


@final
class CacheNode(Node):
    """A function under `functools.lru_cache`. Helpers fill caches of their own, and empty them when the script
    has used or cleared its cache."""

    resident = is_code = True
    _statistics: object = None

    def keys(self) -> Iterable[Any]:
        return [CONTENT]

    def is_stale(self) -> bool:
        return bool(self.get().cache_info() != self._statistics)

    def take_snapshot(self) -> list[Any]:
        before, self._statistics = self._statistics, self.get().cache_info()
        return [] if before == self._statistics else [CONTENT]

    def read(self, key: Any) -> Any:
        return self.get().__wrapped__

    @classmethod
    def write(cls, target: Any, key: Any, value: Any) -> None:
        target.cache_clear()
