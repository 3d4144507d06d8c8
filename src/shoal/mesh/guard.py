"""Outside a step the script has one piece of each sharded tensor, so using it is an error that says what to call."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shoal import nest, torch_internals
from shoal.mesh import gathering
from shoal.mesh.device_mesh import is_ours
from shoal.runtime.mirror.tensor_nodes import filled_like
from shoal.values import scope

_HARMLESS = frozenset(
    {"__get__", "__set__", "__delete__", "__hash__", "__len__", "__dir__", "detach", "requires_grad_", "dim", "size"}
    | {"numel", "nelement", "element_size", "stride", "is_floating_point", "is_complex", "is_contiguous"}
    | {"register_post_accumulate_grad_hook"}
)
_FILLS = {"zeros_like": 0, "ones_like": 1, "full_like": None}
_OUTSIDE = (
    "`{}` was called on a sharded tensor outside strategy.run, where this process has only its own piece. Do it in a "
    "step, read whole tensors with strategy.state_dict(model), or write them with strategy.load_weights(model, ...)."
)
_UNGUARDED = DTensor.__torch_function__
_IN_A_STEP: Any = classmethod(gathering.in_a_step)


def _guard(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name, kwargs = func.__name__, kwargs or {}
    with torch_internals.no_subclass_function():
        tensors = (leaf for leaf in nest.leaves((args, kwargs)) if isinstance(leaf, DTensor))
        if name in _HARMLESS or not any(is_ours(tensor.device_mesh) for tensor in tensors):
            return func(*args, **kwargs)
        if name not in _FILLS:
            raise RuntimeError(_OUTSIDE.format(name))
        filled = func(*args, **kwargs)  # An optimizer may make its state as it is built.
        value = _FILLS[name] if name != "full_like" else (*args, kwargs.get("fill_value"))[1]
        filled_like[filled] = args[0], value
        return filled


@functools.cache
def _read_whole_values() -> None:
    """PyTorch gives the number on this position's piece, so `weight.norm().item()` would be wrong in silence."""

    def of_whole(name: str) -> Callable[..., Any]:
        def read(tensor: Any) -> Any:
            is_split = scope.current_replica() is not None and is_ours(tensor.device_mesh)
            return getattr(torch.Tensor, name)(tensor.detach().full_tensor() if is_split else tensor)

        return read

    for name in ("item", "tolist", "__float__", "__int__", "__bool__"):
        setattr(DTensor, name, of_whole(name))

    def full_tensor(tensor: DTensor, stock: Any = DTensor.full_tensor, **options: Any) -> Any:
        """PyTorch's own would give each piece the gradient of one replica."""
        is_trained = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad and torch.is_grad_enabled()
        is_in_step = scope.current_replica() is not None and gathering.is_piece_of_weight(tensor)
        return gathering.whole(tensor) if is_trained and is_in_step and not options else stock(tensor, **options)

    DTensor.full_tensor = full_tensor  # type: ignore[method-assign, assignment]


def install() -> None:
    """From now on, for good."""
    DTensor.__torch_function__ = classmethod(_guard)  # type: ignore[assignment]


@contextmanager
def lifted() -> Iterator[None]:
    """A block for a step, in which a weight is gathered where that is needed."""
    _read_whole_values()
    before, DTensor.__torch_function__ = vars(DTensor).get("__torch_function__", _UNGUARDED), _IN_A_STEP  # type: ignore[method-assign]
    try:
        yield
    finally:
        DTensor.__torch_function__ = before  # type: ignore[method-assign]


def whole_result(result: Any) -> Any:
    """In a step: its result, with sharded tensors gathered."""

    def gather(leaf: Any) -> Any:
        if torch_internals.is_sharded(leaf):
            leaf = leaf.detach().full_tensor()
        return torch_internals.awaited(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return nest.map_leaves(gather, result)
