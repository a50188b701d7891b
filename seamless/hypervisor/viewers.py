"""Count the connections to a VM's VNC and SPICE servers. libvirt reports only those that come and go."""

import contextlib
import socket
from xml.etree import ElementTree

from seamless.linux import libc, procfs


def count_viewers(xml: str, pid: int) -> int:
    """SPICE has a connection for each channel, as it has an event for each."""
    servers = ElementTree.fromstring(xml).findall("devices/graphics")
    places = {each.get(name) for each in servers for name in ("port", "tlsPort", "websocket")}
    places |= {listen.get("socket") for each in servers for listen in each.iterfind("listen")}
    descriptors = (number for number, link in procfs.descriptors(pid).items() if procfs.socket_inode(link))
    return sum(_served_at(pid, each) in places for each in descriptors) if servers else 0


def _served_at(pid: int, descriptor: int) -> str:
    """The port or path of a socket that has a peer."""
    with contextlib.suppress(OSError), socket.socket(fileno=libc.borrow_descriptor(pid, descriptor)) as link:
        link.getpeername()
        return str(link.getsockname() if link.family == socket.AF_UNIX else link.getsockname()[1])
    return ""
