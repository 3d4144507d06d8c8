"""One call of a function in one task, from both ends."""

import math
import pickle
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, final

from shoal.testing.nursery import nursery
from shoal.testing.outcomes import Outcome, Raised
from shoal.testing.pickling import pickled
from shoal.testing.points import Points
from shoal.testing.processes import TaskProcess


@final
class Run:
    """The runner's end. What it knows changes only in `refresh`, so nothing happens between a look and a wait."""

    def __init__(self, name: str, call: Callable[[], Any], environment: Mapping[str, str]) -> None:
        self._folder = nursery().new_folder()
        self.points = Points(self._folder / "points")
        try:
            program = partial(_call_and_report, call, self._folder / "report")
            self.process = TaskProcess(name, program, {**environment, **self.points.environment})
        except BaseException:
            self.points.close()
            raise
        self.signals: set[int] = set()
        """Those that the test has sent."""
        self.is_seen = False
        """The test has been told how it ended."""
        self.over_since = math.inf
        """When its function or its process was seen to have ended."""
        self._is_listening = True
        self._value: Any = None
        self._error: BaseException | None = None

    @property
    def has_ended(self) -> bool:
        return self.process.status is not None

    @property
    def has_failed(self) -> bool:
        return self._error is not None or bool(self.process.status)

    @property
    def was_killed(self) -> bool:
        """Whether a signal from the test ended it, before it had raised anything."""
        return self._error is None and -(self.process.status or 0) in self.signals

    def refresh(self) -> None:
        """Takes note of what has happened."""
        is_over = self.process.poll()
        if self._is_listening and self.process.connection.poll():
            self._is_listening = False
            with suppress(EOFError, ConnectionError):
                self.process.connection.recv_bytes()
                self._value, raised = pickle.loads((self._folder / "report").read_bytes())
                self._error, is_over = raised and raised.rebuilt(), True
        if is_over:
            self.over_since = min(self.over_since, time.monotonic())

    def sources(self) -> list[int]:
        """The descriptors on which more can happen."""
        if self.has_ended:
            return []
        return [self.process.fileno(), self.points.fileno(), *[self.process.connection.fileno()] * self._is_listening]

    def outcome(self) -> Outcome:
        return Outcome(self.process.name, self.process.status, self.process.output(), self._value, self._error)

    def close(self) -> None:
        self.process.close()
        self.points.close()
        shutil.rmtree(self._folder)


def _call_and_report(call: Callable[[], Any], report: Path, connection: Connection) -> None:
    """The report goes in a file, as a task that is frozen in the middle of a message would block the runner."""
    raised = None
    try:
        content = pickled((call(), None))
    except SystemExit:
        raise
    except BaseException as error:
        raised = Raised.of(error)
        print(raised.text, end="", file=sys.stderr)
        content = pickle.dumps((None, raised))
    report.write_bytes(content)
    connection.send_bytes(b"")
    if raised is not None:
        sys.exit(1)
