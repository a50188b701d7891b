"""Lose packets inside one of the lab's namespaces."""

import contextlib

from seamless.lab import network
from seamless.linux.programs import run


@contextlib.contextmanager
def dropping(namespace, match):
    nft = (*network.inside(namespace), "nft")
    run(*nft, f"table ip test {{ chain in {{ type filter hook prerouting priority -450; {match} drop; }}; }}")
    try:
        yield
    finally:
        run(*nft, "delete table ip test")
