"""A client's connection to its helpers."""

import pickle
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from shoal.collectives.cross_device_ops import connect
from shoal.collectives.group import Group
from shoal.collectives.star import Star
from shoal.errors import UnavailableError
from shoal.runtime import output
from shoal.runtime.channel import Channel, Message
from shoal.runtime.helpers import HelperProcess
from shoal.runtime.interrupts import shield
from shoal.runtime.waiting import TICK, Patience
from shoal.strategies.protocol import Report, Setup

_GRACE = 0.25  # Seconds in which a replica may stop by itself, perhaps with a better error, before it is aborted.


class Abandoned(KeyboardInterrupt):
    """A second Ctrl-C, pressed while the helpers were still being stopped in good order."""


class Crew:
    """The helpers start in the background at once, and are waited for at first use."""

    def __init__(self, setup: Setup) -> None:
        self.is_failing = False
        """Helpers that do not stop by themselves are aborted."""
        self._setup = setup
        self._patience = Patience.among(len(setup.devices), self._on_tick)
        self._group: Group | None = None
        self._helpers: list[HelperProcess] = []
        try:
            for rank, device in enumerate(setup.devices[1:], start=1):
                self._helpers.append(
                    HelperProcess(replica_name(rank, device), "shoal.strategies.helper", self._patience)
                )
        except BaseException:
            self.close()
            raise
        self.channels = [Channel(helper.calls) for helper in self._helpers]
        self._replies: list[deque[Message]] = [deque() for _ in self._helpers]
        self._output = output.Backlog()
        self._is_reading = False
        self._failing_since: float | None = None

    def group(self) -> Group:
        """The first replica's end of the group. The first call waits for the helpers to start."""
        if self._group is None:
            for rank, channel in enumerate(self.channels, start=1):
                channel.send(0, pickle.dumps((rank, self._setup)))
            links = [helper.link for helper in self._helpers]
            setup = self._setup
            self._group = connect(Star(0, links, self._patience), setup.devices, setup.engine, setup.cross_device_ops)
        return self._group

    def set_in_call(self, in_call: bool) -> None:
        """During a call, a helper's death interrupts the client's own step."""
        self.is_failing, self._failing_since = False, None
        for helper in self._helpers:
            helper.in_call = in_call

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
        """Raises `UnavailableError` if a helper is lost. `patience` allows for one that is just dying."""
        deadline = time.monotonic() + patience
        while True:
            # When one helper dies, others may fail in turn. One that was killed is the cause.
            for helper in sorted(self._helpers, key=lambda helper: not helper.was_killed):
                helper.check()
            if time.monotonic() >= deadline:
                return
            time.sleep(TICK)

    def close(self) -> None:
        """Ends the helpers."""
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
        if shield.presses > 1:
            raise Abandoned
        if self.is_failing or shield.presses:
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since > _GRACE:
                for helper in self._helpers:
                    helper.abort_step()


def replica_name(rank: int, device: object) -> str:
    """How errors refer to a replica."""
    return f"replica {rank} ({device})"


def lost(crew: Crew, cause: BaseException) -> UnavailableError:
    """The error for a connection that has broken."""
    try:
        crew.check(patience=0.0 if isinstance(cause, UnavailableError) else 1.0)
    except UnavailableError as error:
        cause = error
    return UnavailableError(
        f"{cause} The model and the optimizer in this process are intact: build a new strategy to go on with them."
    )
