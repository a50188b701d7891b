"""Who may read the metrics, judged from the kernel's table of sockets."""

import os
import pwd
import socket

import pytest

from seamless.linux.socket_rows import socket_rows
from seamless.orchestrator.api import metrics_access
from seamless.orchestrator.api.metrics_access import may_read
from seamless.protocol.state import Endpoint


@pytest.fixture
def client():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as link:
        yield link


def test_a_connection_is_listed_with_its_ends_and_owner(client):
    (row,) = (row for row in socket_rows("self", "tcp") if row.inode == os.fstat(client.fileno()).st_ino)
    assert (row.local, row.peer) == (Endpoint(*client.getsockname()), Endpoint(*client.getpeername()))
    assert row.uid == os.getuid()


@pytest.mark.parametrize("address", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_a_local_caller_is_judged_by_its_user(client, monkeypatch, address):
    caller = (address, client.getsockname()[1])
    assert may_read(None, caller)
    monkeypatch.setattr(metrics_access, "_is_reader", lambda uid: uid != os.getuid())
    assert not may_read(None, caller)


def test_a_local_caller_that_has_closed_its_socket_is_refused(client):
    caller = client.getsockname()
    client.close()
    assert not may_read(None, caller)


def test_prometheus_may_be_nobody_but_no_other_user():
    assert [metrics_access._is_reader(pwd.getpwnam(name).pw_uid) for name in ("nobody", "daemon")] == [True, False]


def test_a_caller_on_another_machine_is_admitted():
    assert may_read(None, ("192.0.2.99", 40000))
