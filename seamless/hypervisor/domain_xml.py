"""Read a running domain's hardware from libvirt's XML."""

from xml.etree import ElementTree

from seamless.hypervisor.machine import Hardware
from seamless.protocol.guest import CHANNEL_NAME
from seamless.protocol.nic import Nic

_UNDIVERTABLE = {"direct": "macvtap", "hostdev": "SR-IOV", "user": "user-mode networking", "vhostuser": "vhost-user"}
_PINNED_MEMORY = {
    "memoryBacking/hugepages": "it uses huge pages, which cannot be swapped",
    "memoryBacking/locked": "its memory is locked",
    "devices/hostdev[@type='pci']": "a device is passed through to it, which pins its memory",
    "devices/hostdev[@type='mdev']": "a device is passed through to it, which pins its memory",
    "launchSecurity": "its memory is encrypted, and so pinned",
}


def _attribute(element: ElementTree.Element, path: str, name: str) -> str:
    found = element.find(path)
    return found.get(name, "") if found is not None else ""


def has_metadata(xml: str, namespace: str, element: str) -> bool:
    return ElementTree.fromstring(xml).find(f"metadata/{{{namespace}}}{element}") is not None


def read_hardware(xml: str, pid: int) -> Hardware:
    domain = ElementTree.fromstring(xml)
    nics, network_obstacle = [], ""
    for interface in domain.iterfind("devices/interface"):
        kind, mac = interface.get("type", ""), _attribute(interface, "mac", "address")
        bridge, tap = _attribute(interface, "source", "bridge"), _attribute(interface, "target", "dev")
        if _attribute(interface, "link", "state") == "down":  # It carries nothing, so nobody may answer for it.
            continue
        if kind in ("bridge", "network") and bridge and tap:
            filtered = any(interface.find(path) is not None for path in ("filterref", "vlan", "port[@isolated='yes']"))
            nics.append(Nic(mac, tap, bridge, _attribute(interface, "virtualport", "type") == "openvswitch", filtered))
        else:
            how = _UNDIVERTABLE.get(kind, f"an interface of type {kind!r}")
            network_obstacle = f"its NIC {mac} uses {how}, which cannot be diverted; connect it to a bridge"
    channels = [
        each for each in domain.iterfind("devices/channel") if _attribute(each, "target", "name") == CHANNEL_NAME
    ]
    return Hardware(
        uuid=domain.findtext("uuid", ""),
        pid=pid,
        memory_bytes=int(domain.findtext("memory", "0")) * 1024,
        nics=tuple(nics),
        agent_channel=_attribute(channels[0], "source", "path") if channels else "",
        has_balloon=_attribute(domain, "devices/memballoon", "model").startswith("virtio"),
        balloon_gives_way=_attribute(domain, "devices/memballoon", "autodeflate") == "on",
        network_obstacle=network_obstacle,
        memory_obstacle=next((why for path, why in _PINNED_MEMORY.items() if domain.find(path) is not None), ""),
    )
