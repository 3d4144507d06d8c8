"""Pickling that keeps what ordinary pickling drops: hooks, gradients, views, and live globals."""

import functools
import importlib
import io
import marshal
import pickle
import pkgutil
import sys
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch
import xxhash
from cloudpickle.cloudpickle import _dynamic_class_reduce

from shoal import torch_internals
from shoal.plain_data import DTYPES
from shoal.runtime import memory
from shoal.runtime.channel import Message
from shoal.runtime.mirror import bindings, origins
from shoal.runtime.mirror.bindings import Binding, Cell, ClientOnly, Global, Placeholder
from shoal.runtime.mirror.nodes import TrackedDict, has_own_pickling
from shoal.runtime.mirror.tensor_nodes import (
    LAYOUT,
    TensorNode,
    filled_like,
    read_tensor_slot,
    tensor_slots,
    with_layout,
)

Namer = Callable[[Any], object]
"""Gives the name of an object that the reader has already, or None for one that has to be pickled."""

SIMPLE = frozenset({type(None), bool, int, float, complex, str, bytes})
CACHED_FUNCTION = type(functools.cache(len))

_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_SMALL_PICKLE = 4096


class Encoded(NamedTuple):
    """A pickle, and the memory of its tensors, which is not copied into it."""

    body: bytes
    blobs: list[memoryview]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """How each kind of object is rebuilt. Subclasses decide which objects are named instead."""

    def value_of(self, binding: Binding) -> tuple[Any] | None:
        """What unpickling the variable assigns to it, if anything."""
        return (binding.get(),)

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is FunctionType:
            return _reduce_function(obj)
        if issubclass(cls, type):
            if origins.is_installed_definition(obj):
                return super().reducer_override(obj)
            return NotImplemented if origins.is_importable_class(obj) else _dynamic_class_reduce(obj)
        if issubclass(cls, torch.Tensor):
            return _reduce_tensor(obj)
        if issubclass(cls, torch.nn.Module | torch.optim.Optimizer):
            return _reduce_owner(obj)
        if cls is Global:
            return Global.of, (_Namespace(obj.namespace), obj.name), self.value_of(obj), None, None, _assign
        if cls is Cell:
            return Cell.of, (obj.cell, obj.name), self.value_of(obj), None, None, _assign
        if issubclass(cls, Binding):
            return *obj.__reduce__(), self.value_of(obj), None, None, _assign
        if cls is CellType:  # It is made empty, and filled through its `Cell`.
            binding = Cell.existing(obj)
            is_known = binding is not None and self.persistent_id(binding) is not None
            return (_cell_of, (binding,)) if is_known else (_new_cell, ())
        return _reduce_other(obj)


class Encoder(_Pickler):
    """Pickles messages, one after another. Tensors that are not resident take a short path."""

    def __init__(self, device: torch.device) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._on_accelerator = device.type != "cpu"
        self._name: Namer = _no_name
        self._is_resident: Callable[[Any], object] = _no_name
        self._value_of: Callable[[Binding], tuple[Any] | None] | None = None
        self._blobs: list[memoryview] = []
        self._blob_names: dict[int, tuple[Any, Any]] = {}

    def encode(
        self,
        value: Any,
        name: Namer,
        is_resident: Callable[[Any], object] | None = None,
        value_of: Callable[[Binding], tuple[Any] | None] | None = None,
    ) -> Encoded:
        """Pickles `value`. A tensor for which `is_resident` holds keeps its whole storage, hooks and gradient."""
        self._name, self._is_resident, self._value_of = name, is_resident or _no_name, value_of
        try:
            pickle.Pickler.dump(self, value)
            return Encoded(self._file.getvalue(), self._blobs)
        finally:
            self._name, self._value_of, self._blobs, self._blob_names = _no_name, None, [], {}
            if self._file.tell() < _SMALL_PICKLE:
                self.clear_memo()
            else:  # A memo that has grown would be slow to clear ever after.
                self.memo: Any = {}
            self._file.seek(0)
            self._file.truncate()

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is CodeType:  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)

    def value_of(self, binding: Binding) -> tuple[Any] | None:
        return super().value_of(binding) if self._value_of is None else self._value_of(binding)

    def persistent_id(self, obj: Any) -> object:
        cls = type(obj)
        if cls in SIMPLE:
            return None
        if (name := self._name(obj)) is not None:
            return name
        if cls is torch.Tensor:
            return self._name_blob(obj) if memory.is_ordinary(obj) and not self._is_resident(obj) else None
        if cls is torch.UntypedStorage:
            return self._name_blob(obj)
        return str(obj) if cls is torch.dtype else None

    def _name_blob(self, obj: Any) -> object:
        if id(obj) not in self._blob_names:
            stays_on_cpu = self._on_accelerator and obj.device.type == "cpu"
            if type(obj) is torch.Tensor and not (obj.ndim or obj.requires_grad):  # Such as a loss.
                self._blob_names[id(obj)] = obj, ("scalar", obj.item(), str(obj.dtype), stays_on_cpu)
                return self._blob_names[id(obj)][1]
            if type(obj) is torch.Tensor:
                dense = obj if memory.is_dense(obj) else obj.contiguous()
                layout = [str(dense.dtype), dense.requires_grad and dense.is_leaf, *dense.shape, *dense.stride()]
            else:
                dense, layout = memory.whole_storage(obj), []
            self._blob_names[id(obj)] = obj, ("blob", len(self._blobs), stays_on_cpu, *layout)
            self._blobs.append(memory.tensor_bytes(dense))
        return self._blob_names[id(obj)][1]


