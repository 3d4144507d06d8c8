"""Tasks on this machine, which a client starts for itself and which end with it."""

import gc
import os
import pickle
from typing import final

import torch

from shoal import torch_internals
from shoal.cluster.ports import free_addresses
from shoal.remote.server import Server
from shoal.runtime.channel import Channel
from shoal.runtime.helpers import HelperProcess
from shoal.runtime.pipes import open_pipe
from shoal.runtime.waiting import Patience


@final
class LocalTask:
    """A `Server` in a process of its own, on a loopback port."""

    def __init__(self, name: str, threads: int) -> None:
        (self.address,) = free_addresses(1)
        self._name, self._threads = name, threads
        self._start()

    def restart_if_ended(self) -> None:
        """Does what a cluster's manager would. A task that never came up raises `UnavailableError`."""
        if self._process.has_ended:
            if not (self._process.was_killed or self._channel.has_message()):
                self._process.check()
            self._process.stop()
            self._start()

    def stop(self) -> None:
        self._process.stop()

    def _start(self) -> None:
        self._process = HelperProcess(self._name, __name__, Patience(0.0, lambda: None))
        self._channel = Channel(self._process.calls)
        self._channel.send(0, pickle.dumps((self._name, self.address, self._threads)))


def main(calls: int, link: int) -> None:
    """The task's program."""
    channel = Channel(open_pipe(calls, Patience(0.0, lambda: None), is_client=False))
    name, address, threads = pickle.loads(channel.receive().body)
    torch.set_num_threads(threads)
    torch_internals.import_compiler()
    gc.freeze()
    server = Server(address)
    server.name = name
    channel.send(0)
    server.join()
    os._exit(0)
