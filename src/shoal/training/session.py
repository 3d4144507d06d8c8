"""The training side of one call to `run`, on one of several replicas."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

from shoal import torch_internals
from shoal.runtime import memory
from shoal.runtime.mirror.graph import Graph
from shoal.runtime.mirror.tensor_nodes import OrdinaryTensorNode
from shoal.training import buffers
from shoal.training.gradients import Gradients
from shoal.training.inventory import Inventory, objects
from shoal.training.metrics import Metrics
from shoal.training.shared_state import SharedState, unshare
from shoal.training.updates import Updates
from shoal.training.weight_store import WeightStore
from shoal.values import scope
from shoal.values.replica import ReplicaContext

_open: "Session | None" = None


def current_session() -> "Session | None":
    """The session that the calling code is part of."""
    return _open if _open is not None and scope.current_replica() is _open.replica else None


class Session:
    """The user's code runs between `open` and `close`, more than once if it makes a `merge_call`."""

    def __init__(self, replica: ReplicaContext, graph: Graph, store: WeightStore) -> None:
        self.replica = replica
        self.inventory: Inventory
        self._graph, self._store = graph, store
        self._metrics: Metrics | None = None

    @cached_property
    def gradients(self) -> Gradients:
        """What `backward()` goes through."""
        return Gradients(self.replica)

    @cached_property
    def updates(self) -> Updates:
        """What `optimizer.step()` goes through."""
        return Updates(self.replica, self._graph, self.gradients, self._store)

    def open(self, inventory: Inventory) -> None:
        """Readies what the step reaches. Every replica calls this."""
        global _open
        self.inventory, _open, SharedState.graph = inventory, self, self._graph
        if self._store.is_central:
            self._store_every_weight()
        if inventory.loose_state:
            unshare(objects(inventory.loose_state), self._graph)
        if inventory.metrics:
            self._metrics = Metrics(objects(inventory.metrics), self.replica)

    def synchronise(self, call: str) -> None:
        """Makes alike again what the step may have left different. Every replica calls this."""
        inventory, group = self.inventory, self.replica.group
        if not (inventory.modules or inventory.weights):
            return
        with torch_internals.no_torch_function():
            modules, states = objects(inventory.modules), self._shared_states()
            mine = buffers.find_written(modules, self._graph), [key for key in states if states[key].was_read]
            if any(notes := group.meet(f"{call} with a model", json.dumps(mine).encode() if any(mine) else b"")):
                all_written, all_read = zip(*map(json.loads, filter(None, notes)), strict=True)
                for position in states.keys() & set().union(*all_read):
                    states[position].make_private(self._graph)
                with torch.no_grad():
                    buffers.synchronise(modules, all_written, self.replica)
            if self._store.is_central:
                self._store_every_weight()
            if not group.is_uniform:  # Different kinds of device round differently.
                self._follow_first_replica()

    def close(self, *, has_failed: bool) -> None:
        """Undoes `open`. It waits for nobody, and may be called again."""
        global _open
        if _open is self:
            _open = SharedState.graph = None
            if "updates" in self.__dict__:
                self.updates.abandon()
            if self._metrics is not None:
                self._metrics.restore()
        if has_failed and hasattr(self, "inventory"):
            self.gradients.abandon(self.inventory)

    def _shared_states(self) -> dict[int, SharedState]:
        states = enumerate(optimizer.state for optimizer in objects(self.inventory.optimizers))
        return {position: state for position, state in states if type(state) is SharedState}

    def _store_every_weight(self) -> None:
        nodes = [node for node in self.inventory.weights if type(node) is OrdinaryTensorNode and node.get() is not None]
        with torch_internals.no_torch_function():
            nodes = [node for node in nodes if node.get().numel()]
            self._store.settle(objects(nodes), [node.name for node in nodes])

    def _follow_first_replica(self) -> None:
        weights = [(node.is_written(), node.get()) for node in self.inventory.weights]
        all_written = self.replica.group.meet("following the first replica", bytes(flag for flag, _ in weights))
        for (_, weight), *written in zip(weights, *all_written, strict=True):
            if any(written) and memory.is_ordinary(weight) and memory.is_dense(weight):
                self.replica.group.broadcast("following the first replica", memory.flat(weight.detach()))


@contextmanager
def no_sync() -> Iterator[None]:
    """A block, in a step or around `strategy.run`, in which `backward()` does not communicate.

    The gradients are reduced by the next `backward()` outside it, in this call to `run` or a later one. That saves
    time when gradients are accumulated, and changes no numbers. Until then `.grad` can only be cleared.
    """
    outer, scope.state.defers_gradients = scope.state.defers_gradients, True
    try:
        yield
    finally:
        scope.state.defers_gradients = outer
