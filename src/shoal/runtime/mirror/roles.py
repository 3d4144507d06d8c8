"""The name and the scope that an object gets from the place where it is found."""

from typing import Any

import torch

from shoal import torch_internals
from shoal.runtime.mirror import kinds, origins
from shoal.runtime.mirror.bindings import Binding, Cell
from shoal.runtime.mirror.code_nodes import CodeModuleNode, FunctionNode
from shoal.runtime.mirror.nodes import Node, OwnerNode, Scope
from shoal.runtime.mirror.value_nodes import CacheNode

_THROUGH_OPTIMIZER = ".param_groups["


def name_of(value: Any, parent: Node | None, key: Any) -> str:
    """How errors refer to the object. With no parent, `key` is the name of an argument."""
    if isinstance(value, Binding) and not (type(parent) is FunctionNode and parent.is_installed):
        return value.name
    if isinstance(value, type) or kinds.kind_of(value) is CodeModuleNode:
        return str(value.__name__)
    return str(key) if parent is None else parent.label(key)


def prefer_name(node: Node, parent: Node, key: Any) -> None:
    """A weight that was first met in an optimizer takes its name from its module."""
    if (
        _THROUGH_OPTIMIZER in node.name
        and parent.scope is Scope.MANAGED
        and parent.name.endswith(torch_internals.PARAMETERS)
    ):
        for renamed in (node, *node.children()):
            renamed.name = parent.label(key)


def is_trainable(value: object) -> bool:
    """Whether `value` is a tensor that collects a gradient."""
    return isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf


def scope_of(value: Any, parent: Node | None, key: Any, *, is_built: bool) -> Scope:
    """The scope of an object that is met for the first time."""
    if isinstance(value, torch.nn.Parameter) or (not is_built and is_trainable(value)):
        return Scope.WEIGHT
    if isinstance(value, torch.optim.Optimizer) or origins.is_metric(value):
        return Scope.MANAGED
    if isinstance(value, torch.nn.Module) or kinds.kind_of(value) is CacheNode:
        return Scope.OWN
    if isinstance(value, type):
        return Scope.OWN if origins.is_installed(value.__module__) else Scope.CAPTURED
    if type(parent) is FunctionNode and type(value) is Cell:
        is_private = parent.is_installed or (parent.is_built and parent.scope is Scope.OWN)
        return Scope.OWN if is_private else Scope.CAPTURED
    if parent is None or isinstance(value, Binding):
        return Scope.CAPTURED
    if type(parent) is OwnerNode and key in (torch_internals.PARAMETERS, torch_internals.BUFFERS):
        return Scope.MANAGED
    if parent.scope is Scope.OWN and parent.name.endswith("_hooks") and not is_built:
        return Scope.CAPTURED  # What a script's hook records, the script is going to read.
    return parent.scope


def capture(nodes: list[Node]) -> None:
    """Data that the step refers to directly counts as captured, even if a module holds it too."""
    for node in nodes:
        if node.scope is Scope.OWN and not (node.is_code or node.is_built or type(node) is OwnerNode):
            node.scope = Scope.CAPTURED
