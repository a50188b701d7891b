"""Guests without our agent, on a host whose Docker is stopped. All of these tests are long."""

import contextlib
import os
import re
import signal

import pytest

from seamless.hypervisor import direct
from seamless.lab import guests, images, layout
from seamless.linux.programs import run
from seamless.sink.image import SUITE
from tests.driving import supervisor_stopped
from tests.vm.real_vm import RealVm, add_qemu_agent, lab, remove_agent

PACKAGES = ("busybox-static", "dropbear-bin", "qemu-guest-agent", "util-linux-extra", "xrdp")  # with `hwclock`
LEASE_SECONDS = 120
VNC = layout.RUN / "vnc.sock"


def start_busybox(station, bridge_kind):
    """The lab's image, in which nothing runs but busybox and Dropbear. It has both kinds of console."""
    image = images.guest_image(PACKAGES, SUITE, print)
    script = (
        "export PATH=/usr/sbin:/usr/bin; B=busybox; $B mount -t proc p /proc; $B mkdir -p /dev/pts /etc/dropbear; "
        "$B mount -t devpts d /dev/pts; modprobe -a virtio_net virtio_rng; "
        f"$B ip address add {station.ipv4}/24 dev eth0; $B ip link set eth0 up; "
        "dropbearconvert openssh dropbear /etc/ssh/ssh_host_ed25519_key /tmp/key; dropbear -r /tmp/key; "
        "$B httpd -h /var/www/html; exec $B sh"
    )
    xml = guests.domain_xml(station, image, 256, bridge_kind)
    xml = xml.replace("</cmdline>", f' init=/usr/bin/busybox -- sh -c "{script}"</cmdline>')
    consoles = f"<serial type='pty'/><graphics type='vnc'><listen type='socket' socket='{VNC}'/></graphics>"
    xml = re.sub(r"<serial .*?</channel>", consoles, xml, flags=re.DOTALL)
    disk = layout.STATE / f"{station.name}.qcow2"
    run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", image / "disk.raw", disk)
    with direct.connect(layout.LIBVIRT_URI) as connection:
        connection.defineXML(xml).create()
    guests.await_boot(station)


@pytest.fixture(scope="package")
def bare_lab(bridge_kind):
    with lab(bridge_kind, vms=2, packages=PACKAGES, lease_seconds=LEASE_SECONDS):
        for station in layout.VMS[:2]:
            guests.ssh(station.name, "systemctl stop '*.timer' 'apt-daily*'")  # They have days to make up for.
            remove_agent(station.name)
        add_qemu_agent(layout.VMS[1].name)
        start_busybox(layout.VMS[2], bridge_kind)
        with supervisor_stopped():
            os.kill(layout.service_pid("dockerd"), signal.SIGKILL)
            yield


@pytest.fixture
def vms(bare_lab):
    """Debian with neither agent, Debian with qemu-guest-agent, and busybox."""
    log = layout.LOGS / "daemon.log"
    start, vms = log.stat().st_size, [RealVm(station) for station in layout.VMS[:3]]
    with contextlib.ExitStack() as opened:
        opened.callback(lambda: print(log.read_bytes()[start:].decode()))
        for vm in vms:
            opened.callback(vm.api.wake, vm.name)
            opened.enter_context(vm.opened)
            opened.callback(vm.api.wake, vm.name)
        yield vms
    assert b"Traceback" not in log.read_bytes()
