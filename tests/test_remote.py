"""A server refuses strangers and bad messages, and goes on serving."""

import os
import pickle
import secrets
import stat
import time
import traceback
from contextlib import closing

import psutil
import pytest
import zmq

import shoal
from shoal.cluster.ports import free_addresses
from shoal.remote import keys, wire
from shoal.remote.functions import RemoteCall
from shoal.remote.link import PYTHON, Link, events_of
from shoal.remote.server import Service

opened = []


class Echo(Service):
    def __init__(self, peer):
        self.peer = peer
        opened.append(self)

    def handle(self, message):
        self.peer.send(message.body, message.blobs)


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("SHOAL_KEY", secrets.token_hex(32))


@pytest.fixture
def server():
    server = shoal.Server(*free_addresses(1)).start()
    opened.clear()
    yield server
    server.stop()


def connect(server, **options):
    link = Link("the server", server.address, Echo, **options)
    try:
        link.wait_until_open(60)
    except BaseException:
        link.close()
        raise
    return closing(link)


def assert_echoes(link, size=10):
    blobs = [os.urandom(size), b"", os.urandom(3)]
    link.send(b"body", list(map(memoryview, blobs)))
    reply = link.receive()
    assert (reply.body, list(map(bytes, reply.blobs))) == (b"body", blobs)


@pytest.mark.parametrize("shares_memory", [False, True] if hasattr(os, "memfd_create") else [False])
def test_messages_of_any_size_arrive_whole(server, shares_memory):
    with connect(server, shares_memory=shares_memory) as link:
        assert link.wire.shares_memory == shares_memory
        for size in 0, wire.PIECE - 131, wire.PIECE - 128, wire.PIECE, 3 * wire.PIECE + 1:
            assert_echoes(link, size)


def test_memory_that_is_not_the_offered_one_is_not_mapped(tmp_path):
    with (tmp_path / "other").open("wb") as file:
        wire.Offer(os.getpid(), file.fileno(), "shoal-of-another-host").accept(end := wire.Wire(None))
    assert not end.shares_memory


def test_a_client_with_another_key_is_told_so(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SHOAL_KEY", secrets.token_hex(32))
        with pytest.raises(PermissionError, match="SHOAL_KEY"):
            connect(server)
    assert not opened
    with connect(server) as link:
        assert_echoes(link)


@pytest.mark.parametrize("knows_the_public_key", [False, True])
def test_a_client_without_the_key_opens_nothing(server, knows_the_public_key):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        if knows_the_public_key:
            socket.curve_serverkey = keys.key_pairs()[0].public
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
            socket.connect(f"tcp://{server.address}")
            wire.Wire(socket).send(wire.Kind.OPEN, pickle.dumps((PYTHON, None, pickle.dumps(Echo))))
            monitor.poll()
            assert set(events_of(monitor)) == {zmq.EVENT_DISCONNECTED}
            socket.disable_monitor()
    with connect(server) as link:
        assert_echoes(link)
    assert len(opened) == 1


def head(size):
    return wire.HEAD.pack(wire.Kind.DATA, False, size)


PAYLOAD = bytes(wire.pack(b"body", [memoryview(bytes(100))]))
BAD_MESSAGES = {
    "a short head": [[b"\x01"]],
    "a short payload": [[head(len(PAYLOAD)) + PAYLOAD[:-1]]],
    "a short blob": [[head(len(PAYLOAD) - 1) + PAYLOAD[:-1]]],
    "a short piece": [[head(3 * wire.PIECE) + bytes(wire.PIECE)], [b"", b"x"], [b"", bytes(wire.PIECE)]],
    "a missing piece": [[head(2 * wire.PIECE) + bytes(wire.PIECE)], [head(len(PAYLOAD)) + PAYLOAD]],
    "too many frames": [[b"", b"", b""]],
    "past the limit": [[head(wire.MESSAGE_LIMIT + 1) + bytes(wire.PIECE)], [b"", bytes(wire.PIECE)]],
}


@pytest.mark.parametrize("fault", BAD_MESSAGES)
def test_a_bad_message_is_refused(server, fault):
    with connect(server) as link:
        for frames in BAD_MESSAGES[fault]:
            link.socket.send_multipart(frames)
        with pytest.raises(ValueError, match="limit is 4,294,967,296" if "limit" in fault else "truncated"):
            link.receive()
        assert_echoes(link)


def test_a_frame_past_the_limit_cuts_only_its_own_connection(server):
    with connect(server) as link, connect(server) as other:
        link.socket.send(bytes(2 * wire.FRAME_LIMIT))
        with pytest.raises(shoal.UnavailableError):
            link.receive()
        assert_echoes(other)


def test_the_key_file_is_made_once_and_is_private(monkeypatch, tmp_path):
    monkeypatch.delenv("SHOAL_KEY")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    pairs, path = keys.key_pairs(), tmp_path / "shoal/key"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]
    path.chmod(0o644)
    with pytest.raises(PermissionError, match="0600"):
        keys.key_pairs()
    monkeypatch.setenv("SHOAL_KEY", path.read_text())
    assert keys.key_pairs() == pairs
    monkeypatch.setenv("SHOAL_KEY", "hunter2")
    with pytest.raises(ValueError, match="SHOAL_KEY has 7 characters"):
        keys.key_pairs()


def test_a_port_in_use_is_named(server):
    with pytest.raises(OSError, match=str(server.address)):
        shoal.Server(server.address)


def test_a_function_runs_on_a_task_with_its_output_and_traceback(server, capsys):
    def fail():
        print(os.environ["GREETING"])
        raise KeyError("as planned")

    with RemoteCall("worker 3", server.address, fail, {"GREETING": "hello"}) as call:
        with pytest.raises(KeyError, match="Raised on worker 3") as caught:
            call.result()
        assert call.done()
    assert "in fail" in "".join(traceback.format_tb(caught.tb))
    assert capsys.readouterr().out == "hello\n"


@pytest.mark.slow
def test_a_task_outlives_a_crash_and_ends_the_function_of_a_client_that_has_gone(server):
    with RemoteCall("worker 0", server.address, lambda: os._exit(3)) as call:
        with pytest.raises(shoal.UnavailableError, match="status 3"):
            call.result()
        before = set(psutil.Process().children())
        with RemoteCall("worker 0", server.address, lambda: time.sleep(1000)) as call:
            (child,) = set(psutil.Process().children()) - before
            assert not call.done()
    child.wait()
    with RemoteCall("worker 0", server.address, lambda: 6 * 7) as call:
        assert call.result() == 42
