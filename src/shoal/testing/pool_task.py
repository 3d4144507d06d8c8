"""The program of a task in a pool: a pytest session that runs whichever test it is told to.

So fixtures, marks, plugins and assertion messages work as they do anywhere, and no test has to be pickled.
"""

import os
import random
import sys
import traceback
import warnings
import zlib
from collections.abc import Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple, final

import numpy as np
import pytest
import torch

from shoal.errors import UnavailableError
from shoal.testing.combination import combinations_of
from shoal.testing.plugin import RESOURCES

# The command line is that of the tests' own process, whose reports, cache, workers and prompts these would disturb.
_OPTIONS: dict[str, object] = {
    **dict.fromkeys(["cacheclear", "distload", "lf", "looponfail", "stepwise", "trace", "usepdb"], False),
    **dict.fromkeys(["debug", "htmlpath", "report_log", "xmlpath"]),
    **dict.fromkeys(["maxfail", "numprocesses", "reruns", "timeout"], 0),
    "dist": "no",
    "tx": [],
    "log_file": os.devnull,
}


class Order(NamedTuple):
    """To a task. `check` builds the test's strategy if need be, and runs an empty step."""

    action: Literal["check", "run", "stop"]
    test: tuple[str, str] = ("", "")
    tmp_path: Path = Path()


class News(NamedTuple):
    """From a task. `done` ends its answer to an order, and `lost` is a failure that says another task has gone."""

    kind: Literal["done", "failed", "lost", "skipped", "xfailed", "warned"]
    summary: str = ""
    details: Any = ""


def identify(test: pytest.Function) -> tuple[str, str]:
    """Unlike a node's id, this does not depend on what else was collected."""
    return str(test.path), test.getmodpath()


def serve(arguments: list[str], directory: Path, files: list[str], scratch: Path, connection: Connection) -> None:
    """Collects the tests in `files`, and obeys orders."""
    os.chdir(directory)
    sys.exit(pytest.main([*arguments, "-s", "-p", "shoal.testing.plugin"], [_Serving(files, scratch, connection)]))


def _seed(seed: int) -> None:
    """Every task then makes up the same data, whichever tests came before."""
    # torch.manual_seed formats the stack for each kind of device, which takes as long as a small test.
    (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@final
class _Serving:
    def __init__(self, files: list[str], scratch: Path, connection: Connection) -> None:
        self._files, self._scratch, self._connection = files, scratch, connection
        self._tests: dict[tuple[str, str], pytest.Function] = {}
        self._order = Order("check")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(_OPTIONS, basetemp=str(self._scratch))
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115  # pytest's terminal keeps this one.
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        sys.stdout = sys.__stdout__
        session.config.stash[RESOURCES].is_in_task = True
        session.config.args = self._files

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if isinstance(item, pytest.Function):
            self._tests[identify(item)] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext)

    def pytest_internalerror(self, excrepr: object) -> None:
        print(excrepr)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        """It never returns, so that no plugin writes a report on this session."""
        while True:
            try:
                self._order = self._connection.recv()
            except EOFError:
                os._exit(0)
            try:
                self._obey(session)
            except pytest.skip.Exception as skip:
                self._connection.send(News("skipped", str(skip.msg)))
            except Exception as error:
                self._report_failure(error, traceback.format_exc())
            self._connection.send(News("done"))

    @pytest.fixture
    def tmp_path(self) -> Path:
        """One directory for all the tasks."""
        return self._order.tmp_path

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo is not None:
            if report.failed:
                logs = [f"{title}:\n{text}" for title, text in report.sections if title.endswith(f"log {call.when}")]
                self._report_failure(call.excinfo.value, "\n".join([report.longreprtext, *logs]))
            elif hasattr(report, "wasxfail"):
                self._connection.send(News("xfailed", report.wasxfail))
            else:
                self._connection.send(News("skipped", str(call.excinfo.value)))
        return report

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            builtin = next(cls for cls in warning_message.category.__mro__ if cls.__module__ == "builtins")
            place = builtin, warning_message.filename, warning_message.lineno
            self._connection.send(News("warned", str(warning_message.message), place))

    def _obey(self, session: pytest.Session) -> None:
        if self._order.action == "stop":
            runner: Any = session.config.pluginmanager.get_plugin("runner")
            runner.pytest_sessionfinish(session)  # This tears down the session's fixtures.
        elif (test := self._tests.get(self._order.test)) is None:
            raise LookupError(
                f"This task has collected no test {'::'.join(self._order.test)}. "
                "A test's parameters must have the same ids in every process."
            )
        elif self._order.action == "check":
            cluster = next(one for one in combinations_of(test) if one.cluster is not None)
            session.config.stash[RESOURCES].stock.check(cluster)
        else:
            _seed(zlib.crc32(test.name.encode()))
            # The next test is unknown, so only the session's fixtures are kept.
            test.ihook.pytest_runtest_protocol(item=test, nextitem=session)

    def _report_failure(self, error: BaseException, details: str) -> None:
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        self._connection.send(News("lost" if isinstance(error, UnavailableError) else "failed", summary, details))
