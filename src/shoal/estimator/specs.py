"""What the user tells an Estimator about the model, the training and the evaluation."""

import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar, final

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from shoal.checkpoint.schedule import whole_number
from shoal.estimator.exporters import Exporter
from shoal.estimator.hooks import Hook

T = TypeVar("T")

InputFn = Callable[..., Iterable[Any]]


@final
@dataclass(frozen=True)
class EstimatorSpec:
    """What a `model_fn` returns. The three functions run on every replica, and take the model and a batch.

    Attributes:
        optimizer: One, or a list of them, such as a sparse and a dense one.
        loss_fn: Returns the mean loss of the batch.
        metrics_fn: Returns a dict of per-example tensors, or torchmetrics objects that it has updated.
        predict_fn: Returns a nest of tensors with a row for each example. By default the model is called on the batch
            if that is a tensor, on its first item if it is a list, and on its keywords if it is a mapping.
        scheduler: One, or a list of them. Each is stepped after every step.
    """

    model: torch.nn.Module
    optimizer: Optimizer | Sequence[Optimizer]
    loss_fn: Callable[[Any, Any], torch.Tensor]
    metrics_fn: Callable[[Any, Any], Mapping[str, Any]] | None = None
    predict_fn: Callable[[Any, Any], Any] | None = None
    scheduler: LRScheduler | Sequence[LRScheduler] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, torch.nn.Module):
            raise TypeError(f"model is a {type(self.model).__name__}. Give a module; a ModuleDict holds several.")
        if isinstance(self.loss_fn, torch.nn.Module) or not callable(self.loss_fn):
            raise TypeError(
                f"loss_fn is a {type(self.loss_fn).__name__}, and must be a function of the model and a batch, "
                "such as `lambda model, batch: criterion(model(batch[0]), batch[1])`."
            )
        own = set(self.model.parameters())
        if not self.optimizers or any(weight not in own for weight in weights_of(self.optimizers)):
            raise ValueError(
                "There must be an optimizer, and all of its parameters must be the model's, or they would be neither "
                "evaluated nor exported. Make them part of the model, and build the optimizer last."
            )
        for part in (*self.optimizers, *self.schedulers):
            if isinstance(part, torch.optim.LBFGS | ReduceLROnPlateau):
                raise ValueError(
                    f"An Estimator calls step() with no argument, and {type(part).__name__} needs one. Choose another, "
                    "or write the loop with strategy.run."
                )

    @property
    def optimizers(self) -> list[Optimizer]:
        return listed("optimizer", self.optimizer, Optimizer)

    @property
    def schedulers(self) -> list[Any]:
        return listed("scheduler", self.scheduler, object)


@final
@dataclass(frozen=True)
class TrainSpec:
    """How `train_and_evaluate` trains: until the global step is `max_steps`, or a hook stops it."""

    input_fn: InputFn
    max_steps: int | None = None
    hooks: Sequence[Hook] = ()

    def __post_init__(self) -> None:
        check_is_function("input_fn", self.input_fn)
        vars(self)["hooks"] = listed("hooks", self.hooks, Hook)
        if self.max_steps is not None:
            vars(self)["max_steps"] = whole_number("max_steps", self.max_steps, 1)
        elif not self.hooks:
            raise ValueError(
                "The input is repeated, so training would never end. Give max_steps, or a hook that stops."
            )


@final
@dataclass(frozen=True)
class EvalSpec:
    """How `train_and_evaluate` evaluates checkpoints.

    Attributes:
        steps: The most batches to take. By default it takes all.
        throttle_secs: The least time from the start of one evaluation to the next. The last does not wait for it.
        exporters: Each is given every checkpoint that has been evaluated.
    """

    input_fn: InputFn
    steps: int | None = None
    _: KW_ONLY
    throttle_secs: float = 0.0
    exporters: Sequence[Exporter] = ()

    def __post_init__(self) -> None:
        check_is_function("input_fn", self.input_fn)
        if self.steps is not None:
            vars(self)["steps"] = whole_number("steps", self.steps, 1)
        if not (isinstance(self.throttle_secs, numbers.Real) and self.throttle_secs >= 0):
            raise ValueError(f"throttle_secs={self.throttle_secs!r} is not a number of seconds. Write 60, for example.")
        vars(self)["exporters"] = listed("exporters", self.exporters, Exporter)
        if len(set(names := [exporter.name for exporter in self.exporters])) < len(names):
            raise ValueError(f"The exporters are named {names}, and each needs a folder of its own. Give one a name=.")


def weights_of(optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


def listed(name: str, given: Any, kind: type[Any]) -> list[Any]:
    """One object, several or None, as a list."""
    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"{name} has {item!r}, which is not an instance of {kind.__name__}.")
    return items


def check_is_function(name: str, fn: object) -> None:
    if isinstance(fn, torch.nn.Module) or not callable(fn):
        raise TypeError(f"{name} is a {type(fn).__name__}. Give a function that builds it, so that each task can.")


def asks_for(fn: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(fn).parameters


def call(fn: Callable[..., T], **offered: Any) -> T:
    """Calls a user's function with those of the arguments that it names."""
    signature = inspect.signature(fn)
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise TypeError(
            f"{getattr(fn, '__name__', fn)} cannot be called: {error}. A model_fn may take `params` and `config`, "
            "and an input_fn `params` and `input_context`. Bind other arguments with functools.partial."
        ) from None
    return fn(**arguments)
