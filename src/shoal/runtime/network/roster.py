"""Who is still in the job. The chief watches every task, and passes on what it learns."""

import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import zmq

from shoal.cluster.timeouts import heartbeat_timeout
from shoal.runtime.network.sockets import Hub, Spoke
from shoal.runtime.waiting import TICK

_ROLL_CALLS = 20  # Ticks for which the hub looks for the spoke that a closed connection belonged to.


class Roster:
    """A thread of its own uses the socket, and calls `on_news` whenever an attribute may have changed."""

    def __init__(self, end: Hub | Spoke, names: Sequence[str], on_news: Callable[[], None]) -> None:
        self.loss: str | None = None
        """How the first task to be lost was lost."""
        self.failed_call = -1
        """The latest call to `run` that is failing on some task."""
        self._end, self._names, self._on_news = end, names, on_news
        self._silence = f"has died, or been frozen or cut off for {heartbeat_timeout():g} s (SHOAL_HEARTBEAT_TIMEOUT)."
        self._outbox: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        self._woken, self._wake = os.pipe()
        self._last_passed_on = 0.0
        self._thread = threading.Thread(target=self._watch, name="shoal roster", daemon=True)
        self._thread.start()

    def report_loss(self, loss: str) -> None:
        """Tells every task that the job cannot go on."""
        if self.loss is None:
            self.loss = loss
            self._post({"loss": loss})

    def report_failure(self, call: int) -> None:
        """Asks every task to stop its step. It is repeated until they have."""
        self._post({"failed_call": call})

    def close(self) -> None:
        if self._thread.is_alive():
            self._post(None)
            self._thread.join()
            os.close(self._woken)
            os.close(self._wake)

    def _post(self, news: dict[str, Any] | None) -> None:
        if self._thread.is_alive():
            self._outbox.put(news)
            os.write(self._wake, b"!")

    def _watch(self) -> None:
        poller = zmq.Poller()
        for source in (self._end.socket, self._end.monitor, self._woken):
            poller.register(source, zmq.POLLIN)
        roll_calls = _ROLL_CALLS if isinstance(self._end, Hub) else 0
        while True:
            if self._woken in dict(poller.poll(int(TICK * 1000) if roll_calls or self.loss else None)):
                os.read(self._woken, 1)
                if (news := self._outbox.get()) is None:
                    return self._end.close()
                self._pass_on(news)
            roll_calls = _ROLL_CALLS if self._end.has_lost_a_connection() else max(0, roll_calls - 1)
            self._listen()
            if roll_calls and self.loss is None and (absent := self._find_absent()) is not None:
                self._listen()  # It may just have said why it was leaving.
                self._take({"loss": f"{self._names[absent]} {self._silence}"})
            if self.loss is not None:
                self._on_news()

    def _listen(self) -> None:
        end = self._end
        for message in [m for _, m in end.receive(0)] if isinstance(end, Hub) else iter(lambda: end.receive(0), None):
            with suppress(ValueError, TypeError, AttributeError):
                self._take(json.loads(message))

    def _find_absent(self) -> int | None:
        if isinstance(self._end, Spoke):
            return 0
        return next((rank for rank in range(1, len(self._names)) if not self._end.send(rank, b"{}")), None)

    def _take(self, news: dict[str, Any]) -> None:
        if "loss" in news and self.loss is None:
            self.loss = str(news["loss"])
        elif "failed_call" in news:
            self.failed_call = int(news["failed_call"])
            self._on_news()
        else:
            return
        if isinstance(self._end, Hub):
            self._pass_on(news)

    def _pass_on(self, news: dict[str, Any]) -> None:
        message = json.dumps(news).encode()
        if isinstance(self._end, Spoke):
            self._end.send(message)
        elif "loss" in news or time.monotonic() > self._last_passed_on + TICK:  # Many may report one failure.
            self._last_passed_on = time.monotonic()
            for rank in range(1, len(self._names)):
                self._end.send(rank, message)
