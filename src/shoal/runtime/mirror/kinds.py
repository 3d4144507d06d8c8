"""Sorts values by how they can be watched."""

import collections
import functools
import logging
import pathlib
import re
import types
import weakref
from enum import Enum
from typing import Any, Literal

import numpy as np
import torch

from shoal import torch_internals
from shoal.runtime.memory import is_ordinary
from shoal.runtime.mirror import code_nodes, nodes, origins, tensor_nodes, value_nodes
from shoal.runtime.mirror.bindings import Binding, ClientOnly, Missing, Placeholder
from shoal.runtime.mirror.pickling import CACHED_FUNCTION, SIMPLE

Kind = type[nodes.Node] | Literal["constant", "compound", "opaque"]
"""A class of node; a value that never changes; one that never changes but has `parts`; or none of these."""

_CONSTANT = (
    *(range, slice, types.EllipsisType, re.Pattern, logging.Logger, pathlib.PurePath, np.generic, np.dtype, np.ufunc),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, ClientOnly, Placeholder),
)
_PARTS: dict[Any, Any] = {
    (tuple, frozenset): lambda value: value if type(value) in (tuple, frozenset) else (type(value), *value),
    types.MethodType: lambda method: (method.__func__, method.__self__),
    types.BuiltinMethodType: lambda method: (method.__self__,),
    functools.partial: lambda call: (call.func, *call.args, call.keywords),
    (staticmethod, classmethod): lambda method: (method.__func__,),
    property: lambda accessor: (accessor.fget, accessor.fset, accessor.fdel),
    functools.cached_property: lambda accessor: (accessor.func,),
    weakref.ref: lambda reference: (reference(),),
    Enum: lambda member: (type(member), member.value),
    types.FunctionType: lambda fn: (torch_internals.uncompiled(fn),),
}


_BY_EXACT_CLASS: dict[type, Kind] = {
    **dict.fromkeys(SIMPLE, "constant"),
    **dict.fromkeys((list, set, collections.deque), nodes.CollectionNode),
    **dict.fromkeys((dict, collections.OrderedDict, collections.defaultdict), nodes.DictNode),
    tuple: "compound",
    types.SimpleNamespace: nodes.NamespaceNode,
    types.CodeType: code_nodes.CodeNode,
    torch.UntypedStorage: tensor_nodes.StorageNode,
}


def kind_of(value: Any) -> Kind:
    """How `value` can be watched."""
    cls = type(value)
    if (kind := _BY_EXACT_CLASS.get(cls)) is not None:
        return kind
    if issubclass(cls, torch.Tensor):
        if torch.nn.parameter.is_lazy(value):
            return "opaque"
        if torch_internals.is_sharded(value):
            return tensor_nodes.ShardedTensorNode
        return tensor_nodes.OrdinaryTensorNode if is_ordinary(value) else tensor_nodes.UnusualTensorNode
    if issubclass(cls, type):
        return "constant" if value is Missing or origins.is_installed_definition(value) else code_nodes.ClassNode
    if cls is types.FunctionType:
        if origins.is_installed_definition(value):
            return "constant"
        return "compound" if torch_internals.uncompiled(value) else code_nodes.FunctionNode
    if cls in value_nodes.ACCESS:
        return "opaque" if cls is np.ndarray and value.dtype.hasobject else value_nodes.ValueNode
    if cls is CACHED_FUNCTION:
        return "constant" if origins.is_installed_definition(value) else value_nodes.CacheNode
    if issubclass(cls, types.ModuleType):
        return "constant" if origins.is_installed(value.__name__) else code_nodes.CodeModuleNode
    if issubclass(cls, torch.nn.Module | torch.optim.Optimizer):
        return nodes.OwnerNode
    if issubclass(cls, Binding):
        return code_nodes.BindingNode
    if issubclass(cls, nodes.TrackedDict):
        return nodes.DictNode
    if issubclass(cls, _CONSTANT) or cls.__module__.startswith("torch.distributed."):  # A mesh, or FSDP2's own state.
        return "constant"
    if any(issubclass(cls, compound) for compound in _PARTS):
        return "compound"
    if _is_just_attributes(cls):
        return nodes.InstanceNode if cls.__weakrefoffset__ else nodes.NamespaceNode
    return "opaque"


def parts(compound: Any) -> Any:
    """The values inside a compound."""
    if type(compound) is tuple:
        return compound
    return next(split for cls, split in _PARTS.items() if isinstance(compound, cls))(compound)


def summary_of(value: Any) -> str | None:
    """For an object that is too slow to pickle twice a call: all of it that scripts change."""
    if type(value).__name__ == "Tokenizer" and type(value).__module__ == "tokenizers":
        stages = value.normalizer, value.pre_tokenizer, value.post_processor, value.decoder
        return repr((len(value.get_added_tokens_decoder()), value.padding, value.truncation, *stages))
    return None


class _Bare:
    pass


def _is_just_attributes(cls: type) -> bool:
    """Whether pickle would copy an instance's `__dict__` and nothing else."""
    return (
        bool(cls.__dictoffset__)
        and cls.__basicsize__ <= _Bare.__basicsize__  # No slots, and no fields of a class written in C.
        and all(getattr(cls, name) is getattr(object, name) for name in ("__reduce_ex__", "__reduce__", "__getstate__"))
        and not hasattr(cls, "__setstate__")
    )
