"""Count the connections to a VM's VNC and SPICE servers. libvirt reports only those that come and go."""

from xml.etree import ElementTree

from seamless.linux import procfs
from seamless.linux.socket_rows import socket_rows

_ESTABLISHED, _UNIX_CONNECTED = 1, "03"


def count_viewers(xml: str, pid: int) -> int:
    """SPICE has a connection for each channel, as it has an event for each."""
    if not (servers := ElementTree.fromstring(xml).findall("devices/graphics")):
        return 0
    ports = {each.get(name) for each in servers for name in ("port", "tlsPort", "websocket")}
    paths = {listen.get("socket") for each in servers for listen in each.iterfind("listen")}
    inodes = {
        row.inode for row in socket_rows(pid, "tcp") if row.state == _ESTABLISHED and str(row.local.port) in ports
    }
    for line in procfs.text(f"/proc/{pid}/net/unix").splitlines()[1:]:
        words = line.split(None, 7)
        if len(words) == 8 and words[5] == _UNIX_CONNECTED and words[7] in paths:
            inodes.add(int(words[6]))
    return len(inodes.intersection(map(procfs.socket_inode, procfs.descriptors(pid).values())) - {0})
