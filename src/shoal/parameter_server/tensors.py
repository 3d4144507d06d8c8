"""The classes that a dense tensor takes while it is stored, so that using it gives the servers' values.

A worker's parameters and buffers keep their plain classes: it fetches them before each call and after each update.
"""

from collections.abc import Callable
from typing import Any, ClassVar, final

import torch

from shoal import nest, torch_internals
from shoal.parameter_server.layout import LAYOUT
from shoal.parameter_server.store import copies, reshaped
from shoal.values import scope
from shoal.values.replica import ReplicaContext
from shoal.values.variables import CentralVariable, Variable, Write

OVERWRITES = frozenset({"copy_", "fill_", "zero_", "constant_", "normal_", "uniform_"})

_ABOUT_VALUES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"})
_NOT_ABOUT_VALUES = frozenset(
    {"__hash__", "__len__", "size", "dim", "numel", "nelement", "element_size", "stride", "storage_offset"}
    | {"ndimension", "get_device", "is_floating_point", "is_complex", "is_signed", "is_contiguous", "is_conj", "is_neg"}
    | {"is_inference", "is_pinned", "is_shared", "_is_view", "_is_zerotensor", "has_names"}
    | {"requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "_has_compatible_shallow_copy_type"}
)
_IN_PLACE = frozenset(f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow"))


def name_of(func: Any) -> str | None:
    """What `__torch_function__` was called for, or None if that has nothing to do with a tensor's values."""
    name: str = func.__name__
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", "")
        return None if attribute not in _ABOUT_VALUES else attribute if name == "__get__" else f"{attribute}="
    if name == "untyped_storage" and torch.compiler.is_compiling():  # The compiler is making a fake tensor.
        return None
    return None if name in _NOT_ABOUT_VALUES else name


def is_in_place(name: str) -> bool:
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


class Stored:
    """Comes before a tensor class among the bases."""

    __slots__ = ()
    plain: ClassVar[type[torch.Tensor]]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := name_of(func)) is None:
            with torch_internals.no_subclass_function():
                return func(*args, **kwargs or {})
        if torch.compiler.is_compiling():
            return torch_internals.eagerly(_apply_outside_graph)(cls, name, func, types, args, kwargs or {})
        return cls._apply(name, func, types, args, kwargs or {})

    @classmethod
    def _apply(cls, name: str, func: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not all(issubclass(kind, _Dense) or not issubclass(kind, Stored) for kind in types):
            return NotImplemented  # A table goes first.
        stored = [leaf for leaf in nest.leaves((args, kwargs)) if isinstance(leaf, _Dense) and id(leaf) in copies]
        target = copies.get(id(args[0] if args else kwargs.get("tensor")))
        writes = is_in_place(name) or name == "data="
        overwritten = target if name in OVERWRITES and target is not None and len(stored) == 1 else None
        with torch_internals.no_subclass_function():
            if target is not None and (writes or name == "data"):
                target.store.prepare_to_write()
            cache = None if writes else scope.state.cached_reads
            for tensor in stored:
                if copies[id(tensor)] is not overwritten and not (cache and id(tensor) in cache):
                    copies[id(tensor)].store.refresh(copies[id(tensor)])
            if cache is not None:
                args = nest.map_leaves(lambda arg: _cached(arg, cache) if type(arg) is StoredVariable else arg, args)
            if name == "data=" and target is not None:  # As `module.to` does. The memory has to stay the same.
                if (args[1].shape, args[1].dtype) != (args[0].shape, args[0].dtype):
                    raise reshaped(target.layout, args[1])
                args[0].data.copy_(args[1].data)
                return None
            result = func(*args, **kwargs)
            if overwritten is not None:  # This also works when a lost server has left nothing to read.
                overwritten.mark()
                overwritten.store.change(overwritten.update("assign", overwritten.get().data.clone()))
            return result

    def as_plain(self: Any) -> Any:
        """A tensor of the class that this one had, with the present values in memory of its own."""
        plain = torch_internals.as_subclass(self.plain, self.detach().clone(), self.requires_grad)
        plain.__dict__.update((name, value) for name, value in self.__dict__.items() if not name.startswith("_shoal"))
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self.as_plain())


def _apply_outside_graph(cls: Any, *call: Any) -> Any:
    return cls._apply(*call)


class _Dense(Stored):
    __slots__ = ()

    def __repr__(self) -> str:
        return repr(self.as_plain())


@final
class StoredTensor(_Dense, torch.Tensor):  # type: ignore[misc]
    plain = torch.Tensor


@final
class StoredParameter(_Dense, torch.nn.Parameter):  # type: ignore[misc]
    plain = torch.nn.Parameter


@final
class StoredVariable(_Dense, Variable):  # type: ignore[misc]
    """Each update is applied by its server, so those of different workers add up."""

    plain = CentralVariable

    def _stored(self) -> torch.Tensor:
        return self.detach()

    def _checked(self, call: str, value: Any) -> torch.Tensor:
        with torch_internals.no_subclass_function():  # Checking needs only the shape and the dtype.
            like = torch_internals.as_subclass(CentralVariable, self.data, False)
        like._label = self._label
        checked: torch.Tensor = like._checked(call, value.detach() if torch.is_tensor(value) else value)
        return checked

    def _write(self, call: str, write: Write, value: torch.Tensor, replica: ReplicaContext | None) -> None:
        copy, value = copies[id(self)], -value if write is torch.Tensor.sub_ else value.clone()
        with torch_internals.no_subclass_function():
            if not torch_internals.is_unwritten(self) and (earlier := copy.take_write()):
                copy.store.change(earlier)
            copy.store.change(copy.update("assign" if write is torch.Tensor.copy_ else "add", value))


def _cached(variable: torch.Tensor, cache: scope.CachedReads) -> torch.Tensor:
    if id(variable) not in cache:
        cache[id(variable)] = variable, variable.detach().clone()
    value = cache[id(variable)][1]
    return value + (variable - variable.detach()) if variable.requires_grad else value.clone()


def stored_class(name: str, tensor: torch.Tensor) -> type[torch.Tensor]:
    """The class that a tensor takes when it is stored."""
    if isinstance(tensor, Variable):
        return StoredVariable
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise TypeError(f"`{name}` is a {type(tensor).__name__}, and parameter servers hold only plain tensors.")
    return StoredTensor if type(tensor) is torch.Tensor else StoredParameter


def make_plain(tensor: Any) -> None:
    """Undoes the storing of a tensor whose values are current."""
    copies.pop(id(tensor), None)
    del tensor.__dict__[LAYOUT]
    tensor.__class__ = tensor.plain
