"""One replica's part in a call. The client's replica and the helpers all go through this."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from shoal.collectives.group import Group
from shoal.runtime.mirror.effects import Effects
from shoal.runtime.mirror.graph import Graph
from shoal.runtime.mirror.reach import Reach
from shoal.runtime.tuning import Heap
from shoal.strategies.protocol import Call
from shoal.training.interception import interception
from shoal.training.inventory import Inventory, objects
from shoal.training.randomness import Streams
from shoal.training.session import Session
from shoal.training.weight_store import WeightStore
from shoal.values import scope
from shoal.values.replica import Merge, ReplicaContext

END_OF_STEP, MERGE_CALL = "the end of the step", "merge_call()"


class Participant:
    """A call is `begin`, then `resume` and `pause` around each stretch of the user's code, then `end`.

    A `merge_call` is what makes for more than one stretch. If anything raises, `fail` comes before `end`.
    """

    def __init__(self, strategy: Any, group: Group, graph: Graph, heap: Heap) -> None:
        self.effects: Effects | None = None
        """What the last stretch changed."""
        self.reach: Reach | None = None
        self._group, self._graph, self._heap = group, graph, heap
        self._store = WeightStore(group.host, is_central=strategy._stores_variables_once)
        self._has_other_clients = len(strategy._team.own) < group.size
        self._interception = interception()
        self._streams = Streams(group.rank, group.device)
        self._inventory: Inventory | None = None
        self._session: Session | None = None
        self._serial = 0
        graph.on_full_collection.append(self._forget_inventory)

    def inventory(self, reach: Reach) -> Inventory:
        """What `reach` holds."""
        inventory = self._inventory
        if inventory is None or inventory.signature != reach.signature():
            inventory = self._inventory = Inventory(reach)
        return inventory

    def begin(self, strategy: Any, call: Call, merge: Merge) -> None:
        """Switches the process over to the replica."""
        replica = ReplicaContext(strategy, self._group, call.counts, strategy.loss_reduction, merge)
        self._session = Session(replica, self._graph, self._store)
        self._interception.start()
        self._streams.start(call.seeds)
        self._heap.begin_step()

    def resume(self, call: Call, reach: Reach, copies: Sequence[torch.Tensor]) -> None:
        """Enters replica context. `copies` are this replica's, of the on-read variables."""
        session, inventory = self._open_session(), self.inventory(reach)
        self.reach, self.effects, self._serial = reach, None, call.serial
        if inventory.has_large_sharded_model:
            self._heap.spare_memory()
        if call.starts_together:
            self._group.meet("the start of the step")
        for variable, copy in zip(objects(inventory.on_read), copies, strict=True) if copies else ():
            variable.detach().copy_(copy)
        session.open(inventory)
        scope.set_replica(session.replica)

    def on_read_copies(self) -> list[torch.Tensor]:
        """This replica's copies of the on-read variables, as they are now."""
        return [node.get().detach().clone() for node in self._open_session().inventory.on_read]

    def pause(self, call: str) -> None:
        """Leaves replica context together with the others."""
        session = self._open_session()
        scope.set_replica(None)
        session.synchronise(call)
        session.close(has_failed=False)
        for node in session.inventory.on_read:
            node.accept_writes()
        effects = self._find_effects()
        effects.compare(
            lambda note: self._group.world.meet(call, note), self.reach if self._has_other_clients else None
        )

    def leave(self) -> None:
        """Leaves replica context alone, after a failure."""
        scope.set_replica(None)
        if self._session is not None:
            self._session.close(has_failed=True)

    def fail(self) -> None:
        """Stops the step on every replica, and waits until it has stopped."""
        self.leave()
        self._group.fail()
        if self.reach is not None and self.effects is None and not self._graph.is_broken:
            with suppress(Exception):  # The step's own error matters more, and a broken graph is replaced.
                self._find_effects()

    def end(self) -> None:
        """Switches the process back."""
        scope.set_replica(None)
        self._session = self.reach = self.effects = None
        self._heap.end_step()
        self._streams.stop()
        self._interception.stop()

    def _forget_inventory(self) -> None:
        self._inventory = None

    def _open_session(self) -> Session:
        if self._session is None:
            raise RuntimeError("The step that this context came from has ended.")
        return self._session

    def _find_effects(self) -> Effects:
        effects = Effects(self._graph, self._serial, is_uniform=self._group.is_uniform)
        self.reach = self._graph.walk(self.reach.roots if self.reach else [], effects)
        self.effects = effects
        return effects
