"""Values as JSON and tensors, for other tasks and for files. Unlike a pickle, reading them runs no code."""

import math
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from shoal import nest


class Rows(ABC):
    """A tensor that is read a few rows at a time, because no process holds it whole."""

    shape: torch.Size
    dtype: torch.dtype

    @abstractmethod
    def read(self, start: int, stop: int) -> torch.Tensor:
        """`tensor[start:stop]`, on the CPU."""


Tensors = dict[str, torch.Tensor | Rows]

DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, str, float),  # JSON has no infinity and no NaN.
    "complex": (complex, str, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "path": (PurePath, str, Path),
    "device": (torch.device, str, torch.device),
    "dtype": (torch.dtype, str, lambda name: DTYPES[name]),
}


def encode(value: Any, name: str = "") -> tuple[Any, Tensors]:
    """A tree for `json`, and the tensors that it refers to, named by their paths below `name`. None is copied."""
    tensors: Tensors = {}
    return _encode(value, name, tensors), tensors


def decode(tree: Any, tensors: Mapping[str, Any], like: Any = None) -> Any:
    """The inverse of `encode`.

    No class is looked up by name. A named tuple, a dataclass, another mapping or an enum gets its class from one
    that is in `like`, and is otherwise a plain tuple, a dict or the member's value.
    """
    models: dict[str, Any] = {}
    _find_models(like, models)

    def build(tree: Any) -> Any:
        if not isinstance(tree, dict):
            return [build(item) for item in tree] if isinstance(tree, list) else tree
        ((tag, content),) = tree.items()
        if tag == "tensor":
            return tensors[content]
        if tag in _TEXTS:
            return _TEXTS[tag][2](content)
        return _assemble(tag, build(content), models)

    return build(tree)


def whole(value: Any) -> Any:
    """The nest with each `Rows` read into a tensor."""
    return nest.map_leaves(lambda leaf: leaf.read(0, leaf.shape[0]) if isinstance(leaf, Rows) else leaf, value)


def _encode(value: Any, path: str, tensors: Tensors) -> Any:
    cls = type(value)
    if value is None or cls in (bool, int, str) or (cls is float and math.isfinite(value)):
        return value

    def child(key: object, item: Any) -> Any:
        return _encode(item, f"{path}.{key}" if path else str(key), tensors)

    if cls is list:
        return [child(index, item) for index, item in enumerate(value)]
    if isinstance(value, torch.Tensor) and value.is_sparse:
        value = value.detach().coalesce()
        return {"sparse": [child("indices", value.indices()), child("values", value.values()), list(value.shape)]}
    if isinstance(value, torch.Tensor | Rows):
        while path in tensors:  # The keys 1 and "1" read alike, and so do "a.b" and a "b" inside an "a".
            path += "'"
        tensors[path] = value
        return {"tensor": path}
    if isinstance(value, np.ndarray | np.generic):
        content = torch.from_numpy(np.array(value)) if value.dtype.kind in "biufc" else value.tolist()
        return {"array": [_encode(content, path, tensors), value.dtype.str, isinstance(value, np.generic)]}
    if isinstance(value, Enum):
        return {"class": [cls.__qualname__, _encode(value.value, path, tensors)]}
    for tag, (kind, to_text, _) in _TEXTS.items():
        if isinstance(value, kind):
            return {tag: to_text(value)}
    for tag, kind in _COLLECTIONS.items():
        if cls is kind:
            return {tag: [child(index, item) for index, item in enumerate(value)]}
    if cls is deque:
        return {"deque": [[child(index, item) for index, item in enumerate(value)], value.maxlen]}
    for tag, kind in _MAPPINGS.items():
        if cls is kind:
            items = [[_encode(key, path, tensors), child(key, item)] for key, item in value.items()]
            # A module's state_dict keeps the versions of its layers in an attribute.
            return {tag: [items, _encode(getattr(value, "_metadata", None), path, tensors)]}
    if (container := nest.kind(value)) is not None:
        plain = {"list": list, "tuple": tuple}.get(container, nest.entries)(value)
        return {"class": [cls.__qualname__, _encode(plain, path, tensors)]}
    raise TypeError(
        f"{f'`{path}`' if path else 'The value'} is a {cls.__name__}, and only plain data can be stored or sent to "
        "another task. Use tensors, arrays, numbers, strings, or nests of them."
    )


def _assemble(tag: str, content: Any, models: dict[str, Any]) -> Any:
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](content)
    if tag in _MAPPINGS:
        mapping = _MAPPINGS[tag](dict(content[0]))
        if content[1] is not None:
            mapping._metadata = content[1]
        return mapping
    match tag, content:
        case "deque", [items, limit]:
            return deque(items, limit)
        case "sparse", [indices, values, shape]:
            return torch.sparse_coo_tensor(whole(indices), whole(values), shape, check_invariants=True)
        case "array", [values, dtype, is_scalar]:
            values = whole(values)
            array = values.cpu().numpy() if isinstance(values, torch.Tensor) else np.array(values, dtype)
            return array[()] if is_scalar else array
        case "class", [name, plain]:
            if (model := models.get(name)) is None:
                return plain
            return type(model)(plain) if isinstance(model, Enum) else _rebuild(model, plain)
    raise ValueError(f"{tag!r} is not a kind of plain data that this version of Shoal knows.")


def _rebuild(model: Any, plain: Any) -> Any:
    rebuilt = nest.rebuild(model, nest.entries(plain))
    for extra in rebuilt.keys() - plain.keys() if isinstance(rebuilt, dict) else ():
        dict.__delitem__(rebuilt, extra)
    return rebuilt


def _find_models(value: Any, models: dict[str, Any]) -> None:
    if isinstance(value, Enum) or nest.kind(value):
        models.setdefault(type(value).__qualname__, value)
        for child in nest.entries(value).values() if nest.kind(value) else ():
            _find_models(child, models)
