"""Giving a model that was built on the meta device its memory and its initial values, one module at a time."""

import weakref
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shoal import torch_internals

_INITIALISERS = ("reset_parameters", "_reset_parameters")


class Materialiser:
    """Values are drawn on the CPU in the order of construction, so a seed gives what it would have without meta."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.blank: list[str] = []
        """The names of the tensors that no initialiser has filled."""
        self._model, self._device = model, device
        self._made = WeakIdKeyDictionary()
        """For tied tensors. It holds nothing alive, since a block lets go of its whole weights when it is sharded."""
        self._seen: set[nn.Module] = set()

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Each module, once it and all that it holds have their values."""
        return self._visit("", self._model)

    def _visit(self, name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        self._seen.add(module)
        prefix = f"{name}." if name else ""
        for child_name, child in module.named_children():
            if child not in self._seen:
                yield from self._visit(prefix + child_name, child)
        self._fill(prefix, module)
        yield name, module

    def _fill(self, prefix: str, module: nn.Module) -> None:
        if fresh := self._allocate(module):
            self._initialise(module)
            self.blank += [prefix + key for key, tensor in fresh.items() if _is_blank(tensor)]
            for tensor in fresh.values():
                tensor.data = tensor.data.to(self._device)

    def _allocate(self, module: nn.Module) -> dict[str, torch.Tensor]:
        fresh = {}
        for table in (getattr(module, torch_internals.PARAMETERS), getattr(module, torch_internals.BUFFERS)):
            for key, tensor in table.items():
                if tensor is not None and tensor.is_meta:
                    if tensor not in self._made:
                        fresh[key] = _blank_like(tensor)
                        self._made[tensor] = weakref.ref(fresh[key])
                    table[key] = self._made[tensor]()
        return fresh

    def _initialise(self, module: nn.Module) -> None:
        own = [getattr(module, name) for name in _INITIALISERS if hasattr(module, name)]
        # A model from transformers has one method for all of its modules.
        of_model = [partial(self._model._init_weights, module)] if hasattr(self._model, "_init_weights") else []  # type: ignore[arg-type, misc, operator]
        with torch.no_grad():
            for initialise in own[:1] + of_model:
                initialise()


def _blank_like(meta: torch.Tensor) -> torch.Tensor:
    blank = torch.full_like(meta, _mark(meta.dtype), device="cpu")
    return nn.Parameter(blank, meta.requires_grad) if isinstance(meta, nn.Parameter) else blank


def _is_blank(tensor: torch.Tensor) -> bool:
    """A mask cannot be told from one that was never filled."""
    return tensor.dtype is torch.bool or bool((tensor.isnan() | (tensor == _mark(tensor.dtype))).any())


def _mark(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return False if dtype is torch.bool else torch.iinfo(dtype).max
