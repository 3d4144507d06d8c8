"""The process of one task: starting it, signalling it, and reading what it has written."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import final

import psutil

from shoal.testing.nursery import NUMBER, Start, nursery
from shoal.testing.pickling import pickled

_TIME_TO_DIE = 10.0
_POLL = 0.005


@final
class TaskProcess:
    """It runs `program(connection)`, with this process's environment, directory and import path."""

    def __init__(self, name: str, program: Callable[[Connection], object], environment: Mapping[str, str]) -> None:
        start = Start({**os.environ, **environment}, os.getcwd(), list(map(str, sys.path)), pickled(program))
        self.name = name
        self._output = nursery().new_folder() / "output"
        self.status: int | None = None
        """Its exit status, or minus the signal that ended it, once `poll` has seen it end."""
        self.connection, theirs = Pipe()
        self._status_pipe, their_status = os.pipe()
        with theirs, open(self._output, "ab") as output:
            nursery().fork(theirs.fileno(), output.fileno(), their_status)
        os.close(their_status)
        self.pid = self._read_number()
        self._process = psutil.Process(self.pid)
        self._descendants: set[psutil.Process] = set()
        self.connection.send(start)

    def fileno(self) -> int:
        """Becomes readable when the process has ended."""
        return self._status_pipe

    def poll(self, timeout: float | None = 0) -> bool:
        """Whether it has ended."""
        if self.status is None and wait([self._status_pipe], timeout):
            self.status = self._read_number()
            os.close(self._status_pipe)
        return self.status is not None

    def output(self, start: int = 0) -> str:
        """What it and its own processes have written to stdout and stderr, from the byte `start` on."""
        with open(self._output, "rb") as output:
            output.seek(start)
            return output.read().decode(errors="replace")

    def output_size(self) -> int:
        """How many bytes that is."""
        return self._output.stat().st_size

    def send_signal(self, number: int) -> None:
        """Signals the task's own process, unless it has ended."""
        _signal(self.family()[:1], number)

    def freeze(self) -> None:
        """Stops it and all that it has started, and returns once they have stopped."""
        _signal(family := self.family(), signal.SIGSTOP)
        _await(family, psutil.STATUS_STOPPED)

    def thaw(self) -> None:
        """Undoes `freeze`."""
        _signal(reversed(self.family()), signal.SIGCONT)

    def destroy(self) -> None:
        """Kills it and all that it is known to have started, and returns once they have ended."""
        _signal([*self.family()[:1], *self._descendants], signal.SIGKILL)
        self.poll(None)
        _await(self._descendants)

    def close(self) -> None:
        """Destroys it, and drops its output."""
        self.destroy()
        self.connection.close()
        shutil.rmtree(self._output.parent)

    def abort(self) -> None:
        """Destroys it, after each of its processes has added its threads' stacks to the output."""
        for process in reversed(self.family()):
            with open(self._output, "a") as output:
                whose = self.name if process.pid == self.pid else f"a child process of {self.name}"
                print(f"\nStacks of {whose} (pid {process.pid}):", file=output)
            _signal([process], signal.SIGABRT)
            _signal([process], signal.SIGCONT)
            _await([process])
        self.destroy()

    def family(self) -> list[psutil.Process]:
        """Its process, and then that one's descendants."""
        with suppress(psutil.NoSuchProcess):
            if not self.poll():
                self._descendants.update(descendants := self._process.children(recursive=True))
                return [self._process, *descendants]
        return []

    def _read_number(self) -> int:
        if not (data := os.read(self._status_pipe, NUMBER.size)):
            nursery.cache_clear()
            raise ChildProcessError(f"The process that forks tasks has ended, and {self.name} is lost. See stderr.")
        return int(NUMBER.unpack(data)[0])


def abort_with_stacks(tasks: Sequence[TaskProcess]) -> None:
    """Aborts tasks that hang."""
    for task in tasks:  # None may learn of another's death, and move on from where it hangs.
        task.freeze()
    for task in tasks:
        task.abort()


def _signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _await(processes: Iterable[psutil.Process], *states: str) -> None:
    """Waits for each to end, or to be in one of these states. Only a parent is told, so it has to look."""
    deadline = time.monotonic() + _TIME_TO_DIE
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() not in (psutil.STATUS_ZOMBIE, *states) and time.monotonic() < deadline:
                time.sleep(_POLL)
