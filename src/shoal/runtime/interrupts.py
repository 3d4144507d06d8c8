"""Ctrl-C and aborts, which may stop the user's code but never cut one of Shoal's exchanges in half."""

import _signal  # type: ignore[import-not-found]  # `signal.signal` takes seven times as long, twice a call.
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

ABORT_SIGNAL = signal.SIGURG  # Ignored by default, so one that comes late does no harm.


class Aborted(BaseException):
    """Unwinds the step on this replica because it has failed on another."""


class Shield:
    """Holds interruptions back while `with shield:` blocks run, and raises them after the outermost.

    A call to `run` is shielded from `take_signals` to `release_signals`, except while it is `exposed`.
    """

    def __init__(self) -> None:
        self.pending: BaseException | None = None
        self.presses = 0
        """How many times Ctrl-C has been pressed during this call."""
        self._depth = 1
        self._displaced: Any = None
        self._handles_aborts = False
        self._listening = False

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, error_type: object, *_: object) -> None:
        self._depth -= 1
        if self.pending is not None and self._depth == 0 and error_type is None:
            self._raise_pending()

    def exposed(self, fn: Any, args: Any, kwargs: Any) -> Any:
        """Calls the user's code, which can be interrupted."""
        depth = self._depth
        try:
            self._depth = 0
            if self.pending is not None:
                self._raise_pending()
            return fn(*args, **kwargs)
        finally:
            self._depth = depth

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """A block that Ctrl-C does not cut short, in a call or outside one."""
        if self._listening:
            with self:
                yield
        else:
            try:
                self.take_signals()
                yield
            finally:
                self.release_signals()

    def take_signals(self) -> None:
        """Begins a call. Signals reach only the main thread, so a call from another is never interrupted."""
        self.pending, self.presses, self._depth = None, 0, 1
        self._listening = threading.current_thread() is threading.main_thread()
        if self._listening:
            if not self._handles_aborts:
                signal.signal(ABORT_SIGNAL, self._on_abort)
                self._handles_aborts = True
            # A script that has its own handler wants something other than KeyboardInterrupt.
            if _signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self._displaced = _signal.signal(signal.SIGINT, self._on_control_c)

    def release_signals(self) -> None:
        """Ends a call, and raises a Ctrl-C that came too late to stop it."""
        self._listening = False
        if self._displaced is not None:
            displaced, self._displaced = self._displaced, None
            _signal.signal(signal.SIGINT, displaced)
        if isinstance(self.pending, KeyboardInterrupt):
            self._raise_pending()

    def _on_control_c(self, *_: object) -> None:
        self.presses += 1
        self._deliver(KeyboardInterrupt())

    def _on_abort(self, _: int, frame: FrameType | None) -> None:
        # The signal is repeated until it works. Shielded code learns of the failure from its peers anyway.
        if self._listening and self._depth == 0 and not _is_importing(frame):
            raise Aborted

    def _deliver(self, interruption: BaseException) -> None:
        self.pending = interruption
        if self._depth == 0:
            self._raise_pending()

    def _raise_pending(self) -> None:
        interruption, self.pending = self.pending, None
        if interruption is not None:
            raise interruption


def abort_own_step() -> None:
    """From another thread: unwinds the step that this process is running, if the user's code is."""
    signal.pthread_kill(threading.main_thread().ident or 0, ABORT_SIGNAL)


def _is_importing(frame: FrameType | None) -> bool:
    """Whether the step is inside an import, which would stay half done if it were aborted."""
    while frame is not None and frame.f_code is not Shield.exposed.__code__:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


shield = Shield()
