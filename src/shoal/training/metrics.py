"""Makes a torchmetrics object that is updated in a step see every replica's examples, each once.

Its state stays alike on all replicas, so `compute()` and `reset()` need nothing from Shoal.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from shoal import nest, torch_internals
from shoal.values.replica import ReplicaContext


class Metrics:
    """Stands in for the `update` of some metrics, for the length of one call."""

    def __init__(self, metrics: list[Any], replica: ReplicaContext) -> None:
        self._replica = replica
        self._is_updating = False
        wrapper = sys.modules["torchmetrics.wrappers.abstract"].WrapperMetric  # It updates the metrics inside it.
        self._originals = []
        for metric in metrics:
            if metric._reductions and not isinstance(metric, wrapper):
                # The variable inside `metric.update` is replaced, as the step may hold that function by itself.
                cell = metric.update.__closure__[metric.update.__code__.co_freevars.index("update")]
                self._originals.append((cell, cell.cell_contents))
                cell.cell_contents = partial(torch_internals.eagerly(Metrics._update), self, metric, cell.cell_contents)

    def restore(self) -> None:
        """Gives the metrics their own `update` back."""
        for cell, update in self._originals:
            cell.cell_contents = update

    def _update(self, metric: Any, update: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if self._is_updating:
            update(*args, **kwargs)
            return
        package = sys.modules["torchmetrics"]
        if isinstance(metric, package.MeanMetric) and len(args) + len(kwargs) == 1 and "weight" not in kwargs:
            (value,) = (*args, *kwargs.values())
            if torch.as_tensor(value).ndim == 0:  # A mean over this replica's examples, such as a loss.
                kwargs["weight"] = self._replica.share
        self._is_updating = True
        try:
            is_summed = all(reduction is package.utilities.dim_zero_sum for reduction in metric._reductions.values())
            if is_summed and not metric.full_state_update:
                self._add_up(metric, partial(update, *args, **kwargs))
            else:
                self._replay(update, args, kwargs)
        finally:
            self._is_updating = False

    def _add_up(self, metric: Any, update: Callable[[], None]) -> None:
        """For state that is a sum over examples, only the sums travel."""
        before = {name: getattr(metric, name) for name in metric._reductions}
        try:
            metric.__dict__.update({name: torch.zeros_like(value) for name, value in before.items()})
            update()
            added = self._replica.all_reduce("sum", {name: getattr(metric, name) for name in before})
            before = {name: value + added[name] for name, value in before.items()}
        finally:
            metric.__dict__.update(before)

    def _replay(self, update: Callable[..., None], args: Any, kwargs: Any) -> None:
        """For any other state, every replica makes the update with the examples of all."""
        replica = self._replica
        if all(isinstance(value, torch.Tensor) and value.ndim for value in (*args, *kwargs.values())):
            args, kwargs = replica.all_gather((args, kwargs))
            update(*args, **kwargs)
            return
        mine = _map_tensors(lambda tensor: tensor.detach().cpu().clone(), (args, kwargs))
        for count, theirs in zip(replica.counts, replica.group.exchange("metric.update()", mine), strict=True):
            if count:
                args, kwargs = _map_tensors(lambda tensor: tensor.to(replica.device, copy=True), theirs)
                update(*args, **kwargs)


def _map_tensors(fn: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    return nest.map_leaves(lambda leaf: fn(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)
