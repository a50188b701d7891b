"""The lab's hosts, and what can happen to them."""

import contextlib

from seamless.client import Client
from seamless.lab import layout
from seamless.linux.programs import run

HOST1, HOST2, HOST3 = layout.HOSTS[:3]


def api(host):
    return Client(socket=host.socket)


@contextlib.contextmanager
def cut_off(host):
    run("ip", "-n", layout.FABRIC_NETNS, "link", "set", host.name, "down")
    try:
        yield
    finally:
        run("ip", "-n", layout.FABRIC_NETNS, "link", "set", host.name, "up")
