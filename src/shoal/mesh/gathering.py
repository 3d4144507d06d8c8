"""Lets a step use a sharded weight outside its block's forward pass: in a penalty, another method, or a lone layer.

The weight is gathered for that one operation, which every replica therefore has to make.
"""

from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor, Replicate

from shoal import nest, torch_internals
from shoal.mesh.device_mesh import is_ours
from shoal.mesh.pieces import overlap
from shoal.values import scope

_WRITING = frozenset({"__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__"})
_NO_GRADIENT = (
    "A sharded weight was given to autograd as an input, and FSDP2 computes with a gathered copy of it. "
    "Call backward() with no inputs and read .grad, or leave the model unsharded."
)


@torch_internals.eagerly  # The compiler would look at the tensors, and so call this again without end.
def in_a_step(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The `__torch_function__` of DTensors."""
    with torch_internals.no_subclass_function():
        return _call(func, args, kwargs or {})


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.__name__
    if name == "__set__":
        return _assign(func, *args)
    if name == "__get__" and func.__self__.__name__ not in ("T", "mT"):
        return func(*args)
    tensors = [leaf for leaf in nest.leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if not (sharded := list(filter(is_piece_of_weight, tensors))):
        return func(*args, **kwargs)
    if name in ("grad", "backward") and any(isinstance(each, nn.Parameter) for each in sharded):
        raise ValueError(_NO_GRADIENT)
    is_mixed = any(each.ndim and not is_piece_of_weight(each) for each in tensors)
    if (name in _WRITING or (name.endswith("_") and not name.endswith("__"))) and tensors[0] is sharded[0]:
        if is_mixed and isinstance(args[0], DTensor):
            args, kwargs = nest.map_leaves(lambda leaf: _on_mesh_of(args[0], leaf), (args, kwargs))
        return func(*args, **kwargs)
    if not is_mixed:
        result = func(*args, **kwargs)
        if not any(getattr(leaf, "grad_fn", None) for leaf in nest.leaves(result)):
            return result
    # A layer that is split along `model` has made a DTensor of its input.
    is_split = any(isinstance(each, DTensor) and not is_piece_of_weight(each) for each in tensors)
    gather = _along_model if is_split else whole
    args, kwargs = nest.map_leaves(lambda leaf: gather(leaf) if is_piece_of_weight(leaf) else leaf, (args, kwargs))
    return func(*args, **kwargs)


def whole(tensor: DTensor) -> torch.Tensor:
    """A plain tensor, whose gradient counts as any other of this replica's."""
    gathered: torch.Tensor = _Gather.apply(tensor)  # type: ignore[no-untyped-call]
    return gathered


def _along_model(weight: DTensor) -> DTensor:
    mesh = weight.device_mesh["model"]
    return DTensor.from_local(whole(weight), mesh, [Replicate()]).redistribute(placements=weight.placements[-1:])


def is_piece_of_weight(value: object) -> bool:
    """Or of a gradient, or of what is computed from these. Activations are split along `model` alone."""
    return (
        isinstance(value, DTensor)
        and "shard" in (value.device_mesh.mesh_dim_names or ())
        and is_ours(value.device_mesh)
    )


def _on_mesh_of(target: DTensor, value: Any) -> Any:
    """A plain tensor is taken from the first position, so that copies of a piece cannot drift apart."""
    if not isinstance(value, torch.Tensor) or isinstance(value, DTensor) or not value.ndim:
        return value
    replica: Any = scope.current_replica()
    first = value.detach().clone(memory_format=torch.contiguous_format)
    replica.group.world.broadcast("writing to a sharded tensor", first.view(-1))
    if first.shape == target.shape and not any(how.is_partial() for how in target.placements):
        return _piece_of(first.to(target.dtype), target)
    return DTensor.from_local(first, target.device_mesh, [Replicate()] * target.device_mesh.ndim)


def _piece_of(tensor: torch.Tensor, like: DTensor) -> torch.Tensor:
    place = overlap(like, 0, len(like))[1]
    piece = tensor[place].reshape(torch_internals.local_part(like).shape)
    return torch_internals.sharded_like(like, piece.clone(memory_format=torch.contiguous_format))


def _assign(setter: Any, target: Any, value: Any) -> None:
    attribute = setter.__self__.__name__
    if not (attribute in ("data", "grad") and value is not None and is_piece_of_weight(target)):
        setter(target, value)
    elif attribute == "grad":
        setter(target, _on_mesh_of(target, value))
    elif (value.shape, value.dtype) != (target.shape, target.dtype):
        raise ValueError(
            f"A sharded {target.dtype} tensor of shape {tuple(target.shape)} was given {value.dtype} data of shape "
            f"{tuple(value.shape)}. Change shapes and dtypes before strategy.shard."
        )
    else:  # PyTorch would replace the wrapper's metadata, and leave the piece inside it.
        torch_internals.replace_local_part(target, torch.empty_like(target.detach()).copy_(_on_mesh_of(target, value)))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> torch.Tensor:
        replica: Any = scope.current_replica()
        ctx.like = tensor.detach()
        replica.group.meet(f"a use of a sharded weight of shape {tuple(tensor.shape)}")
        gathered: torch.Tensor = torch_internals.awaited(ctx.like.full_tensor())
        return gathered.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        replica: Any = scope.current_replica()
        total = replica.weighted_sum("the gradient of a sharded weight", gradients[0], replica.loss_weight, 0.0)
        return _piece_of(total, ctx.like)
