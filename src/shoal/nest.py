"""Nests: lists, tuples, mappings and dataclasses, in any combination.

PyTorch's pytree walks only registered types, and batches come in whatever class their collate function chose.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import is_
from typing import Any, Literal

Kind = Literal["list", "tuple", "mapping", "dataclass"]


@lru_cache(maxsize=512)
def _kind_of_class(cls: type) -> Kind | None:
    if issubclass(cls, list):
        return "list"
    if issubclass(cls, tuple):
        return "tuple"
    if issubclass(cls, Mapping):
        return "mapping"
    return "dataclass" if dataclasses.is_dataclass(cls) else None


def kind(value: Any) -> Kind | None:
    """The kind of container that `value` is, or None for a leaf."""
    return _kind_of_class(value.__class__)


def entries(container: Any) -> dict[Any, Any]:
    """A container's children, by index, key or field name."""
    match kind(container):
        case "mapping":
            return dict(container.items())
        case "dataclass":
            return {field.name: getattr(container, field.name) for field in dataclasses.fields(container)}
        case _:
            return dict(enumerate(container))


def rebuild(like: Any, children: dict[Any, Any]) -> Any:
    """A container of the same class as `like` that holds `children`."""
    rebuilt: Any
    match kind(like):
        case "mapping" if isinstance(like, dict):
            rebuilt = copy.copy(like)  # Keeps what a subclass adds, such as a default factory.
            for key, child in children.items():
                rebuilt[key] = child
            return rebuilt
        case "mapping" if isinstance(like, UserDict):
            rebuilt = copy.copy(like)
            rebuilt.data = children
            if getattr(rebuilt, "_encodings", None):  # A tokenizer's notes on each row would no longer line up.
                rebuilt._encodings = None
            return rebuilt
        case "mapping":
            try:
                return type(like)(children)
            except TypeError:  # Its constructor takes something else.
                return children
        case "dataclass":
            rebuilt = copy.copy(like)
            for name, child in children.items():
                object.__setattr__(rebuilt, name, child)  # It may be frozen.
            return rebuilt
        case _ if hasattr(like, "_make"):
            return like._make(children.values())
        case _:
            return type(like)(children.values())


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    """Applies `fn` to each leaf. A container in which no leaf changes is returned itself."""
    if kind(value) is None:
        return fn(value)
    if type(value) in (tuple, list):  # The usual containers, on the path of every call.
        mapped = [map_leaves(fn, child) for child in value]
        return value if all(map(is_, mapped, value)) else type(value)(mapped)
    before = entries(value)
    after = {key: map_leaves(fn, child) for key, child in before.items()}
    return value if all(map(is_, before.values(), after.values())) else rebuild(value, after)


def leaves(value: Any) -> Iterator[Any]:
    """Each leaf, in order."""
    if kind(value) is None:
        yield value
    else:
        for child in value if isinstance(value, tuple | list) else entries(value).values():
            yield from leaves(child)


def difference(containers: Sequence[Any]) -> str | None:
    """Why the others cannot be walked alongside the first container, or None if they can."""
    first = containers[0]
    for index, other in enumerate(containers[1:], start=1):
        if kind(other) != kind(first):
            return f"replica 0 has a {type(first).__name__} and replica {index} has a {type(other).__name__}"
        if kind(first) and (other_keys := entries(other).keys()) != (keys := entries(first).keys()):
            if kind(first) in ("list", "tuple"):
                return f"replica 0 has {len(first)} items and replica {index} has {len(other)}"
            return f"replica 0 has the keys {list(keys)} and replica {index} has {list(other_keys)}"
    return None


def map_together(fn: Callable[[list[Any]], Any], containers: Sequence[Any]) -> Any:
    """Applies `fn` to the corresponding children of containers that have no `difference`."""
    tables = [entries(container) for container in containers]
    return rebuild(containers[0], {key: fn([table[key] for table in tables]) for key in tables[0]})
