"""How a task's work ended, and the error that tells a test about it."""

import pickle
import signal
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, final
from unittest import SkipTest

import pytest

from shoal.errors import UnavailableError
from shoal.remote.values import sendable
from shoal.testing.pickling import pickled

GRACE = 1.0
"""Seconds that the other tasks have, after one has failed, to end by themselves and so add their side of it."""


class Raised(NamedTuple):
    """An exception on its way from a task, which arrives even if it cannot be pickled."""

    text: str
    pickled: bytes

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        """In the task."""
        text = "".join(traceback.format_exception(error))
        if isinstance(error, pytest.skip.Exception | pytest.fail.Exception):  # No pickle can name pytest's classes.
            kind = SkipTest if isinstance(error, pytest.skip.Exception) else AssertionError
            error = kind(str(error.msg)).with_traceback(error.__traceback__)
        return cls(text, pickled(sendable(error, pickled)))

    def rebuilt(self) -> BaseException:
        """In the tests' process."""
        try:
            error: BaseException = pickle.loads(self.pickled)
        except Exception:
            return RuntimeError(self.text)
        return error


@final
@dataclass(frozen=True)
class Outcome:
    """How one task ended."""

    task: str
    status: int | None
    """Its exit status, or minus the signal that ended it. None if it was still running."""
    output: str
    """All that it wrote to stdout and stderr, with the traceback of `error`."""
    value: Any = None
    """What its function returned."""
    error: BaseException | None = None
    """What its function raised, with the traceback."""

    @property
    def has_failed(self) -> bool:
        """Whether it raised, crashed or exited with another status than 0."""
        return self.error is not None or bool(self.status)

    def __str__(self) -> str:
        if self.error is not None:
            return f"{self.task} raised {type(self.error).__name__}"
        if self.status is None:
            return f"{self.task} was still running"
        if self.status < 0:
            return f"{self.task} was killed by {signal.Signals(-self.status).name}"
        return f"{self.task} exited with status {self.status}"


def first_cause(failures: Iterable[Outcome]) -> Outcome:
    """Of failures in the order in which they were seen, the first that is not just the news of another."""
    return min(
        failures, key=lambda failure: (isinstance(failure.error, SkipTest), isinstance(failure.error, UnavailableError))
    )


def with_outputs(error: BaseException, outcomes: Iterable[Outcome]) -> BaseException:
    """Adds a note for each task, on how it ended and what it wrote."""
    for outcome in outcomes:
        error.add_note(f"--- {outcome} ---\n{outcome.output}".rstrip())
    return error
