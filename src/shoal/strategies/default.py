"""The strategy in force outside every scope, and the functions that say which one is."""

from functools import cache
from typing import Any, final

from shoal.runtime.devices import CPU
from shoal.strategies.base import Strategy
from shoal.strategies.solo import SoloDriver
from shoal.values import scope
from shoal.values.replica import ReplicaContext


@final
class DefaultStrategy(Strategy):
    """One replica, and nothing is moved. `shoal.get_strategy()` returns it outside any scope."""

    _is_default = True

    def __init__(self) -> None:
        super().__init__([CPU], "mean")
        self._drive_with(driver := SoloDriver(CPU))
        self._context = driver.context(self)

    def close(self) -> None:
        """It stays open, because it is always in force."""

    def __repr__(self) -> str:
        return "DefaultStrategy()"


default_strategy = cache(DefaultStrategy)


def get_strategy() -> Strategy:
    """The strategy whose scope or step the caller is in, or else the default strategy."""
    current: Any = scope.current_strategy()
    return current or default_strategy()


def has_strategy() -> bool:
    """Whether a strategy other than the default is in force."""
    return not get_strategy()._is_default


def get_replica_context() -> ReplicaContext | None:
    """In a step, its replica's context. In a strategy's scope or a `merge_call`, None.

    With no strategy in force, it is the context of the default strategy's one replica.
    """
    if (replica := scope.current_replica()) is not None:
        return replica
    return default_strategy()._context if scope.state.strategy is None else None


def in_cross_replica_context() -> bool:
    """Whether the caller is in a strategy's scope or a `merge_call`, and not in a step."""
    return get_replica_context() is None
