"""What a step changed on one replica, and whether it changed the same on the others."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import xxhash

from shoal import torch_internals
from shoal.errors import MismatchError
from shoal.runtime import memory
from shoal.runtime.mirror import pickling
from shoal.runtime.mirror.code_nodes import BindingNode
from shoal.runtime.mirror.graph import Dropped, Graph, Observer
from shoal.runtime.mirror.nodes import Node, Scope
from shoal.runtime.mirror.reach import Reach
from shoal.runtime.mirror.tensor_nodes import GRADIENT, StorageNode

Exchange = Callable[[bytes], list[bytes]]

_CAPTURED = (
    "The step changed `{}` differently on each replica, and the script would see only the first replica's change. "
    "Return the value from the step and combine it with strategy.reduce or strategy.gather, or accumulate it in a "
    "shoal.Variable(..., synchronization='on_read', aggregation='sum'). "
    "State that each replica should keep for itself belongs in an attribute of a module."
)


class Effects(Observer):
    """Observes the walk after a step."""

    is_after_step = True

    def __init__(self, graph: Graph, serial: int, *, is_uniform: bool) -> None:
        """`is_uniform` says that every replica has the same kind of device."""
        self._graph, self._serial, self._is_uniform = graph, serial, is_uniform
        self.nodes: list[Node] = []
        """Those that the step changed or built."""
        self.built: list[Node] = []
        self._identify: Callable[[Node], Any]

    def handle_for(self, parent: Node | None, key: Any, position: int) -> int:
        """Replicas that build an object in the same place give it the same handle, without a word between them."""
        known_key = self._graph.find_id(id(key))
        place = self._serial, parent and parent.handle, known_key.handle if known_key else key, position
        return -(xxhash.xxh3_64_intdigest(repr(place).encode()) | 1 << 63)

    def prepare(self, node: Node, keys: list[Any], forgiving: bool) -> list[Any]:
        if type(node) is BindingNode and node.is_import:
            node.forget()  # The next call sends the module, as if the script had imported it.
            return []
        return keys

    def changed(self, node: Node, keys: list[Any], dropped: Dropped) -> None:
        if node.is_new:
            self.built.append(node)
        if node.is_new or len(keys) > 1 or keys[0] is not GRADIENT:
            self.nodes.append(node)

    def compare(self, exchange: Exchange, by_name_in: Reach | None) -> None:
        """Raises `MismatchError` for a change that had to be alike and was not. Every replica calls this.

        Each client gives out its own handles. So with several, objects go by their names in what the step reaches.
        """
        self._identify = attrgetter("handle" if by_name_in is None else "name")
        built = set(self.built)
        changed = self._by_identity(node for node in self.nodes if _is_compared(node, built))
        mine = sorted((identity, self._digest_all(nodes)) for identity, nodes in changed.items())
        notes = exchange(json.dumps(mine).encode() if mine else b"")
        if notes.count(notes[0]) == len(notes):
            return
        # A replica that left an object alone may still agree with one that wrote the same value again.
        tables = [dict(json.loads(note)) if note else {} for note in notes]
        identities = sorted(set().union(*tables), reverse=True)
        doubtful = [identity for identity in identities if len({table.get(identity) for table in tables}) > 1]
        known = self._by_identity(by_name_in or filter(None, map(self._graph.by_handle.get, doubtful)))
        suspects = [known.get(identity, []) for identity in doubtful]
        answers = [[any(node.scope is Scope.OWN for node in nodes), self._digest_all(nodes)] for nodes in suspects]
        all_answers = zip(*map(json.loads, exchange(json.dumps(answers).encode())), strict=True)
        culprits = []
        for nodes, given in zip(suspects, all_answers, strict=True):
            if given.count(given[0]) == len(given):
                continue
            if not any(is_own for is_own, _ in given):
                culprits.append(nodes[0] if nodes else None)
                continue
            for node in nodes:
                if type(node) is StorageNode:
                    node.has_diverged = True
        if culprits:
            raise MismatchError(_explain(next(filter(None, culprits), None)))

    def _by_identity(self, nodes: Iterable[Node]) -> dict[Any, list[Node]]:
        grouped: dict[Any, list[Node]] = {}
        for node in nodes:
            grouped.setdefault(self._identify(node), []).append(node)
        return grouped

    def _digest_all(self, nodes: list[Node]) -> int:
        return sum(map(self._digest, nodes))

    def _digest(self, node: Node) -> int:
        with torch_internals.no_torch_function():
            if type(node) is StorageNode:
                if node.scope is Scope.OWN and node.get().device.type != "cpu":
                    return id(node)  # Presumed to differ, rather than waiting for the device.
                data = memory.whole_storage(node.get())
                return memory.digests_on_device([data])[0] or 0 if self._is_uniform else memory.digest(data)
            slots = [(key, node.read(key)) for key in node.keys() if key is not GRADIENT]  # noqa: SIM118
            with suppress(Exception):  # What cannot be pickled cannot be compared, and the next call refuses it.
                return pickling.digest(slots, self._name)
            return 0

    def _name(self, obj: object) -> object:
        if id(obj) in self._graph.local_ids:
            return "local"
        node = self._graph.find_id(id(obj))
        return None if node is None else self._identify(node)


def _is_compared(node: Node, built: set[Node]) -> bool:
    if type(node) is StorageNode:
        return (node.scope is not Scope.MANAGED or node in built) and not node.is_shared
    return node.scope is not Scope.OWN


def _explain(node: Node | None) -> str:
    if node is None:
        return _CAPTURED.format("an object")
    if node.scope is Scope.MANAGED:
        return (
            f"The step changed `{node.name}` differently on each replica, and it has to be alike on all of them. "
            "Create optimizers and metrics outside strategy.run, and base a change to one on a value from "
            "get_replica_context().all_reduce."
        )
    return explain_drift(node.name) if node.scope is Scope.WEIGHT else _CAPTURED.format(node.name)


def explain_drift(name: str) -> str:
    """The message for a weight that a step wrote differently on each replica."""
    return (
        f"The step left the weight `{name}` different on each replica, so its copies would drift apart. Update "
        "weights from the .grad that backward() leaves, or from values combined with "
        "get_replica_context().all_reduce, and create or initialise them outside strategy.run."
    )
