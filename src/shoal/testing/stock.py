"""The strategies that this process has built, which it lends to one test after another."""

import os
import sys
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, final
from unittest import mock

import torch

from shoal.strategies.base import Strategy
from shoal.testing.combination import Combination


@final
class Stock:
    """Starting helpers takes seconds, so a strategy is kept for as long as it works."""

    def __init__(self) -> None:
        self._strategies: dict[object, Strategy] = {}
        self._on_loan: list[object] = []

    def get(self, combination: Combination) -> Strategy:
        """Builds the strategy at first use."""
        if combination.key not in self._strategies:
            combination.skip_if_unavailable()
            if not isinstance(strategy := combination.build(), Strategy):
                raise TypeError(f"The function of {combination.name!r} returned {strategy!r}. Return a strategy.")
            self._strategies[combination.key] = strategy
        return self._strategies[combination.key]

    @contextmanager
    def lend(self, combination: Combination) -> Iterator[Strategy]:
        """For one test, after which this process's settings are put back."""
        strategy = self.get(combination)
        self._on_loan.append(combination.key)
        try:
            with _restoring_settings(), ExitStack() as patches:
                if combination.mode == "compile":
                    patches.enter_context(mock.patch.object(strategy, "run", partial(_run_compiled, strategy.run)))
                yield strategy
                if combination.finish is not None:
                    combination.finish(strategy)
        finally:
            self._on_loan.remove(combination.key)
            if combination.cluster is None:  # A pool checks its tasks together, and only if none has failed.
                try:
                    self.check(combination)
                except Exception:  # The test has closed the strategy or killed a replica, as it is free to.
                    self._strategies.pop(combination.key).close()

    def check(self, combination: Combination) -> None:
        """Raises unless the strategy can run a step. Its replicas forget what they have compiled."""
        self.get(combination).run(_forget_compiled if combination.mode == "compile" else _do_nothing)

    def close(self, sparing: Set[object] | None = None) -> None:
        """If it is `sparing` any, it also spares those that fixtures of a wide scope still hold."""
        for key in self._strategies.keys() - (set() if sparing is None else {*sparing, *self._on_loan}):
            self._strategies.pop(key).close()


def compiles_steps(strategy: Strategy) -> bool:
    """Whether it is on loan to a test in the mode `compile`."""
    return getattr(strategy.run, "func", None) is _run_compiled


def _run_compiled(run: Callable[..., Any], fn: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
    return run(partial(_call_compiled, fn) if callable(fn) else fn, args, kwargs)


def _call_compiled(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return torch.compile(fn, backend="aot_eager")(*args, **kwargs)  # It traces as the default does, with no compiler.


def _forget_compiled() -> None:
    torch.compiler.reset()


def _do_nothing() -> None:
    pass


@contextmanager
def _restoring_settings() -> Iterator[None]:
    environment, path = dict(os.environb), sys.path[:]
    with ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_anomaly_enabled, torch.is_anomaly_enabled())
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        try:
            yield
        finally:
            sys.path[:] = path
            if (now := dict(os.environb)) != environment:
                for name in now.keys() - environment.keys():
                    del os.environb[name]
                os.environb.update(environment)
