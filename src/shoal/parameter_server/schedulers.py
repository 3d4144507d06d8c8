"""Schedulers that a function steps itself. Each worker has a copy, and all of them have to count every call's steps.

The coordinator adds up the steps that finished calls took. A worker takes those that it has missed before each call,
and the script's own scheduler takes them all whenever nothing is running.
"""

import weakref
from collections import Counter
from typing import Any, final

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from shoal import nest
from shoal.runtime.mirror.nodes import InstanceNode
from shoal.runtime.mirror.reach import Reach


def can_follow(value: object) -> bool:
    """Whether it is a scheduler whose state depends only on how often it has stepped."""
    return isinstance(value, LRScheduler) and not isinstance(value, ReduceLROnPlateau)


def schedulers_in(reach: Reach) -> list[LRScheduler]:
    """Those that a call reaches, other than the parts of another."""
    found = [node.get() for node in reach.visited if type(node) is InstanceNode and can_follow(node.get())]
    parts = [part for scheduler in found for part in _parts(scheduler)]
    return [scheduler for scheduler in dict.fromkeys(found) if scheduler not in parts]


def _parts(scheduler: LRScheduler) -> list[LRScheduler]:
    return [leaf for leaf in nest.leaves(vars(scheduler)) if isinstance(leaf, LRScheduler)]


def _position(scheduler: LRScheduler) -> int:
    return scheduler.last_epoch if hasattr(scheduler, "last_epoch") else _position(_parts(scheduler)[0])


@final
class Tally:
    """On the coordinator."""

    def __init__(self) -> None:
        self.owed = Counter[LRScheduler]()
        self._settlements = 0

    def describe(self, scheduler: LRScheduler) -> tuple[Any, ...]:
        """The scheduler as the script has it now, for `Follower.catch_up`."""
        options = [{**group, "params": None} for group in scheduler.optimizer.param_groups]
        return scheduler, (self._settlements, _position(scheduler)), scheduler.state_dict(), options

    def settle(self) -> None:
        if self.owed:
            owed, self.owed = self.owed, Counter()
            self._settlements += 1
            for scheduler in owed.elements():
                scheduler.step()


@final
class Follower:
    """On a worker."""

    def __init__(self) -> None:
        self._origins = weakref.WeakKeyDictionary[LRScheduler, object]()
        self._before: list[tuple[LRScheduler, int]] = []

    def catch_up(self, described: list[tuple[Any, ...]], owed: list[int]) -> None:
        self._before = []
        for (scheduler, origin, state, options), steps in zip(described, owed, strict=True):
            if self._origins.get(scheduler) != origin:
                scheduler.load_state_dict(state)
                for group, own in zip(scheduler.optimizer.param_groups, options, strict=True):
                    group.update(own, params=group["params"])
            for _ in range(origin[1] + steps - _position(scheduler)):
                scheduler.step()
            self._origins[scheduler] = origin
            self._before.append((scheduler, _position(scheduler)))

    def stepped(self) -> list[LRScheduler]:
        """Those that have stepped since `catch_up`."""
        return [scheduler for scheduler, before in self._before if _position(scheduler) != before]

    def steps_taken(self) -> list[int]:
        """By each scheduler, since `catch_up`."""
        return [_position(scheduler) - before for scheduler, before in self._before]
