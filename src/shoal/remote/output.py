"""Showing a service's prints, logs and warnings on its client."""

import logging
import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from shoal.remote.server import Peer
from shoal.remote.wire import Kind
from shoal.runtime.output import forward_output


@contextmanager
def forwarding_output(peer: Peer) -> Iterator[None]:
    """A block in which the process's output goes to the client. That of other threads waits for this one's next."""
    owner, records = (os.getpid(), threading.get_ident()), deque[bytes]()

    def send(record: bytes) -> None:
        records.append(record)
        while records and owner == (os.getpid(), threading.get_ident()):
            peer.send(records.popleft(), kind=Kind.OUTPUT)

    root = logging.getLogger()
    handlers, level, root.handlers = root.handlers, root.level, []
    try:
        with redirect_stdout(sys.stdout), redirect_stderr(sys.stderr), warnings.catch_warnings():
            forward_output(send)
            yield
    finally:
        root.handlers = handlers
        root.setLevel(level)
