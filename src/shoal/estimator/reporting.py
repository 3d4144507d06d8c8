"""Showing how training goes: on the terminal or in the log, and in TensorBoard."""

import datetime
import importlib.util
import logging
import math
import posixpath
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self, final

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from shoal.estimator.hooks import Metrics
from shoal.estimator.step import Outcome, Split
from shoal.strategies.base import Strategy

if TYPE_CHECKING:
    from shoal.estimator.estimator import Estimator

_SECONDS_PER_LINE, _SECONDS_PER_REDRAW = 10.0, 0.25
_STRAGGLING = 1.5  # Times the median of the others.
_LEAST_DELAY = 0.01  # Seconds a step. The system's scheduler alone causes smaller ones.

_log = logging.getLogger("shoal")


@final
class Reporter:
    """Every task tells it of each step, and the chief's shows them."""

    def __init__(self, estimator: "Estimator", strategy: Strategy, step: int, last: float) -> None:
        self._estimator, self._tasks, self.step, self._last = estimator, strategy._tasks, step, last
        self._shown, self._summarised = _Stretch(), _Stretch()
        self._splits = defaultdict[str, list[Split]](list)
        self._straggler: str | None = None
        self._has_shown = False
        self._bar: Progress | None = None
        self._events: Any = None
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        if self._tasks.rank == 0:
            self.go_back(self.step)
            if sys.stderr.isatty():
                columns = TextColumn("training"), BarColumn(), TextColumn("{task.description}", markup=False)
                self._bar = Progress(
                    *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=sys.stdout.isatty()
                )
                self._row = self._bar.add_task("", total=self._last if self._last < math.inf else None)
                self._resources.enter_context(self._bar)
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()
        if self._events is not None:
            self._events.close()

    def go_back(self, step: int) -> None:
        """TensorBoard is to forget the later steps, which will be taken again."""
        if self._events is not None:
            self._events.close()
        self.step, self._events = step, _open_events(self._estimator, "train", purge_step=step + 1)

    def add(self, outcome: Outcome) -> None:
        self.step += 1
        self._shown.add(outcome)
        self._summarised.add(outcome)
        for name, split in outcome.splits.items():
            self._splits[name].append(split)
        if self.step % self._estimator.config.save_summary_steps == 0:
            self._summarise()
        if not self._has_shown or self._shown.seconds() > (_SECONDS_PER_REDRAW if self._bar else _SECONDS_PER_LINE):
            self._show()

    def finish(self) -> None:
        self._summarise()
        self._show()
        self._resources.close()

    def _show(self) -> None:
        stretch, self._shown, self._has_shown = self._shown, _Stretch(), True
        if self._tasks.rank or not stretch.steps:
            return
        parts = [
            f"step {self.step:,}",
            f"loss {stretch.loss / stretch.steps:.4g}",
            f"{stretch.speed():,.0f} examples/s",
        ]
        if self._last < math.inf:
            left = round((self._last - self.step) * stretch.seconds() / stretch.steps)
            parts[0] += f"/{self._last:,}"
            parts.append(f"{datetime.timedelta(seconds=left)} left")
        if self._bar is None:
            print(", ".join(parts), file=sys.stderr, flush=True)
        else:
            self._bar.update(self._row, completed=self.step, description=", ".join(parts), refresh=True)

    def _summarise(self) -> None:
        stretch, self._summarised = self._summarised, _Stretch()
        own = {name: np.median(splits, axis=0).tolist() for name, splits in self._splits.items()}
        self._splits.clear()
        splits = {name: Split(*each) for task in self._tasks.exchange("a summary", own) for name, each in task.items()}
        if self._tasks.rank or not stretch.steps:
            return
        straggler, complaint = find_straggler(splits) or (None, "")
        if straggler is not None and straggler != self._straggler:
            self._straggler = straggler
            _log.warning("%s", complaint)
        if self._events is not None:
            scalars = {"loss": stretch.loss / stretch.steps, "examples_per_second": stretch.speed()}
            for part, seconds in zip(Split._fields, np.mean(list(splits.values()), axis=0), strict=True):
                scalars[f"step_ms/{part}"] = 1000 * seconds
            for name, split in splits.items() if len(splits) > 1 else ():
                scalars[f"busy_ms/{name}"] = 1000 * (split.input + split.compute)
            for tag, value in scalars.items():
                self._events.add_scalar(tag, value, self.step)
            if complaint:
                self._events.add_text("straggler", complaint, self.step)


@final
class _Stretch:
    """Some steps in a row."""

    def __init__(self) -> None:
        self.steps, self.loss, self._examples, self._began = 0, 0.0, 0, time.perf_counter()

    def add(self, outcome: Outcome) -> None:
        self.steps += 1
        self.loss += outcome.loss
        self._examples += outcome.examples

    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def speed(self) -> float:
        return self._examples / self.seconds()


def find_straggler(splits: dict[str, Split]) -> tuple[str, str] | None:
    """The replica that is busy for much longer than the others, if one is, and a sentence about it."""
    *others, (busy, name) = sorted((split.input + split.compute, name) for name, split in splits.items())
    if not others or busy < max(_STRAGGLING * (usual := others[len(others) // 2][0]), usual + _LEAST_DELAY):
        return None
    return name, (
        f"{name} is a straggler: a step takes it {1000 * splits[name].input:.0f} ms of input and "
        f"{1000 * splits[name].compute:.0f} ms of computing, where the others need {1000 * usual:.0f} ms for both."
    )


@final
class EvaluationReporter:
    """Shows one evaluation after another."""

    def __init__(self, estimator: "Estimator", name: str) -> None:
        self._name, self._events = name, _open_events(estimator, name)

    def add(self, metrics: Metrics) -> None:
        step = metrics["global_step"]
        numbers = {
            key: value for key, value in metrics.items() if isinstance(value, int | float) and key != "global_step"
        }
        shown = ", ".join(f"{key} {value:.4g}" for key, value in numbers.items())
        print(f"{self._name} of step {step:,}: {shown}", file=sys.stderr, flush=True)
        if self._events is not None:
            for key, value in numbers.items():
                self._events.add_scalar(key, value, step)
            self._events.flush()

    def close(self) -> None:
        if self._events is not None:
            self._events.close()


def _open_events(estimator: "Estimator", name: str, purge_step: int | None = None) -> Any:
    """A writer of event files in a folder of the `model_dir`, or None if there are to be none."""
    is_installed = importlib.util.find_spec("tensorboard") is not None
    if estimator.config.tensorboard and not is_installed:
        raise ModuleNotFoundError("tensorboard=True needs TensorBoard. Run `pip install tensorboard`.")
    if estimator.config.tensorboard is False or not is_installed:
        return None
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(posixpath.join(estimator.model_dir, name), purge_step=purge_step, flush_secs=10)
