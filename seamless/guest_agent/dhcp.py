"""The guest's DHCP leases, and how each client is made to renew one without letting go of the address."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from seamless.guest_agent.real_time import Parks
from seamless.guest_agent.timers import span_seconds
from seamless.linux.address_lifetimes import Address
from seamless.linux.programs import run
from seamless.linux.systemd import environment_for_children

CLIENT_PORT = 68
_NO_SERVER = "192.0.2.0"
_RENEWING_SECONDS, _RETRY_SECONDS = 15, 60
_ROUNDING_SECONDS = 2.5  # The client and the kernel each round a lifetime to whole seconds.


@dataclass(frozen=True)
class Lease:
    index: int
    interface: str
    address: str
    granted_at: float  # on the monotonic clock, like the two below
    expires_at: float
    asked_at: Optional[float] = None  # when the agent last asked the client to renew

    def due_in_seconds(self, parks: Parks, now: float) -> float:
        """In real time. First at half of the lease, RFC 2131's default, and then each time that a quarter of the rest
        has passed: a client may go by a later time of its own, and the server may be down."""
        length, age = self.expires_at - self.granted_at, parks.seconds_since(self.granted_at, now)
        if self.asked_at is None:
            return length / 2 - age
        waited = parks.seconds_since(self.asked_at, now)
        return max(_RETRY_SECONDS, abs(length - age + waited) / 4) - waited

    def is_being_renewed(self, parks: Parks, now: float) -> bool:
        return self.asked_at is not None and parks.seconds_since(self.asked_at, now) < _RENEWING_SECONDS

    def ask_in_seconds(self, parks: Parks, now: float) -> float | None:
        """None while no park has put the client's own clock back."""
        return self.due_in_seconds(parks, now) if parks.slept_since(self.granted_at) else None


def current_leases(addresses: Iterable[Address], known: Iterable[Lease], root: Path = Path("/")) -> tuple[Lease, ...]:
    """Clients also rewrite an address without renewing it, so a lease is new only if its end has moved."""
    by_address = {(lease.index, lease.address): lease for lease in known}
    leases = []
    for each in addresses:
        expires_at = each.expires_at if each.expires_at < math.inf else each.updated_at + _hidden_seconds(each, root)
        if expires_at == math.inf:
            continue
        lease = by_address.get((each.index, each.address))
        if lease is None or abs(lease.expires_at - expires_at) > _ROUNDING_SECONDS:
            lease = Lease(each.index, each.interface, each.address, each.updated_at, expires_at)
        leases.append(lease)
    return tuple(leases)


def _hidden_seconds(address: Address, root: Path) -> float:
    """With `KeepConfiguration`, systemd-networkd makes a leased address permanent. It sets it again at each renewal."""
    with contextlib.suppress(OSError):
        lease = dict(
            re.findall(r"^(\w+)=(.*)", (root / f"run/systemd/netif/leases/{address.index}").read_text(), re.MULTILINE)
        )
        if lease.get("ADDRESS") == address.address and (lifetime := lease.get("LIFETIME", "")):
            return int(lifetime) if lifetime.isdecimal() else span_seconds(lifetime) or math.inf  # as of systemd 255
    return math.inf


def ask_to_renew(lease: Lease, root: Path = Path("/")) -> None:
    """A client's files outlast its hold on the NIC, so each that may have the lease is asked, even if another fails."""
    with contextlib.ExitStack() as asking:
        if (root / f"run/systemd/netif/leases/{lease.index}").exists():
            asking.callback(run, "networkctl", "renew", str(lease.index), env=environment_for_children())
        if (dhcpcd := _dhcpcd_pid(lease.interface, root)) is not None:
            asking.callback(os.kill, dhcpcd, signal.SIGUSR1)  # `dhcpcd --renew` might also start a second dhcpcd.
        if _is_managed_by_network_manager(lease.index, root):
            asking.callback(_ask_network_manager, lease.interface)
        # dhclient has no such command. Its timers go by the wall clock, and it looks at them after each packet.
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            sender.sendto(b"\0", (lease.address, CLIENT_PORT))


def _ask_network_manager(interface: str) -> None:
    """It has no such command, but asks again when an IPv4 setting changes. This change means nothing, and is undone."""
    for sign in "+-":
        change = (f"{sign}ipv4.dhcp-reject-servers", _NO_SERVER)
        run("nmcli", "device", "modify", interface, *change, env=environment_for_children())


def _dhcpcd_pid(interface: str, root: Path) -> int | None:
    names = [f"dhcpcd{joint}{interface}{family}.pid" for joint in "/-" for family in ("-4", "")]
    for name in (*names, "dhcpcd/pid", "dhcpcd.pid"):
        with contextlib.suppress(OSError, ValueError):
            pid = int((root / "run" / name).read_text())
            if (root / f"proc/{pid}/comm").read_text().startswith("dhcpcd"):
                return pid
    return None


def _is_managed_by_network_manager(index: int, root: Path) -> bool:
    try:
        return b"managed=true" in (root / f"run/NetworkManager/devices/{index}").read_bytes().split()
    except OSError:
        return False
