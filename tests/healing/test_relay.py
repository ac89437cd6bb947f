"""The relay fails in the ways that it says, or the tests that stand on it would prove nothing."""

import contextlib
import errno
import socket

import pytest

from greenpool.testing import Relay
from tests.support import PATIENCE, Task
from tools.servers import HOST


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def server(stack):
    return stack.enter_context(socket.create_server((HOST, 0)))


@pytest.fixture
def relay(stack, server):
    return stack.enter_context(Relay(server.getsockname()[1]))


@pytest.fixture
def connect(stack, server, relay):
    def connect(server=server):
        near = stack.enter_context(socket.create_connection((HOST, relay.port), PATIENCE))
        return near, server and stack.enter_context(server.accept()[0])

    return connect


def is_silent(near, far=None):
    near.sendall(b"?")
    reader = far or near
    reader.settimeout(0.1)
    with contextlib.suppress(TimeoutError):
        reader.recv(1)
        return False
    return True


def works(near, far):
    near.sendall(b"?")
    far.sendall(far.recv(1))
    return near.recv(1) == b"?"


def test_it_passes_on_more_than_its_buffers_hold_and_then_the_end(connect):
    near, far = connect()
    sending = Task(lambda: (near.sendall(bytes(range(256)) * 40_000), near.close()))
    assert b"".join(iter(lambda: far.recv(1 << 20), b"")) == bytes(range(256)) * 40_000
    sending.result()


def test_only_what_was_touched_in_an_outage_stays_silent(relay, connect):
    touched, untouched = connect(), connect()
    assert works(*untouched)
    relay.go_silent()
    new, _ = connect(None)
    assert is_silent(*touched)
    relay.come_back()
    assert is_silent(*touched) and is_silent(new)
    assert works(*untouched) and works(*connect())
    assert relay.accepted == 4


def test_a_forgotten_connection_does_not_even_hear_the_server_leave(relay, connect):
    near, far = connect()
    relay.forget()
    assert is_silent(near, far)
    far.close()
    assert is_silent(near)
    assert works(*connect())


def test_a_reset_hits_the_chosen_connections(relay, connect):
    (near, far), spared = connect(), connect()
    relay.reset([far.getpeername()[1]])
    assert near.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNRESET
    assert works(*spared)


def test_only_new_connections_follow_a_new_target(stack, relay, connect):
    old, other = connect(), stack.enter_context(socket.create_server((HOST, 0)))
    relay.retarget(other.getsockname()[1])
    assert works(*connect(other)) and works(*old)
