"""Calling a function on a task that `shoal serve` has started.

Each call gets a fresh process there. So the task stays responsive, can end a call whose client has gone, and is as
good as new afterwards, whatever the function did.
"""

import os
import pickle
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self, final

import cloudpickle

from shoal.cluster.spec import Address
from shoal.cluster.timeouts import startup_timeout
from shoal.remote import values
from shoal.remote.link import Link
from shoal.remote.server import Peer, Service, extend_search_path, search_path
from shoal.remote.wire import Kind, Message
from shoal.runtime.channel import Channel
from shoal.runtime.helpers import HelperProcess
from shoal.runtime.output import Backlog, forward_output
from shoal.runtime.pipes import open_pipe
from shoal.runtime.waiting import Patience


@final
class RemoteCall:
    """`fn()`, running on a task. What it prints, logs and warns of is shown here during `done` and `result`.

    Args:
        name: What errors call the task.
        environment: Variables to set in the function's process, such as TF_CONFIG.

    Raises:
        UnavailableError: The task is not up in time, or from `done` and `result`, it or the process is lost.
        PermissionError: The task has another key.
    """

    def __init__(
        self, name: str, address: Address, fn: Callable[[], Any], environment: Mapping[str, str] | None = None
    ) -> None:
        request = pickle.dumps((name, search_path(), dict(environment or {}), cloudpickle.dumps(fn)))
        self._output, self._link = Backlog(), Link(name, address, _Runner)
        self._link.on_output = self._show
        self._reply: Message | None = None
        try:
            self._link.wait_until_open(startup_timeout())
            self._link.send(request)
        except BaseException:
            self.close()
            raise

    def done(self) -> bool:
        """Whether the function has returned or raised, without waiting."""
        if (reply := self._reply or self._link.poll()) is None:
            self._link.check()
        self._reply = reply
        self._output.show()
        return reply is not None

    def result(self) -> Any:
        """Waits for the function's result, or raises its exception with the remote traceback."""
        self._reply = self._reply or self._link.receive()
        self._output.show()
        result, error = pickle.loads(self._reply.body)
        if error is not None:
            raise error
        return result

    def send_sigterm(self) -> None:
        """Warns the function's process, as a scheduler would. It has no effect unless the function has asked for it."""
        self._link.send(b"")

    def close(self) -> None:
        """Kills the function if it is still running."""
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _show(self, record: bytes) -> None:
        self._output.add(record)
        self._output.show_text()


@final
class _Runner(Service):
    def __init__(self, peer: Peer) -> None:
        self._peer, self._has_ended = peer, False
        patience = Patience(0.0, lambda: self._process.check())
        self._process: HelperProcess = HelperProcess(f"The function on {peer.server.name}", __name__, patience)
        self._channel = Channel(self._process.calls)

    def handle(self, message: Message) -> None:
        if message.body:
            self._channel.send(Kind.DATA, message.body)
        else:
            self._process.send_sigterm()

    def tick(self) -> None:
        if self._has_ended:
            return
        was_lost = self._process.has_ended
        try:
            while not self._has_ended and self._channel.has_message():
                kind, body, *_ = self._channel.receive()
                self._peer.send(body, kind=Kind(kind))
                self._has_ended = kind == Kind.DATA
            if was_lost and not self._has_ended:
                self._process.check()
        except Exception as error:
            self._peer.send_error(error)
            self._has_ended = True

    def close(self) -> None:
        self._process.stop()


def main(calls: int, link: int) -> None:
    """The program of a call's process."""
    channel, sending = Channel(open_pipe(calls, Patience(0.0, lambda: None), is_client=False)), threading.RLock()
    name, paths, environment, fn = pickle.loads(channel.receive().body)
    extend_search_path(paths)
    os.environ.update(environment)

    def send(kind: Kind, body: bytes) -> None:
        with sending:
            channel.send(kind, body)

    forward_output(lambda record: send(Kind.OUTPUT, record))
    try:
        reply = cloudpickle.dumps((pickle.loads(fn)(), None))
    except BaseException as error:
        error.add_note(f"Raised on {name}.")
        reply = cloudpickle.dumps((None, values.sendable(error, cloudpickle.dumps)))
    sys.stdout.flush()
    sys.stderr.flush()
    send(Kind.DATA, reply)
    with suppress(ConnectionError):
        channel.receive()  # The function's threads go on until the client lets go.