class Decoder(pickle.Unpickler):
    """Unpickles one message. What was on the writer's own device lands on `device`."""

    def __init__(self, message: Message, find: Callable[[Any], Any], device: torch.device) -> None:
        if message.error is not None:
            raise message.error
        super().__init__(io.BytesIO(message.body))
        self._blobs, self._find, self._device = message.blobs, find, device
        self._decoded: dict[int, Any] = {}

    def persistent_load(self, name: Any) -> Any:
        if type(name) is str:
            return DTYPES[name]
        if type(name) is not tuple or name[0] not in ("blob", "scalar"):
            return self._find(name)
        if name[0] == "scalar":
            return torch.tensor(name[1], dtype=DTYPES[name[2]], device="cpu" if name[3] else self._device)
        _, index, stays_on_cpu, *layout = name
        if index not in self._decoded:
            self._decoded[index] = self._decode_blob(self._blobs[index], stays_on_cpu, layout)
        return self._decoded[index]

    def _decode_blob(self, storage: Any, stays_on_cpu: bool, layout: list[Any]) -> Any:
        if self._device.type != "cpu" and not stays_on_cpu:
            storage = storage.to(device=self._device)
        if not layout:
            return storage
        dtype, requires_grad, *sizes = layout
        rank = len(sizes) // 2
        tensor = memory.on_storage(storage, DTYPES[dtype], 0, tuple(sizes[:rank]), tuple(sizes[rank:]))
        return tensor.requires_grad_() if requires_grad else tensor


class _Digester(_Pickler):
    def __init__(self, name: Namer) -> None:
        self.hash = xxhash.xxh3_64()
        super().__init__(_Sink(self.hash.update))
        self._name = name

    def persistent_id(self, obj: Any) -> object:
        cls = type(obj)
        if cls in SIMPLE:
            # The memo would make the hash depend on which equal strings happen to be one object.
            return xxhash.xxh3_64_intdigest(obj.encode(errors="surrogatepass")) if cls is str else None
        if (name := self._name(obj)) is not None:
            return name
        if issubclass(cls, torch.Tensor):
            return f"{obj.dtype} {obj.shape} {memory.digest(obj)}"
        if cls in (set, frozenset) and SIMPLE.issuperset(map(type, obj)):
            return repr(sorted(map(repr, obj)))  # The order of strings in a set differs between processes.
        return None


class _Sink(NamedTuple):
    write: Callable[[bytes], object]


def digest(value: Any, name: Namer) -> int:
    """A hash of the value's pickle. It raises what pickling raises."""
    (digester := _Digester(name)).dump(value)
    return digester.hash.intdigest()


def _no_name(obj: Any) -> None:
    return None


# Functions and their globals


class _Namespace(NamedTuple):
    """Marks a dict as somebody's globals, which the reader has to find rather than copy."""

    variables: dict[str, Any]


_anonymous_namespaces: dict[int, dict[str, Any]] = {}


def _reduce_function(fn: FunctionType) -> Any:
    if origins.is_installed_definition(fn):
        # A scheduler holds its optimizer's `step`, which the class only wraps for hooks when it is first used.
        is_step = torch_internals.runs_step_hooks(fn)
        return (_hooked_step, (fn.__module__, fn.__qualname__.rpartition(".")[0])) if is_step else NotImplemented
    if torch_internals.uncompiled(fn):
        return torch_internals.compile_again, torch_internals.compilation_of(fn)
    attributes = {name: getattr(fn, name) for name in _FUNCTION_ATTRIBUTES}
    # Values come after the function exists, so that it can refer to itself.
    variables = bindings.cells_of(fn), bindings.globals_of(fn)
    state = attributes, dict(fn.__dict__), variables, bindings.submodules_of(fn)
    arguments = fn.__code__, _Namespace(fn.__globals__), fn.__closure__
    return _new_function, arguments, state, None, None, _fill_function


