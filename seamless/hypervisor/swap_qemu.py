"""Move a paused VM from its QEMU to the installed one. RAM in a shared file stays where it is."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import libvirt
import libvirt_qemu

from seamless.hypervisor import places, ram_file, ties
from seamless.hypervisor.domain_xml import is_marked
from seamless.hypervisor.machine import Changed, Hardware
from seamless.hypervisor.saved_image import SHARED_FILE, Header, backing_of, with_backing
from seamless.hypervisor.shelf import Handle, await_rest, check_room, private_folder
from seamless.hypervisor.stream import Splitter
from seamless.hypervisor.ties import Ties
from seamless.linux import procfs
from seamless.linux.programs import run
from seamless.protocol.errors import Refused, SeamlessError
from seamless.service import faults

_CURE = "see that it runs, and that it has the VM's machine type"
_HELD = "seamless"  # a folder for root alone, as QEMU lets anybody read its file


def _emulator(xml: str) -> str:
    return ElementTree.fromstring(xml).findtext("devices/emulator", "")


def _defined(domain: libvirt.virDomain) -> str:
    return str(domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE))


def _ignore_shared(domain: libvirt.virDomain, state: bool) -> None:
    """libvirt has no call for this, and taints the QEMU, which is about to end."""
    arguments = {"capabilities": [{"capability": "x-ignore-shared", "state": state}]}
    request = json.dumps({"execute": "migrate-set-capabilities", "arguments": arguments})
    if error := json.loads(libvirt_qemu.qemuMonitorCommand(domain, request, 0)).get("error"):
        raise SeamlessError(f"its QEMU cannot leave the RAM out of a save: {error.get('desc')}")


class LibvirtQemuSwap:
    def __init__(self, handle: Handle, name: str, folder: Path) -> None:
        self._handle, self._name, self._folder = handle, name, folder
        self._state, self._rest, self._ties, self._old = (
            folder / each for each in ("state", "rest", "ties.json", "qemu")
        )

    @property
    def _ram(self) -> Path:
        """libvirt deletes the RAM's own name with its QEMU. This one is of no use in another boot of the host."""
        return places.ram_folder() / _HELD / f"{self._folder.stem}-{procfs.boot_id()}"

    def share_ram(self) -> None:
        with self._handle("change") as domain:
            if not domain.isPersistent() or backing_of(xml := _defined(domain)) is None:
                raise Refused("it is transient, or its definition has NUMA nodes or a <memoryBacking> of its own")
            domain.connect().defineXML(with_backing(xml, SHARED_FILE))

    def check(self) -> None:
        with self._handle("check the installed QEMU for") as domain:
            live = ElementTree.fromstring(domain.XMLDesc())
            kind = live.findall("os/type")[0]
            wanted = (_emulator(_defined(domain)), kind.get("arch"), kind.get("machine"), live.get("type"))
            try:
                domain.connect().getDomainCapabilities(*wanted)
            except libvirt.libvirtError as error:
                raise Refused(f"{wanted[0]} cannot take it: {error}; {_CURE}") from None

    def unplug(self, hardware: Hardware, needed_bytes: int) -> None:
        self.clear()
        private_folder(self._folder)
        check_room(self._folder, 0 if hardware.shares_ram else needed_bytes)
        if hardware.is_outdated():
            shutil.copy(f"/proc/{hardware.pid}/exe", self._old)
        with self._handle("save") as domain:
            if hardware.shares_ram:
                if not (area := ram_file.ram_area(hardware.pid, hardware.memory_bytes)):
                    raise SeamlessError("its RAM is not one file")
                self._ram.parent.mkdir(0o700, exist_ok=True)
                os.link(area.name, self._ram)
                if not ram_file.runs_on(self._name, self._ram):
                    raise SeamlessError(f"its RAM is not in {area.name}")
                _ignore_shared(domain, True)
            Ties(started=places.last_start(self._name)).write(self._ties)
            domain.saveFlags(str(self._state), None, libvirt.VIR_DOMAIN_SAVE_PAUSED)
        self._tie()

    def _tie(self) -> None:
        """The disks are not synced, as clients are waiting. A power cut may so make them look changed."""
        disks = {each: ties.stamp(each) for each in ties.own_disks(Header.read(self._state).xml)}
        Ties(disks=disks, started=places.last_start(self._name)).write(self._ties)

    def is_unplugged(self) -> bool:
        with contextlib.suppress(OSError, SeamlessError):
            Header.read(self._state)
            return True
        return False

    def replug_paused(self, hardware: Hardware) -> str:
        with self._handle("restore") as domain:
            await_rest(domain)
            if hardware.is_alive():
                if hardware.shares_ram:
                    _ignore_shared(domain, False)
                return "it could not be saved"
            if domain.isActive():
                is_unchecked = hardware.shares_ram and domain.state()[0] == libvirt.VIR_DOMAIN_PAUSED
                is_ours = is_marked(domain.XMLDesc()) and self.is_unplugged()
                if not (is_unchecked and is_ours) or ram_file.runs_on(self._name, self._ram):
                    self._state.unlink(missing_ok=True)
                    return ""
                domain.destroy()
                self._tie()
            if not self.is_unplugged() or (hardware.shares_ram and not self._ram.exists()):
                self._state.unlink(missing_ok=True)
                return ""
            refusal = self._restore(domain, hardware.shares_ram)
            faults.point("upgrade.restored")
            self._state.unlink()  # It is stale from the VM's first instruction.
            ties.sync(self._folder)
            return refusal

    def _restore(self, domain: libvirt.virDomain, shares_ram: bool) -> str:
        known = Ties.read(self._ties)
        has_run = places.last_start(self._name) not in (known.started, "")
        if has_run or ties.changed(known.disks):
            raise Changed(
                "it has been started, or its disks have changed, since it was stopped for its upgrade, and the guest "
                f"would ruin them; boot it afresh with `virsh start {self._name}`"
            )
        header, defined = Header.read(self._state), _defined(domain)
        old, backing = _emulator(header.xml), backing_of(defined)
        if not shares_ram and backing is not None and backing_of(header.xml) is not None:
            header = header.with_backing(backing)
        try:
            self._start(domain, header.with_emulator(_emulator(defined)), shares_ram)
        except (libvirt.libvirtError, SeamlessError) as error:
            try:
                with ram_file.standing_in(self._old, Path(old)) if self._old.exists() else contextlib.nullcontext():
                    self._start(domain, header, shares_ram)
            except Exception:
                self._tie()
                raise
            return str(error)
        return ""

    def _start(self, domain: libvirt.virDomain, header: Header, shares_ram: bool) -> None:
        if shares_ram:
            self._rest.touch(0o600)
            self._rest.write_bytes(header.packed() + Splitter(self._state.read_bytes(), header.size_bytes).rest())
            ram_file.restore_paused(domain, self._rest, self._ram, is_shared=True)
            return
        original = Header.read(self._state)
        header.write(self._state)
        try:
            domain.connect().restoreFlags(str(self._state), None, libvirt.VIR_DOMAIN_SAVE_PAUSED)
        finally:
            original.write(self._state)
        # QEMU has looked at every page, and so a shared file has them all.
        with contextlib.suppress(SeamlessError, libvirt.libvirtError):
            number = domain.connect().lookupByName(self._name).ID()
            for ram in places.ram_folder().glob(f"{number}-*/*") if backing_of(header.xml) == SHARED_FILE else ():
                run("fallocate", "--dig-holes", ram, timeout=600)

    def clear(self) -> None:
        if self._old.exists():
            with contextlib.suppress(SeamlessError), self._handle("describe") as domain:
                for xml in (domain.XMLDesc(), _defined(domain)):
                    ram_file.stand_down(self._old, Path(_emulator(xml)))
        for held in self._ram.parent.glob(f"{self._folder.stem}-*"):
            held.unlink()
        shutil.rmtree(self._folder, ignore_errors=True)
