"""The metrics name every VM, so on the host itself only root and the monitoring user may read them."""

import contextlib
import ipaddress
import os
import pwd
from typing import Any

from seamless.linux import procfs

READERS = ("root", "prometheus", "alloy", "grafana-agent", "telegraf", "vmagent")


def may_read(_request: object, client: Any) -> bool:
    """A caller on another machine is admitted: the operator chose to listen there."""
    address = ipaddress.ip_address(client[0].removeprefix("::ffff:").partition("%")[0])
    words = (address.packed[at : at + 4][::-1].hex().upper() for at in range(0, len(address.packed), 4))
    local_end = f"{''.join(words)}:{client[1]:04X}"
    owners = set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError):
            rows = (line.split() for line in procfs.text(f"/proc/thread-self/net/{table}").splitlines()[1:])
            # A socket that is closed already has no inode, and shows root as its owner.
            owners |= {int(row[7]) if row[9] != "0" else -1 for row in rows if row[1].endswith(local_end)}
    return all(map(_is_reader, owners)) if owners else not address.is_loopback


def _is_reader(uid: int) -> bool:
    try:
        return uid == os.getuid() or pwd.getpwuid(uid).pw_name in READERS
    except KeyError:
        return False
