"""The messages between a client and its helpers."""

import marshal
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from shoal.cluster.grid import Grid
from shoal.collectives.tasks import Tasks, Team
from shoal.collectives.wiring import Wiring
from shoal.runtime.generators import NUMPY, PYTHON
from shoal.strategies.base import Strategy
from shoal.training.randomness import Seeds
from shoal.values.enums import ReduceOp
from shoal.values.per_replica import Counts


class Order(IntEnum):
    """From the client."""

    RELEASE = 0
    """Objects that the client has dropped, and the paths that imports need."""
    UPDATE = 1
    """Objects that it has made or changed."""
    CALL = 2
    """Run a step, or go on with one after a `merge_call`."""
    ABORT = 3
    """The function of a `merge_call` has failed."""
    RESET = 4
    """Forget every object."""
    SETTINGS = 5
    """What surrounds the client's calls has changed."""


class Report(IntEnum):
    """From a helper."""

    OUTPUT = 0
    FAILING = 1
    """It has failed, and is waiting for the other replicas to stop."""
    DONE = 2
    FAILED = 3


class Setup(NamedTuple):
    """The first message that a helper gets."""

    strategy_class: Any
    loss_reduction: ReduceOp
    wiring: Wiring
    ranks: range
    """The places in the wiring of the client and its helpers."""
    threads: int
    """The most that a replica may use."""
    is_crowded: bool
    """Replicas outnumber cores."""
    grid: Grid

    def team(self, tasks: Tasks) -> Team:
        """On a mesh, the processes along `model` are one replica."""
        each = self.grid.model
        return Team(self.grid.size // each, range(self.ranks.start // each, self.ranks.stop // each), tasks)

    def initialise(self, strategy: Any, rank: int, tasks: Tasks) -> None:
        """Makes a bare strategy that of the process at this place in the wiring."""
        Strategy.__init__(strategy, self.wiring.devices, self.loss_reduction, rank, self.team(tasks))
        strategy._grid = self.grid

    @property
    def kinds(self) -> set[str]:
        """The kinds of device that the client's replicas are on."""
        return {self.wiring.devices[rank].type for rank in self.ranks}


class Call(NamedTuple):
    """What is alike for every replica in one call. It holds builtin values only, which are quick to send."""

    serial: int
    roots: list[int]
    counts: Counts
    seeds: Seeds
    defers_gradients: bool
    starts_together: bool
    """New objects came with it, and no replica may start unless all could load them."""

    def pack(self) -> bytes:
        """What goes before the pickle of one replica's arguments."""
        packed = marshal.dumps(tuple(self))
        return len(packed).to_bytes(4) + packed

    @staticmethod
    def unpack(body: bytes) -> tuple["Call", bytes]:
        """The call, and the rest of the message."""
        end = 4 + int.from_bytes(body[:4])
        return Call(*marshal.loads(body[4:end])), body[end:]


class Failure(NamedTuple):
    """How a step ended on a helper, when it failed on any replica."""

    error: BaseException | None
    """None if it was only stopped because of another replica."""
    changed: list[int]
    has_lost_track: bool
    """It could not load what it was sent, so the client must send everything again."""


def local_objects(strategy: Any, device: torch.device) -> list[object]:
    """What stands for the helper's own counterpart when a step refers to it."""
    return [strategy, device, torch.default_generator, PYTHON, NUMPY]
