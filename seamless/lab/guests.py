"""The lab's VMs: booted once, saved, and from then on restored."""

import contextlib
import os
import re
import shlex
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from seamless.hypervisor import direct
from seamless.install.agent_bundle import build_agent, install_script
from seamless.lab import fleet, layout
from seamless.lab.images import Report, cached
from seamless.lab.network import on_client
from seamless.linux import procfs
from seamless.linux.programs import ProgramFailed, run
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import SeamlessError

_TRANSLATION_MIB = 256
# Under QEMU 7.2's emulation, cmpxchg16b can leave garbage in the flags register, and the guest's kernel then panics.
_EMULATED_CPU = "<cpu mode='custom'><model>qemu64</model><feature policy='disable' name='cx16'/></cpu>"
_QUOTA_PERIOD_MICROSECONDS = 100_000


def accelerator() -> str:
    return "KVM" if procfs.cpu_virtualises() and os.access("/dev/kvm", os.R_OK | os.W_OK) else "software emulation"


def domain_xml(vm: layout.Station, image: Path, memory_mib: int, network: str) -> str:
    kvm = accelerator() == "KVM"
    # The emulator's translations count as the VM's memory. A smaller cache is flushed at every park.
    features = "" if kvm else f"<tcg><tb-cache unit='MiB'>{_TRANSLATION_MIB}</tb-cache></tcg>"
    return f"""
    <domain type='{"kvm" if kvm else "qemu"}'>
      <name>{vm.name}</name>
      <uuid>5ea31e55-0000-4000-8000-{vm.number:012x}</uuid>
      <memory unit='MiB'>{memory_mib}</memory>
      <vcpu>1</vcpu>
      <resource><partition>/{layout.NAME}</partition></resource>
      <os>
        <type arch='x86_64' machine='pc'>hvm</type>
        <kernel>{image}/vmlinuz</kernel>
        <initrd>{image}/initrd.img</initrd>
        <cmdline>root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 systemd.hostname={vm.name}</cmdline>
      </os>
      <features><acpi/>{features}</features>
      {"<cpu mode='host-passthrough'/>" if kvm else _EMULATED_CPU}
      <devices>
        <disk type='file' device='disk'>
          <driver name='qemu' type='qcow2' cache='unsafe'/>
          <source file='{layout.STATE}/{vm.name}.qcow2'/>
          <target dev='vda' bus='virtio'/>
        </disk>
        <controller type='usb' model='none'/>
        <interface type='bridge'>
          <mac address='{vm.mac}'/>
          <source bridge='{layout.BRIDGE}'/>
          {"<virtualport type='openvswitch'/>" if network == "ovs" else ""}
          <model type='virtio'/>
          <driver name='qemu'><host csum='off' gso='off' tso4='off' tso6='off' ecn='off' ufo='off'/></driver>
          <rom enabled='no'/>
        </interface>
        <serial type='pty'><log file='{layout.LOGS}/{vm.name}-console.log'/></serial>
        <channel type='unix'><target type='virtio' name='org.seamless.agent.0'/></channel>
        <rng model='virtio'><backend model='random'>/dev/urandom</backend></rng>
        <memballoon model='virtio' autodeflate='on'/>
      </devices>
    </domain>"""


def ssh(name: str, script: str, stdin: bytes = b"", timeout: float = 120) -> str:
    return run(
        *on_client(), "ssh", "-oBatchMode=yes", "-oConnectTimeout=20", name, script, stdin=stdin, timeout=timeout
    )


def _refresh(vm: layout.Station) -> None:
    """Give the guest today's time and this release's agent."""
    clock = f"date -s @{time.time() + 1:.0f} >/dev/null"
    linger = "install -D /dev/null /var/lib/systemd/linger/root"  # Else each login starts systemd's user manager anew.
    ssh(vm.name, f"{clock} && {linger} && sh -c {shlex.quote(install_script())}", stdin=build_agent())


def use_dhcp(vm: layout.Station) -> None:
    """Over IPv6, whose address stays as it is."""
    ssh(
        vm.ipv6,
        f"sed -i 's,^Address={vm.ipv4}/.*,DHCP=ipv4,' /etc/systemd/network/{vm.name}.network && networkctl reload && "
        "until ip -4 address show dynamic | grep -q inet; do sleep 0.5; done",
    )


def await_boot(vm: layout.Station) -> None:
    def booted() -> bool:
        try:
            return bool(ssh(vm.name, "systemctl is-system-running --wait; true", timeout=300))
        except ProgramFailed:
            return False

    if not wait_until(booted, 600, every_seconds=2):
        console = (layout.LOGS / f"{vm.name}-console.log").read_text(errors="replace")[-1500:]
        raise SeamlessError(f"{vm.name} did not boot within 10 minutes. Its console ends:\n{console}")


def start_guest(
    vm: layout.Station, image: Path, memory_mib: int, network: str, report: Report, shared_disk: bool = False
) -> None:
    with direct.connect(layout.LIBVIRT_URI) as connection:
        xml = domain_xml(vm, image, memory_mib, network)
        domain = connection.defineXML(xml)
        disk = layout.STATE / f"{vm.name}.qcow2"

        def boot_and_save(folder: Path) -> None:
            run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", image / "disk.raw", disk)
            domain.create()
            await_boot(vm)
            _refresh(vm)
            domain.save(str(folder / "memory"))
            shutil.copy(disk, folder / "disk.qcow2")

        # A saved VM can be restored on either kind of bridge, but only by the QEMU that saved it.
        hardware = domain_xml(vm, image, memory_mib, "").replace(str(layout.STATE), "").replace(f"/{layout.NAME}<", "<")
        recipe = (hardware, connection.getVersion(), (image / "complete").stat().st_mtime)
        saved = cached(vm.name, recipe, boot_and_save, report, f"Booting {vm.name} under {accelerator()}")
        report(f"Restoring {vm.name} at {vm.ipv4}: {memory_mib} MiB, {accelerator()}")
        shutil.copy(saved / "disk.qcow2", disk)
        if shared_disk:
            source = f"<source protocol='nbd'><host transport='unix' socket='{fleet.share_disk(disk)}'/></source>"
            storage = f"<disk type='network' device='disk'><driver name='qemu' type='raw' cache='none'/>{source}"
            domain = connection.defineXML(re.sub(r"<disk .*?(?=<target)", storage, xml, count=1, flags=re.DOTALL))
        connection.restoreFlags(str(saved / "memory"), domain.XMLDesc())
        _refresh(vm)


@contextlib.contextmanager
def throttled(vm: str, cores: float) -> Iterator[None]:
    """Hold a VM to a share of a core."""
    limit = ("virsh", "--connect", layout.LIBVIRT_URI, "schedinfo", vm, "--live", "--set")
    run(*limit, f"global_quota={round(cores * _QUOTA_PERIOD_MICROSECONDS)}")
    try:
        yield
    finally:
        run(*limit, "global_quota=-1")
