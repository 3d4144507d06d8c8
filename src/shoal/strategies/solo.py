"""Runs steps on a client's only replica, in its own process."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch

from shoal.collectives.solo import SoloGroup
from shoal.data.batches import to_device
from shoal.runtime.devices import make_current
from shoal.strategies.base import Strategy
from shoal.training.randomness import Streams
from shoal.values import scope
from shoal.values.calls import Arguments, detached, part_for
from shoal.values.replica import ReplicaContext


class SoloDriver:
    """Nothing is sent or watched, so a step may capture anything."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._group = SoloGroup(device)
        self._streams = Streams(0, device)
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def context(self, strategy: Strategy) -> ReplicaContext:
        """The replica's context."""
        return ReplicaContext(strategy, self._group, (1,), strategy.loss_reduction, partial(_merge, strategy))

    def run(self, strategy: Strategy, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """See `Strategy.run`."""
        if Arguments([("args", args), ("kwargs", kwargs)], strategy._team).distributed:
            args, kwargs = part_for(0, (args, kwargs), (1,), partial(to_device, device=self._device))
        try:
            self._streams.start(strategy._seeds.next())
            scope.set_replica(self.context(strategy))
            with self._adopting(strategy, fn, [*args, *kwargs.values()]):
                return detached(strategy._call_step(fn, args, kwargs), copy=False)
        finally:
            scope.set_replica(None)
            self._streams.stop()

    def close(self) -> None:
        """There is nothing to end."""

    def _adopting(self, strategy: Strategy, fn: Callable[..., Any], arguments: list[Any]) -> Any:
        """Watching each module's call is slow, so it is done only when a step has new code or a new model."""
        if self._device.type == "cpu":
            return nullcontext()
        make_current(self._device)
        if all(map(self._seen.__contains__, found := list(_code_and_models([fn, *arguments])))):
            return nullcontext()
        self._seen.update(found)
        return strategy._placement.adopting()


def _code_and_models(values: Iterable[Any], depth: int = 3) -> Iterator[object]:
    for value in values:
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            yield value
        elif depth and type(value) in (FunctionType, MethodType, partial):
            yield getattr(value, "__code__", partial)
            yield from _code_and_models(_referred_to_by(value), depth - 1)


def _referred_to_by(fn: Any) -> list[Any]:
    if type(fn) is partial:
        return [fn.func, *fn.args, *fn.keywords.values()]
    if type(fn) is MethodType:
        return [fn.__func__, fn.__self__, *getattr(fn.__self__, "__dict__", {}).values()]
    return [*gc.get_referents(*(fn.__closure__ or ())), *map(fn.__globals__.get, fn.__code__.co_names)]


def _merge(strategy: Strategy, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if (replica := scope.current_replica()) is not None:  # The default context also works outside a step.
        scope.set_replica(None)
    try:
        with scope.in_scope(strategy):
            return part_for(0, fn(strategy, *args, **kwargs), (1,), lambda part: part)
    finally:
        if replica is not None:
            scope.set_replica(replica)
