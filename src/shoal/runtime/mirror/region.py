"""All that a module or an optimizer holds, laid out so that it can be compared with its snapshots in bulk.

A model has thousands of nodes, most of them empty dicts of hooks. The loops over them here run inside `map`,
`chain` and `any`, which is what keeps the check to a fraction of a millisecond.
"""

from collections.abc import Iterable
from itertools import chain, compress, count, repeat
from operator import attrgetter, call, is_not, ne, not_, or_
from typing import Any

import torch

from shoal.runtime.mirror.nodes import ContainerNode, InstanceNode, Node, OwnerNode, Scope
from shoal.runtime.mirror.tensor_nodes import OrdinaryTensorNode, TensorNode, describe_all
from shoal.runtime.mirror.value_nodes import ValueNode
from shoal.runtime.mirror.writes import is_as_stamped, stamp
from shoal.torch_internals import is_unwritten

_serials = count()
_gradient = attrgetter("grad")
_flatten = chain.from_iterable
_revision, _live, _seen_class = attrgetter("revision"), attrgetter("live"), attrgetter("seen_class")
_description, _writes, _seen_writes = (attrgetter("description"), attrgetter("watch.writes"), attrgetter("seen_writes"))


class Region:
    """It stays valid until the `revision` of one of its members passes its own."""

    def __init__(self, members: list[Node], exits: list[Node], revision: int) -> None:
        self.members = dict(zip(members, range(len(members)), strict=True))
        """Each member, with its position. Parents come before their children."""
        self.exits = exits
        """The functions and classes that members refer to."""
        self.tensors = [node for node in members if isinstance(node, TensorNode)]
        self.owners = [node for node in members if type(node) is OwnerNode]
        self.opaque = [node for node in members if node.opaque]
        self.serial = next(_serials)
        self._revision = revision

        containers = [node for node in members if isinstance(node, ContainerNode)]
        self._empty_nodes = [node for node in containers if not node.seen]
        self._empty = list(map(_live, self._empty_nodes))
        self._filled_nodes = [node for node in containers if node.seen]
        self._filled = list(map(_live, self._filled_nodes))
        self._lengths = [len(node.seen) for node in self._filled_nodes]
        views = [(node, *view) for node in self._filled_nodes for view in node.views()]
        self._view_nodes, self._live_views, self._seen_views = zip(*views, strict=True)

        # A tensor's class is part of its description.
        self._instances = [
            node for node in containers if isinstance(node, InstanceNode) and not isinstance(node, TensorNode)
        ]
        self._instance_getters = [node.get for node in self._instances]
        self._unusual = [node for node in self.tensors if type(node) is not OrdinaryTensorNode]
        ordinary = [node for node in self.tensors if type(node) is OrdinaryTensorNode]
        self._weights = _Tensors([node for node in ordinary if node.scope is Scope.WEIGHT], are_weights=True)
        # An optimizer has several tensors for each weight, whose values and memory are all that matters.
        is_optimizer = isinstance(members[0].get(), torch.optim.Optimizer)
        state = [node for node in ordinary if is_optimizer and node.scope is Scope.MANAGED]
        for node in state:
            node.storage.watch.keeps_its_size = True
        others = [
            node
            for node in ordinary
            if node.scope is not Scope.WEIGHT and not (is_optimizer and node.scope is Scope.MANAGED)
        ]
        self._others = [_Tensors(state, are_described=False), _Tensors(others)]
        self._values = [node for node in members if type(node) is ValueNode]

    def is_valid(self, revision: int) -> bool:
        """Whether the members are still the same, and of the same sizes."""
        if revision != self._revision:
            if max(map(_revision, self.members)) > self._revision:
                return False
            self._revision = revision
        return True

    def stale_nodes(self, earlier: list["Region"], *, after_step: bool) -> list[Node]:
        """The members that differ from their snapshots, parents first.

        What every step changes, and other code keeps alike, is taken into the snapshots on the way. Weights that
        an `earlier` region of the walk has too, as a model and its optimizer do, are current already.
        """
        stale = self._stale_containers() + [node for node in (*self._unusual, *self._values) if node.is_stale()]
        if not any(self._weights.handles <= other._weights.handles for other in earlier):
            stale += self._weights.stale_nodes(after_step)
        for tensors in self._others:
            stale += tensors.stale_nodes(after_step)
        return sorted(set(stale), key=self.members.__getitem__) if stale else stale

    def _stale_containers(self) -> list[Node]:
        stale: list[Node] = list(compress(self._empty_nodes, self._empty)) if any(self._empty) else []
        if list(map(len, self._filled)) != self._lengths:
            stale += compress(self._filled_nodes, map(ne, map(len, self._filled), self._lengths))
        if stale or any(map(is_not, _flatten(self._live_views), _flatten(self._seen_views))):
            differences: Iterable[Any] = map(map, repeat(is_not), self._live_views, self._seen_views)
            stale += compress(self._view_nodes, map(any, differences))
        instances, targets = self._instances, list(map(call, self._instance_getters))
        stale += compress(instances, map(is_not, map(type, targets), map(_seen_class, instances)))
        stale += compress(instances, map(is_not, map(vars, targets), map(_live, instances)))
        return stale


class _Tensors:
    """Ordinary tensors, of one role."""

    def __init__(
        self, nodes: list[OrdinaryTensorNode], *, are_weights: bool = False, are_described: bool = True
    ) -> None:
        self.handles = frozenset(node.handle for node in nodes)
        self._nodes, self._are_weights, self._are_described = nodes, are_weights, are_described
        self._getters = [node.get for node in nodes]
        self._storages = [node.storage for node in nodes]
        self._storage_getters = [storage.get for storage in self._storages]

    def stale_nodes(self, after_step: bool) -> list[Node]:
        nodes, storages = self._nodes, self._storages
        if not nodes:
            return []
        tensors: list[torch.Tensor] = list(map(call, self._getters))
        memories = list(map(torch.Tensor.untyped_storage, tensors))
        have_moved = list(map(is_not, memories, map(call, self._storage_getters)))
        stale: list[Node] = list(compress(nodes, have_moved))
        if self._are_described:
            stale += compress(nodes, map(ne, describe_all(tensors), map(_description, nodes)))
        written = map(not_, map(or_, map(is_unwritten, tensors), have_moved))
        for storage, tensor, memory in compress(zip(storages, tensors, memories, strict=True), written):
            if not storage.is_shared:
                storage.watch.poll_written(tensor, memory)
        for storage in compress(storages, map(ne, map(_writes, storages), map(_seen_writes, storages))):
            if after_step and storage.scope is Scope.MANAGED:
                storage.seen_writes = storage.watch.writes
            else:
                stale.append(storage)
        for node, gradient in zip(nodes, map(_gradient, tensors), strict=True) if self._are_weights else ():
            if not is_as_stamped(gradient, node.gradient_stamp):
                if after_step:
                    node.gradient_stamp = stamp(gradient)
                else:
                    stale.append(node)
        return stale
