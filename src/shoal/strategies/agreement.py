"""What the clients of a job settle before a step, and after one that has failed."""

import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from shoal import torch_internals
from shoal.collectives.tasks import Tasks
from shoal.errors import MismatchError
from shoal.runtime import memory
from shoal.runtime.mirror.graph import Graph
from shoal.runtime.mirror.nodes import Node
from shoal.training.inventory import Inventory, objects
from shoal.training.randomness import Seeds
from shoal.values.per_replica import Counts

_RUN = "strategy.run"


class Agreement:
    """Each client runs the script by itself, so each may have built or changed its model otherwise than the chief."""

    def __init__(self, tasks: Tasks, graph: Graph) -> None:
        self._tasks, self._graph = tasks, graph
        self._edited: set[int] = set()

    def note_edits(self, nodes: Iterable[Node]) -> None:
        """Takes the tensors and storages that the script has made or changed."""
        self._edited.update(node.handle for node in nodes)

    def before_step(self, inventory: Inventory, counts: Counts, seeds: Seeds, is_new: bool) -> tuple[Seeds, bool, bool]:
        """The chief's seeds, whether any call `is_new`, and whether a tensor has had to be set to the chief's."""
        state = _state_in(inventory) if self._edited else []
        edited = [position for position, (_, tensor) in enumerate(state) if self._is_edited(tensor)]
        said = self._tasks.exchange(_RUN, [list(seeds), list(counts), len(inventory.weights), edited, is_new])
        if any(other[1] != said[0][1] for other in said):
            raise MismatchError(
                f"The tasks passed different batches to run, with {sorted({tuple(other[1]) for other in said})} "
                "examples on each replica. Pass every batch of a distributed dataset on every task."
            )
        positions = sorted(set[int]().union(*(other[3] for other in said)))
        is_doubtful = bool(positions) or any(other[2] != said[0][2] for other in said)
        has_changed = is_doubtful and self._follow_chief(state or _state_in(inventory), positions)
        self.forget_edits()
        return tuple(said[0][0]), any(other[4] for other in said), has_changed

    def forget_edits(self) -> None:
        """All tasks have the same values now."""
        self._edited.clear()

    def _is_edited(self, tensor: torch.Tensor) -> bool:
        parts = (tensor, tensor.untyped_storage()) if memory.is_ordinary(tensor) else (tensor,)
        return any((node := self._graph.find_id(id(part))) and node.handle in self._edited for part in parts)

    def _follow_chief(self, state: list[tuple[str, torch.Tensor]], positions: list[int]) -> bool:
        layouts = [
            f"{name.partition('.')[2]} ({t.dtype}, {tuple(t.shape)}, {t.stride()})".lstrip() for name, t in state
        ]
        digests = [memory.digest(state[position][1]) for position in positions if position < len(state)]
        said = self._tasks.exchange(_RUN, [layouts, digests])
        for rank, (theirs, _) in enumerate(said):
            if theirs != said[0][0]:
                raise MismatchError(_explain_difference(said[0][0], theirs, rank))
        all_digests = zip(positions, *(digests for _, digests in said), strict=True)
        differing = [state[position][1] for position, *each in all_digests if len(set(each)) > 1]
        for tensor in differing:
            chiefs = self._tasks.exchange(_RUN, None if self._tasks.rank else tensor.detach())[0]
            if self._tasks.rank:
                tensor.detach().copy_(chiefs)
        return bool(differing)


def _state_in(inventory: Inventory) -> list[tuple[str, torch.Tensor]]:
    """The tensors that have to be alike on every replica, with their names."""
    state = [(node.name, node.get()) for node in (*inventory.weights, *inventory.on_read)]
    for node in inventory.modules:
        state += [(f"{node.name}.{key}", value) for key, value in getattr(node.get(), torch_internals.BUFFERS).items()]
    for optimizer in objects(inventory.optimizers):
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            entry: dict[Any, Any] = dict.get(optimizer.state, weight, {})
            state += [(f".optimizer state {key}", entry[key]) for key in sorted(entry, key=str)]
    return [(name, value) for name, value in state if isinstance(value, torch.Tensor) and memory.is_ordinary(value)]


def _explain_difference(chiefs: list[str], theirs: list[str], rank: int) -> str:
    pairs = enumerate(zip(chiefs, theirs, strict=False))
    position = next((position for position, (left, right) in pairs if left != right), None)
    if position is None:
        what = f"the chief's has {len(chiefs)} weights, buffers and tensors of state, and task {rank}'s {len(theirs)}"
    else:
        what = f"the chief has {chiefs[position]} where task {rank} has {theirs[position]}"
    return (
        f"The tasks' steps refer to different models or optimizers: {what}. "
        "Build them, and load their state, in the same way on every task."
    )


def describe_error(error: BaseException) -> list[str]:
    """An exception as text, since another task's pickle is not to be trusted."""
    kind = type(error)
    is_plain = len(error.args) == 1 and isinstance(error.args[0], str)
    message = error.args[0] if is_plain else str(error)
    return [kind.__module__, kind.__qualname__, message, "".join(traceback.format_exception(error))]


def rebuild_error(description: list[str]) -> BaseException:
    """An exception of the same class if this task has that, which shows the original's traceback."""
    module, name, message, shown = description
    error: BaseException = RuntimeError(f"{name}: {message}")
    with suppress(Exception):
        kind: Any = sys.modules[module]
        for part in name.split("."):
            kind = vars(kind)[part]
        if issubclass(kind, BaseException):
            same = kind.__new__(kind)
            same.args = (message,)
            error = same if message in str(same) or repr(message) in str(same) else error
    error.add_note(f"Raised on another task:\n{shown.rstrip()}")
    return error
