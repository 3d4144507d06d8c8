"""Gives Keras's losses, metrics and layers the numbers of the global batch. Outside a step nothing changes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import torch
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.losses import loss as loss_module
from keras.src.trainers.compile_utils import CompileMetrics, MetricsList

from shoal import nest
from shoal.keras_adapter.wrapping import wraps
from shoal.torch_internals import eagerly, version
from shoal.training.batch_norm import IS_SYNCHRONISED
from shoal.training.losses import global_mean
from shoal.values import scope
from shoal.values.replica import ReplicaContext

_SEEDS_APART = 0x3C6EF35F  # Keras adds a count of the draws to the seed, so streams must start far apart.


@wraps(loss_module, "reduce_weighted_values")
def _reduce_loss(
    reduce: Callable[..., Any],
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    """A mean over examples is right as it is. A sum is not, nor is a mean over a mask or over weights."""
    loss, replica = reduce(values, sample_weight, mask, reduction, dtype), scope.current_replica()
    if replica is None or loss.ndim or not keras.ops.ndim(values):
        return loss
    if reduction == "sum":
        return replica.all_reduce("sum", loss)
    if reduction == "mean_with_sample_weight" and not (sample_weight is None and mask is None):
        weights = loss_module.apply_mask(sample_weight, mask, loss.dtype, reduction)
        return global_mean(loss, keras.ops.sum(weights))
    return loss if mask is None else global_mean(loss, torch.count_nonzero(mask))


@wraps(keras.random.SeedGenerator, "next")
def _next_seed(draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Replicas keep one state, and draw different numbers from it."""
    seed, replica = draw(*args, **kwargs), scope.current_replica()
    return seed if replica is None else seed ^ (replica.replica_id_in_sync_group * _SEEDS_APART % (1 << 30))


@wraps(keras.layers.BatchNormalization, "_moments")
def _moments(moments: Callable[..., Any], layer: Any, inputs: torch.Tensor, mask: Any) -> Any:
    replica: Any = scope.current_replica()
    if replica is None or IS_SYNCHRONISED not in vars(layer):
        return moments(layer, inputs, mask)
    weights = torch.ones_like(inputs) if mask is None else mask[..., None].to(inputs).expand_as(inputs)

    def mean_of(values: torch.Tensor) -> Any:
        sums = torch.stack([values.where(weights != 0, 0), weights]).sum(
            [axis + 1 for axis in layer._reduction_axes], keepdim=True
        )
        total, count = replica.all_reduce("sum", sums)
        return total / count.clamp(min=1)

    mean = mean_of(inputs)
    return mean.flatten(), mean_of((inputs - mean).square()).flatten()


@contextmanager
def sharing_state(variables: Iterable[Any], replica: ReplicaContext) -> Iterator[None]:
    """A block after which the variables that it assigned, such as moving statistics, are alike again."""
    before = [(each, version(each.value), each.aggregation == "sum" and each.value.clone()) for each in variables]
    yield
    if not before:
        return
    mine = torch.tensor([version(each.value) != was for each, was, _ in before], device=replica.device)
    averaged = []
    for (variable, _, start), is_written in zip(before, replica.all_reduce("sum", mine).tolist(), strict=True):
        value = variable.value.detach()
        if is_written and variable.aggregation == "sum":
            value.copy_(start + replica.all_reduce("sum", value - start))
        elif is_written and value.is_floating_point() and variable.aggregation != "only_first_replica":
            averaged.append(value)
        elif is_written:
            value.copy_(replica.all_gather(value[None])[0])
    _combine_in_place("mean", averaged, replica)


class Metrics:
    """Has each update of a metric count every replica's examples, so that its state is alike on all."""

    def __init__(self, parts: Iterable[Any]) -> None:
        metrics = (part for part in parts if isinstance(part, keras.Metric))
        self._updates = [
            (metric, partial(eagerly(Metrics._update), self, metric))
            for metric in metrics
            if not isinstance(metric, CompileMetrics | MetricsList)
        ]
        self._is_updating = False

    @contextmanager
    def counting_all(self) -> Iterator[None]:
        for metric, update in self._updates:
            vars(metric)["update_state"] = update
        try:
            yield
        finally:
            for metric, _ in self._updates:
                del vars(metric)["update_state"]

    def _update(self, metric: Any, /, *args: Any, **kwargs: Any) -> Any:
        update = partial(type(metric).update_state, metric)
        if self._is_updating:
            return update(*args, **kwargs)
        replica: Any = scope.current_replica()
        self._is_updating = True
        try:
            with torch.no_grad():
                return (_add_up if _is_sum_over_examples(metric) else _replay)(metric, update, args, kwargs, replica)
        finally:
            self._is_updating = False


def _is_sum_over_examples(metric: Any) -> bool:
    """Keras's own are. A function of the user's may mix the examples of a batch."""
    code = type(metric), getattr(metric, "_fn", None) or type(metric)
    return all(getattr(each, "__module__", "").startswith("keras.") for each in code)


def _add_up(metric: Any, update: Callable[..., Any], args: Any, kwargs: Any, replica: ReplicaContext) -> None:
    given = [value for value in (*args, *kwargs.values()) if value is not None]
    if type(metric) is keras.metrics.Mean and len(given) == 1 and not keras.ops.ndim(given[0]):
        args, kwargs = (given[0], replica.share), {}  # A mean over this replica's examples, such as a loss.
    sums = [variable.value for variable in metric.variables]
    before = [value.clone() for value in sums]
    for value in sums:
        value.zero_()
    try:
        update(*args, **kwargs)
        _combine_in_place("sum", [variable.value for variable in metric.variables], replica)
    finally:
        for value, earlier in zip(sums, before, strict=True):
            value.add_(earlier)


def _replay(metric: Any, update: Callable[..., Any], args: Any, kwargs: Any, replica: ReplicaContext) -> Any:
    def of_all(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        whole = replica.all_gather(leaf) if leaf.ndim else replica.all_reduce("mean", leaf)
        if (mask := get_keras_mask(leaf)) is not None:
            set_keras_mask(whole, replica.all_gather(mask))
        return whole

    args, kwargs = nest.map_leaves(of_all, (args, kwargs))
    return update(*args, **kwargs)


def _combine_in_place(op: str, tensors: list[torch.Tensor], replica: ReplicaContext) -> None:
    if tensors:
        totals = replica.all_reduce(op, torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, total in zip(tensors, totals.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))
