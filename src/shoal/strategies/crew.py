"""A client's connection to its helpers."""

import pickle
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from shoal.collectives.group import Group
from shoal.collectives.tasks import Tasks
from shoal.errors import UnavailableError
from shoal.runtime import output
from shoal.runtime.channel import Channel, Message
from shoal.runtime.helpers import HelperProcess
from shoal.runtime.interrupts import abort_own_step, shield
from shoal.runtime.waiting import TICK, Patience
from shoal.strategies.protocol import Report, Setup

_GRACE = 0.25  # Seconds in which a replica may stop by itself, perhaps with a better error, before it is aborted.


class Abandoned(KeyboardInterrupt):
    """A second Ctrl-C, pressed while the helpers were still being stopped in good order."""


class Crew:
    """The helpers start in the background at once, and are waited for at first use."""

    def __init__(self, setup: Setup, tasks: Tasks) -> None:
        self.is_failing = False
        """Helpers that do not stop by themselves are aborted."""
        self._setup, self._tasks = setup, tasks
        self._call: int | None = None
        self._patience = Patience.unless(setup.is_crowded, self._on_tick)
        self._group: Group | None = None
        self._helpers: list[HelperProcess] = []
        try:
            for rank in setup.ranks[1:]:
                name = replica_name(rank // setup.grid.model, setup.wiring.devices[rank])
                self._helpers.append(HelperProcess(name, "shoal.strategies.helper", self._patience))
                self._helpers[-1].on_end = self._abandon_group
        except BaseException:
            self.close()
            raise
        self.channels = [Channel(helper.calls) for helper in self._helpers]
        self._replies: list[deque[Message]] = [deque() for _ in self._helpers]
        self._output = output.Backlog()
        self._is_reading = False
        self._failing_since: float | None = None
        tasks.listen(self._on_news)

    def group(self) -> Group:
        """The first replica's end of the group. The first call waits for the helpers to start."""
        if self._group is None:
            self._tasks.exchange("strategy.run", None)  # Connecting would wait for good for a task that does not.
            for rank, channel in zip(self._setup.ranks[1:], self.channels, strict=True):
                channel.send(0, pickle.dumps((rank, self._setup)))
            links = [helper.link for helper in self._helpers]
            self._group = self._setup.wiring.connect(self._setup.ranks[0], links, self._patience)
        return self._group

    def set_call(self, call: int | None) -> None:
        """Takes the number of the running call. During one, a loss interrupts the client's own step."""
        self.is_failing, self._failing_since, self._call = False, None, call
        for helper in self._helpers:
            helper.in_call = call is not None

    def broadcast(self, kind: int, body: bytes = b"", blobs: Sequence[memoryview] = ()) -> None:
        """Sends one message to every helper."""
        for channel in self.channels:
            channel.send(kind, body, blobs)

    def replies(self) -> list[Message]:
        """Waits for each helper's next reply."""
        for position, replies in enumerate(self._replies):
            while not replies:
                self._receive(position)
        return [replies.popleft() for replies in self._replies]

    def show_output(self) -> None:
        """Shows what the helpers have printed and warned."""
        self._output.show()

    def check_none_has_ended(self) -> None:
        """The quick part of `check`."""
        if any(helper.has_ended for helper in self._helpers):
            self.check()

    def check(self, patience: float = 0.0) -> None:
        """Raises `UnavailableError` if a replica is lost. `patience` allows for one that is just dying."""
        deadline = time.monotonic() + patience
        while True:
            # When one helper dies, others may fail in turn. One that was killed is the cause.
            for helper in sorted(self._helpers, key=lambda helper: not helper.was_killed):
                helper.check()
            self._tasks.check()
            if time.monotonic() >= deadline:
                return
            time.sleep(TICK)

    def close(self, *, is_broken: bool = False) -> None:
        """Ends the helpers."""
        if is_broken:
            self._abandon_group()
        for helper in self._helpers:
            helper.stop()
        self.channels = []
        if self._group is not None:
            self._group.close()
            self._group = None

    def _receive(self, position: int) -> None:
        self._is_reading = True
        try:
            message = self.channels[position].receive()
        finally:
            self._is_reading = False
        if message.kind == Report.OUTPUT:
            self._output.add(message.body)
        elif message.kind == Report.FAILING:
            self.is_failing = True
        else:
            self._replies[position].append(message)

    def _on_tick(self) -> None:
        with suppress(ConnectionError):  # The check below says who has gone, and why.
            for position, channel in enumerate(self.channels):
                while not self._is_reading and channel.has_message():
                    self._receive(position)
        self._output.show_text()
        self.check()
        self._tasks.check(self._patience.waited)
        if shield.presses > 1:
            raise Abandoned
        if self.is_failing or shield.presses:
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since > _GRACE:
                for helper in self._helpers:
                    helper.abort_step()
                if self._call is not None:
                    self._tasks.report_failure(self._call)

    def _on_news(self, failed_call: int, is_lost: bool) -> None:
        if is_lost:
            self._abandon_group()
        if self._call is not None and (is_lost or failed_call == self._call):
            abort_own_step()
            for helper in self._helpers:
                helper.abort_step()

    def _abandon_group(self) -> None:
        if (group := self._group) is not None:
            group.abandon()


def replica_name(rank: int, device: object) -> str:
    """How errors refer to a replica."""
    return f"replica {rank} ({device})"


def lost(crew: Crew, tasks: Tasks, cause: BaseException) -> UnavailableError:
    """The error for a connection that has broken. The other tasks are told."""
    try:
        crew.check(patience=0.0 if isinstance(cause, UnavailableError) else 1.0)
    except UnavailableError as error:
        cause = error
    tasks.report_loss(str(cause))
    if tasks.size > 1:
        return UnavailableError(f"{cause} Start the job again, and it goes on from its last checkpoint.")
    return UnavailableError(
        f"{cause} The model and the optimizer in this process are intact: build a new strategy to go on with them."
    )
