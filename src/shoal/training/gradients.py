"""Makes `.grad` the gradient of the global batch by the time that `backward()` returns."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shoal import torch_internals
from shoal.errors import MismatchError
from shoal.runtime import memory
from shoal.runtime.mirror.writes import Stamp, is_as_stamped, stamp
from shoal.torch_internals import ACCUMULATION_HOOKS, TENSOR_HOOKS
from shoal.training import embeddings, overlap
from shoal.training.inventory import Inventory, objects
from shoal.values import scope
from shoal.values.replica import ReplicaContext

Gradient = torch.Tensor | None

_NONE, _SPARSE, _ROWS, _DENSE = range(4)  # What a backward pass gave a weight on one replica.
_REDUCED, _UNKNOWN, _DEFERRED = range(1, 4)  # What is known of a `.grad` that is not None.

UNREDUCED = (
    "optimizer.step() was called on gradients that were computed under shoal.no_sync() and never reduced. "
    "Make the last backward() before the step outside no_sync()."
)


class _Deferred(NamedTuple):
    """A weight's gradient under `no_sync`. Its `.grad` shows the sum of the two parts."""

    reduced: Gradient
    local: torch.Tensor
    """Already weighted, since each call has its own shares."""
    shown: int
    version: int


_deferred = WeakIdKeyDictionary()


def has_deferred_gradient(weight: torch.Tensor) -> bool:
    """Whether `.grad` holds a contribution that has not been reduced."""
    return bool(_deferred) and _take_stock(weight)[1] is not None


def gradients_so_far(weights: Sequence[torch.Tensor]) -> list[Gradient]:
    """A step that returns the global gradient of each weight, with its deferred part. It changes nothing."""
    replica: Any = scope.current_replica()
    stock = [_take_stock(weight) for weight in weights]
    totals = Gradients(replica)._reduce(list(weights), [_scaled(local, 1.0) for _, local in stock], 1.0)
    return [_add(total, reduced) for (reduced, _), total in zip(stock, totals, strict=True)]


def forget_deferred(weights: Sequence[torch.Tensor]) -> None:
    """A step that drops what `no_sync` has left unreduced."""
    for weight in weights:
        _deferred.pop(weight, None)


