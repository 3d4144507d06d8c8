"""Refuses a function's change to its copy of the script's objects, which would stay on one worker unseen."""

import itertools
from typing import Any, final

import torch
from torch.optim.lr_scheduler import LRScheduler

from shoal import torch_internals
from shoal.parameter_server.schedulers import can_follow
from shoal.parameter_server.store import copies
from shoal.runtime.mirror.code_nodes import BindingNode
from shoal.runtime.mirror.graph import Dropped, Observer
from shoal.runtime.mirror.nodes import Node, Scope
from shoal.runtime.mirror.origins import is_metric


@final
class Watcher(Observer):
    """Observes the walk after a call."""

    is_after_step, scope = True, Scope.OWN

    def __init__(self) -> None:
        self._handles = itertools.count(-(1 << 62), -1)  # Far from those that the receiver gives out.

    def handle_for(self, parent: Node | None, key: Any, position: int) -> int:
        return next(self._handles)

    def changed(self, node: Node, keys: list[Any], dropped: Dropped) -> None:
        if node.is_new or id(node.get()) in copies:
            return
        if node.scope is Scope.MANAGED and node.name.endswith(torch_internals.PARAMETERS):
            raise RuntimeError(
                f"The function replaced `{node.label(keys[0])}`, and only its own worker would see that. "
                "Write to the parameter in place, or replace it on the coordinator."
            )
        if not _is_harmless(node, keys):
            raise RuntimeError(
                f"The function changed `{node.name}`, and only its own worker would see that. Return the value, keep "
                "it in a shoal.Variable, or make the change on the coordinator. State that each worker should keep "
                "for itself belongs in an attribute of a module, and input in a per-worker dataset."
            )


@final
class Options:
    """The options of a call's optimizers, as they were before it."""

    def __init__(self, optimizers: list[Any]) -> None:
        self._before = [(node, [_options_of(group) for group in node.get().param_groups]) for node in optimizers]

    def check_unchanged(self, schedulers: list[LRScheduler]) -> None:
        """Puts back what the function has changed, and raises. What `schedulers` have set reaches every worker."""
        for node, groups in self._before:
            if any(scheduler.optimizer is node.get() for scheduler in schedulers):
                continue
            for group, before in zip(node.get().param_groups, groups, strict=False):
                if changed := [name for name, value in _options_of(group).items() if value != before.get(name, value)]:
                    group.update({name: before[name] for name in changed})
                    raise RuntimeError(
                        f"The function changed {changed[0]!r} in `{node.name}.param_groups`, and only its own worker "
                        "would see that. Step a scheduler, such as LambdaLR, or set it on the coordinator."
                    )


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if isinstance(value, float | int | tuple)}


def _is_harmless(node: Node, keys: list[Any]) -> bool:
    if isinstance(target := node.get(), LRScheduler):  # One that a module holds is not kept in step.
        return can_follow(target) and node.scope is Scope.CAPTURED
    if node.scope is not Scope.CAPTURED:
        return not is_metric(target)
    if type(node) is BindingNode and node.is_import:
        return True
    # Each worker may find its own scale, since gradients are unscaled before they are sent.
    return all(any(isinstance(value, torch.GradScaler) for value, _ in node.opaque.get(key, ())) for key in keys)
