"""Splitting one global batch into a piece for each replica."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from numbers import Number
from typing import Any

import numpy as np
import torch

from shoal import nest
from shoal.values.combining import is_list_of_examples
from shoal.values.per_replica import Counts, PerReplica

_PASSED_WHOLE = (str, bytes, Number, np.generic, type(None), torch.dtype, torch.device)


def split_batch(batch: Any, replicas: int, device: torch.device) -> Any:
    """The batch with each of its columns split in order, into pieces whose sizes differ by at most one."""
    if replicas == 1:
        return to_device(batch, device)
    size = count_examples(batch)
    counts = tuple(size // replicas + (rank < size % replicas) for rank in range(replicas))
    bounds = list(pairwise(accumulate(counts, initial=0)))

    def split(column: Any, _: str) -> PerReplica:
        return PerReplica(
            [column[start:stop] for start, stop in bounds], counts if size else None, is_batch=True
        )

    return _map_columns(split, batch, "batch")


def join_batches(batches: Sequence[Any], replicas: int, device: torch.device) -> Any:
    """One distributed batch, of a batch for each replica. The last replicas may have none."""
    if replicas == 1:
        return to_device(batches[0], device)
    empty = _map_columns(lambda column, _: column[:0], batches[0], "batch")
    pieces = [*batches, *[empty] * (replicas - len(batches))]
    counts: Counts = tuple(
        count_examples(piece, default=1) if rank < len(batches) else 0 for rank, piece in enumerate(pieces)
    )

    def join(parts: list[Any], is_top: bool = False) -> Any:
        if nest.kind(parts[0]) and not _is_column(parts[0], is_top) and nest.difference(parts) is None:
            return nest.map_together(join, parts)
        return PerReplica(parts, counts if any(counts) else None, is_batch=True)

    return join(pieces, is_top=True)


def to_device(batch: Any, device: torch.device) -> Any:
    """The nest with its tensors on `device`."""
    if device.type == "cpu":
        return batch
    return nest.map_leaves(
        lambda leaf: leaf.to(device, non_blocking=True) if type(leaf) is torch.Tensor else leaf, batch
    )


def count_examples(batch: Any, default: int | None = None) -> int:
    """The length that the batch's columns share. With a `default`, they need not: the first decides."""
    lengths: dict[str, int] = {}
    _map_columns(
        lambda column, name: lengths.setdefault(name, len(column)), batch, "batch", strict=default is None
    )
    if default is not None:
        return next(iter(lengths.values()), default)
    if not lengths:
        raise ValueError(
            f"The batch, a {type(batch).__name__}, has no tensor, array or list of examples to split. "
            "distribute_dataset takes an iterable of whole batches, such as a DataLoader."
        )
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in list(lengths.items())[:8])
        raise ValueError(
            f"The parts of a batch must have one row for each example, and {listed}. Pad and stack ragged examples, "
            "and pass what is not per example as another argument of run. To make each replica's batch yourself, "
            "use distribute_datasets_from_function."
        )
    return next(iter(lengths.values()))


def _map_columns(fn: Callable[[Any, str], Any], value: Any, name: str, strict: bool = True) -> Any:
    if _is_column(value, is_top=name == "batch"):
        return fn(value, name)
    if nest.kind(value):
        children = nest.entries(value).items()
        return nest.rebuild(
            value, {key: _map_columns(fn, child, f"{name}[{key!r}]", strict) for key, child in children}
        )
    if strict and not isinstance(value, (*_PASSED_WHOLE, torch.Tensor, np.ndarray)):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which cannot be split by example. Collate into tensors, arrays or "
            "lists of strings, or make each replica's batch yourself with distribute_datasets_from_function."
        )
    return value


def _is_column(value: Any, is_top: bool) -> bool:
    """Whether `value` has one row for each example. A list of tensors does not: it is a nest, such as `[x, y]`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0
    if type(value) not in (list, tuple) or not value:
        return False
    if is_list_of_examples(value):
        return True
    # Rows of token ids, as a tokenizer gives them when it is not asked for tensors.
    is_rows = type(value) is list and all(type(row) is list and is_list_of_examples(row) for row in value)
    return is_rows and not (is_top and any(isinstance(row[0], str | bytes) for row in value if row))
