"""The weights, modules, optimizers and metrics that a call reaches, in the same order on every replica."""

from typing import Any

import torch

from shoal.runtime.mirror.nodes import Scope
from shoal.runtime.mirror.origins import is_metric
from shoal.runtime.mirror.reach import Reach
from shoal.runtime.mirror.tensor_nodes import OrdinaryTensorNode, ShardedTensorNode, TensorNode
from shoal.torch_internals import is_sharded
from shoal.values.variables import SyncOnReadVariable, Variable

_LARGE_MODEL = 256 << 20


class Inventory:
    """It holds nodes and not their objects, so that it can be kept between calls without keeping a model alive."""

    def __init__(self, reach: Reach) -> None:
        self.signature = reach.signature()
        every_weight = [node for node in reach.tensors() if node.scope is Scope.WEIGHT]
        self.sharded = [node for node in every_weight if type(node) is ShardedTensorNode]
        """FSDP2 reduces their gradients."""
        split = [each for each in objects(every_weight) if is_sharded(each) or each.is_meta]
        self.has_large_sharded_model = sum(each.numel() * each.element_size() for each in split) >= _LARGE_MODEL
        """Or one that is about to be sharded."""
        weights = [node for node in every_weight if type(node) is not ShardedTensorNode]
        self.variables = [node for node in weights if isinstance(node.get(), Variable)]
        self.on_read = [node for node in self.variables if type(node.get()) is SyncOnReadVariable]
        self.weights = [node for node in weights if type(node.get()) is not SyncOnReadVariable]
        self.weight_by_id: dict[int, TensorNode] = {id(node.get()): node for node in self.weights}
        owners = reach.owners()
        self.modules = [node for node in owners if isinstance(node.get(), torch.nn.Module)]
        self.optimizers = [node for node in owners if isinstance(node.get(), torch.optim.Optimizer)]
        self.metrics = [node for node in self.modules if is_metric(node.get())]
        self.loose_state = [
            node
            for node in reach.visited
            if type(node) is OrdinaryTensorNode and node.scope is Scope.MANAGED and node.storage.watch.keeps_its_size
        ]
        """Optimizer state that the step refers to other than through its optimizer."""


def objects(nodes: list[Any]) -> list[Any]:
    """The objects of some of an inventory's nodes."""
    return [target for node in nodes if (target := node.get()) is not None]
