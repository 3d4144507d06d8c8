"""A helper's side of the mirror."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from shoal import torch_internals
from shoal.runtime.channel import Message
from shoal.runtime.mirror.bindings import Binding, Global, Missing, Placeholder
from shoal.runtime.mirror.effects import Effects
from shoal.runtime.mirror.graph import Dropped, Graph, Observer
from shoal.runtime.mirror.nodes import Node, OwnerNode, Scope
from shoal.runtime.mirror.pickling import Decoder, Encoded, Encoder
from shoal.runtime.mirror.reach import Reach
from shoal.runtime.tuning import collector_paused


class _Loading(Observer):
    """Observes the walk after an update. Anything unknown came from this helper's own imports."""

    scope = Scope.OWN

    def __init__(self) -> None:
        self._handles = itertools.count(-1, -1)

    def handle_for(self, parent: Node | None, key: Any, position: int) -> int:
        return next(self._handles)

    def changed(self, node: Node, keys: list[Any], dropped: Dropped) -> None:
        """The client knows."""


class Receiver:
    """Holds a helper's copies, and applies the client's updates to them."""

    def __init__(self, local_objects: Sequence[object], device: torch.device) -> None:
        self.graph = Graph(local_objects)
        self._local_objects, self._device = local_objects, device
        self._encoder = Encoder(device)
        self._loading = _Loading()
        self._held: dict[int, tuple[Node, object]] = {}
        self._just_built: dict[int, tuple[Node, object]] = {}
        self._reach: Reach | None = None

    def release(self, freed: list[int], kept: list[int]) -> bool:
        """Drops what the client has dropped. Returns whether that included a model or an optimizer."""
        self._reach = None
        self._held.update((handle, self._just_built[handle]) for handle in kept if handle in self._just_built)
        self._just_built = {}
        dropped = [self._held.pop(handle) for handle in freed if handle in self._held]
        for _, obj in dropped:
            if type(obj) is Global and not obj.is_imported:
                obj.set(Missing)
        return any(type(node) is OwnerNode for node, _ in dropped)

    @collector_paused()
    def apply(self, message: Message) -> None:
        """Creates and changes objects."""
        with torch_internals.no_torch_function(), torch.inference_mode(False), torch.no_grad():
            objects, patches = self.decode(message)
            for handle, obj, name, scope in objects:
                self._held[handle] = self.graph.add(obj, handle, name, Scope(scope)), obj
            for handle, slots in patches:
                if handle in self._held:  # Only the first replica may have built it.
                    for key, value in slots:
                        self._held[handle][0].apply(key, value)

    def reach(self, roots: list[int]) -> Reach:
        """What a call reaches."""
        if self._reach is None or [node.handle for node in self._reach.roots] != roots:
            self._reach = self.graph.walk([self._entry(handle)[0] for handle in roots], self._loading)
        return self._reach

    def accept(self, effects: Effects, reach: Reach) -> None:
        """Holds what the step built until the client says what it still has."""
        self._reach = reach
        self._just_built.update((node.handle, (node, node.get())) for node in effects.built)

    def decode(self, message: Message) -> Any:
        """Unpickles what the `Sender` encoded."""
        return Decoder(message, self._find, self._device).load()

    def encode(self, value: Any) -> Encoded:
        """Pickles a reply. Data goes by value, while code, modules and variables are named."""
        return self._encoder.encode(value, self._name, value_of=_value_unless_global)

    def _entry(self, handle: int) -> tuple[Node, object]:
        if handle not in self._held:
            raise RuntimeError(
                "The step refers to an object that an earlier step built on the first replica but not on this one. "
                "Create it outside strategy.run, or on every replica."
            )
        return self._held[handle]

    def _find(self, name: Any) -> Any:
        if type(name) is int:
            return self._entry(name)[1]
        if name[0] == "withheld":
            return Placeholder(name[1], "Tensor")
        return self._local_objects[name[1]] if name[0] == "local" else self._find(name[1])[name[2]]

    def _name(self, obj: object) -> object:
        if (position := self.graph.local_ids.get(id(obj))) is not None:
            return "local", position
        node = self.graph.find_id(id(obj))
        if node is None or node.handle not in self._held:
            return None
        is_variable = isinstance(obj, torch.nn.Parameter) and type(obj) is not torch.nn.Parameter
        return node.handle if node.is_code or type(node) is OwnerNode or is_variable else None


def _value_unless_global(binding: Binding) -> tuple[Any] | None:
    """A function that a helper returns reads the client's globals, and must not overwrite them."""
    return None if type(binding) is Global else (binding.get(),)
