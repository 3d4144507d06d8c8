"""What the script changed between two calls, and whether it can be sent."""

import itertools
import weakref
from typing import Any

import torch

from shoal.runtime.mirror import kinds, pickling
from shoal.runtime.mirror.bindings import Placeholder
from shoal.runtime.mirror.code_nodes import BindingNode, ClassNode, CodeModuleNode, FunctionNode, words_of
from shoal.runtime.mirror.graph import Dropped, Graph, Observer, descendants
from shoal.runtime.mirror.nodes import CONTENT, Node, OwnerNode
from shoal.runtime.mirror.refusals import cannot_send, has_diverged
from shoal.runtime.mirror.tensor_nodes import OrdinaryTensorNode, StorageNode


class Edits(Observer):
    """Observes the client's walks before its calls. Edits stay here until they have been sent."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._handles = itertools.count(1)
        self.unsent: weakref.WeakKeyDictionary[Node, Dropped] = weakref.WeakKeyDictionary()
        """For each edited node, the keys of its changed slots, with the nodes that they had linked to."""
        self.bindings: dict[int, weakref.ref[BindingNode]] = {}
        """The variables that keep something alive."""
        self.words: set[str] = set()
        self.code_modules: list[CodeModuleNode] = []
        self.new_classes: set[type] = set()
        self.refusals: list[TypeError] = []

    def handle_for(self, parent: Node | None, key: Any, position: int) -> int:
        return next(self._handles)

    def changed(self, node: Node, keys: list[Any], dropped: Dropped) -> None:
        self.add(node, keys, dropped)
        if type(node) is BindingNode:
            if (node.links or node.opaque) and not node.is_import:
                self.bindings[node.handle] = weakref.ref(node)
        elif type(node) is OwnerNode and node.is_new:
            self.new_classes.add(type(node.get()))
        elif type(node) is FunctionNode:
            self.words |= words_of(node)

    def add(self, node: Node, keys: Any, dropped: Dropped) -> None:
        """Notes slots that have to be sent."""
        slots = self.unsent.setdefault(node, {})
        for key in keys:
            slots[key] = slots.pop(key, ()) or dropped.get(key, ())

    def prepare(self, node: Node, keys: list[Any], forgiving: bool) -> list[Any]:
        if type(node) is BindingNode and keys:
            error = self._try_pickling(node.seen)
            if error is not None and (forgiving or _is_imported(node)):
                node.substitute = Placeholder(cannot_send(node.name, node.seen, error), type(node.seen).__name__)
        elif type(node) is ClassNode and node.needs_filling:
            node.left_out.update(key for key in keys if self._try_pickling(node.read(key)))
            return [key for key in keys if key not in node.left_out]
        return keys

    def revisit(self, node: Node, forgiving: bool) -> None:
        if type(node) is BindingNode:
            if node.substitute is not None and not forgiving and not _is_imported(node):
                self.refusals.append(TypeError(node.substitute.reason))
        elif type(node) is CodeModuleNode:
            self.code_modules.append(node)

    def unpicklable(self, label: str, value: object, error: Exception) -> bool:
        self.refusals.append(TypeError(cannot_send(label, value, error)))
        return True

    def forget_stale_bindings(self) -> None:
        """Lets go of what the script has deleted or replaced, even if no step reads the variable again."""
        for handle, reference in list(self.bindings.items()):
            node = reference()
            if node is not None and node.is_stale():
                node.forget()
                self.add(node, [CONTENT], {})
            if node is None or not (node.links or node.opaque):
                del self.bindings[handle]

    def _try_pickling(self, value: object) -> Exception | None:
        def name(obj: object) -> object:
            is_checked_elsewhere = isinstance(obj, torch.Tensor) or kinds.kind_of(obj) in (FunctionNode, ClassNode)
            return 0 if is_checked_elsewhere or id(obj) in self._graph.local_ids or self._is_sent(obj) else None

        if type(value) in pickling.SIMPLE or name(value) is not None:
            return None
        try:
            pickling.digest(value, name)
        except Exception as error:
            return error
        return None

    def _is_sent(self, obj: object) -> bool:
        node = self._graph.find_id(id(obj))
        return node is not None and node.is_sent


def check_edit(node: Node, slots: Dropped) -> None:
    """Stops an edit from spreading the first replica's own state, which would give other numbers in silence.

    A tensor that may be derived from such state is withheld rather than refused, as the step may only replace it.
    """
    if type(node) is StorageNode:
        if node.is_sent and node.has_diverged and node.constant() is None:
            raise RuntimeError(has_diverged(node.name))
    elif not node.is_sent:
        if type(node) is OrdinaryTensorNode and node.storage.has_diverged:
            node.is_withheld = True
    elif not node.is_code:
        for key, dropped in slots.items():
            if dropped and any(map(_is_own_state, descendants(dropped))):
                for new in descendants(node.links.get(key, ())):
                    if type(new) is OrdinaryTensorNode and not new.storage.is_sent and new.storage.constant() is None:
                        new.is_withheld = True


def _is_own_state(node: Node) -> bool:
    return node.is_withheld or (type(node) is StorageNode and node.has_diverged)


def _is_imported(node: BindingNode) -> bool:
    return bool(node.get().is_imported)
