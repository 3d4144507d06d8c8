"""Which strategy is in force, and whether code is running on a replica."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

import torch

from shoal import torch_internals

if TYPE_CHECKING:
    from shoal.values.replica import ReplicaContext


CachedReads = dict[int, tuple[torch.Tensor, torch.Tensor]]
"""Inside `cache_variable_reads`: the variables read so far, by id, with their values."""


class Owner(Protocol):
    """What values need to know of a strategy."""

    _is_closed: bool
    _is_default: bool
    _stores_variables_once: bool

    @property
    def device(self) -> torch.device: ...

    @property
    def num_replicas_in_sync(self) -> int: ...

    def _has_created(self, value: object) -> bool: ...


class _ThreadState(threading.local):
    strategy: Any = None
    defers_gradients = False
    cached_reads: CachedReads | None = None


state = _ThreadState()

# A process runs one step at a time. It is not thread-local, because autograd's threads run parts of it.
_replica: "ReplicaContext | None" = None
_replica_thread = 0


def current_replica() -> "ReplicaContext | None":
    """The context of the step that the calling code is part of."""
    if _replica is None or threading.get_ident() == _replica_thread or torch_internals.in_backward_pass():
        return _replica
    return None


def set_replica(replica: "ReplicaContext | None") -> None:
    """Enters or leaves a step, in the calling thread."""
    global _replica, _replica_thread
    _replica, _replica_thread = replica, threading.get_ident()


def current_strategy() -> Any:
    """The strategy whose step or scope the calling code is in, or None."""
    replica = current_replica()
    return state.strategy if replica is None else replica.strategy


@contextmanager
def in_scope(strategy: object) -> Iterator[None]:
    """Puts a strategy in force in the calling thread."""
    outer, state.strategy = state.strategy, strategy
    try:
        yield
    finally:
        state.strategy = outer


@contextmanager
def cache_variable_reads() -> Iterator[None]:
    """A scope in which each centrally stored `Variable` is fetched once.

    Later reads give that value, even after an assignment, and so do reads in steps that are run inside the scope.
    Other variables are not affected. Scopes cannot be nested.
    """
    if state.cached_reads is not None:
        raise RuntimeError("cache_variable_reads() is already in force, and cannot be nested. Remove the inner one.")
    state.cached_reads = {}
    try:
        yield
    finally:
        state.cached_reads = None
