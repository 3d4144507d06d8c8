"""The pytest plugin. It is loaded into every run, and imports PyTorch only for a test that has a strategy.

PYTEST_DONT_REWRITE
"""

from collections.abc import Generator
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any, final

import pytest

from shoal.testing.combination import Combination, combinations_of

if TYPE_CHECKING:
    from shoal.testing.pools import Pools
    from shoal.testing.stock import Stock

_CROWDED_FROM = 50


@final
class Resources:
    """What one run of pytest has started."""

    def __init__(self) -> None:
        self.is_in_task = False
        self.closing = ExitStack()
        self._file: object = None

    @cached_property
    def stock(self) -> "Stock":
        from shoal.testing.stock import Stock

        self.closing.callback((stock := Stock()).close)
        return stock

    @cached_property
    def pools(self) -> "Pools":
        from shoal.testing.pools import Pools

        self.closing.callback((pools := Pools()).close)
        return pools

    def make_room(self, item: pytest.Item) -> None:
        """Once half of the memory is in use, ends what the item's file does not need. Each process holds PyTorch."""
        holders = [vars(self)[name] for name in ("stock", "pools") if name in vars(self)]
        if holders and item.path != self._file and not self.is_in_task:
            import psutil

            self._file = item.path
            if psutil.virtual_memory().percent > _CROWDED_FROM:
                tests = (test for test in item.session.items if test.path == item.path)
                needed = {one.key for test in tests for one in combinations_of(test)}
                for holder in holders:
                    holder.close(sparing=needed)


RESOURCES = pytest.StashKey[Resources]()
_POOL = pytest.StashKey[Combination]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("shoal").addoption(
        "--strategies",
        action="append",
        metavar="NAMES",
        help="run tests that take a strategy only with these: names, lists or patterns such as '*_cpu*', with commas",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "strategies: is put on every test that takes a strategy from shoal.testing")
    config.stash[RESOURCES] = Resources()


def pytest_sessionfinish(session: pytest.Session) -> None:
    session.config.stash[RESOURCES].closing.close()


def pytest_make_parametrize_id(val: object) -> str | None:
    return repr(val) if isinstance(val, Combination) else None


def pytest_itemcollected(item: pytest.Item) -> None:
    for combination in combinations_of(item):
        for mark in (pytest.mark.strategies, *combination.marks):
            item.add_marker(mark)
        if combination.cluster is not None and not item.config.stash[RESOURCES].is_in_task:
            item.stash[_POOL] = combination
            item.fixturenames = ["tmp_path"]  # type: ignore[attr-defined]  # The tasks set up the others.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if (options := config.getoption("strategies")) and not config.stash[RESOURCES].is_in_task:
        from shoal.testing.choosing import selected_names

        try:
            names = selected_names(options, [one for item in items for one in combinations_of(item)])
        except ValueError as error:
            raise pytest.UsageError(f"--strategies: {error}") from None
        left_out = {item: None for item in items if any(one.name not in names for one in combinations_of(item))}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Strategies are built before any fixture, so that no fixture's patches become a part of one."""
    item.config.stash[RESOURCES].make_room(item)
    combinations = combinations_of(item)
    if len(clusters := [one for one in combinations if one.cluster is not None]) > 1:
        pytest.fail(f"A test can run in one cluster, and this has {clusters}. Split the test.", pytrace=False)
    for combination in combinations:
        if _POOL in item.stash:
            combination.skip_if_unavailable()
        else:
            item.config.stash[RESOURCES].stock.get(combination)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> Generator[None, object, object]:
    if isinstance(combination := getattr(request, "param", None), Combination):
        loan = ExitStack()
        request.param = loan.enter_context(request.config.stash[RESOURCES].stock.lend(combination))
        request.addfinalizer(loan.close)
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Any:
    if _POOL not in pyfuncitem.stash:
        return None
    pyfuncitem.config.stash[RESOURCES].pools.run(pyfuncitem, pyfuncitem.stash[_POOL])
    return True


@pytest.fixture
def mode(request: pytest.FixtureRequest) -> str:
    """`eager` or `compile`, for a test that has a strategy from shoal.testing."""
    if not (combinations := combinations_of(request.node)):
        pytest.fail("Nothing gives this test its `mode`. Parametrize it, or use @strategies(mode=...).", pytrace=False)
    return combinations[0].mode
