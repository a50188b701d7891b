"""Tap devices. They are persistent, so that a restarted daemon finds them as they were."""

import contextlib
import errno
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from pyroute2 import IPRoute, NetlinkError

from seamless.linux import libc
from seamless.network import bpf
from seamless.protocol.errors import SeamlessError
from seamless.protocol.inventory import Interface

_TUNSETIFF, _TUNSETPERSIST, _TUNSETIFINDEX = 0x400454CA, 0x400454CB, 0x400454DA
_TUNATTACHFILTER, _TUNDETACHFILTER = 0x401054D5, 0x401054D6
_IFF_TAP, _IFF_NO_PI = 0x2, 0x1000  # The second is also IFF_NOFILTER, so an earlier daemon's filter ends with it.
_IFA_F_NODAD, _RTNH_F_ONLINK, _SCOPE_LINK = 0x2, 0x4, 253


@contextlib.contextmanager
def _opening(name: str, index: int = 0) -> Iterator[int]:
    """Create the device in this thread's network namespace, or attach to it. It stays open unless the block fails."""
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        if index:
            fcntl.ioctl(tap, _TUNSETIFINDEX, struct.pack("I", index))
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", os.fsencode(name), _IFF_TAP | _IFF_NO_PI))
        fcntl.ioctl(tap, _TUNSETPERSIST, 1)
        yield tap
    except BaseException as error:
        os.close(tap)
        if isinstance(error, (NetlinkError, OSError, ValueError, struct.error)):
            raise SeamlessError(f"the interface {name} cannot be set up: {error}") from error
        raise


def _set(family: str, device: str, **settings: int) -> None:
    for name, value in settings.items():
        with contextlib.suppress(FileNotFoundError):  # A host without IPv6.
            Path(f"/proc/sys/net/{family}/conf/{device}/{name}").write_text(str(value))


def open_gate_tap(name: str, like: str, address: str = "") -> int:
    """A tap on which the host's own stack stays silent, with the MTU and the MAC address of the VM's.

    A bridge takes the lowest address of its ports for its own, so another address could change it.
    """
    with _opening(name) as tap, IPRoute() as netlink:
        _set("ipv6", name, disable_ipv6=1)
        models = [link for index in netlink.link_lookup(ifname=like) for link in netlink.link("get", index=index)]
        alike = {key: link.get(key) for link in models for key in ("mtu", "address")}
        netlink.link("set", ifname=name, state="up", arp=False, **alike | ({"address": address} if address else {}))
    return tap


def set_filter(tap: int, program: bytes) -> None:
    """Of what can be read from it. An empty one lets all through. It waits while anybody changes a network device."""
    with bpf.reference_to(program) as reference:
        fcntl.ioctl(tap, _TUNATTACHFILTER if program else _TUNDETACHFILTER, reference)


def delete_link(name: str) -> None:
    with IPRoute() as netlink:
        for index in netlink.link_lookup(ifname=name):
            netlink.link("del", index=index)


def set_master(name: str, bridge: str | None) -> None:
    with IPRoute() as netlink:
        netlink.link("set", ifname=name, master=socket.if_nametoindex(bridge) if bridge else 0)


def copy_mtu(name: str, like: str) -> None:
    with IPRoute() as netlink:
        netlink.link("set", ifname=name, mtu=netlink.link("get", ifname=like)[0].get("mtu"))


def has_master(name: str) -> bool:
    with IPRoute() as netlink:
        return any(netlink.link("get", index=index)[0].get("master") for index in netlink.link_lookup(ifname=name))


def open_sink_tap(network: str, interface: Interface) -> int:
    """Give the sink the guest's interface, down to its name and index, which servers remember."""
    if not interface.name.isprintable() or any(character in interface.name for character in "/%"):
        raise SeamlessError(f"the guest has an interface with the impossible name {interface.name!r}")
    with libc.in_network(network):
        names = dict(socket.if_nameindex())
        with _opening(interface.name, 0 if interface.index in names else interface.index) as tap:
            if interface.name not in names.values():
                _configure(interface)
    return tap


def _configure(interface: Interface) -> None:
    _set("ipv6", interface.name, addr_gen_mode=1, accept_ra=0, accept_dad=0, disable_ipv6=0)
    _set("ipv4", interface.name, rp_filter=0)
    _set("ipv4", "all", rp_filter=0, forwarding=0)
    index = socket.if_nametoindex(interface.name)
    with IPRoute() as netlink:
        netlink.link("set", index=index, address=interface.mac, mtu=interface.mtu, state="up")
        for address in map(ipaddress.ip_interface, interface.addresses):
            flags = {"flags": _IFA_F_NODAD} if address.version == 6 else {}
            netlink.addr("replace", index=index, address=str(address.ip), prefixlen=address.network.prefixlen, **flags)
        for route in sorted(interface.routes, key=lambda route: route.gateway is not None):
            network = ipaddress.ip_network(route.destination)
            family = socket.AF_INET if network.version == 4 else socket.AF_INET6
            way = {"gateway": route.gateway, "flags": _RTNH_F_ONLINK} if route.gateway else {"scope": _SCOPE_LINK}
            try:
                netlink.route("add", family=family, dst=str(network), oif=index, priority=route.metric, **way)
            except NetlinkError as error:
                if error.code != errno.EEXIST:
                    raise
