"""Evaluating a checkpoint, and predicting with one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import TYPE_CHECKING, Any, final

import torch

from shoal import nest, torch_internals
from shoal.checkpoint.reading import Stored
from shoal.estimator import inputs, weights
from shoal.estimator.hooks import Metrics
from shoal.estimator.specs import EstimatorSpec, InputFn
from shoal.estimator.step import autocast, checked_loss
from shoal.strategies.base import Strategy
from shoal.values.combining import as_tensor, is_list_of_examples

if TYPE_CHECKING:
    from shoal.estimator.estimator import Estimator


@final
class Inference:
    """A model of its own, apart from any that is training, which takes the weights of one checkpoint after another."""

    def __init__(self, estimator: "Estimator", strategy: Strategy) -> None:
        self._strategy, self._params = strategy, estimator.params
        is_alone_on_the_cpu = strategy.num_replicas_in_sync == 1 and strategy.device.type == "cpu"
        with weights.leaving_tables_empty() if is_alone_on_the_cpu else nullcontext():
            spec = estimator._build_model(strategy)
        self._model, self._forward = spec.model.eval(), _Forward(spec, estimator.config.mixed_precision)
        named = torch_internals.uncompiled_module(spec.model).named_parameters(remove_duplicate=False)
        self._tables = [name for name, weight in named if weight.is_meta and is_alone_on_the_cpu]

    def evaluate(self, stored: Stored, input_fn: InputFn, steps: int | None) -> Metrics:
        strategy, sums = self._strategy, defaultdict[str, list[float]](lambda: [0.0, 0.0])
        objects: dict[str, Any] = {}
        for batch in islice(self._batches(stored, input_fn), steps):
            own, found = self._measure(batch)
            if not sums and not objects and (objects := found):  # They may have been used before.
                for metric in objects.values():
                    metric.reset()
                own, found = self._measure(batch)
            if found.keys() != objects.keys() or any(found[name] is not objects[name] for name in found):
                raise ValueError(
                    f"metrics_fn has returned new objects for {list(found)}, which would see one batch each. "
                    "Build them in model_fn, and only update them in metrics_fn."
                )
            for name, (total, count) in strategy.reduce("sum", own).items():
                sums[name] = [sums[name][0] + total.item(), sums[name][1] + count.item()]
        if not sums and not objects:
            raise ValueError(inputs.EMPTY)
        metrics: Metrics = {name: total / count if count else torch.nan for name, (total, count) in sums.items()}
        for name, metric in objects.items():
            value = nest.map_leaves(lambda leaf: as_tensor(leaf).tolist(), metric.compute())
            metrics |= {f"{name}/{key}": each for key, each in value.items()} if type(value) is dict else {name: value}
        return metrics | {"global_step": stored.step}

    def predict(self, stored: Stored, input_fn: InputFn) -> Iterator[Any]:
        """The predictions for each batch, on the CPU."""
        for batch in self._batches(stored, input_fn):
            gathered = self._strategy.gather(self._strategy.run(self._forward.predict, args=(batch,)))
            yield nest.map_leaves(lambda leaf: leaf.cpu() if torch.is_tensor(leaf) else leaf, gathered)

    def _batches(self, stored: Stored, input_fn: InputFn) -> Iterator[Any]:
        weights.load(self._strategy, self._model, stored, self._tables)
        return iter(inputs.distributed(self._strategy, input_fn, self._params))

    def _measure(self, batch: Any) -> tuple[Any, dict[str, Any]]:
        sums, objects = self._strategy.run(self._forward.measure, args=(batch,))
        return sums, self._strategy.local_results(objects)[0]


def single_examples(predictions: Any) -> Iterator[Any]:
    """One nest for each row of a batch."""
    if nest.kind(predictions) is None or is_list_of_examples(predictions):
        return (row for row in predictions)
    children = {key: child for key, child in nest.entries(predictions).items() if child is not None}
    rows = zip(*map(single_examples, children.values()), strict=True)
    return (
        nest.rebuild(predictions, nest.entries(predictions) | dict(zip(children, row, strict=True))) for row in rows
    )


@final
class _Forward:
    """What a replica does with its part of a batch."""

    def __init__(self, spec: EstimatorSpec, precision: Any) -> None:
        self._model, self._precision = spec.model, precision
        self._loss_fn, self._metrics_fn, self._predict_fn = spec.loss_fn, spec.metrics_fn, spec.predict_fn

    def measure(self, batch: Any) -> tuple[dict[str, tuple[float, int]], dict[str, Any]]:
        """The sum and the count of each metric, and the torchmetrics objects."""
        with torch.no_grad(), autocast(self._precision):
            found = self._metrics_fn(self._model, batch) if self._metrics_fn else {}
            if not isinstance(found, Mapping) or "global_step" in found:
                raise TypeError(
                    f"metrics_fn returned {found!r:.200}. Return a dict of tensors or torchmetrics objects, "
                    "none of which is named 'global_step'."
                )
            if "loss" not in found:
                found = {"loss": checked_loss(self._loss_fn(self._model, batch)).reshape(()), **found}
        objects = {name: value for name, value in found.items() if hasattr(value, "compute")}
        examples, sums = inputs.count_examples(batch), {}
        for name, value in found.items():
            if name not in objects:
                values = as_tensor(value).to("cpu", torch.float64)
                values = values if values.ndim else values.expand(examples)  # It is a mean over the batch.
                sums[name] = values.sum().item(), values.numel()
        return sums, objects

    def predict(self, batch: Any) -> Any:
        with torch.no_grad(), autocast(self._precision):
            if self._predict_fn is not None:
                return self._predict_fn(self._model, batch)
            if isinstance(batch, Mapping):
                return self._model(**batch)
            return self._model(batch[0] if isinstance(batch, list | tuple) else batch)
