"""Optimizer state that exists once, in memory that every replica maps, and yet has its stock form.

Each replica updates its own slice of it. Code that reads `optimizer.state` inside a step may also write to it,
on every replica at once, so reading it there first gives the replica a private copy. The script sees it through
drafts, since several tasks on one host would each make the same change.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, final

import torch

from shoal.runtime.drafts import Draft
from shoal.runtime.mirror.graph import Graph
from shoal.runtime.mirror.nodes import TrackedDict
from shoal.values import scope


@final
class SharedState(TrackedDict):
    """Takes the place of a stock optimizer's `state`, and notices when a step uses it."""

    __slots__ = ("drafts", "was_read")
    graph: ClassVar[Graph | None] = None
    """That of the running step."""

    def __init__(self, state: Any = ()) -> None:
        super().__init__(dict, state)
        self.drafts: weakref.WeakSet[Draft] = weakref.WeakSet()
        self.was_read = False
        """A step has used the state since the last update, so the next one is neither split nor trusted."""

    def make_private(self, graph: Graph) -> None:
        """Gives this replica its own copy of every shared tensor."""
        self.was_read = True
        self.drafts.clear()
        for entry in dict.values(self):
            unshare(entry.values() if isinstance(entry, dict) else (), graph)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy


def _noticing(name: str) -> Callable[..., Any]:
    def method(self: SharedState, *args: Any) -> Any:
        if self.graph is not None and not self.was_read and scope.current_replica() is not None:
            self.make_private(self.graph)
        return getattr(defaultdict, name)(self, *args)

    return method


for _name in ("__getitem__", "__iter__", "get", "items", "pop", "popitem", "setdefault", "values"):
    setattr(SharedState, _name, _noticing(_name))


def unshare_written(optimizers: Iterable[torch.optim.Optimizer], graph: Graph) -> bool:
    """Before a call: makes private the state that the script has written to. Returns whether there was any."""
    states = [optimizer.state for optimizer in optimizers if type(optimizer.state) is SharedState]
    written = [state for state in states if any(draft.is_written() for draft in state.drafts)]
    for state in written:
        state.make_private(graph)
    return bool(written)


def unshare(values: Iterable[Any], graph: Graph) -> None:
    """Moves those of the values that are shared tensors into private memory."""
    for value in values:
        if type(value) is torch.Tensor and value.ndim and not value.is_sparse and graph.is_shared(value):
            value.data = value.clone()
