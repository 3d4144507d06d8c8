"""What a step can ask of its replica, and do together with the others."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, final

import torch

from shoal import nest, torch_internals
from shoal.collectives.group import Group
from shoal.values import scope
from shoal.values.combining import as_tensor, check_gather, dtype_for
from shoal.values.enums import ReduceOp
from shoal.values.per_replica import Counts

Merge = Callable[[Callable[..., Any], Sequence[Any], Mapping[str, Any]], Any]


@final
class ReplicaContext:
    """One replica's view of one call to `run`. `shoal.get_replica_context()` returns it.

    Every replica must call `all_reduce`, `all_gather` and `merge_call` in the same order. If they do not, all of
    them raise `MismatchError`. A replica that has no examples takes part, and contributes nothing.
    """

    def __init__(self, strategy: Any, group: Group, counts: Counts, loss_reduction: ReduceOp, merge: Merge) -> None:
        self.strategy = strategy
        self.replica_id_in_sync_group = group.rank
        self.num_replicas_in_sync = group.size
        self.device = group.device
        self.group, self.counts, self.loss_reduction = group, counts, loss_reduction
        self.share = counts[group.rank] / sum(counts)
        """This replica's fraction of the batch."""
        self.presence = 1.0 if self.share else 0.0
        self.loss_weight = self.share if loss_reduction is ReduceOp.MEAN else self.presence
        """The factor with which this replica's loss enters the global one."""
        self._merge = merge

    def all_reduce(self, op: ReduceOp | str, value: Any) -> Any:
        """The sum or mean over replicas of each tensor in a nest. It is differentiable.

        A mean counts each replica by its share of the batch. Shapes and dtypes must be alike on all replicas.
        """
        if torch.compiler.is_compiling():
            return torch_internals.eagerly(ReplicaContext.all_reduce)(self, op, value)
        self._check_is_current("all_reduce")
        if type(value) is torch.Tensor:
            return self._reduce_tensor(op, value)
        return nest.map_leaves(
            lambda leaf: leaf if leaf is None else self._reduce_tensor(op, self._tensor(leaf)), value
        )

    def all_gather(self, value: Any, axis: int = 0) -> Any:
        """Each tensor in a nest, joined over replicas along `axis`, where sizes may differ. It is differentiable."""
        if torch.compiler.is_compiling():
            return torch_internals.eagerly(ReplicaContext.all_gather)(self, value, axis)
        self._check_is_current("all_gather")
        return nest.map_leaves(lambda leaf: leaf if leaf is None else _gather(self._tensor(leaf), self, axis), value)

    def merge_call(
        self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Pauses every replica, and calls `fn(strategy, *args, **kwargs)` once, on the client.

        `fn` is in cross-replica context and gets the replicas' arguments regrouped. Each replica goes on with its
        part of the result, and with whatever `fn` changed.
        """
        if torch.compiler.is_compiling():
            return torch_internals.eagerly(ReplicaContext.merge_call)(self, fn, args, kwargs)
        self._check_is_current("merge_call")
        return self._merge(fn, *check_arguments(args, kwargs))

    def weighted_sum(self, call: str, tensor: torch.Tensor, scale: float, return_weight: float) -> torch.Tensor:
        """The sum over replicas of `tensor * scale`. Gradients come back counted by `return_weight`."""
        if tensor.requires_grad and torch.is_grad_enabled():
            total: torch.Tensor = _sum(tensor, self, call, scale, return_weight)
            return total
        total = torch.empty_like(tensor, memory_format=torch.contiguous_format)
        if tensor.ndim == 1:
            self.group.sum_into(call, tensor, total, scale)
        else:
            self.group.sum_into(call, tensor.reshape(-1), total.view(-1), scale)
        return total

    def _reduce_tensor(self, op: ReduceOp | str, tensor: torch.Tensor) -> torch.Tensor:
        call, is_mean, dtype = _describe_reduction(op, tensor.dtype, tensor.shape)
        if dtype is not tensor.dtype or tensor.is_sparse:
            tensor = tensor.to_dense().to(dtype)
        return self.weighted_sum(call, tensor, self.share if is_mean else self.presence, self.loss_weight)

    def _tensor(self, leaf: Any) -> torch.Tensor:
        return leaf if isinstance(leaf, torch.Tensor) else as_tensor(leaf).to(self.device)

    def _check_is_current(self, method: str) -> None:
        if self.group.size > 1 and scope.current_replica() is not self:
            raise RuntimeError(
                f"{method} belongs inside the step that this context came from, where every replica calls it. "
                "Outside strategy.run, or in a merge_call, use strategy.reduce or strategy.gather."
            )


def check_arguments(args: object, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The `args` and `kwargs` that a user gave for a function."""
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple, and it is a {type(args).__name__}. Write args=(value,) to pass one value."
        )
    return tuple(args), dict(kwargs or {})


@lru_cache(maxsize=1024)
def _describe_reduction(op: ReduceOp | str, dtype: torch.dtype, shape: torch.Size) -> tuple[str, bool, torch.dtype]:
    op = ReduceOp.parse(op, "op")
    return f"all_reduce('{op}') of {dtype} {tuple(shape)}", op is ReduceOp.MEAN, dtype_for(op, dtype)


# Each replica differentiates its own loss, and gradients are weighted only when they are reduced. So a gradient
# that crosses from one replica to another gains the sender's weight and loses the receiver's.


def _own_part(replica: ReplicaContext, total: torch.Tensor, scale: float) -> torch.Tensor:
    return total * (scale / replica.loss_weight) if replica.loss_weight else torch.zeros_like(total)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, replica: ReplicaContext, call: str, scale: float, return_weight: float
    ) -> torch.Tensor:
        ctx.arguments = replica, call, scale, return_weight
        return replica.weighted_sum(call, tensor, scale, return_weight)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        replica, call, scale, return_weight = ctx.arguments
        replica._check_is_current(f"The gradient of {call}")
        total = replica.weighted_sum(f"the gradient of {call}", gradients[0], return_weight, replica.loss_weight)
        return _own_part(replica, total, scale), None, None, None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, replica: ReplicaContext, axis: int) -> torch.Tensor:
        rank = replica.replica_id_in_sync_group
        parts = replica.group.all_gather(f"all_gather(axis={axis})", tensor)
        check_gather(parts, axis)
        parts = [part if count else part.narrow(axis, 0, 0) for part, count in zip(parts, replica.counts, strict=True)]
        ctx.arguments = replica, axis, sum(part.shape[axis] for part in parts[:rank]), tensor.shape
        return torch.cat(parts, axis)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        replica, axis, start, shape = ctx.arguments
        replica._check_is_current("The gradient of all_gather")
        weight = replica.loss_weight
        total = replica.weighted_sum("the gradient of all_gather", gradients[0], weight, weight)
        return ((total.narrow(axis, start, shape[axis]) / weight if weight else total.new_zeros(shape)), None, None)


_sum: Callable[..., torch.Tensor] = _Sum.apply
_gather: Callable[..., torch.Tensor] = _Gather.apply
