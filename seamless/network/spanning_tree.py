"""A Linux bridge with STP passes nothing through a new port for twice its forward delay."""

import socket
from collections.abc import Callable

from pyroute2 import IPRoute, NetlinkError

from seamless.linux.waiting import wait_until

_FORWARDING = 3
_MOST_SECONDS = 65  # The longest forward delay is 30 s.


def is_mute(port: str) -> bool:
    try:
        with IPRoute() as netlink:
            (link,) = netlink.link("get", index=socket.if_nametoindex(port))
    except (NetlinkError, OSError):  # It has gone.
        return False
    state = link.get_nested("IFLA_LINKINFO", "IFLA_INFO_SLAVE_DATA", "IFLA_BRPORT_STATE")
    return state not in (_FORWARDING, None)


def await_forwarding(port: str, proceed: Callable[[], None] = lambda: None) -> bool:
    def forwards() -> bool:
        proceed()
        return not is_mute(port)

    return wait_until(forwards, _MOST_SECONDS, every_seconds=0.05)
