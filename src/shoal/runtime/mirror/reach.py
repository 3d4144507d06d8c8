"""What one call can reach."""

from collections.abc import Iterator
from operator import attrgetter

from shoal.runtime.mirror.nodes import Node, OwnerNode
from shoal.runtime.mirror.region import Region
from shoal.runtime.mirror.tensor_nodes import OrdinaryTensorNode, ShardedTensorNode, TensorNode, UnusualTensorNode

_handle, _serial = attrgetter("handle"), attrgetter("serial")
_TENSOR_NODES = (OrdinaryTensorNode, ShardedTensorNode, UnusualTensorNode)


class Reach:
    """The result of a walk. Its lists are in the same order on every replica."""

    def __init__(self, roots: list[Node], visited: dict[Node, None], regions: list[Region]) -> None:
        self.roots, self.visited, self.regions = roots, visited, regions

    def __contains__(self, node: object) -> bool:
        return node in self.visited or any(node in region.members for region in self.regions)

    def __iter__(self) -> Iterator[Node]:
        return iter(set(self.visited).union(*(region.members for region in self.regions)))

    def signature(self) -> tuple[object, ...]:
        """Equal for two walks that reached the same tensors, modules and optimizers."""
        loose = [(node.handle, node.scope) for node in self.visited if type(node) in _TENSOR_NODES]
        return (*map(_serial, self.regions), *loose)

    def tensors(self) -> list[TensorNode]:
        """The node of every tensor."""
        found = {node for node in self.visited if isinstance(node, TensorNode)}
        return sorted(found.union(*(region.tensors for region in self.regions)), key=_handle)

    def owners(self) -> list[OwnerNode]:
        """The node of every module and optimizer that the client made."""
        found = set[OwnerNode]().union(*(region.owners for region in self.regions))
        return [node for node in sorted(found, key=_handle) if not node.is_built]
