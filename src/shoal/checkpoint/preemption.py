"""The signals by which a scheduler says that the job is about to be stopped."""

import os
import signal
import threading
import weakref
from contextlib import suppress
from types import FrameType
from typing import Any, final

EXIT_STATUS = 128 + signal.SIGTERM
"""What a shell reports for SIGTERM. A status of 0 would tell the scheduler that the job is finished."""

_SIGNALS = signal.SIGTERM, signal.SIGUSR1


@final
class Notice:
    """Holds the signals back for as long as some checkpoint promises to act on them."""

    def __init__(self) -> None:
        self.pending: signal.Signals | None = None
        self._listeners: weakref.WeakSet[object] = weakref.WeakSet()
        self._displaced: dict[int, Any] = {}

    def listen(self, listener: object) -> None:
        """Until `ignore`, or until the listener is dropped. Only the main thread can begin to."""
        if listener not in self._listeners:
            self._listeners.add(listener)
            if not self._displaced and threading.current_thread() is threading.main_thread():
                self._displaced = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}

    def ignore(self, listener: object) -> None:
        """With the last listener gone the signals mean what they did before, and one that was held back arrives."""
        self._listeners.discard(listener)
        if not self._listeners and threading.current_thread() is threading.main_thread():
            pending, displaced = self.pending, self._displaced
            self._give_back()
            if pending is not None and displaced.get(pending) is signal.SIG_DFL:
                signal.raise_signal(pending)

    def _give_back(self) -> None:
        for number, handler in self._displaced.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self.pending, self._displaced = None, {}

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        earlier = self._displaced.get(number)
        if self._listeners and self.pending is None:
            self.pending = signal.Signals(number)
            with suppress(OSError):  # Logging takes locks that the interrupted code may hold.
                os.write(2, f"Received {self.pending.name}. Saving at the next maybe_save, then exiting.\n".encode())
        if callable(earlier):
            earlier(number, frame)
        elif not self._listeners:
            self._give_back()
            signal.raise_signal(number)

    def _after_fork(self) -> None:
        """A child saves nothing, so it can be terminated as usual."""
        self._listeners.clear()
        self._give_back()


notice = Notice()
os.register_at_fork(after_in_child=notice._after_fork)
