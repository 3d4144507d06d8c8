"""The dense gradient of a large embedding table, of which a batch touches few rows.

Only those rows travel, and they are added into a dense gradient that is kept from step to step. The step sees an
ordinary dense `.grad`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shoal import torch_internals
from shoal.runtime.mirror.writes import COUNTED_FROM, Watch, try_to_mark

_ROWS_PER_LOOKUP = 8  # With fewer, sending the rows costs as much as sending the table.


def is_worth_it(table: torch.Tensor, ids: torch.Tensor) -> bool:
    """Whether this lookup's gradient is better kept as rows."""
    return (
        table.requires_grad
        and torch.is_grad_enabled()
        and table.nbytes >= COUNTED_FROM
        and table.is_cpu
        and table.is_contiguous()
        and ids.numel() * _ROWS_PER_LOOKUP <= len(table)
        and not (ids.is_nested or torch_internals.in_function_transform())
    )


class _Lookup(torch.autograd.Function):
    """An embedding whose gradient is sparse whenever `wants_rows(table)` says so."""

    @staticmethod
    def forward(
        ctx: Any, table: torch.Tensor, ids: torch.Tensor, padding: int, wants_rows: Callable[[int], bool]
    ) -> torch.Tensor:
        ctx.save_for_backward(ids)
        ctx.arguments = id(table), len(table), padding, wants_rows
        rows: torch.Tensor = torch.ops.aten.embedding.default(table, ids, padding)
        return rows.detach()  # It may be a view, which autograd would forbid the step to write.

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        table_id, rows, padding, wants_rows = ctx.arguments
        is_sparse = not torch.is_grad_enabled() and wants_rows(table_id)
        backward = torch.ops.aten.embedding_backward.default
        return backward(gradients[0], ctx.saved_tensors[0], rows, padding, False, is_sparse), None, None, None


look_up: Callable[..., torch.Tensor] = _Lookup.apply


class _Kept(NamedTuple):
    dense: torch.Tensor
    rows: torch.Tensor
    """The only ones that are not zero, unless it has been written since `state` was taken."""
    state: tuple[int, int]


_kept = WeakIdKeyDictionary()


def to_dense(table: torch.Tensor, sparse: torch.Tensor) -> torch.Tensor:
    """The gradient as a dense tensor, in the memory of the last one if nobody holds that any more."""
    kept: _Kept | None = _kept.get(table)
    if (
        kept is None
        or (kept.dense.shape, kept.dense.dtype) != (sparse.shape, sparse.dtype)
        or torch_internals.storage_users(kept.dense.untyped_storage()) > 1
    ):
        dense = torch.zeros(sparse.shape, dtype=sparse.dtype, device=sparse.device)
    else:
        dense = kept.dense.index_fill_(0, kept.rows, 0) if _state(kept.dense) == kept.state else kept.dense.zero_()
    (rows,), values = torch_internals.sparse_parts(sparse)
    dense.index_add_(0, rows, values)
    _kept[table] = _Kept(dense, rows, _state(dense))
    return dense.detach()


@contextmanager
def only_reading(weights: list[torch.Tensor]) -> Iterator[None]:
    """A block for a stock optimizer. Its fused kernels ask to write to gradients, and then only read them."""
    gradients = [_kept[weight].dense for weight in weights if weight.nbytes >= COUNTED_FROM and weight in _kept]
    for gradient in gradients:
        _state(gradient)
    yield
    for gradient in gradients:
        try_to_mark(gradient)


def _state(dense: torch.Tensor) -> tuple[int, int]:
    watch = Watch.of(dense.untyped_storage())
    watch.poll(dense)
    return watch.writes, torch_internals.version(dense)
