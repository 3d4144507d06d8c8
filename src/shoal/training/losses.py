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
    kernel: Callable[..., torch.Tensor],
    scores: torch.Tensor,
    target: torch.Tensor,
    class_weights: torch.Tensor | None,
    ignore_index: int,
    *rest: Any,
) -> torch.Tensor:
    """A mean `cross_entropy` or `nll_loss`. With ignored targets or class weights, it is that of the global batch.

    PyTorch divides such a loss by the total weight of its targets, which is not proportional to the examples.
    A loss that the other replicas do not compute as well stays local.
    """
    local = kernel(scores, target, class_weights, MEAN_REDUCTION, ignore_index, *rest)
    is_counted = target != ignore_index
    weight = float(
        is_counted.sum() if class_weights is None else class_weights[target[is_counted].long()].sum()
    )
    is_uneven = class_weights is not None or weight != target.numel()
    call = f"a loss over {scores.shape[min(1, scores.ndim - 1)]} classes"
    notes = replica.group.meet_if_all_do(call, _NOTE.pack(weight * replica.presence, is_uneven))
    weights, uneven = zip(*map(_NOTE.unpack, notes or [_NOTE.pack(0, False)]), strict=True)
    if not any(uneven) or not sum(weights):
        return local
    if not weight:  # The mean of nothing is NaN.
        local = kernel(scores, target, class_weights, SUM_REDUCTION, ignore_index, *rest)
    fraction = weights[replica.group.rank] / sum(weights)
    value = replica.weighted_sum(call, local.detach(), fraction, 0.0)
    # What follows a loss is alike on every replica, so its gradient needs no exchange.
    return value + (local - local.detach()) * (fraction / replica.share if fraction else 0.0)
