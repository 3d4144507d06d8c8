"""A process that has made the slow imports once, and forks a task whenever it is asked to.

CUDA and OpenMP do not survive a fork, so it never runs an operator or touches a device. It is the tasks' parent:
it reports how each one ends, and kills the rest when the tests' own process has gone.
"""

import atexit
import faulthandler
import gc
import importlib
import json
import os
import pickle
import resource
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, final

import shoal

NUMBER = struct.Struct("i")
"""A task's status pipe carries two of these: its process id, and then its exit status."""

_BOOTSTRAP = (
    "import json, sys; sys.path[:], *arguments = json.loads(sys.argv.pop()); "
    "from shoal.testing.nursery import main; main(*arguments)"
)


class Start(NamedTuple):
    """The first message to a task."""

    environment: dict[str, str]
    directory: str
    path: list[str]
    program: bytes
    """A pickled function of the task's connection. It can be loaded once the rest is in place."""


@final
class Nursery:
    """The tests' end of it."""

    def __init__(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="shoal-")
        self._requests, theirs = socket.socketpair()
        with theirs:
            setup = json.dumps([list(map(str, sys.path)), theirs.fileno(), self._folder])
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _BOOTSTRAP, setup],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # If an import asks whether there is a GPU, the answer must not come from starting CUDA.
                env={**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                start_new_session=True,
            )
        atexit.register(self._close, os.getpid())

    def new_folder(self) -> Path:
        """For a task's files. Only this user can enter it, and it goes with the nursery at the latest."""
        return Path(tempfile.mkdtemp(dir=self._folder))

    def fork(self, connection: int, output: int, status: int) -> None:
        """Asks for a task that has these descriptors."""
        socket.send_fds(self._requests, [b"\0"], [connection, output, status])

    def _close(self, owner: int) -> None:
        if os.getpid() != owner:  # A forked child of the tests is ending.
            return
        self._requests.shutdown(socket.SHUT_WR)
        self._process.wait()
        self._requests.close()


nursery = cache(Nursery)


def main(descriptor: int, folder: str) -> None:
    """The nursery's program. A task returns from here, and so ends as a script does, with its exit handlers."""
    _import_everything()
    connection, output = _fork_on_request(socket.socket(fileno=descriptor), folder)
    for standard in (1, 2):
        os.dup2(output, standard)
    os.close(output)
    os.set_inheritable(connection, False)
    _run_task(Connection(connection))


def _import_everything() -> None:
    from shoal import torch_internals

    torch_internals.import_compiler()
    for name in dir(shoal):
        getattr(shoal, name)
    for module in ("public", "pool_task", "stock"):
        importlib.import_module(f"shoal.testing.{module}")
    gc.freeze()  # A collection would otherwise touch, and so copy, every page in every task.


def _fork_on_request(requests: socket.socket, folder: str) -> tuple[int, int]:
    """Returns only in a new task, with its connection and its output."""
    status_pipes: dict[int, int] = {}
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if woken in select.select([requests, woken], [], [])[0]:
            woken.recv(4096)
            _reap(status_pipes, os.WNOHANG)
            continue
        if not (descriptors := socket.recv_fds(requests, 1, 3)[1]):
            break
        connection, output, status = descriptors
        if (pid := os.fork()) == 0:
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (requests.detach(), woken.detach(), wake.detach(), *status_pipes.values()):
                os.close(inherited)
            _write(status, os.getpid())
            os.close(status)
            return connection, output
        status_pipes[pid] = status
        os.close(connection)
        os.close(output)
    for pid in status_pipes:
        os.kill(pid, signal.SIGKILL)
    _reap(status_pipes, 0)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _reap(status_pipes: dict[int, int], options: int) -> None:
    while status_pipes:
        pid, status = os.waitpid(-1, options)
        if not pid:
            return
        with suppress(ProcessLookupError, PermissionError):  # Whatever the task started, and left running.
            os.killpg(pid, signal.SIGKILL)
        _write(pipe := status_pipes.pop(pid), os.waitstatus_to_exitcode(status))
        os.close(pipe)


def _write(pipe: int, number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(pipe, NUMBER.pack(number))


def _run_task(connection: Connection) -> None:
    import numpy as np
    import torch

    start: Start = connection.recv()
    os.environ.clear()
    # A fatal signal shows the stacks of the task and of any Python that it starts, and dumps no core.
    os.environ.update(start.environment, PYTHONFAULTHANDLER="1")
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(start.directory)
    sys.path[:] = start.path
    importlib.invalidate_caches()
    tempfile.tempdir = None
    torch.default_generator.seed()  # Tasks that were started afresh would not share their random streams.
    np.random.seed()
    pickle.loads(start.program)(connection)
