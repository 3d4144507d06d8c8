"""Means over the global batch in which replicas do not count by their examples."""

import struct
from collections.abc import Callable
from typing import Any

import torch

from shoal import torch_internals
from shoal.torch_internals import MEAN_REDUCTION, SUM_REDUCTION
from shoal.values import scope
from shoal.values.enums import ReduceOp
from shoal.values.replica import ReplicaContext

Kernel = Callable[..., torch.Tensor]

_CALL = "a weighted loss"
_NOTE = struct.Struct("<d?")


def global_mean(values: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """The weighted mean of the elements of `values` on all replicas. Every replica must call it.

    Its value and its gradient are those of the global batch, so it can be a loss, under either `loss_reduction`.
    Outside `strategy.run` it is the mean of `values` alone.

    Args:
        weights: A mask or weights that broadcast with `values`. An element of weight 0 may be NaN.
    """
    if torch.compiler.is_compiling():
        mean: torch.Tensor = torch_internals.eagerly(global_mean)(values, weights)
        return mean
    dtype = values.dtype if values.is_floating_point() else torch.float64
    values = values.to(torch.promote_types(dtype, torch.float32))
    if weights is None:
        sums = torch.stack([values.sum(), values.new_tensor(values.numel())])
    else:
        values, weights = torch.broadcast_tensors(values, torch.as_tensor(weights).to(values))
        sums = torch.stack([(values.where(weights != 0, 0) * weights).sum(), weights.sum()])
    if (replica := scope.current_replica()) is not None:
        sums = replica.weighted_sum("global_mean", sums, replica.presence, replica.share)
    return (sums[0] / sums[1]).to(dtype)


def get_loss_reduction() -> ReduceOp:
    """How the strategy in force combines the replicas' losses."""
    strategy = scope.current_strategy()
    return ReduceOp.MEAN if strategy is None else ReduceOp(strategy.loss_reduction)


def weighted_loss(
    replica: ReplicaContext,
    kernel: Kernel,
    scores: torch.Tensor,
    target: torch.Tensor,
    class_weights: torch.Tensor | None,
    ignored: int,
    *rest: Any,
) -> torch.Tensor:
    """A mean `cross_entropy` or `nll_loss`. With ignored targets or class weights, it is that of the global batch.

    PyTorch divides such a loss by the total weight of its targets, which is not proportional to the examples.
    A loss that the other replicas do not compute as well stays local.
    """
    local = kernel(scores, target, class_weights, MEAN_REDUCTION, ignored, *rest)
    weight = float(_total_weight(target, class_weights, ignored))
    fraction = _fraction(replica, weight, class_weights is not None or weight != target.numel(), _classes(scores))
    if fraction is None:
        return local
    if not weight:  # The mean of nothing is NaN.
        local = kernel(scores, target, class_weights, SUM_REDUCTION, ignored, *rest)
    return _rejoin(local, *_globalise(replica, local.detach(), fraction))


def weighted_loss_on_device(
    kernel: Kernel,
    scores: torch.Tensor,
    target: torch.Tensor,
    class_weights: torch.Tensor | None,
    ignored: int,
    *rest: Any,
) -> torch.Tensor:
    """`weighted_loss` with no branch on a tensor's value, so it neither breaks a graph nor waits for a device."""
    local = kernel(scores, target, class_weights, MEAN_REDUCTION, ignored, *rest)
    weight = _total_weight(target, class_weights, ignored)
    local = local.where(weight != 0, 0)
    is_uneven = weight.ne(target.numel()) | (class_weights is not None)
    return _rejoin(local, *torch.ops.shoal.globalise_loss(local.detach(), weight, is_uneven, _classes(scores)))


@torch.library.custom_op("shoal::globalise_loss", mutates_args=())
def _globalise_loss(
    local: torch.Tensor, weight: torch.Tensor, is_uneven: torch.Tensor, classes: int
) -> tuple[torch.Tensor, torch.Tensor]:
    replica, alone = scope.current_replica(), local.where(weight != 0, torch.nan)
    if replica is None or replica.group.meet_if_all_do(_describe(classes), b"") is None:
        return alone, torch.ones_like(local)
    precise = torch.promote_types(local.dtype, torch.float32)
    weight = weight.to(precise) * replica.presence
    parts = torch.stack([weight, is_uneven.to(precise), local * weight])
    total, uneven, weighted = replica.weighted_sum(_CALL, parts, replica.presence, 0.0)
    is_global = (uneven > 0) & (total > 0)
    factor = (weight / total / (replica.share or 1.0)).where(is_global, 1.0)
    return (weighted / total).to(local.dtype).where(is_global, alone), factor.to(local.dtype)


_globalise_loss.register_fake(lambda local, *_: (torch.empty_like(local), torch.empty_like(local)))


def _describe(classes: int) -> str:
    return f"a loss over {classes} classes"


def _classes(scores: torch.Tensor) -> int:
    return scores.shape[1 if scores.ndim > 1 else 0]


def _total_weight(target: torch.Tensor, class_weights: torch.Tensor | None, ignored: int) -> torch.Tensor:
    is_counted = target.ne(ignored)
    if class_weights is None:
        return is_counted.count_nonzero()
    return (class_weights[target.where(is_counted, 0).long()] * is_counted).sum()


def _fraction(replica: ReplicaContext, weight: float, is_uneven: bool, classes: int) -> float | None:
    """This replica's part of the total weight, or None if the loss should count by examples after all."""
    notes = replica.group.meet_if_all_do(_describe(classes), _NOTE.pack(weight * replica.presence, is_uneven))
    if notes is None:
        return None
    weights, uneven = zip(*map(_NOTE.unpack, notes), strict=True)
    return float(weights[replica.group.rank] / sum(weights)) if any(uneven) and sum(weights) else None


def _globalise(replica: ReplicaContext, local: torch.Tensor, fraction: float) -> tuple[torch.Tensor, float]:
    """The global value, and the factor for the gradient, which is going to be weighted by the replica's share."""
    return replica.weighted_sum(_CALL, local, fraction, 0.0), fraction and fraction / replica.share


def _rejoin(local: torch.Tensor, value: torch.Tensor, factor: torch.Tensor | float) -> torch.Tensor:
    """What follows a loss is alike on every replica, so its gradient needs no exchange."""
    return value + (local - local.detach()) * factor
