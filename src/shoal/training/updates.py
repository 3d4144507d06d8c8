"""What happens around `optimizer.step()` in a step."""

import marshal
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from shoal import torch_internals
from shoal.errors import MismatchError
from shoal.runtime.drafts import can_see_writes
from shoal.runtime.interrupts import shield
from shoal.runtime.mirror.graph import Graph
from shoal.runtime.mirror.tensor_nodes import TensorNode
from shoal.training import embeddings, sharded_update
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

    def show_groups(self) -> None:
        if self.hidden_groups is not None:
            self.optimizer.param_groups = self.hidden_groups


class Updates:
    """The optimizer steps of one call on one replica."""

    def __init__(self, replica: ReplicaContext, graph: Graph, gradients: Gradients, store: WeightStore) -> None:
        self._replica, self._graph, self._gradients, self._store = replica, graph, gradients, store
        self._running: list[_Running] = []

    def before_step(self, inventory: Inventory, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any) -> HookResult:
        """Checks the gradients, and makes the update itself if it can split it."""
        known = inventory.weight_by_id
        every_weight = [weight for group in optimizer.param_groups for weight in group["params"]]
        weights = [weight for weight in every_weight if id(weight) in known]
        has_sharded = bool(inventory.sharded) and any(map(torch_internals.is_sharded, every_weight))
        if inventory.sharded:
            sharded_update.check_can_step(optimizer, every_weight)
        if not (weights or has_sharded) or any(running.optimizer is optimizer for running in self._running):
            # It is the step's own optimizer, or this is a subclass's call of super().step().
            self._running.append(_Running(optimizer, [], None))
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        takes_over = (self._replica.group.is_on_cpus or has_sharded) and can_take_over(optimizer, _OWN_HOOKS)
        if callable(closure) and takes_over:
            with torch.enable_grad():
                loss = self._global_loss(closure())
            closure = lambda: loss  # noqa: E731
        elif callable(closure):
            closure = self._checked_closure(closure, inventory, weights)
        with shield, torch_internals.no_torch_function():
            was_read = self._agree(inventory, optimizer, weights, has_gradients=takes_over or not callable(closure))
            is_stock = type(optimizer).__module__.startswith("torch.optim.") and self._replica.group.is_uniform
            if (is_stock or takes_over) and type(optimizer.state) is not SharedState:
                optimizer.state = SharedState(optimizer.state)
            nodes = [known[id(weight)] for weight in weights] if is_stock and not was_read else []
            trusted, groups = [node for node in nodes if not node.is_written()], optimizer.param_groups
            if takes_over:
                if has_sharded:
                    self._take_over((pieces := sharded_update.OnPieces(optimizer)).stand_in, [], {})
                    pieces.take_new_state()
                else:
                    self._take_over(optimizer, weights, {} if was_read else known)
                optimizer.param_groups = []  # The stock step follows, and must find nothing left to do.
            self._running.append(_Running(optimizer, trusted, groups if takes_over else None))
        if not callable(closure):
            return None
        if len(args) > 1:
            return (args[0], closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure}

    def after_step(self) -> None:
        """Ends what the matching `before_step` began."""
        running = self._running.pop()
        running.show_groups()
        if type(running.optimizer.state) is SharedState:
            running.optimizer.state.was_read = False
        with torch_internals.no_torch_function():
            for node in running.trusted:
                node.accept_writes()

    def abandon(self) -> None:
        """Undoes the hiding of groups by a step that was interrupted."""
        while self._running:
            self._running.pop().show_groups()

    def _agree(
        self, inventory: Inventory, optimizer: Optimizer, weights: list[torch.Tensor], *, has_gradients: bool
    ) -> bool:
        """Checks that every replica is about to make the same update. Returns whether any has used the state."""
        state = optimizer.state
        was_read = bool(inventory.loose_state) or (type(state) is SharedState and state.was_read)
        note = bytes([was_read]) + _describe_options(optimizer)
        notes = self._gradients.verify(inventory, weights if has_gradients else [], note)
        if len({note[1:] for note in notes}) > 1:
            raise MismatchError(
                "optimizer.step() found a different learning rate, or another option, on each replica. Base it on a "
                "value from get_replica_context().all_reduce, or set it outside strategy.run."
            )
        was_read = any(note[0] for note in notes)
        if was_read and type(state) is SharedState:
            state.make_private(self._graph)
        return was_read

    def _take_over(
        self, optimizer: Optimizer, weights: list[torch.Tensor], splittable: Mapping[int, TensorNode]
    ) -> None:
        group = self._replica.group.host
        with torch.no_grad(), embeddings.only_reading(weights):
            update = SplitUpdate(optimizer, group, self._graph, self._store)
            update.run(splittable if group.shares_memory and group.is_on_cpus and can_see_writes() else {})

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
        return self._replica.all_reduce(self._replica.loss_reduction, loss).item() if isinstance(loss, float) else loss


def _describe_options(optimizer: Optimizer) -> bytes:
    """The numbers in the optimizer's groups."""
    options = [value for group in optimizer.param_groups for value in (*group.values(), *group.get("betas", ()))]
    numbers = [float(value) for value in options if isinstance(value, float)]
    return marshal.dumps(numbers + [value.tolist() for value in options if type(value) is torch.Tensor], 2)
