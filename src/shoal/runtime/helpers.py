"""A client's helper processes: starting them, noticing that one is lost, and leaving none behind."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from shoal.cluster.timeouts import heartbeat_timeout
from shoal.errors import UnavailableError
from shoal.runtime.interrupts import ABORT_SIGNAL, abort_own_step
from shoal.runtime.pipes import SocketPipe, create_pipe, open_pipe
from shoal.runtime.waiting import TICK, Patience

# A fresh interpreter, which finds modules where the client does and never sees the user's script.
# Schedulers warn every process of a job, and it is for the client to decide when to stop.
_BOOTSTRAP = (
    "import signal; [signal.signal(warning, lambda *_: None) for warning in (signal.SIGTERM, signal.SIGUSR1)]; "
    "import importlib, json, sys; entry, sys.path[:], *pipes = json.loads(sys.argv[1]); "
    "importlib.import_module(entry).main(*pipes)"
)

_lifelines: set[int] = set()


def _drop_lifelines() -> None:
    """A forked DataLoader worker must not keep the helpers alive."""
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_drop_lifelines)


class HelperProcess:
    """One helper. It has a pipe for calls, and a link for its part in collectives."""

    def __init__(self, name: str, entry_module: str, patience: Patience) -> None:
        self.name = name
        self._timeout = heartbeat_timeout()
        calls, their_calls = create_pipe()
        self.calls = open_pipe(calls, patience, is_client=True)
        link, their_link = (end.detach() for end in socket.socketpair())
        self.link = SocketPipe(link, patience)
        their_lifeline, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        setup = json.dumps([entry_module, [str(path) for path in sys.path], their_calls, their_link])
        try:
            self._process = subprocess.Popen(
                [sys.executable, *["-O"] * sys.flags.optimize, "-P", "-c", _BOOTSTRAP, setup],
                stdin=subprocess.DEVNULL,
                pass_fds=[their_calls, their_link, their_lifeline],
                start_new_session=True,  # Ctrl-C goes to the client alone, which stops the step in good order.
            )
            _kill_when_cut(their_lifeline, self._process.pid)
        finally:
            for descriptor in (their_calls, their_link, their_lifeline):
                os.close(descriptor)
        self._frozen_since: float | None = None
        self._ended = threading.Event()
        self.in_call = False
        self.on_end: Callable[[], None] | None = None
        """Another thread calls it if the helper ends during a call."""
        threading.Thread(target=self._await_end, name=f"shoal {name}", daemon=True).start()

    def abort_step(self) -> None:
        """Asks the helper to stop the step that it is running."""
        self._process.send_signal(ABORT_SIGNAL)

    def send_sigterm(self) -> None:
        """A helper ignores it, unless its program has set a handler."""
        self._process.send_signal(signal.SIGTERM)

    @property
    def has_ended(self) -> bool:
        """Whether the process has gone."""
        return self._ended.is_set()

    @property
    def was_killed(self) -> bool:
        """Whether a signal has ended it."""
        return (self._process.returncode or 0) < 0

    def check(self) -> None:
        """Raises `UnavailableError` if the helper is lost."""
        if self.has_ended:
            raise UnavailableError(f"{self.name} {_describe_end(self._process.returncode)}.")
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(self._process.pid).status() != psutil.STATUS_STOPPED:
                self._frozen_since = None
            elif self._frozen_since is None:
                self._frozen_since = time.monotonic()
            elif time.monotonic() - self._frozen_since > self._timeout:
                raise UnavailableError(
                    f"{self.name} has been frozen for {self._timeout:g} s. "
                    "Set SHOAL_HEARTBEAT_TIMEOUT to wait for longer."
                )

    def stop(self) -> None:
        """Ends the helper, which has nothing to save. In a forked child of the client it does nothing."""
        if self._lifeline not in _lifelines:
            return
        self.in_call = False
        self._process.kill()
        self._ended.wait()
        del self.calls, self.link
        _lifelines.remove(self._lifeline)
        os.close(self._lifeline)
        self._lifeline = -1

    def _await_end(self) -> None:
        self._process.wait()
        self._ended.set()
        while self.in_call:  # The client may be deep in a long step of its own.
            if self.on_end is not None:
                self.on_end()
            abort_own_step()
            time.sleep(TICK)


def _kill_when_cut(lifeline: int, process_group: int) -> None:
    """Has the kernel kill a process group when the pipe's other end closes, as it does if the client is killed.

    Other platforms lack this. There a helper ends when it next waits for its client.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -process_group)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _describe_end(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    cause = ", which is what the system sends when no memory is left" if -status == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{cause}"