def _new_function(code: Any, namespace: dict[str, Any], closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, namespace, closure=closure)


def _hooked_step(module: str, class_name: str) -> Any:
    cls = pkgutil.resolve_name(f"{module}:{class_name}")
    torch_internals.enable_step_hooks(object.__new__(cls))
    return cls.step


def _new_cell() -> CellType:
    return CellType()


def _cell_of(binding: Cell) -> CellType:
    return binding.cell


def _fill_function(fn: FunctionType, state: Any) -> None:
    for name, value in state[0].items():
        setattr(fn, name, value)
    fn.__dict__.update(state[1])


def _assign(binding: Binding, state: tuple[Any]) -> None:
    binding.set(state[0])


def _reduce_namespace(variables: dict[str, Any]) -> Any:
    if variables is sys.modules:
        return getattr, (sys, "modules")
    if (module := origins.module_of(variables)) is not None:
        return vars, (_Module(module),)
    return _anonymous_namespace, (id(variables), variables.get("__name__"))


def _anonymous_namespace(key: int, name: str | None) -> dict[str, Any]:
    return _anonymous_namespaces.setdefault(key, {"__name__": name, "__builtins__": __builtins__})


class _Module(NamedTuple):
    """Marks a module that is wanted for its namespace, whether or not it has a node."""

    module: ModuleType


def _reduce_module(module: ModuleType) -> Any:
    if origins.is_importable(module.__name__):
        return importlib.import_module, (module.__name__,)
    return _script, (module.__name__, getattr(module, "__package__", None))


def _script(name: str, package: str | None) -> ModuleType:
    """An empty module, to hold the globals of a script."""
    module = sys.modules.setdefault(name, ModuleType(name))
    module.__package__ = package
    module.__dict__.setdefault("__builtins__", __builtins__)
    return module


# Tensors, modules and optimizers


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if torch_internals.is_sharded(tensor):
        if tensor not in filled_like:
            raise TypeError("it is a view of a sharded tensor, of which each replica has to make its own in the step")
        return torch.full_like, filled_like[tensor]
    if not memory.is_ordinary(tensor):
        return NotImplemented
    arguments = type(tensor), read_tensor_slot(tensor, LAYOUT)
    return _new_tensor, arguments, tensor_slots(tensor), None, None, _fill_tensor


def _new_tensor(cls: type[torch.Tensor], layout: Any) -> Any:
    return torch_internals.as_subclass(cls, with_layout(layout), False)


def _fill_tensor(tensor: torch.Tensor, slots: list[tuple[str, Any]]) -> None:
    for key, value in slots:
        TensorNode.write(tensor, key, value)


def _reduce_owner(owner: Any) -> Any:
    if isinstance(owner, torch.nn.Module) and torch_internals.is_compiled_module(owner):
        return torch_internals.compile_again, torch_internals.compilation_of(owner)
    if has_own_pickling(owner):
        return NotImplemented
    return _new_owner, (type(owner),), list(owner.__dict__.items()), None, None, _fill_owner


def _new_owner(cls: type) -> Any:
    return object.__new__(cls)


def _fill_owner(owner: Any, attributes: list[tuple[str, Any]]) -> None:
    owner.__dict__.update(attributes)
    if isinstance(owner, torch.optim.Optimizer):
        torch_internals.enable_step_hooks(owner)


# The rest


def _reduce_other(obj: Any) -> Any:
    cls = type(obj)
    if cls is _Namespace:
        return _reduce_namespace(obj.variables)
    if cls is _Module or issubclass(cls, ModuleType):
        return _reduce_module(obj.module if cls is _Module else obj)
    if issubclass(cls, TrackedDict):
        return cls, (), None, None, iter(obj.items())
    if cls is weakref.ref:
        return _weak_reference, (obj(),)
    if cls is functools.cached_property:
        return cls, (obj.func,), {"attrname": obj.attrname}
    if cls is CACHED_FUNCTION and not origins.is_installed_definition(obj):
        return _cached_function, (obj.__wrapped__, obj.cache_parameters())
    if issubclass(cls, ClientOnly):
        return Placeholder, (obj._not_in_a_step, cls.__name__)
    if issubclass(cls, io.IOBase) and cls is not io.BytesIO:
        raise TypeError(f"cannot pickle the open stream {cls.__name__!r}")
    return NotImplemented


def _weak_reference(target: Any) -> weakref.ref[Any]:
    return weakref.ref(set() if target is None else target)


def _cached_function(fn: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)
