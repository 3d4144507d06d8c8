"""Shows what tasks write, in whole lines that start with the task's name."""

import os
import threading
from collections import deque
from contextlib import suppress
from typing import final

from shoal.launcher.slots import STDERR, STDOUT

_LONGEST_LINE = 1 << 20
_KEPT_LINES = 60

_lock = threading.Lock()


def announce(message: str) -> None:
    """Shows a line from the launcher itself."""
    write(STDERR, os.fsencode(f"[shoal] {message}\n"))


def write(stream: int, data: bytes) -> None:
    # The job goes on when nobody reads its output any more.
    with _lock, suppress(OSError), open(stream, "wb", closefd=False) as file:
        file.write(data)


@final
class TaskOutput:
    """One process's output. It remembers the end of the error stream, which is where a traceback stands."""

    def __init__(self, name: str) -> None:
        self._prefix = f"[{name}] ".encode()
        self._unfinished = {STDOUT: b"", STDERR: b""}
        self.last_errors: deque[bytes] = deque(maxlen=_KEPT_LINES)

    def add(self, stream: int, data: bytes) -> None:
        lines = (self._unfinished[stream] + data).splitlines(keepends=True)
        # A last carriage return is held back, as a line feed may follow it.
        is_whole = lines[-1].endswith(b"\n") or len(lines[-1]) > _LONGEST_LINE
        self._unfinished[stream] = b"" if is_whole else lines.pop()
        self._show(stream, lines)

    def finish(self) -> None:
        for stream, rest in self._unfinished.items():
            self._show(stream, [rest] if rest else [])

    def _show(self, stream: int, lines: list[bytes]) -> None:
        # Several tasks cannot share one line, so each redrawing of a progress bar gets its own.
        shown = [self._prefix + line.rstrip(b"\r\n") + b"\n" for line in lines if line != b"\r"]
        if stream == STDERR:
            self.last_errors.extend(shown)
        write(stream, b"".join(shown))
