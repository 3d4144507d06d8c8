"""Optimizer state that exists once, in memory that every replica maps, and yet has its stock form.

Each replica updates its own slice of it. Code that reads `optimizer.state` inside a step may also write to it,
on every replica at once, so reading it there first gives the replica a private copy.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, final

import torch

from shoal.runtime.mirror.graph import Graph
from shoal.runtime.mirror.kinds import TrackedDict
from shoal.values import scope


@final
class SharedState(TrackedDict):
    """Takes the place of an optimizer's `state`."""

    __slots__ = ("_is_shared", "was_read")

    def __init__(self, state: dict[Any, Any], graph: Graph) -> None:
        super().__init__(dict, dict.items(state))
        self.was_read = False
        """A step has used the state since the last update, so the next one is not split."""
        self._is_shared = graph.is_shared

    def make_private(self) -> None:
        """Gives this replica its own copy of every shared tensor."""
        for entry in dict.values(self) if not self.was_read else ():
            unshare(entry, self._is_shared)
        self.was_read = True

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy


def _noticing(name: str) -> Callable[..., Any]:
    def method(self: SharedState, *args: Any) -> Any:
        if scope.current_replica() is not None:
            self.make_private()
        return getattr(defaultdict, name)(self, *args)

    return method


for _name in ("__getitem__", "__iter__", "get", "items", "pop", "popitem", "setdefault", "values"):
    setattr(SharedState, _name, _noticing(_name))


def unshare(entry: Any, is_shared: Callable[[torch.Tensor], bool]) -> None:
    """Moves the state of one parameter into private memory."""
    for value in _tensors(entry):
        if is_shared(value):
            value.data = value.clone()


def _tensors(entry: Any) -> Iterator[torch.Tensor]:
    values = entry.values() if isinstance(entry, dict) else ()
    return (value for value in values if type(value) is torch.Tensor and value.ndim and not value.is_sparse)
