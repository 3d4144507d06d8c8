"""A slot is an address, and the process that runs there. This file has those on the launcher's own host."""

import os
import selectors
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, final

import psutil

from shoal.cluster.ports import free_addresses
from shoal.cluster.spec import Address

STDOUT, STDERR = 1, 2

# Leads the task's process group, and kills it when the launcher's end of a pipe closes, however the launcher died.
_GUARD = ["/bin/sh", "-c", "trap '' HUP INT QUIT TERM USR1 USR2; read -r _; kill -s KILL 0"]
_PIPE_BYTES = 1 << 20  # The most that a pipe can hold, so one read empties it.
_TICK = 0.05


class Report(NamedTuple):
    """What a process has written to each stream since the last report, and its status if it has ended."""

    output: dict[int, bytes]
    status: int | None


class Slot(ABC):
    @abstractmethod
    def address(self) -> Address: ...

    @abstractmethod
    def start(self, arguments: Sequence[str], variables: Mapping[str, str], directory: str) -> None:
        """Runs Python with `arguments`. The slot's last process must have been reported as ended."""

    @abstractmethod
    def report(self) -> Report:
        """Waits until the process writes or ends. One other thread may send signals meanwhile."""

    @abstractmethod
    def send_signal(self, number: int) -> None: ...


@final
class LocalSlot(Slot):
    def __init__(self, host: str = "127.0.0.1") -> None:
        [self._address] = free_addresses(1, host)
        self._process: subprocess.Popen[bytes] | None = None

    def address(self) -> Address:
        return self._address

    def start(self, arguments: Sequence[str], variables: Mapping[str, str], directory: str) -> None:
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, **variables}
        environment.pop("TORCHELASTIC_RUN_ID", None)  # With it, a task would take itself for torchrun's.
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        self._process = subprocess.Popen(
            [sys.executable, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=directory,
            env=environment,
            process_group=self._guard.pid,
        )
        self._pipes = selectors.DefaultSelector()
        for stream, pipe in ((STDOUT, self._process.stdout), (STDERR, self._process.stderr)):
            assert pipe is not None
            self._pipes.register(pipe, selectors.EVENT_READ, stream)

    def report(self) -> Report:
        assert self._process is not None
        # The end of the output proves nothing: a task may close it early, or leave it open in a child.
        while (status := self._process.poll()) is None:
            if output := self._read(_TICK):
                return Report(output, None)
        self._guard.communicate()
        output = self._read(0)
        with self._process, self._pipes:
            return Report(output, status)

    def send_signal(self, number: int) -> None:
        """Signals the task alone: its DataLoader's workers must live while it saves. A frozen task can only die."""
        if self._process is not None:
            with suppress(psutil.NoSuchProcess):
                is_frozen = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
                self._process.send_signal(signal.SIGKILL if is_frozen and number == signal.SIGTERM else number)

    def _read(self, timeout: float) -> dict[int, bytes]:
        output = {}
        for key, _ in self._pipes.select(timeout):
            if data := os.read(key.fd, _PIPE_BYTES):
                output[key.data] = data
            else:
                self._pipes.unregister(key.fileobj)
        return output


@contextmanager
def local_slots(count: int) -> Iterator[list[Slot]]:
    yield [LocalSlot() for _ in range(count)]
