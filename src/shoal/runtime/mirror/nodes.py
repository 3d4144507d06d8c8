"""Nodes for containers and ordinary objects.

A node sees its object as *slots*: keys with values. Slots that are not items or attributes have the keys below.
"""

import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import IntEnum
from operator import is_not
from typing import Any, ClassVar, final

import torch

from shoal import torch_internals
from shoal.runtime.mirror.bindings import Missing
from shoal.runtime.mirror.origins import is_installed, is_metric

CLASS, CONTENT, ORDER, ONLY = "<class>", "<content>", "<order of keys>", "<only these keys>"


class Scope(IntEnum):
    """What it means when a step changes an object differently on each replica."""

    CAPTURED = 0
    """An error: the client would see the first replica's change alone."""
    OWN = 1
    """Nothing: it is part of a module, where each replica may keep state of its own."""
    WEIGHT = 2
    """An error: its copies would drift apart."""
    MANAGED = 3
    """Buffers, and the state of optimizers and metrics. Other code keeps the values of these tensors alike."""


class TrackedDict(defaultdict[Any, Any]):
    """A base for Shoal's own dicts, which are watched like the built-in ones, and keep their class on a helper."""


class Node(ABC):
    """The snapshot of one object, and the nodes of the objects that it refers to."""

    resident: ClassVar[bool] = False
    """The node lives as long as its object, and does not keep it alive. Other nodes live while one links to them."""
    is_code: ClassVar[bool] = False
    has_links: ClassVar[bool] = True
    is_withheld = False
    """It may have been derived from the first replica's own state, so helpers get a `Placeholder`."""

    def __init__(self, target: Any, handle: int, name: str, scope: Scope, freed: list[int]) -> None:
        self.get: Callable[[], Any] = weakref.ref(target) if self.resident else lambda: target
        self.handle, self.name, self.scope = handle, name, scope
        self.links: dict[Any, tuple[Node, ...]] = {}
        self.opaque: dict[Any, list[tuple[object, int]]] = {}
        """Values that can be watched only by pickling them, with the digests of their pickles."""
        self.revision = 0
        """When the links or the number of slots last changed."""
        self.is_new = True
        """No snapshot has been taken yet."""
        self.is_sent = False
        self._freed = freed

    def __del__(self) -> None:
        if self.is_sent:
            self._freed.append(self.handle)

    @property
    def is_built(self) -> bool:
        """Whether a step made the object, on each replica, rather than the client."""
        return self.handle < 0

    @property
    def needs_filling(self) -> bool:
        """Whether unpickling alone may leave a helper's object with other slots than the client's."""
        return False

    def children(self) -> list["Node"]:
        """The nodes that this one links to."""
        return [child for linked in self.links.values() for child in linked]

    def label(self, key: Any) -> str:
        """How a user would write the slot."""
        return self.name if key.startswith("<") else f"{self.name}.{key}"

    def apply(self, key: Any, value: Any) -> None:
        """Changes one slot of this helper's object."""
        self.write(self.get(), key, value)

    def release(self) -> None:
        """Lets go of everything, because the object has gone."""
        self.links, self.opaque = {}, {}

    @abstractmethod
    def keys(self) -> Iterable[Any]:
        """The keys of every slot."""

    @abstractmethod
    def is_stale(self) -> bool:
        """Whether the object differs from the snapshot. Opaque values are not looked into."""

    @abstractmethod
    def take_snapshot(self) -> list[Any]:
        """Renews the snapshot, and returns the keys of the slots that changed."""

    @abstractmethod
    def read(self, key: Any) -> Any:
        """The slot's value, or `Missing`."""

    @classmethod
    @abstractmethod
    def write(cls, target: Any, key: Any, value: Any) -> None:
        """Sets a slot of a helper's object to what `read` returned on the client."""


class ContainerNode(Node):
    """A node whose snapshot is a shallow copy, so that a `Region` can compare thousands at once."""

    live: Any = ()
    seen: Any = ()

    def views(self) -> list[tuple[Iterable[Any], Iterable[Any]]]:
        """Pairs of iterables that yield the same objects for as long as nothing changes."""
        return [(self.live, self.seen)]

    def is_stale(self) -> bool:
        return (
            self.is_new
            or len(self.live) != len(self.seen)
            or any(any(map(is_not, live, seen)) for live, seen in self.views())
        )

    def release(self) -> None:
        super().release()
        self.live, self.seen = {}, {}


@final
class CollectionNode(ContainerNode):
    """A list, set or deque. It is one slot, since positions shift."""

    def keys(self) -> Iterable[Any]:
        return [CONTENT]

    def label(self, key: Any) -> str:
        return f"{self.name}[...]"

    def take_snapshot(self) -> list[Any]:
        changed = self.is_stale()
        if self.is_new:
            self.live, self.seen = self.get(), []
        self.seen[:] = self.live
        return [CONTENT] if changed else []

    def read(self, key: Any) -> Any:
        return frozenset(self.live) if isinstance(self.live, set) else tuple(self.live)

    @classmethod
    def write(cls, target: Any, key: Any, value: Any) -> None:
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(value)


