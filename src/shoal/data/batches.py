"""Splitting one global batch into a piece for each replica."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from numbers import Number
from typing import Any

import numpy as np
import torch

from shoal import nest
from shoal.values.combining import is_list_of_examples
from shoal.values.per_replica import Counts, PerReplica

_PASSED_WHOLE = (str, bytes, Number, type(None), np.generic, np.ndarray, torch.Tensor, torch.dtype, torch.device)
_STAGED_BY_CUDA = 64 << 10
_TOP = "batch"
_BY_HAND = "make each replica's batch yourself, with distribute_datasets_from_function."


def to_device(batch: Any, device: torch.device) -> Any:
    """The nest with its tensors on `device`."""
    if device.type == "cpu":
        return batch

    def move(leaf: Any) -> Any:
        if type(leaf) is not torch.Tensor:
            return leaf
        # From pageable memory, a large copy would wait for all the work that the device has been given.
        pins = leaf.is_cpu and device.type == "cuda" and leaf.layout is torch.strided and leaf.nbytes > _STAGED_BY_CUDA
        return (leaf.pin_memory() if pins else leaf).to(device, non_blocking=True)

    return nest.map_leaves(move, batch)


def even_counts(examples: int, replicas: int) -> Counts:
    """Sizes that differ by at most one, the larger first."""
    return tuple(examples // replicas + (rank < examples % replicas) for rank in range(replicas))


@dataclass(frozen=True)
class Splitter:
    """A batch is a nest of *columns*, each of which has one row for each example."""

    own: range
    """The ids of the client's replicas."""
    replicas: int
    is_stacked: bool
    """The batches come from PyTorch's default collation, which leaves no list of records."""

    def split(self, batch: Any, counts: Counts | None = None) -> Any:
        """The client's pieces of a global batch, which is split in order into sizes that differ by at most one.

        With `counts`, the batch has only the client's own examples, or one to repeat if it has none.
        """
        lengths: dict[str, int] = {}
        cuts: dict[int, tuple[Counts, list[tuple[int, int]]]] = {}
        own = slice(self.own.start, self.own.stop)

        def split_column(column: Any, name: str) -> PerReplica:
            size = lengths[name] = column.shape[0] if isinstance(column, torch.Tensor) else len(column)
            if size not in cuts:
                each = counts or even_counts(size, self.replicas)
                cuts[size] = (
                    each,
                    list(pairwise(accumulate(each[own], initial=0 if counts else sum(each[: own.start])))),
                )
            each, bounds = cuts[size]
            parts = [_rows(column, name, *pair) for pair in bounds]
            spare = None if any(each[own]) else _rows(column, name, 0, min(1, size))
            return PerReplica(parts, each if any(each) else None, is_batch=True, spare=spare)

        pieces = self._map_columns(split_column, _check_can_be_shared, batch, _TOP)
        if not lengths:
            raise ValueError(
                f"The batch, a {type(batch).__name__}, has no tensor, array or list of examples to split. "
                "distribute_dataset takes an iterable of whole batches, such as a DataLoader."
            )
        if len(cuts) > 1:
            listed = ", ".join(f"{name} has {length}" for name, length in list(lengths.items())[:8])
            raise ValueError(
                f"The parts of a batch must have one row for each example, and {listed}. Pad and stack ragged "
                f"examples, and pass what is not per example as another argument of run. Or {_BY_HAND}"
            )
        return pieces

    def join(self, batches: Sequence[Any], model: Any, counts: Counts) -> Any:
        """One distributed batch, of a batch for each of the client's replicas. Those that lack one repeat `model`."""
        idle = len(self.own) - len(batches)
        empty = self._map_columns(lambda column, name: _rows(column, name, 0, 0), None, model, _TOP) if idle else None

        def join(parts: list[Any], is_top: bool = False) -> Any:
            if nest.kind(parts[0]) and not self._is_column(parts[0], is_top) and nest.difference(parts) is None:
                return nest.map_together(join, parts)
            return PerReplica(parts[1:], counts if any(counts) else None, is_batch=True, spare=parts[0])

        return join([model, *batches, *[empty] * idle], is_top=True)

    def pad(self, batch: Any, size: int) -> Any:
        """The batch with its last example repeated until it has `size`."""
        return self._map_columns(lambda column, _: _padded(column, size), None, batch, _TOP)

    def count(self, batch: Any) -> int:
        """The examples in a batch."""
        lengths: list[int] = []
        self._map_columns(lambda column, _: lengths.append(len(column)), None, batch, _TOP)
        return lengths[0] if lengths else 1

    def _map_columns(
        self, fn: Callable[[Any, str], Any], check_other: Callable[[Any, str], None] | None, value: Any, name: str
    ) -> Any:
        if self._is_column(value, is_top=name is _TOP):
            return fn(value, name)
        if nest.kind(value) and type(value) is not torch.nn.utils.rnn.PackedSequence:
            children = nest.entries(value).items()
            mapped = {key: self._map_columns(fn, check_other, child, f"{name}[{key!r}]") for key, child in children}
            return nest.rebuild(value, mapped)
        if check_other is not None:
            check_other(value, name)
        return value

    def _is_column(self, value: Any, is_top: bool) -> bool:
        """A list of tensors is not one: it is a nest, such as `[x, y]`."""
        if isinstance(value, torch.Tensor | np.ndarray):
            return value.ndim > 0
        if type(value) not in (list, tuple) or not value or isinstance(value[0], torch.Tensor):
            return False
        if is_list_of_examples(value):
            return True
        if self.is_stacked or type(value) is not list:
            return False
        if all(nest.kind(record) in ("mapping", "dataclass") for record in value):
            return True
        # Rows of token ids, as a tokenizer gives them when it is not asked for tensors.
        is_rows = all(type(row) is list and is_list_of_examples(row) for row in value)
        return is_rows and not (is_top and any(isinstance(row[0], str | bytes) for row in value if row))


def _rows(column: Any, name: str, start: int, stop: int) -> Any:
    if not isinstance(column, torch.Tensor) or (column.layout is torch.strided and not column.is_nested):
        return column[start:stop]
    if column.is_sparse:
        return column.narrow_copy(0, start, stop - start)
    raise TypeError(
        f"{name} has the layout {column.layout}, which cannot be split. Make it dense or COO, or {_BY_HAND}"
    )


def _padded(column: Any, size: int) -> Any:
    if len(column) == size:
        return column
    rows = [min(row, len(column) - 1) for row in range(size)]
    if isinstance(column, torch.Tensor):
        return column.index_select(0, torch.tensor(rows, device=column.device))
    return column[rows] if isinstance(column, np.ndarray) else type(column)(column[row] for row in rows)


def _check_can_be_shared(value: Any, name: str) -> None:
    if not isinstance(value, _PASSED_WHOLE):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which cannot be split by example. Collate into tensors, arrays or "
            f"lists of strings and build it in the step, or {_BY_HAND}"
        )
