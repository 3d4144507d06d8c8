"""The nodes that one process knows, and the walk that brings their snapshots up to date."""

import gc
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from shoal import torch_internals
from shoal.runtime.mirror import kinds, pickling, roles
from shoal.runtime.mirror.bindings import Missing
from shoal.runtime.mirror.code_nodes import ClassNode, CodeModuleNode, FunctionNode
from shoal.runtime.mirror.nodes import ORDER, ContainerNode, DictNode, Node, OwnerNode, Scope
from shoal.runtime.mirror.reach import Reach
from shoal.runtime.mirror.region import Region
from shoal.runtime.mirror.tensor_nodes import GRADIENT, LAYOUT, OrdinaryTensorNode, StorageNode, TensorNode
from shoal.runtime.mirror.value_nodes import ACCESS
from shoal.runtime.mirror.writes import Watch, protect_resizing
from shoal.runtime.tuning import collector_paused

Dropped = dict[Any, tuple[Node, ...]]
"""For each changed slot, the nodes that it had linked to."""

_ANCHOR = "_shoal_anchor"


class Observer(ABC):
    """Says whose doing the changes that a walk finds are."""

    is_after_step = False
    scope: Scope | None = None
    """The scope of every object that is met for the first time, if that does not depend on where it is."""

    @abstractmethod
    def handle_for(self, parent: Node | None, key: Any, position: int) -> int:
        """The handle of an object that is met for the first time."""

    @abstractmethod
    def changed(self, node: Node, keys: list[Any], dropped: Dropped) -> None:
        """Reports a new node, or slots that changed, with the nodes that they had linked to."""

    def prepare(self, node: Node, keys: list[Any], forgiving: bool) -> list[Any]:
        """Returns those of the changed slots that should be looked into."""
        return keys

    def revisit(self, node: Node, forgiving: bool) -> None:  # noqa: B027
        """Sees a node of code on every walk that reaches it."""

    def unpicklable(self, label: str, value: object, error: Exception) -> bool:
        """Reports a value that can be neither watched nor sent. If this returns True, every walk will."""
        return False


