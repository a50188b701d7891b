"""A VM's network interface, as the host sees it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Nic:
    mac: str
    tap: str
    bridge: str
    open_vswitch: bool
    filtered: bool = False  # by an nwfilter, a VLAN or port isolation, which libvirt ties to the tap
