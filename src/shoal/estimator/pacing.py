"""How steps are set going: one at a time on all replicas, or several at once on workers.

A pace is saved in each checkpoint, where it stands for the position in the input.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, final

import torch

from shoal.cluster.task import Task
from shoal.data.datasets import InputContext
from shoal.estimator import inputs
from shoal.estimator.specs import InputFn
from shoal.estimator.step import Outcome, Update, take_step
from shoal.parameter_server.coordinator import ClusterCoordinator, RemoteValue
from shoal.strategies.base import Strategy
from shoal.strategies.default import get_strategy

_QUEUED_PER_WORKER = 3
_ADVICE = (
    "so training has stopped without saving. Check the input and the loss, or set clip_grad_norm, and run the job "
    "again to resume it."
)


def is_asynchronous(strategy: Strategy) -> bool:
    """Whether it can start a step before the last has ended."""
    return hasattr(getattr(strategy, "_driver", None), "schedule")


class Pace(ABC):
    def __init__(self, strategy: Strategy, update: Update) -> None:
        self._strategy, self._update, self._has_stepped = strategy, update, False
        self._ended: deque[Outcome] = deque()

    @abstractmethod
    def start(self, step: int) -> None:
        """Begins the step that follows `step`, once there is room for it."""

    @abstractmethod
    def settle(self) -> None:
        """Waits until every step has ended."""

    @abstractmethod
    def _position(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state may be that of the other kind of pace, or of another input, which then starts afresh."""

    def state_dict(self) -> dict[str, Any]:
        """By raising, it keeps a checkpoint from being written that lacks a step, or that could not be resumed."""
        self.settle()
        for name, value in self._strategy._state_of(self._update.model).items() if self._has_stepped else ():
            if torch.is_tensor(value) and value.is_floating_point() and _has_nan(value):
                raise FloatingPointError(f"`{name}` has become NaN, {_ADVICE}")
        return self._position()

    def ended(self) -> Iterator[Outcome]:
        """The steps that have ended since it was last asked."""
        while self._ended:
            yield self._ended.popleft()

    def _end(self, step: int, outcome: Outcome) -> None:
        if not math.isfinite(outcome.loss):  # It is the global loss, so every task stops here.
            raise FloatingPointError(f"The loss of step {step + 1} is {outcome.loss}, {_ADVICE}")
        self._has_stepped = True
        self._ended.append(outcome)


@final
class InStep(Pace):
    def __init__(self, strategy: Strategy, task: Task, update: Update, input_fn: InputFn, params: Any) -> None:
        super().__init__(strategy, update)
        self._dataset = inputs.distributed(strategy, input_fn, params)
        names = [f"replica {rank}" + (f" on {task.name}" if task.type else "") for rank in strategy._team.own]
        self._take_step = partial(take_step, strategy, update, inputs.repeated(self._dataset), names)

    def start(self, step: int) -> None:
        self._end(step, self._take_step())

    def settle(self) -> None:
        """A step has ended by the time that `start` returns."""

    def _position(self) -> dict[str, Any]:
        return {"length": inputs.length_of(self._dataset), "position": self._dataset.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "position" in state and state["length"] == inputs.length_of(self._dataset):
            self._dataset.load_state_dict(state["position"])


@final
class Scheduled(Pace):
    def __init__(self, strategy: Strategy, task: Task, update: Update, input_fn: InputFn, params: Any) -> None:
        super().__init__(strategy, update)
        self._coordinator = ClusterCoordinator(strategy)
        self._calls, self._first_worker = self._coordinator._driver.calls, int(task.type == "worker")
        self._build_input = partial(_dataset_of_one, input_fn, params)
        self._running: dict[int, RemoteValue] = {}
        self._order_by(int(torch.randint(2**62, ())))

    def start(self, step: int) -> None:
        self._running[step] = self._coordinator.schedule(
            _step_on_worker, args=(self._update, self._input, step, self._first_worker)
        )
        self._collect(until=_QUEUED_PER_WORKER * max(1, self._calls.workers) - 1)

    def settle(self) -> None:
        self._collect(until=0)

    def _position(self) -> dict[str, Any]:
        return {"seed": self._seed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._order_by(state.get("seed", self._seed))

    def _order_by(self, seed: int) -> None:
        self._seed = seed
        self._input = self._coordinator.create_per_worker_dataset(partial(self._build_input, seed))

    def _collect(self, until: int) -> None:
        """Takes steps in the order in which they end, so a slow worker holds no other up."""
        while len(self._running) > until:
            self._calls.wait(lambda: any(value._has_ended for value in self._running.values()))
            ended = [step for step, value in self._running.items() if value._has_ended]
            self._coordinator.done()  # It raises the first error, rather than that of a step that this has cancelled.
            for step in ended:
                self._end(step, self._running.pop(step).fetch())


def _has_nan(tensor: torch.Tensor) -> bool:
    """A sum takes no memory, and rules it out nearly always."""
    return tensor.dtype.itemsize > 1 and bool(tensor.sum().isnan() and tensor.isnan().any())


def _dataset_of_one(input_fn: InputFn, params: Any, seed: int, context: InputContext) -> list[inputs.WorkerInput]:
    return [inputs.WorkerInput(input_fn, params, seed, context)]


def _step_on_worker(update: Update, dataset: Any, step: int, first_worker: int) -> Outcome:
    (own,) = dataset
    batches = own.batches(step * update.batches_per_step)
    return take_step(get_strategy(), update, batches, [f"worker {first_worker + own.pipeline}"])