class KeyedNode(ContainerNode):
    """A node whose slots are the items of a mapping."""

    def views(self) -> list[tuple[Iterable[Any], Iterable[Any]]]:
        return [(self.live.values(), self.seen.values())]

    def read(self, key: Any) -> Any:
        return list(self.live) if key is ORDER or key is ONLY else self.live.get(key, Missing)

    def _copy_items(self, live: Any) -> list[Any]:
        if self.is_new:
            self.seen = {}
        self.live, seen = live, self.seen
        changed = [key for key, value in live.items() if seen.get(key, Missing) is not value]
        changed += [key for key in seen if key not in live]
        seen.clear()  # In place, because regions hold views of it.
        seen.update(live.items())
        return changed


@final
class DictNode(KeyedNode):
    """A dict. Only the items that change are sent, so those that a replica added itself stay."""

    def keys(self) -> Iterable[Any]:
        return list(self.live)

    def label(self, key: Any) -> str:
        owner, _, attribute = self.name.rpartition(".")
        if attribute in ("_modules", torch_internals.PARAMETERS, torch_internals.BUFFERS):
            return f"{owner}.{key}"
        return f"{self.name}[{key!r}]" if isinstance(key, str | int) else f"{self.name}[...]"

    def views(self) -> list[tuple[Iterable[Any], Iterable[Any]]]:
        return [(self.live, self.seen), *super().views()]

    def take_snapshot(self) -> list[Any]:
        before = list(self.seen)
        changed = self._copy_items(self.get())
        if self.is_new or (len(before) == len(self.seen) and not any(map(is_not, before, self.seen))):
            return changed
        return [*changed, ORDER]

    @classmethod
    def write(cls, target: Any, key: Any, value: Any) -> None:
        name = key if isinstance(key, str) else None
        if name == ONLY or (name == ORDER and not value):  # Emptying a cache empties every replica's.
            for extra in target.keys() - value:
                del target[extra]
        elif name == ORDER:
            for moved in value:
                if moved in target:
                    target[moved] = target.pop(moved)
        elif value is Missing:
            target.pop(key, None)
        else:
            target[key] = value


class InstanceNode(KeyedNode):
    """An object that is no more than its class and its `__dict__`."""

    resident = True
    seen_class: type | None = None

    def keys(self) -> Iterable[Any]:
        return [CLASS, *sorted(self._travelling(self.live), key=str)]  # A class may rebuild them in any order.

    def is_stale(self) -> bool:
        target = self.get()
        return type(target) is not self.seen_class or target.__dict__ is not self.live or super().is_stale()

    def take_snapshot(self) -> list[Any]:
        target = self.get()
        changed = self._travelling(self._copy_items(target.__dict__))
        if type(target) is not self.seen_class:
            self.seen_class = type(target)
            changed.insert(0, CLASS)
        return changed

    def read(self, key: Any) -> Any:
        return self.seen_class if key == CLASS else super().read(key)

    def release(self) -> None:
        super().release()
        self.seen_class = None

    @classmethod
    def write(cls, target: Any, key: Any, value: Any) -> None:
        if key != CLASS:
            DictNode.write(target.__dict__, key, value)
        elif type(target) is not value:
            object.__setattr__(target, "__class__", value)

    def _travelling(self, keys: Iterable[str]) -> list[str]:
        return list(keys)


@final
class NamespaceNode(InstanceNode):
    """An instance that cannot be referred to weakly, such as a `SimpleNamespace`."""

    resident = False


@final
class OwnerNode(InstanceNode):
    """A module or an optimizer. It heads a `Region`."""

    region: Any = None

    @property
    def needs_filling(self) -> bool:
        return has_own_pickling(self.get())

    def release(self) -> None:
        super().release()
        self.region = None

    def _travelling(self, keys: Iterable[str]) -> list[str]:
        target, keys = self.get(), list(keys)
        if not keys or not has_own_pickling(target):
            return keys
        if isinstance(target, torch.nn.Module) and torch_internals.is_compiled_module(target):
            return [key for key in keys if key not in ("forward", "_forward", "dynamo_ctx", "get_compiler_config")]
        # What the class leaves out of its pickles, or converts for them, it rebuilds by itself.
        state = target.__getstate__()
        kept = state if isinstance(state, dict) else self.live
        wrappers = ("update", "compute") if is_metric(target) else ()  # A step may hold these by themselves.
        return [key for key in keys if key in wrappers or kept.get(key, Missing) is self.live.get(key, Missing)]


def has_own_pickling(owner: object) -> bool:
    """Whether a module or optimizer says how it is pickled. PyTorch's own ways do not count: they drop hooks."""
    cls = type(owner)
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        return True
    origin = getattr(cls.__getstate__, "__module__", "")
    return not (origin.startswith(("torch.nn.", "torch.optim.")) and is_installed(origin))
