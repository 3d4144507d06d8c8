"""Choosing combinations: for a test with `@strategies`, and for a run with `--strategies`."""

import fnmatch
from collections.abc import Iterable, Iterator
from dataclasses import replace

import pytest

from shoal.testing.combination import Combination
from shoal.testing.named import LISTS, NAMED
from shoal.testing.names import look_up

Choice = str | Combination | Iterable["Choice"]
Marks = pytest.MarkDecorator | Iterable[pytest.MarkDecorator]

_MODES = {"eager": "eager", "compile": "compile", "graph": "compile"}


def strategies(
    *choices: Choice, mode: str | Iterable[str] | None = None, timeout: float | None = None, marks: Marks = ()
) -> pytest.MarkDecorator:
    """Runs a test once for each combination and mode, with the strategy as its argument `strategy`.

    Args:
        choices: Names of combinations or of lists, combinations of your own, or lists of any of these.
        mode: `eager`, `compile` or a list of both.
        timeout: Seconds after which a test in a cluster fails, with the stacks of all its processes.
        marks: For each of these runs.
    """
    return pytest.mark.parametrize("strategy", combinations(*choices, mode=mode, timeout=timeout, marks=marks))


def combinations(
    *choices: Choice, mode: str | Iterable[str] | None = None, timeout: float | None = None, marks: Marks = ()
) -> list[Combination]:
    """What `strategies` would run a test with, for the `params` of a fixture. Of repeats, the first is kept."""
    modes = None if mode is None else [look_up(name, _MODES, "mode") for name in _each(mode)]
    added = [marks] if isinstance(marks, pytest.MarkDecorator) else list(marks)
    chosen: dict[object, Combination] = {}
    for one in _expanded(choices):
        for each in [one.mode] if modes is None else modes:
            changed = replace(one, mode=each, timeout=timeout or one.timeout, marks=(*one.marks, *added))
            chosen.setdefault((one.key, each), changed)
    if not chosen:
        raise ValueError("No strategy or no mode was given, so no test would run. Name one, or 'all_strategies'.")
    return list(chosen.values())


def selected_names(options: Iterable[str], collected: Iterable[Combination]) -> set[str]:
    """The combinations that `--strategies` means, of Shoal's and of those that the collected tests have."""
    table = {name: [one.name for one in members] for name, members in LISTS.items()}
    table |= {one.name: [one.name] for one in (*NAMED.values(), *collected)}
    return {
        name
        for option in options
        for pattern in _each(option) or [option]
        for match in fnmatch.filter(table.keys() - LISTS.keys(), pattern) or [pattern]
        for name in look_up(match, table, "strategy")
    }


def _each(names: str | Iterable[str]) -> list[str]:
    return list(filter(None, map(str.strip, names.split(",")))) if isinstance(names, str) else list(names)


def _expanded(choice: Choice) -> Iterator[Combination]:
    if isinstance(choice, Combination):
        yield choice
    elif isinstance(choice, str):
        for name in _each(choice):
            yield from _expanded(look_up(name, {**NAMED, **LISTS}, "strategy"))
    elif isinstance(choice, Iterable):
        for member in choice:
            yield from _expanded(member)
    else:
        raise TypeError(
            f"{choice!r} is not a combination or the name of one. Write @strategies('all_strategies'), "
            "or wrap a function that builds your strategy in shoal.testing.Combination(name, function)."
        )


def strategy_minus_tpu_combinations() -> list[Combination]:
    """`strategies_minus_tpu` in both modes."""
    return combinations("strategies_minus_tpu", mode=_MODES)


def all_strategy_minus_default_and_tpu_combinations() -> list[Combination]:
    """`strategies_minus_default_and_tpu` in both modes."""
    return combinations("strategies_minus_default_and_tpu", mode=_MODES)


def tpu_strategy_combinations() -> list[Combination]:
    """`tpu_strategies`, compiled."""
    return [replace(one, mode="compile") for one in LISTS["tpu_strategies"]]


def all_strategy_combinations() -> list[Combination]:
    """`strategy_minus_tpu_combinations()` and `tpu_strategy_combinations()`."""
    return strategy_minus_tpu_combinations() + tpu_strategy_combinations()


def all_strategy_combinations_minus_default() -> list[Combination]:
    """The same without the default strategy."""
    return all_strategy_minus_default_and_tpu_combinations() + tpu_strategy_combinations()
