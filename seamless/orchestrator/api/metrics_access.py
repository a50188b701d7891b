"""The metrics name every VM, so on the host itself only root and the monitoring user may read them."""

import ipaddress
import os
import pwd
import socket
from typing import Any

from seamless.linux.socket_rows import socket_rows

# Prometheus is `nobody` in its container image, and in some packages.
READERS = ("root", "prometheus", "alloy", "grafana-agent", "telegraf", "vmagent", "nobody")
MOST_CLIENTS, _SILENT_SECONDS = 32, 10.0


class Readers:
    """Each client costs a thread until it leaves, so their number and their silence are bounded."""

    def __init__(self) -> None:
        self._links: list[socket.socket] = []

    def admit(self, link: socket.socket, client: Any) -> bool:
        self._links = [each for each in self._links if each.fileno() >= 0]
        if is_admitted := len(self._links) < MOST_CLIENTS and may_read(link, client):
            link.settimeout(_SILENT_SECONDS)
            self._links.append(link)
        return is_admitted


def may_read(_request: object, client: Any) -> bool:
    """A caller on another machine is admitted: the operator chose to listen there."""
    address = ipaddress.ip_address(client[0].removeprefix("::ffff:").partition("%")[0])
    rows = (row for row in socket_rows("thread-self", "tcp") if row.local.port == client[1])
    # A socket that is closed already has no inode, and shows root as its owner.
    owners = {row.uid if row.inode else -1 for row in rows if ipaddress.ip_address(row.local.address) == address}
    return all(map(_is_reader, owners)) if owners else not address.is_loopback


def _is_reader(uid: int) -> bool:
    try:
        return uid == os.getuid() or pwd.getpwuid(uid).pw_name in READERS
    except KeyError:
        return False