class Graph:
    """One process's nodes for one strategy."""

    def __init__(self, local_objects: Sequence[object]) -> None:
        """Each process has its own counterpart of every one of `local_objects`. The caller keeps them alive."""
        self.local_ids = {id(obj): position for position, obj in enumerate(local_objects)}
        self.by_handle: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()
        self.freed: list[int] = []
        """The handles of sent nodes that have since gone."""
        self._by_id: dict[int, weakref.ref[Node]] = {}  # A WeakValueDictionary is slow to miss.
        self._residents: dict[int, Node] = {}
        self._anchored: list[tuple[int, weakref.ref[Node]]] = []
        self._obituaries: dict[int, weakref.ref[Any]] = {}
        self.on_full_collection: list[Callable[[], None]] = []
        """Each lets go of what it keeps only for speed."""
        self.is_broken = False
        """A walk has stopped halfway, so snapshots may hold changes that were never reported."""
        self._revision = 0
        self._observer: Observer
        self._token = object()
        _graphs.add(self)
        protect_resizing()

    def find_id(self, target_id: int) -> Node | None:
        """The node of the object with this `id`."""
        reference = self._by_id.get(target_id)
        return None if reference is None else reference()

    def add(self, target: Any, handle: int, name: str, scope: Scope) -> Node:
        """Gives `target` a node, which takes its first snapshot when a walk reaches it."""
        cls: Any = kinds.kind_of(target)
        node: Node = cls(target, handle, name, scope, self.freed)
        self.by_handle[handle] = node
        self._by_id[id(target)] = weakref.ref(node, partial(_drop, self._by_id, id(target)))
        if node.resident:
            self._residents[handle] = node
            self._obituaries[handle] = weakref.ref(target, partial(self._bury, handle, id(target)))
        if type(node) is StorageNode:
            node.is_shared = node.watch.shared_by is self._token
        return node

    def share(self, tensor: torch.Tensor) -> None:
        """Declares that every replica maps the tensor's memory."""
        Watch.of(storage := tensor.untyped_storage()).shared_by = self._token
        if type(node := self.find_id(id(storage))) is StorageNode:
            node.is_shared = True

    def is_shared(self, tensor: torch.Tensor) -> bool:
        """Whether `share` was called for the tensor's storage."""
        return Watch.of(tensor.untyped_storage()).shared_by is self._token

    def nodes_in(self, value: Any, name: str, observer: Observer) -> tuple[list[Node], bool]:
        """The nodes at the top of `value`, and whether it also holds something opaque."""
        if (node := self.find_id(id(value))) is not None:
            return [node], False
        self._observer = observer
        found: list[Node] = []
        opaque: list[tuple[object, int]] = []
        with torch_internals.no_torch_function():
            self._collect(value, None, name, found, opaque)
        return found, bool(opaque)

    def walk(self, roots: list[Node], observer: Observer) -> Reach:
        """Renews the snapshot of everything that `roots` reach, and tells `observer` what had changed."""
        self._observer = observer
        try:
            with torch_internals.no_torch_function():
                return self._walk(roots, observer)
        except BaseException:
            self.is_broken = True
            raise
        finally:
            del self._observer

    def _walk(self, roots: list[Node], observer: Observer) -> Reach:
        visited: dict[Node, None] = {}
        regions: list[Region] = []
        # What only a class's methods lead to may never be used by the step, so it is held to a lower standard.
        roles.capture(roots)
        needed, optional = roots[::-1], list[Node]()
        while needed or optional:
            forgiving = not needed
            node = (needed or optional).pop()
            if node in visited or (node.resident and node.get() is None):
                continue
            visited[node] = None
            if type(node) is OwnerNode:
                regions.append(self._renew_region(node, regions))
                children = regions[-1].exits
            else:
                if node.is_stale() or node.opaque:
                    self._refresh(node, forgiving)
                if node.is_code:
                    observer.revisit(node, forgiving)
                children = node.children()
                if children and node.scope is Scope.CAPTURED:
                    roles.capture(children)
            (optional if forgiving or type(node) in (ClassNode, CodeModuleNode) else needed).extend(children)
        return Reach(roots, visited, regions)

    def _renew_region(self, head: OwnerNode, earlier: list[Region]) -> Region:
        old: Region | None = head.region
        if old is not None and old.is_valid(self._revision):
            stale = old.stale_nodes(earlier, after_step=self._observer.is_after_step)
            stale = list(dict.fromkeys(stale + old.opaque))[::-1]
            revision = self._revision
            while stale and revision == self._revision:
                self._refresh(stale.pop())
            if revision == self._revision:
                return old
            return self._index_region(head, old.members.keys() - stale)
        return self._index_region(head, set())

    @collector_paused()
    def _index_region(self, head: OwnerNode, current: set[Node]) -> Region:
        """After the shape has changed. Only what is still attached may be looked into."""
        members: dict[Node, None] = {}
        exits: dict[Node, None] = {}
        todo: list[Node] = [head]
        while todo:
            node = todo.pop()
            if node.is_code:
                exits[node] = None
            elif node not in members and not (node.resident and node.get() is None):
                members[node] = None
                if node not in current and (node.is_stale() or node.opaque):
                    self._refresh(node)
                for linked in node.links.values():
                    todo += linked
        region = head.region = Region(list(members), list(exits), self._revision)
        return region

    def _refresh(self, node: Node, forgiving: bool = False) -> None:
        size = len(node.seen) if isinstance(node, ContainerNode) else 0
        live = getattr(node, "live", None)
        keys = node.take_snapshot()
        is_reshaped = isinstance(node, ContainerNode) and (len(node.seen) != size or node.live is not live)
        if node.opaque:
            keys += [key for key in node.opaque if key not in keys and self._has_opaque_changed(node, key)]
        dropped: Dropped = {}
        keys = self._observer.prepare(node, keys, forgiving)
        for key in keys:
            is_reshaped |= self._link(node, key, dropped)
        if isinstance(node, TensorNode):
            node.poll(node.get())
            if node.scope is not Scope.WEIGHT and not node.is_built and roles.is_trainable(node.get()):
                node.scope, is_reshaped = Scope.WEIGHT, True
        if is_reshaped and not node.is_new:
            self._revision += 1
            node.revision = self._revision
        if keys or node.is_new:
            self._observer.changed(node, keys, dropped)
        node.is_new = False

    def _link(self, node: Node, key: Any, dropped: Dropped) -> bool:
        """Finds the nodes in one slot, and says whether they are other than before."""
        found: list[Node] = []
        opaque: list[tuple[object, int]] = []
        if key is not ORDER and key is not GRADIENT and node.has_links:
            value = node.read(key)
            if type(node) is DictNode and value is not Missing and type(key) not in pickling.SIMPLE:
                value = key, value
            if type(value) not in pickling.SIMPLE and (key is not LAYOUT or type(node) is OrdinaryTensorNode):
                self._collect(value, node, key, found, opaque)
        linked, before = tuple(found), node.links.get(key, ())
        was_opaque = node.opaque.pop(key, None) is not None
        if opaque:
            node.opaque[key] = opaque
        if before:
            dropped[key] = before
        if linked:
            node.links[key] = linked
        elif before:
            del node.links[key]
        return linked != before or was_opaque != bool(opaque)

    def _collect(
        self, value: Any, parent: Node | None, key: Any, found: list[Node], opaque: list[tuple[object, int]]
    ) -> None:
        if (node := self.find_id(id(value))) is not None:
            found.append(node)
            if parent is not None and node.scope is Scope.WEIGHT:
                roles.prefer_name(node, parent, key)
            return
        kind = "constant" if id(value) in self.local_ids else kinds.kind_of(value)
        if kind == "compound":
            for part in kinds.parts(value):
                if type(part) not in pickling.SIMPLE:
                    self._collect(part, parent, key, found, opaque)
        elif kind == "opaque":
            try:
                digest, inside = self._digest_opaque(value)
            except Exception as error:
                if self._observer.unpicklable(key if parent is None else parent.label(key), value, error):
                    opaque.append((value, 0))
                return
            opaque.append((value, digest))
            for part in inside:
                self._collect(part, parent, key, found, opaque)
        elif kind != "constant":
            handle = self._observer.handle_for(parent, key, len(found))
            scope = self._observer.scope or roles.scope_of(value, parent, key, is_built=handle < 0)
            node = self.add(value, handle, roles.name_of(value, parent, key), scope)
            if type(node) is StorageNode and parent is not None:
                node.dtype = parent.get().dtype
            found.append(node)

    def _digest_opaque(self, value: object) -> tuple[int, list[object]]:
        """Also returns what is inside that has a life of its own. The rest may be made afresh for each pickle."""
        inside: dict[int, tuple[int, object]] = {}

        def name(obj: Any) -> object:
            if id(obj) in self.local_ids:
                return -1
            is_lasting: object
            if (summary := kinds.summary_of(obj)) is not None:
                return summary
            if isinstance(obj, torch.Tensor):
                if torch.nn.parameter.is_lazy(obj):
                    raise ValueError("It has no values yet.")
                is_lasting = obj.requires_grad or isinstance(obj, torch.nn.Parameter) or self.find_id(id(obj))
            elif type(obj) in ACCESS:
                is_lasting = self.find_id(id(obj))
            else:
                is_lasting = kinds.kind_of(obj) in (OwnerNode, FunctionNode, ClassNode, CodeModuleNode)
            return inside.setdefault(id(obj), (len(inside), obj))[0] if is_lasting else None

        return pickling.digest(value, name), [obj for _, obj in inside.values()]

    def _has_opaque_changed(self, node: Node, key: Any) -> bool:
        with suppress(Exception):  # Linking the slot again reports the error, with the slot's name.
            return any(self._digest_opaque(value)[0] != digest for value, digest in node.opaque[key])
        return True

    def _bury(self, handle: int, target_id: int, _: object) -> None:
        self._obituaries.pop(handle, None)
        self._residents.pop(handle, None)
        if (node := self.by_handle.get(handle)) is not None:
            if self.find_id(target_id) is node:
                del self._by_id[target_id]
            if node.is_sent:
                node.is_sent = False
                self.freed.append(handle)
            node.release()
            self._revision += 1
            node.revision = self._revision

    def before_full_collection(self) -> None:
        """Lets each object own its node for a moment.

        A snapshot can lead back to its own object, through a hook for instance. While this graph holds the
        node, the collector would take such an object for alive.
        """
        for let_go in self.on_full_collection:
            let_go()
        for handle, node in list(self._residents.items()):
            if node.get() is not None and len(node.links) > isinstance(node, TensorNode):  # More than a storage.
                node.get().__dict__.setdefault(_ANCHOR, []).append(self._residents.pop(handle))
                self._anchored.append((handle, weakref.ref(node)))

    def after_full_collection(self) -> None:
        """Takes back the nodes whose objects survived."""
        while self._anchored:
            handle, reference = self._anchored.pop()
            if (node := reference()) is not None and (target := node.get()) is not None:
                self._residents[handle] = node
                target.__dict__.pop(_ANCHOR, None)


def _drop(table: dict[int, weakref.ref[Node]], key: int, reference: weakref.ref[Node]) -> None:
    if table.get(key) is reference:
        del table[key]


_graphs: weakref.WeakSet[Graph] = weakref.WeakSet()


def _around_collection(phase: str, details: dict[str, int]) -> None:
    if details["generation"] == 2:
        for graph in list(_graphs):
            graph.before_full_collection() if phase == "start" else graph.after_full_collection()


gc.callbacks.append(_around_collection)


def descendants(nodes: Iterable[Node]) -> list[Node]:
    """`nodes` and the data below them, leaving out code, modules and optimizers."""
    found: dict[Node, None] = {}
    todo = list(nodes)
    while todo:
        node = todo.pop()
        if node not in found and not node.is_code and type(node) is not OwnerNode:
            found[node] = None
            todo += node.children()
    return list(found)