class Gradients:
    """Reduces the gradients of one call on one replica."""

    def __init__(self, replica: ReplicaContext) -> None:
        self._replica, self._group = replica, replica.group
        self.is_in_backward = False
        self._reduced: dict[int, Stamp] = {}
        self._as_rows: set[int] = set()

    def takes_rows(self, table_id: int) -> bool:
        """Whether the running pass may give this table a sparse gradient, which is made dense when it is reduced."""
        if self.is_in_backward and not scope.state.defers_gradients:
            self._as_rows.add(table_id)
        return self.is_in_backward and table_id in self._as_rows

    def backward(self, inventory: Inventory, run_backward: Callable[[], None]) -> None:
        """Runs one backward pass, and adds the global gradient to each weight's `.grad`."""
        weights = [weight for weight in objects(inventory.weights) if weight.requires_grad and weight.is_leaf]
        stock = [_take_stock(weight) for weight in weights] if _deferred else [(w.grad, None) for w in weights]
        scale, early = self._replica.loss_weight, None
        if not scope.state.defers_gradients and overlap.is_worth_it(self._group, weights):
            early = overlap.Overlap(self._group, weights, scale, [local for _, local in stock])
        try:
            self.is_in_backward, self._as_rows = True, set()
            fresh = _fresh_gradients(weights, run_backward, early.sending() if early else nullcontext())
        finally:
            self.is_in_backward = False
        if early is not None:
            stock = [(reduced, None if at in early.totals else local) for at, (reduced, local) in enumerate(stock)]
        if scope.state.defers_gradients or any(local is not None for _, local in stock):
            fresh = [_add(local, _scaled(new, scale)) for (_, local), new in zip(stock, fresh, strict=True)]
            scale = 1.0
        if scope.state.defers_gradients:
            for weight, (reduced, _), local in zip(weights, stock, fresh, strict=True):
                if local is not None:
                    weight.grad = shown = local if reduced is None else _add(reduced.clone(), local)
                    _deferred[weight] = _Deferred(reduced, local, id(shown), torch_internals.version(shown))
            return
        for weight, (earlier, _), total in zip(weights, stock, self._reduce(weights, fresh, scale, early), strict=True):
            if total is not None:
                self._accumulate(weight, earlier, total)

    def verify(self, inventory: Inventory, weights: Sequence[torch.Tensor], extra: bytes = b"") -> list[bytes]:
        """Raises unless every replica is about to step on the same gradients. Returns every replica's `extra`."""
        call = f"optimizer.step() on {len(weights)} weights"
        notes = self._group.meet(call, bytes(map(self._status, weights)) + extra)
        statuses = [note[: len(weights)] for note in notes]
        if any(_DEFERRED in status for status in statuses):
            raise RuntimeError(UNREDUCED)
        if self._group.is_uniform and (len(set(statuses)) > 1 or _UNKNOWN in statuses[0]):
            doubtful = [
                w for w, *seen in zip(weights, *statuses, strict=True) if set(seen) not in ({_NONE}, {_REDUCED})
            ]
            mine = memory.digests_on_device([weight.grad for weight in doubtful])
            for weight, *digests in zip(doubtful, *self._group.exchange(call, mine), strict=True):
                if len(set(digests)) > 1:
                    raise MismatchError(
                        f"optimizer.step() found a different gradient for `{inventory.weight_by_id[id(weight)].name}` "
                        "on each replica. Only backward() reduces gradients: torch.autograd.grad is local, and so is "
                        "noise added to .grad. Combine such values with get_replica_context().all_reduce first."
                    )
        return [note[len(weights) :] for note in notes]

    def abandon(self, inventory: Inventory) -> None:
        """After a failed step, drops what was never reduced, since some replicas may lack their part."""
        for weight in objects(inventory.weights) if _deferred else ():
            if (deferred := _deferred.pop(weight, None)) is not None and id(weight.grad) == deferred.shown:
                weight.grad = deferred.reduced

    def _status(self, weight: torch.Tensor) -> int:
        if (gradient := weight.grad) is None:
            return _NONE
        if is_as_stamped(gradient, self._reduced.get(id(weight))):
            return _REDUCED
        return _DEFERRED if has_deferred_gradient(weight) else _UNKNOWN

    def _reduce(
        self, weights: list[torch.Tensor], fresh: list[Gradient], scale: float, early: overlap.Overlap | None = None
    ) -> list[Gradient]:
        forms = bytes(map(self._form, weights, fresh)) if scale else bytes(len(weights))
        if early is not None:
            forms += bytes(position in early.taken for position in early.totals)
        all_forms = bytes(map(max, forms, *self._group.meet(f"backward() with {len(weights)} weights", forms)))
        totals: list[Gradient] = []
        dense: dict[int, torch.Tensor] = {}
        for weight, new, form in zip(weights, fresh, all_forms, strict=False):
            if form == _DENSE:
                total = overlap.dense_like(weight, new)
                if torch_internals.storage_address(total) in dense:  # Autograd may give two weights one tensor.
                    total = total.clone()
                dense[torch_internals.storage_address(total)] = total
                totals.append(total)
            elif form == _NONE:
                totals.append(None)
            else:
                total = self._reduce_sparse(weight, new, scale)
                totals.append(total if form == _SPARSE else embeddings.to_dense(weight, total))
        self._group.sum_all("backward()", list(map(memory.flat, dense.values())), scale)
        for (position, total), is_used in (
            zip(early.totals.items(), all_forms[len(weights) :], strict=True) if early else ()
        ):
            if is_used:
                totals[position] = _add(total, totals[position])
        return totals

    def _form(self, weight: torch.Tensor, new: Gradient) -> int:
        if new is None:
            return _NONE
        return _DENSE if not new.is_sparse else _ROWS if id(weight) in self._as_rows else _SPARSE

    def _reduce_sparse(self, weight: torch.Tensor, new: Gradient, scale: float) -> torch.Tensor:
        if new is None or not scale:
            indices, values = weight.new_empty(0, dtype=torch.int64), weight.new_empty(0)
        else:
            indices, values = torch_internals.sparse_parts(new)
        all_indices = self._group.all_gather("backward() on sparse indices", indices)
        all_values = self._group.all_gather("backward() on sparse values", values * scale)
        given = [rank for rank, part in enumerate(all_indices) if part.ndim == 2]
        indices, values = (
            torch.cat([all_indices[rank] for rank in given], 1),
            torch.cat([all_values[rank] for rank in given]),
        )
        return torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=False)

    def _accumulate(self, weight: torch.Tensor, earlier: Gradient, total: torch.Tensor) -> None:
        """Does what autograd would have done with the global gradient, hooks included."""
        for hook in list((getattr(weight, TENSOR_HOOKS) or {}).values()):
            total = total if (replaced := hook(total)) is None else replaced
        weight.grad = _add(earlier, total)
        if _deferred:
            _deferred.pop(weight, None)
        if not getattr(weight, TENSOR_HOOKS):
            self._reduced[id(weight)] = stamp(weight.grad)
        for hook in list((getattr(weight, ACCUMULATION_HOOKS) or {}).values()):
            with torch.no_grad():
                hook(weight)


def _fresh_gradients(
    weights: list[torch.Tensor], run_backward: Callable[[], None], block: AbstractContextManager[None]
) -> list[Gradient]:
    """This replica's gradients from one pass. `.grad` is left as it was, and the weights' hooks are not called."""
    earlier = [weight.grad for weight in weights]
    tables = (getattr(weight, name) for weight in weights for name in (TENSOR_HOOKS, ACCUMULATION_HOOKS))
    hooks = [(table, dict(table)) for table in tables if table]
    try:
        for table, _ in hooks:
            table.clear()
        for weight in weights:
            weight.grad = None
        with block:
            run_backward()
        return [weight.grad for weight in weights]
    finally:
        for weight, gradient in zip(weights, earlier, strict=True):
            weight.grad = gradient
        for table, saved in hooks:
            table.update(saved)


def _take_stock(weight: torch.Tensor) -> tuple[Gradient, Gradient]:
    """The part of `.grad` that has been reduced, and the part that has not."""
    gradient, deferred = weight.grad, _deferred.get(weight)
    if deferred is None:
        return gradient, None
    if gradient is not None and (id(gradient), torch_internals.version(gradient)) == deferred[2:]:
        return deferred.reduced, deferred.local
    if gradient is not None and bool(gradient.to_dense().any()):
        raise RuntimeError(
            "A gradient that was computed under shoal.no_sync() has been changed before it was reduced. "
            "Until a backward() outside no_sync() has reduced it, it can only be cleared, with zero_grad()."
        )
    del _deferred[weight]
    return gradient, None


def _scaled(gradient: Gradient, scale: float) -> Gradient:
    return None if gradient is None or not scale else gradient * scale


def _add(total: Any, more: Gradient) -> Any:
    """The sum, in the memory of `total` if that can hold it."""
    if total is None or more is None:
        return more if total is None else total
    return more + total if total.is_sparse else total.add_(more)
