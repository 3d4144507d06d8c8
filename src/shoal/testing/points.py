"""Named places in a task's code, at which a test can catch the task."""

import os
import socket
from pathlib import Path
from typing import final

VARIABLE = "SHOAL_TEST_POINTS"


def point(name: str) -> None:
    """Marks a place at which a `MultiProcessRunner` can hold, kill or freeze this task.

    It returns when the runner lets the task go on. Any thread, replica or child process of the task may call it.
    Outside a runner's task it does nothing.
    """
    if (address := os.environ.get(VARIABLE)) is not None:
        with socket.socket(socket.AF_UNIX) as runner:
            runner.connect(address)
            runner.sendall(str(name).encode())
            runner.shutdown(socket.SHUT_WR)
            runner.recv(1)


@final
class Points:
    """The runner's end, for one run of one task."""

    def __init__(self, address: Path) -> None:
        self.environment = {VARIABLE: str(address)}
        self.passed: list[str] = []
        self.held: dict[socket.socket, str] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(address))
        self._listener.listen()

    def fileno(self) -> int:
        """Becomes readable when the task has reached a point."""
        return self._listener.fileno()

    def meet(self, wanted: str | None) -> None:
        """Holds the task at the point that it has reached if that is the one wanted, and else lets it pass."""
        caller = self._listener.accept()[0]
        with caller.makefile("rb") as message:
            name = message.read().decode()
        if name == wanted:
            self.held[caller] = name
        else:
            self.passed.append(name)
            caller.close()

    def release(self) -> None:
        """Lets the task go on from where it is held."""
        while self.held:
            caller, name = self.held.popitem()
            self.passed.append(name)
            caller.close()

    def close(self) -> None:
        """For when the task has ended."""
        self.release()
        self._listener.close()
