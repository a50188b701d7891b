"""Read a running domain's hardware from libvirt's XML."""

import re
from xml.etree import ElementTree

from seamless.hypervisor.machine import Hardware
from seamless.hypervisor.saved_image import SHARED_FILE, backing_of
from seamless.protocol.guest import CHANNEL_NAME
from seamless.protocol.nic import Nic

METADATA_URI = "urn:seamless:1"
_UNDIVERTABLE = {"direct": "macvtap", "hostdev": "SR-IOV", "user": "user-mode networking", "vhostuser": "vhost-user"}
_PINNED_MEMORY = {
    "memoryBacking/hugepages": "it uses huge pages, which cannot be swapped",
    "memoryBacking/locked": "its memory is locked",
    "devices/hostdev[@type='pci']": "a device is passed through to it, which pins its memory",
    "devices/hostdev[@type='mdev']": "a device is passed through to it, which pins its memory",
    "launchSecurity": "its memory is encrypted, and so pinned",
}
_UNSAVEABLE = {
    "devices/hostdev[@type='pci']": "a device is passed through to it",
    "devices/hostdev[@type='mdev']": "a device is passed through to it",
    "devices/hostdev[@type='scsi']": "a device is passed through to it",
    "devices/filesystem": "it shares a folder of the host's",
    "devices/shmem": "it shares memory with other processes",
    "devices/video/model/acceleration[@accel3d='yes']": "it has accelerated graphics",
    "devices/disk/target[@bus='nvme']": "it has an emulated NVMe disk",
    "launchSecurity": "its memory is encrypted",
}
_TSC_BEFORE_KVM_CLOCK = (
    "cpu/feature[@name='invtsc'][@policy='require']",
    "cpu[@migratable='off']",
    "clock/timer[@name='kvmclock'][@present='no']",
    "features/kvm/hidden[@state='on']",
)
_LEASES = (
    "libvirt gives up the leases on its disks while it is paused, so another host could start it; "
    "parking needs a host without `lock_manager` in qemu.conf"
)


def _attribute(element: ElementTree.Element, path: str, name: str) -> str:
    found = element.find(path)
    return found.get(name, "") if found is not None else ""


def has_metadata(xml: str, namespace: str, element: str) -> bool:
    return ElementTree.fromstring(xml).find(f"metadata/{{{namespace}}}{element}") is not None


def is_marked(xml: str) -> bool:
    return has_metadata(xml, METADATA_URI, "parked")


def has_lock_manager(qemu_conf: str) -> bool:
    return bool(re.search(r"""^\s*lock_manager\s*=\s*["'](?!nop["'])""", qemu_conf, re.MULTILINE))


def _save_obstacle(domain: ElementTree.Element, is_persistent: bool) -> str:
    if not is_persistent:
        return "it is transient"
    has_invariant_tsc = domain.find("cpu/feature[@name='invtsc'][@policy='require']") is not None
    if has_invariant_tsc and not _attribute(domain, "clock/timer[@name='tsc']", "frequency"):
        return "its CPU has `invtsc`, and its clock names no frequency"
    return next((why for path, why in _UNSAVEABLE.items() if domain.find(path) is not None), "")


def read_hardware(xml: str, pid: int, is_persistent: bool = True, holds_leases: bool = False) -> Hardware:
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
    channels = {_attribute(each, "target", "name"): each for each in domain.iterfind("devices/channel")}
    connected = {name for name, each in channels.items() if _attribute(each, "target", "state") == "connected"}
    terminals = (*domain.iterfind("devices/serial[@type='pty']"), *domain.iterfind("devices/console[@type='pty']"))
    return Hardware(
        uuid=domain.findtext("uuid", ""),
        pid=pid,
        memory_bytes=int(domain.findtext("memory", "0")) * 1024,
        nics=tuple(nics),
        agent_channel=_attribute(channels[CHANNEL_NAME], "source", "path") if CHANNEL_NAME in channels else "",
        has_qemu_agent="org.qemu.guest_agent.0" in connected,
        offers_tsc=any(domain.find(path) is not None for path in _TSC_BEFORE_KVM_CLOCK),
        consoles=tuple(sorted({_attribute(each, "source", "path") for each in terminals} - {""})),
        has_balloon=_attribute(domain, "devices/memballoon", "model").startswith("virtio"),
        balloon_gives_way=_attribute(domain, "devices/memballoon", "autodeflate") == "on",
        network_obstacle=network_obstacle,
        memory_obstacle=next((why for path, why in _PINNED_MEMORY.items() if domain.find(path) is not None), ""),
        tsc_runs_on=domain.get("type") == "kvm",
        pause_obstacle=_LEASES if holds_leases else "",
        save_obstacle=_save_obstacle(domain, is_persistent),
        shares_ram=backing_of(xml) == SHARED_FILE,
    )
