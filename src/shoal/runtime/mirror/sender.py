"""The client's side of the mirror."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from shoal import torch_internals
from shoal.runtime.channel import Message
from shoal.runtime.drafts import private_file_mappings
from shoal.runtime.mirror.bindings import Binding, Missing
from shoal.runtime.mirror.code_nodes import BindingNode, ClassNode
from shoal.runtime.mirror.edits import Edits, check_edit
from shoal.runtime.mirror.effects import Effects
from shoal.runtime.mirror.graph import Graph
from shoal.runtime.mirror.nodes import ONLY, DictNode, InstanceNode, KeyedNode, Node, Scope
from shoal.runtime.mirror.patches import Patch, PatchFinder
from shoal.runtime.mirror.pickling import SIMPLE, Decoder, Encoded, Encoder
from shoal.runtime.mirror.reach import Reach
from shoal.runtime.mirror.refusals import has_diverged
from shoal.runtime.mirror.tensor_nodes import GRADIENT, LAYOUT, OrdinaryTensorNode, ShardedTensorNode, StorageNode
from shoal.runtime.mirror.writes import is_aliased_by_numpy
from shoal.runtime.tuning import collector_paused


class Update(NamedTuple):
    """What a helper must do to its copies before a call."""

    freed: list[int]
    kept: list[int]
    """Objects built by the last step that the client still has."""
    changes: Encoded | None
    has_new_objects: bool
    written: list[Node]
    """The tensors and storages whose values are in `changes`."""


class Sender:
    """Finds what the script has changed, and encodes it for the helpers."""

    def __init__(self, local_objects: Sequence[object], device: torch.device, in_use: threading.Lock) -> None:
        """The caller holds `in_use` whenever it is using this object."""
        self.graph = Graph(local_objects)
        self.graph.on_full_collection.append(self._release_stale)
        self._in_use = in_use
        self._device = device
        self._edits = Edits(self.graph)
        self._encoder = Encoder(device)
        self._built: list[weakref.ref[Node]] = []
        self._pinned_classes: set[Node] = set()
        self._patch_finder = PatchFinder()
        self._patches: dict[Patch, Node] = {}
        self._boxed: dict[int, tuple[str, int, int]] = {}
        self._reach: Reach | None = None

    def roots(self, captured: Iterable[tuple[str, Any]]) -> list[Node]:
        """The nodes of a call's function and arguments, given with their names."""
        self._edits.refusals.clear()
        self._boxed = {}
        roots: list[Node] = []
        for name, value in captured:
            nodes, has_opaque = self.graph.nodes_in(value, name, self._edits)
            if has_opaque:  # It has no node of its own, so it travels, and is watched, in a list.
                nodes, _ = self.graph.nodes_in([value], name, self._edits)
                self._boxed[id(value)] = "boxed", nodes[0].handle, 0
            elif isinstance(value, type):  # The class of a batch comes again with each call.
                self._pinned_classes.update(node for node in nodes if type(node) is ClassNode)
            roots += nodes
        return roots

    def scan(self, roots: list[Node]) -> Reach:
        """Finds the script's changes to all that `roots` reach. It raises if something cannot be sent."""
        edits = self._edits
        while True:
            edits.code_modules = []
            reach = self.graph.walk(roots + list(self._patches.values()) if self._patches else roots, edits)
            has_more = [module for module in edits.code_modules if module.offer(edits.words)]
            if not (self._find_patches(reach) or has_more):
                break
        edits.code_modules = []
        if edits.refusals:
            refusal, edits.refusals = edits.refusals[0], []
            raise refusal
        edits.forget_stale_bindings()
        return reach

    def take_update(self, reach: Reach) -> Update | None:
        """The update that brings `reach` up to date, which counts as sent once this has returned."""
        changes, new, written = None, list[Node](), list[Node]()
        if self._edits.unsent:
            with torch_internals.no_torch_function(), collector_paused():
                changes, new, written = self._encode_changes(reach)
        if changes is None and not self.graph.freed and not self._built:
            return None
        kept = [node.handle for reference in self._built if (node := reference()) is not None]
        freed = self.graph.freed[:]
        del self.graph.freed[: len(freed)]
        self._built = []
        return Update(freed, kept, changes, bool(new), written)

    def encode(self, value: Any, reach: Reach) -> Encoded:
        """Pickles a call, naming what is in `reach`."""
        self._reach = reach
        try:
            return self._encoder.encode(value, self._name_reached)
        finally:
            self._reach = None

    def decode(self, message: Message, local_objects: Sequence[object]) -> Any:
        """Unpickles a helper's reply."""

        def find(name: Any) -> Any:
            return self.graph.by_handle[name].get() if type(name) is int else local_objects[name[1]]

        return Decoder(message, find, self._device).load()

    def accept(self, effects: Effects) -> None:
        """Notes that each helper has built its own counterpart of what the step built here."""
        for node in effects.built:
            node.is_sent = True
            self._built.append(weakref.ref(node))

    def repair(self, effects: Effects, reach: Reach, changed_elsewhere: Iterable[int]) -> None:
        """After a failed step, arranges for the helpers to be put into the client's state."""
        self.accept(effects)
        suspects = [*effects.nodes, *filter(None, map(self.graph.by_handle.get, changed_elsewhere))]
        for tensor in reach.tensors():
            if tensor.scope is Scope.WEIGHT and type(tensor) is not ShardedTensorNode:
                self._edits.add(tensor, [GRADIENT], {})
            if type(tensor) is OrdinaryTensorNode and tensor.scope in (Scope.WEIGHT, Scope.MANAGED):
                suspects += [] if tensor.storage.is_shared else [tensor.storage]
        built = set(effects.built)
        for node in suspects:
            if type(node) is ShardedTensorNode:
                continue
            if node.scope is Scope.OWN:
                if type(node) is StorageNode:
                    node.has_diverged = True
                elif isinstance(node, KeyedNode) and node not in built:  # Counters and flags follow the client.
                    self._edits.add(node, [key for key in node.keys() if type(node.read(key)) in SIMPLE], {})  # noqa: SIM118
            else:
                node.is_sent = node.is_sent and node not in built
                exact = [ONLY] if type(node) in (DictNode, InstanceNode) else []
                self._edits.add(node, [*node.keys(), *exact], {})

    def _find_patches(self, reach: Reach) -> bool:
        """Adds to every later call what the script has put into libraries. Returns whether any of it is new."""
        if not reach.regions:
            return False
        classes, self._edits.new_classes = self._edits.new_classes, set()
        new = [patch for patch in self._patch_finder.find(classes) if patch not in self._patches]
        for patch in new:
            (self._patches[patch],), _ = self.graph.nodes_in(patch, patch.name, self._edits)
        return bool(new)

    def _release_stale(self) -> None:
        if self._in_use.acquire(blocking=False):
            try:
                self._edits.forget_stale_bindings()
            finally:
                self._in_use.release()

    def _encode_changes(self, reach: Reach) -> tuple[Encoded | None, list[Node], list[Node]]:
        unsent = self._edits.unsent
        due = [(node, slots) for node, slots in unsent.items() if node in reach or _is_forgotten(node)]
        due = [(node, slots) for node, slots in due if node.get() is not None]
        for node, slots in due:
            check_edit(node, slots)
        due = [(node, slots) for node, slots in due if not node.is_withheld]
        if not due:
            return None, [], []
        new = [node for node, _ in due if not node.is_sent]
        _own_mapped_weights(new)
        patches = [
            (node.handle, [(key, node.read(key)) for key in (slots if node.is_sent else node.keys())])
            for node, slots in due
            if node.is_sent or node.needs_filling
        ]
        objects = [(node.handle, node.get(), node.name, int(node.scope)) for node in new]
        try:
            encoded = self._encoder.encode((objects, patches), self._name_sent, self._find, self._value_of)
        except (TypeError, ValueError, AttributeError, RuntimeError, NotImplementedError) as error:
            raise TypeError(
                f"The step refers to something that cannot be sent to the other replicas: {error}. "
                "Make it picklable, or keep it outside the step."
            ) from error
        for node, _ in due:
            del unsent[node]
        for node in new:
            node.is_sent = True
            if type(node) is StorageNode and node.is_shared:  # Helpers are getting copies of their own.
                node.is_shared, node.watch.shared_by = False, None
        tensors = (node for node, slots in due if LAYOUT in slots and node.scope >= Scope.WEIGHT)
        return encoded, new, [*tensors, *(node for node, _ in due if type(node) is StorageNode)]

    def _find(self, obj: object) -> Node | None:
        return self.graph.find_id(id(obj))

    def _value_of(self, binding: Binding) -> tuple[Any]:
        node = self._find(binding)
        return (node.read(None) if type(node) is BindingNode else binding.get(),)

    def _name_sent(self, obj: object) -> object:
        if (position := self.graph.local_ids.get(id(obj))) is not None:
            return "local", position
        if type(obj) is torch.device and obj.type != "cpu" and obj == self._device:
            return "local", self.graph.local_ids[id(self._device)]
        node = self.graph.find_id(id(obj))
        if node is not None and node.is_withheld:
            return "withheld", has_diverged(node.name)
        return node.handle if node is not None and node.is_sent else None

    def _name_reached(self, obj: object) -> object:
        name = self._name_sent(obj)
        if type(name) is int:
            return name if self.graph.find_id(id(obj)) in self._reach else None  # type: ignore[operator]
        return name or self._boxed.get(id(obj))


def _own_mapped_weights(nodes: list[Node]) -> None:
    """Moves weights that were loaded by mapping a file into PyTorch's memory, where they need not be hashed."""
    foreign = [
        node for node in nodes if type(node) is StorageNode and node.scope is Scope.WEIGHT and node.watch.is_foreign
    ]
    mappings = private_file_mappings() if foreign and torch_internals.CAN_SWAP_MEMORY else []
    for node in foreign:
        storage = node.get()
        if not is_aliased_by_numpy(storage) and any(storage.data_ptr() in mapping for mapping in mappings):
            node.watch.move_to_own_memory(storage)


def _is_forgotten(node: Node) -> bool:
    return type(node) is BindingNode and node.is_sent and node.seen is Missing
