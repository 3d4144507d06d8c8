"""The user's code in the training loop."""

from dataclasses import dataclass, field
from typing import Any, final

import torch

from shoal.checkpoint.schedule import whole_number
from shoal.choices import Choice
from shoal.strategies.base import Strategy

Metrics = dict[str, Any]
"""Plain numbers by name, with `global_step` among them."""


@final
@dataclass
class Run:
    """What a hook sees. Every task that trains sees the same numbers.

    Attributes:
        step: The global step, which counts the steps that have ended.
        loss: That of the latest step, on its global batch.
        evaluations: The metrics of each checkpoint that has been evaluated, also before the job was resumed.
    """

    strategy: Strategy
    model: torch.nn.Module
    optimizers: list[torch.optim.Optimizer]
    step: int
    loss: float | None = None
    evaluations: list[Metrics] = field(default_factory=list)
    is_stopping: bool = False

    def stop(self) -> None:
        """Ends the training on every task, at this step, which is saved and evaluated."""
        self.is_stopping = True


class Hook:
    """Override any of the methods. They are called outside steps, on each task that runs the loop."""

    def begin(self, run: Run) -> None:
        """The checkpoint has been restored, if there is one."""

    def after_step(self, run: Run) -> None:
        """`run.step` and `run.loss` are new."""

    def after_evaluate(self, run: Run, metrics: Metrics) -> None:
        """A checkpoint has been evaluated. With an evaluator task, that is learnt at a later checkpoint."""

    def end(self, run: Run) -> None:
        """The last checkpoint has been saved and evaluated. It is not called after an error or SIGTERM."""


class Mode(Choice):
    """Which way a metric is better."""

    MIN = "min"
    MAX = "max"

    def best(self, metric: str, evaluations: list[Metrics]) -> list[Metrics]:
        """The evaluations from best to worst, and of equal ones the earlier first. NaN is left out."""
        for metrics in evaluations:
            if not isinstance(metrics.get(metric), int | float):
                names = [name for name, value in metrics.items() if isinstance(value, int | float)]
                raise ValueError(f"The evaluation has no number named {metric!r}. Choose one of {names}.")
        numbers = [metrics for metrics in evaluations if metrics[metric] == metrics[metric]]
        sign = 1 if self is Mode.MIN else -1
        return sorted(numbers, key=lambda metrics: (sign * metrics[metric], metrics["global_step"]))


@final
class EarlyStopping(Hook):
    """Stops when `patience` evaluations in a row have not improved on the best. A resumed job goes on counting."""

    def __init__(self, metric: str = "loss", mode: Mode | str | None = None, patience: int = 3) -> None:
        self._metric, self._mode = metric, mode_for(metric, mode)
        self._patience = whole_number("patience", patience, 1)

    def begin(self, run: Run) -> None:
        best = next((metrics["global_step"] for metrics in self._mode.best(self._metric, run.evaluations)), 0)
        if sum(metrics["global_step"] > best for metrics in run.evaluations) >= self._patience:
            run.stop()

    def after_evaluate(self, run: Run, metrics: Metrics) -> None:
        self.begin(run)


def mode_for(metric: str, mode: Mode | str | None) -> Mode:
    """Only the loss is known to be better when it is lower."""
    if mode is None and metric != "loss":
        raise ValueError(f"Say whether {metric!r} is better when it is higher or lower: mode='max' or mode='min'.")
    return Mode.parse(mode or "min", "mode")
