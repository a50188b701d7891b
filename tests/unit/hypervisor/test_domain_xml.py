"""What a domain's XML rules out."""

import pytest

from seamless.config.settings import MIB
from seamless.hypervisor.domain_xml import has_lock_manager, read_hardware
from seamless.protocol.nic import Nic


def hardware(devices="", top=""):
    return read_hardware(f"<domain><uuid>u</uuid><memory>1024</memory>{top}<devices>{devices}</devices></domain>", 7)


def interface(kind, more=""):
    ends = "<mac address='52:54:00:00:00:01'/><source bridge='br0'/><target dev='vnet0'/>"
    return f"<interface type='{kind}'>{ends}{more}</interface>"


def test_an_ordinary_domain_has_no_obstacle():
    found = hardware(
        interface("bridge", "<virtualport type='openvswitch'/>")
        + interface("network", "<filterref filter='clean-traffic'/>")
        + "<channel><source path='qemu.sock'/><target name='org.qemu.guest_agent.0'/></channel>"
        + "<channel><source path='agent.sock'/><target name='org.seamless.agent.0'/></channel>"
        + "<memballoon model='virtio'/><hostdev type='usb'/>"
    )
    ends = ("52:54:00:00:00:01", "vnet0", "br0")
    assert found.nics == (Nic(*ends, True, False), Nic(*ends, False, True))
    assert (found.memory_bytes, found.agent_channel, found.has_balloon) == (MIB, "agent.sock", True)
    assert found.network_obstacle == found.memory_obstacle == ""


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        ("direct", "macvtap"),
        ("hostdev", "SR-IOV"),
        ("user", "user-mode"),
        ("vhostuser", "vhost-user"),
        ("vdpa", "vdpa"),
    ],
)
def test_one_nic_that_cannot_be_diverted_is_an_obstacle(kind, named):
    assert named in hardware(interface(kind) + interface("bridge")).network_obstacle


@pytest.mark.parametrize(
    ("xml", "named"),
    [
        ({"top": "<memoryBacking><hugepages/></memoryBacking>"}, "huge pages"),
        ({"top": "<memoryBacking><locked/></memoryBacking>"}, "locked"),
        ({"top": "<launchSecurity type='sev'/>"}, "encrypted"),
        ({"devices": "<hostdev type='pci'/>"}, "passed through"),
        ({"devices": "<hostdev type='mdev'/>"}, "passed through"),
    ],
)
def test_pinned_memory_is_an_obstacle(xml, named):
    assert named in hardware(**xml).memory_obstacle


INVARIANT_TSC = "<cpu><feature policy='require' name='invtsc'/></cpu>"


@pytest.mark.parametrize(
    ("xml", "named"),
    [
        ({"devices": "<filesystem><driver type='virtiofs'/></filesystem>"}, "folder"),
        ({"devices": "<hostdev type='pci'/>"}, "passed through"),
        ({"top": INVARIANT_TSC}, "invtsc"),
    ],
)
def test_what_cannot_be_saved_is_known_beforehand(xml, named):
    assert named in hardware(**xml).save_obstacle
    assert hardware(top=f"{INVARIANT_TSC}<clock><timer name='tsc' frequency='1'/></clock>").save_obstacle == ""
    assert "transient" in read_hardware("<domain/>", 7, is_persistent=False).save_obstacle


@pytest.mark.parametrize(
    ("line", "has_one"),
    [
        ('lock_manager = "lockd"', True),
        ("  lock_manager='sanlock' # ours\r", True),
        ('#lock_manager = "lockd"', False),
        ('lock_manager = "nop"', False),
    ],
)
def test_a_lock_manager_rules_out_a_pause(line, has_one):
    found = read_hardware("<domain/>", 7, holds_leases=has_lock_manager(f'user = "root"\n{line}\n'))
    assert ("leases" in found.pause_obstacle) == has_one
