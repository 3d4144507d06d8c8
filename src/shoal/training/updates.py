"""What happens around `optimizer.step()` in a step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from shoal import torch_internals
from shoal.runtime.interrupts import shield
from shoal.runtime.mirror.graph import Graph
from shoal.runtime.mirror.tensor_nodes import TensorNode
from shoal.training import embeddings
from shoal.training.gradients import Gradients
from shoal.training.inventory import Inventory
from shoal.training.shared_state import SharedState
from shoal.training.split_update import SplitUpdate, can_take_over
from shoal.training.weight_store import WeightStore
from shoal.values.replica import ReplicaContext

HookResult = tuple[tuple[Any, ...], dict[str, Any]] | None

_OWN_HOOKS = 2


class _Running(NamedTuple):
    optimizer: Optimizer
    trusted: list[TensorNode]
    """Weights that are sure to be alike on every replica afterwards, and so need not be compared."""
    hidden_groups: list[dict[str, Any]] | None


class Updates:
    """The optimizer steps of one call on one replica."""

    def __init__(
        self, replica: ReplicaContext, graph: Graph, gradients: Gradients, store: WeightStore
    ) -> None:
        self._replica, self._graph, self._gradients, self._store = replica, graph, gradients, store
        self._running: list[_Running] = []

    def before_step(
        self, inventory: Inventory, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any
    ) -> HookResult:
        """Checks the gradients, and makes the update itself if it can split it."""
        known = inventory.weight_by_id
        weights = [
            weight for group in optimizer.param_groups for weight in group["params"] if id(weight) in known
        ]
        if not weights or any(running.optimizer is optimizer for running in self._running):
            # It is the step's own optimizer, or this is a subclass's call of super().step().
            self._running.append(_Running(optimizer, [], None))
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        takes_over = self._replica.device.type == "cpu" and can_take_over(optimizer, _OWN_HOOKS)
        if callable(closure) and takes_over:
            with torch.enable_grad():
                loss = self._global_loss(closure())
            closure = lambda: loss  # noqa: E731
        elif callable(closure):
            closure = self._checked_closure(closure, inventory, weights)
        is_stock = type(optimizer).__module__.startswith("torch.optim.") and self._replica.group.is_uniform
        with torch_internals.no_torch_function():
            nodes = [known[id(weight)] for weight in weights] if is_stock else []
            trusted = [node for node in nodes if not node.is_written()]
            if takes_over:
                self._take_over(inventory, optimizer, weights, trusted)
            else:
                if not callable(closure):
                    self._gradients.verify(inventory, weights)
                self._running.append(_Running(optimizer, trusted, None))
        if not callable(closure):
            return None
        return (
            ((args[0], closure, *args[2:]), kwargs)
            if len(args) > 1
            else (args, {**kwargs, "closure": closure})
        )

    def after_step(self) -> None:
        """Ends what the matching `before_step` began."""
        running = self._running.pop()
        if running.hidden_groups is not None:
            running.optimizer.param_groups = running.hidden_groups
        with torch_internals.no_torch_function():
            for node in running.trusted:
                node.accept_writes()

    def abandon(self) -> None:
        """Undoes the hiding of groups by a step that was interrupted."""
        while self._running:
            running = self._running.pop()
            if running.hidden_groups is not None:
                running.optimizer.param_groups = running.hidden_groups

    def _take_over(
        self,
        inventory: Inventory,
        optimizer: Optimizer,
        weights: list[torch.Tensor],
        trusted: list[TensorNode],
    ) -> None:
        group, state = self._replica.group, optimizer.state
        with shield, torch.no_grad(), embeddings.only_reading(weights):
            was_read = type(state) is SharedState and state.was_read
            was_read = any(self._gradients.verify(inventory, weights, b"r" * was_read))
            if type(state) is SharedState:
                if was_read:
                    state.make_private()
                state.was_read = False
            may_split = group.shares_memory and group.is_on_cpus and not was_read
            SplitUpdate(optimizer, group, self._graph, self._store).run(
                inventory.weight_by_id if may_split else {}
            )
            # The stock step follows, and must find nothing left to do.
            self._running.append(_Running(optimizer, trusted, optimizer.param_groups))
            optimizer.param_groups = []

    def _checked_closure(
        self, closure: Callable[[], Any], inventory: Inventory, weights: list[torch.Tensor]
    ) -> Callable[[], Any]:
        def evaluate() -> Any:
            loss = self._global_loss(closure())
            self._gradients.verify(inventory, weights)
            return loss

        return evaluate

    def _global_loss(self, loss: Any) -> Any:
        """An optimizer that branches on the loss must take the same branch everywhere."""
        if isinstance(loss, torch.Tensor):
            return self._replica.all_reduce(self._replica.loss_reduction, loss.detach())
        return (
            self._replica.all_reduce(self._replica.loss_reduction, loss).item()
            if isinstance(loss, float)
            else loss
        )
