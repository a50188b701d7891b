"""The guest's DHCP leases, and how each client is made to renew one without letting go of the address."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from seamless.guest_agent.real_time import Parks
from seamless.linux.address_lifetimes import ExpiringAddress
from seamless.linux.programs import run
from seamless.linux.systemd import environment_for_children

CLIENT_PORT = 68
_RETRY_SECONDS = 60
_ROUNDING_SECONDS = 2.5  # The client and the kernel each round a lifetime to whole seconds.


@dataclass(frozen=True)
class Lease:
    index: int
    interface: str
    address: str
    granted_at: float  # on the monotonic clock, like the two below
    expires_at: float
    asked_at: Optional[float] = None  # when the agent last asked the client to renew

    def renewal_in_seconds(self, parks: Parks, now: float) -> float:
        """Until half of the lease has passed in real time, RFC 2131's default."""
        return (self.expires_at - self.granted_at) / 2 - parks.seconds_since(self.granted_at, now)

    def ask_in_seconds(self, parks: Parks, now: float) -> float | None:
        """None while no park has put the client's own clock back."""
        if not parks.slept_since(self.granted_at):
            return None
        if self.asked_at is not None:
            return self.asked_at + _RETRY_SECONDS - now
        return self.renewal_in_seconds(parks, now)


def current_leases(addresses: Iterable[ExpiringAddress], known: Iterable[Lease]) -> tuple[Lease, ...]:
    """Clients also rewrite an address without renewing it, so a lease is new only if its end has moved."""
    by_address = {(lease.index, lease.address): lease for lease in known}
    leases = []
    for each in addresses:
        lease = by_address.get((each.index, each.address))
        if lease is None or abs(lease.expires_at - each.expires_at) > _ROUNDING_SECONDS:
            lease = Lease(each.index, each.interface, each.address, each.updated_at, each.expires_at)
        leases.append(lease)
    return tuple(leases)


def ask_to_renew(lease: Lease, root: Path = Path("/")) -> None:
    dhcpcd = _dhcpcd_pid(lease.interface, root)
    if (root / f"run/systemd/netif/leases/{lease.index}").exists():
        run("networkctl", "renew", str(lease.index), env=environment_for_children())
    elif dhcpcd is not None:
        os.kill(dhcpcd, signal.SIGUSR1)  # as `dhcpcd --renew` does, which might also start a second dhcpcd
    elif _is_managed_by_network_manager(lease.index, root):
        run("nmcli", "device", "reapply", lease.interface, env=environment_for_children())
    else:
        # dhclient has no such command. Its timers go by the wall clock, and it looks at them after each packet.
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            sender.sendto(b"\0", (lease.address, CLIENT_PORT))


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
