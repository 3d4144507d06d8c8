"""Iterables of distributed batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, final

import torch
from torch.utils.data import default_collate

from shoal.data.batches import Splitter, to_device
from shoal.runtime.mirror.bindings import ClientOnly
from shoal.values import scope


@final
@dataclass(frozen=True)
class InputContext:
    """What the function given to `distribute_datasets_from_function` learns. There is a pipeline for each client."""

    num_input_pipelines: int
    input_pipeline_id: int
    num_replicas_in_sync: int

    def get_per_replica_batch_size(self, global_batch_size: int) -> int:
        """The size of each replica's batch."""
        size, rest = divmod(global_batch_size, self.num_replicas_in_sync)
        if rest:
            raise ValueError(
                f"A global batch of {global_batch_size} cannot be divided evenly between {self.num_replicas_in_sync} "
                "replicas. Choose a multiple, or use distribute_dataset, which splits batches of any size."
            )
        return size


@final
class DistributedDataset(ClientOnly):
    """Yields what `strategy.run` takes. Each iteration is a new one of the source, so it reshuffles as that does."""

    _not_in_a_step = "A distributed dataset is iterated outside strategy.run. Pass each batch in the args of run."

    def __init__(self, source: Iterable[Any], replicas: int, device: torch.device, *, is_global: bool) -> None:
        if isinstance(source, str | bytes) or not (hasattr(source, "__iter__") or hasattr(source, "__getitem__")):
            raise TypeError(f"A {type(source).__name__} is not an iterable of batches. Pass a DataLoader or a list.")
        self._source, self._replicas, self._device, self._is_global = source, replicas, device, is_global
        self._is_used_up = False

    def __len__(self) -> int:
        batches = len(self._source)  # type: ignore[arg-type]
        return batches if self._is_global else -(-batches // self._replicas)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        if scope.current_replica() is not None and self._replicas > 1:
            raise RuntimeError(self._not_in_a_step)
        if self._is_used_up:
            raise RuntimeError(
                f"The dataset was made from a {type(self._source).__name__}, which can be iterated only once. "
                "For several epochs, distribute a DataLoader or a list, or a new generator for each."
            )
        return self._distribute(iter(self._source))

    def _distribute(self, batches: Iterator[Any]) -> Iterator[Any]:
        is_stacked = getattr(self._source, "collate_fn", None) is default_collate
        splitter = Splitter(self._replicas, is_stacked)
        if self._replicas == 1:
            yield from (to_device(batch, self._device) for batch in batches)
        elif self._is_global:
            yield from map(splitter.split, batches)
        else:
            while pieces := list(islice(batches, self._replicas)):
                yield splitter.join(pieces)
        self._is_used_up = batches is self._source
