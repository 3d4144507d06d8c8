"""Batch normalisation with the statistics of the global batch."""

from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shoal import torch_internals
from shoal.values import scope
from shoal.values.replica import ReplicaContext

M = TypeVar("M", bound=torch.nn.Module)

IS_SYNCHRONISED = "_shoal_is_synchronised"


def sync_batch_norm(model: M) -> M:
    """Makes every batch normalisation in `model` use the statistics of all replicas, on any device.

    The layers are changed in place and keep their classes, parameters and `state_dict`. Returns `model`.
    """
    for layer in model.modules():
        if isinstance(layer, torch_internals.BATCH_NORM_LAYER):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
    for layer in getattr(model, "_flatten_layers", list)():  # Keras's layers are not among its modules.
        if hasattr(layer, "moving_mean"):
            vars(layer)[IS_SYNCHRONISED] = True
    return model


def _forward(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return torch_internals.eagerly(_forward)(layer, *args, **kwargs)
    replica = scope.current_replica()
    if replica is None or replica.num_replicas_in_sync == 1:
        return type(layer).forward(layer, *args, **kwargs)
    with _GlobalStatistics(replica):  # A subclass's forward may do more than normalise.
        return type(layer).forward(layer, *args, **kwargs)


class _GlobalStatistics(TorchFunctionMode):
    def __init__(self, replica: ReplicaContext) -> None:
        super().__init__()
        self._replica = replica

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and kwargs["training"]:
            return self._normalise(*args, **kwargs)
        return func(*args, **kwargs)

    def _normalise(
        self,
        batch: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        *,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> torch.Tensor:
        values = batch.to(torch.promote_types(batch.dtype, torch.float32))
        across, per_channel = [0, *range(2, batch.ndim)], [-1, *[1] * (batch.ndim - 2)]
        own_count = values.new_tensor([values.numel() // values.shape[1]])
        totals = self._replica.all_reduce("sum", torch.cat([values.sum(across), own_count]))
        count = totals[-1].detach()
        mean = totals[:-1] / count
        centred = values - mean.view(per_channel)
        variance = self._replica.all_reduce("sum", centred.square().sum(across)) / count
        if batch.is_cpu and count < 2:
            raise ValueError("Batch normalisation needs more than one value per channel. Use drop_last=True.")
        if running_mean is not None and running_var is not None:
            running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.data.lerp_((variance.detach() * count / (count - 1)).to(running_var.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        normalised: torch.Tensor = centred * scale.view(per_channel)
        return (normalised if bias is None else normalised + bias.view(per_channel)).to(batch.dtype)
