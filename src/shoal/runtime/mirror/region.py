"""All that a module or an optimizer holds, laid out so that it can be compared with its snapshots in bulk.

A model has thousands of nodes, most of them empty dicts of hooks. The loops over them here run inside `map`,
`chain` and `any`, which is what keeps the check to a fraction of a millisecond.
"""

from collections.abc import Iterable
from itertools import chain, compress, count, repeat
from operator import attrgetter, call, is_not, ne
from typing import Any

from shoal.runtime.mirror.nodes import ContainerNode, InstanceNode, Node, OwnerNode, Scope
from shoal.runtime.mirror.tensor_nodes import StorageNode, TensorNode

_serials = count()
_flatten = chain.from_iterable
_revision, _live, _seen_class = attrgetter("revision"), attrgetter("live"), attrgetter("seen_class")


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

        self._instances = [node for node in containers if isinstance(node, InstanceNode)]
        self._instance_getters = [node.get for node in self._instances]
        self._storages = [node for node in members if type(node) is StorageNode]

    def is_valid(self, revision: int) -> bool:
        """Whether the members are still the same, and of the same sizes."""
        if revision != self._revision:
            if max(map(_revision, self.members)) > self._revision:
                return False
            self._revision = revision
        return True

    def stale_nodes(self, *, after_step: bool) -> list[Node]:
        """The members that differ from their snapshots, parents first.

        What every step changes, and other code keeps alike, is taken into the snapshots on the way.
        """
        stale: set[Node] = set()
        if any(self._empty):
            stale.update(compress(self._empty_nodes, self._empty))
        resized = list(map(len, self._filled)) != self._lengths
        if resized:
            stale.update(compress(self._filled_nodes, map(ne, map(len, self._filled), self._lengths)))
        if resized or any(map(is_not, _flatten(self._live_views), _flatten(self._seen_views))):
            differences: Iterable[Any] = map(map, repeat(is_not), self._live_views, self._seen_views)
            stale.update(compress(self._view_nodes, map(any, differences)))

        instances = self._instances
        targets = list(map(call, self._instance_getters))
        stale.update(compress(instances, map(is_not, map(type, targets), map(_seen_class, instances))))
        stale.update(compress(instances, map(is_not, map(vars, targets), map(_live, instances))))

        stale.update([node for node in self.tensors if node.is_tensor_stale(node.get(), after_step)])
        for storage in [node for node in self._storages if node.watch.writes != node.seen_writes]:
            if after_step and storage.scope is Scope.MANAGED:
                storage.seen_writes = storage.watch.writes
            else:
                stale.add(storage)
        return sorted(stale, key=self.members.__getitem__)
