"""One training step, the same under every strategy."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any, NamedTuple, final

import torch
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

from shoal.estimator.config import RunConfig
from shoal.estimator.inputs import count_examples
from shoal.estimator.specs import EstimatorSpec, weights_of
from shoal.runtime.waiting import waits
from shoal.strategies.base import Strategy
from shoal.strategies.default import get_strategy
from shoal.training.session import no_sync


class Split(NamedTuple):
    """The seconds of a step on one replica. Waiting is for other replicas or servers, and for the call itself."""

    input: float
    compute: float
    waiting: float


class Outcome(NamedTuple):
    loss: float
    examples: int
    splits: dict[str, Split]
    """For each of this task's replicas, by name."""


@final
class Update:
    """What a replica does with its part of one batch."""

    def __init__(self, spec: EstimatorSpec, config: RunConfig, device: torch.device) -> None:
        self.model, self._optimizers, self._loss_fn = spec.model, spec.optimizers, spec.loss_fn
        self._precision, self._max_norm = config.mixed_precision, config.clip_grad_norm
        self.scaler = torch.GradScaler(device.type, enabled=self._precision is torch.float16)
        self.batches_per_step = config.accumulate_batches

    def __call__(self, batch: Any, share: float, is_last: bool) -> tuple[float, float]:
        """Returns the loss, and the seconds of computing. `share` is the batch's fraction of the step's examples."""
        began = _busy_seconds()
        with autocast(self._precision):
            loss = checked_loss(self._loss_fn(self.model, batch))
        with nullcontext() if is_last else no_sync():
            self.scaler.scale(loss if share == 1 else loss * share).backward()
        if is_last:
            self._apply_gradients()
        return loss.item(), _busy_seconds() - began

    def _apply_gradients(self) -> None:
        if self._max_norm is not None:
            for optimizer in self._optimizers:
                self.scaler.unscale_(optimizer)
            _clip(weights_of(self._optimizers), self._max_norm)
        for optimizer in self._optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        for optimizer in self._optimizers:  # Last, so that checkpoints have no gradients to store.
            optimizer.zero_grad()


def take_step(strategy: Strategy, update: Update, batches: Iterator[Any], names: list[str]) -> Outcome:
    """Reads a step's batches, and runs each on the replicas, which `names` lists for this task."""
    began, busy = time.perf_counter(), _busy_seconds()
    taken = list(islice(batches, update.batches_per_step))
    reading, sizes = _busy_seconds() - busy, [count_examples(batch) or 1 for batch in taken]
    loss, computing = 0.0, [0.0] * len(names)
    for position, (batch, size) in enumerate(zip(taken, sizes, strict=True), 1):
        losses, seconds = strategy.run(update, args=(batch, size / sum(sizes), position == len(taken)))
        loss += strategy.reduce("mean", losses).item() * size / sum(sizes)
        computing = [sum(pair) for pair in zip(computing, strategy.local_results(seconds), strict=True)]
    rest = time.perf_counter() - began - reading
    splits = {name: Split(reading, own, rest - own) for name, own in zip(names, computing, strict=True)}
    return Outcome(loss, sum(sizes), splits)


def autocast(precision: Any) -> Any:
    return nullcontext() if precision is None else torch.autocast(get_strategy().device.type, precision)


def checked_loss(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        what = f"tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise TypeError(f"loss_fn returned a {what}. Return the mean loss, as a tensor of one element.")
    return loss


def _busy_seconds() -> float:
    """A clock that stands still while this thread waits for another process."""
    return time.perf_counter() - waits.seconds


def _clip(weights: list[torch.Tensor], max_norm: float) -> None:
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    if any(gradient.is_sparse for gradient in gradients):  # PyTorch has no norm for those.
        values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        clip_grads_with_norm_(weights, max_norm, get_total_norm(values), foreach=False)
    else:
        clip_grad_norm_(weights, max_norm)
