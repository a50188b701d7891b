"""A VM on disk. libvirt's managed save is the one true copy, so `virsh start` works with no daemon.

Beside it lies the same state laid out for a quick wake: the RAM as a flat file, which QEMU maps privately and reads on
demand, and the rest. If that is missing or in doubt, the whole image is restored.
"""

import contextlib
import logging
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import libvirt

from seamless.hypervisor import places, ram_file, stream, ties, wake_pages
from seamless.hypervisor.domain_xml import is_marked
from seamless.hypervisor.machine import Changed
from seamless.hypervisor.saved_image import PRIVATE_FILE, Header, backing_of
from seamless.hypervisor.ties import Ties
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import SeamlessError
from seamless.service import faults

log = logging.getLogger(__name__)
Handle = Callable[[str], AbstractContextManager[libvirt.virDomain]]
_MIB = 1 << 20
_SPARE_BYTES = 256 * _MIB  # A full disk would stop other VMs.
_POLL_SECONDS, _JOB_SECONDS = 0.02, 1800


def check_room(folder: Path, needed_bytes: int) -> None:
    if (free_bytes := shutil.disk_usage(folder).free) < needed_bytes + _SPARE_BYTES:
        raise SeamlessError(
            f"{folder} has {free_bytes // _MIB} MiB free, and {(needed_bytes + _SPARE_BYTES) // _MIB} MiB are needed"
        )


def await_rest(domain: libvirt.virDomain) -> None:
    """libvirtd goes on with a save or a start whose caller has gone. Only its outcome can be judged."""

    def is_at_rest() -> bool:
        state, reason = domain.state()
        busy = (libvirt.VIR_DOMAIN_PAUSED_STARTING_UP, libvirt.VIR_DOMAIN_PAUSED_SAVE)
        if state != libvirt.VIR_DOMAIN_PAUSED or reason in busy:
            return bool(state != libvirt.VIR_DOMAIN_PAUSED)
        with contextlib.suppress(libvirt.libvirtError):  # It has just ended.
            return bool(domain.jobInfo()[0] == libvirt.VIR_DOMAIN_JOB_NONE)
        return False

    if not wait_until(is_at_rest, _JOB_SECONDS, _POLL_SECONDS):
        raise SeamlessError(f"libvirt has been saving or starting it for {_JOB_SECONDS} s")


def private_folder(folder: Path) -> None:
    for each in (folder.parent, folder):
        each.mkdir(0o700, exist_ok=True)


def _takes_direct_writes(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY | os.O_DIRECT, 0o600))
        return True
    return False


class LibvirtShelf:
    def __init__(self, handle: Handle, name: str, folder: Path) -> None:
        self._handle, self._name, self._folder = handle, name, folder
        self._image = places.SAVED / f"{name}.save"
        self._ties, self._ram, self._rest = (folder / each for each in ("ties.json", "ram", "rest"))
        self._lent = folder / "lent"  # while a QEMU that was started on the RAM's file has the image beside it
        self._pages = folder.with_suffix(".pages")
        self._laying_out = threading.Lock()
        self._removed = contextlib.ExitStack()

    def save(self, needed_bytes: int, proceed: Callable[[], None]) -> None:
        self.clear()
        check_room(places.SAVED, needed_bytes)
        # Past the page cache, a save takes no memory, and one that is called off has nothing left to write.
        flags = (
            libvirt.VIR_DOMAIN_SAVE_RUNNING | _takes_direct_writes(places.SAVED) * libvirt.VIR_DOMAIN_SAVE_BYPASS_CACHE
        )
        with self._handle("save") as domain, ThreadPoolExecutor(1) as pool:
            saving = pool.submit(domain.managedSave, flags)
            try:
                while wait([saving], _POLL_SECONDS).not_done:
                    proceed()
                    check_room(places.SAVED, 0)
            except Exception:
                while not saving.done():
                    with contextlib.suppress(libvirt.libvirtError):  # It has not begun, or is all but over.
                        domain.abortJob()
                    wait([saving], _POLL_SECONDS)
                if saving.exception():
                    raise
            saving.result()
            self._tie(backing_of(domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)))

    def _tie(self, defined_backing: str | None) -> None:
        """A file that the VM ran on after its last wake is no part of it."""
        header = Header.read(self._image)
        if backing_of(header.xml) not in (None, defined_backing) and defined_backing is not None:
            header.with_backing(defined_backing).write(self._image)
        private_folder(self._folder)
        ties.sync(places.SAVED)
        Ties(ties.stamps([self._image]), ties.stamps(ties.own_disks(header.xml))).write(self._ties)

    def is_laid_out(self) -> bool:
        known = Ties.read(self._ties)
        return bool(known.ram) and all(ties.stamp(path) == before for path, before in known.ram.items())

    def lay_out(self, is_wanted: Callable[[], bool]) -> bool:
        with self._laying_out:
            if is_wanted() or self.is_laid_out():
                return False
            if not (known := Ties.read(self._ties)).state:
                raise SeamlessError("its saved state was edited, or is an earlier release's")
            try:
                if self._split(is_wanted):
                    replace(known, ram=ties.stamps([self._ram, self._rest])).write(self._ties)
                return self.is_laid_out()
            finally:
                for file in () if self.is_laid_out() else (self._ram, self._rest):
                    file.unlink(missing_ok=True)

    def _split(self, is_wanted: Callable[[], bool]) -> bool:
        header = Header.read(self._image)
        if header.format:
            raise SeamlessError("qemu.conf has a save_image_format other than raw")
        if backing_of(header.xml) is None:
            raise SeamlessError("its definition has NUMA nodes or a <memoryBacking> of its own")
        check_room(self._folder, self._image.stat().st_size)
        for file in (self._ram, self._rest):
            file.unlink(missing_ok=True)
            file.touch(0o600)
        header.with_backing(PRIVATE_FILE).write(self._rest)
        ram_bytes = int(ElementTree.fromstring(header.xml).findtext("memory", "0")) * 1024
        arguments = map(str, (self._image, header.size_bytes, ram_bytes, self._ram, self._rest))
        command = ("nice", "ionice", "-n7", sys.executable, "-Pm", stream.__name__, *arguments)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as splitter:
            while not is_wanted():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    errors = splitter.communicate(timeout=_POLL_SECONDS)[1]
                    if splitter.returncode:
                        raise SeamlessError(errors.strip()[-300:] or "it was interrupted")
                    return True
            splitter.kill()
        return False

    def fetch(self) -> None:
        wake_pages.fetch(self._pages, self._ram)

    def note_pages(self, pid: int, ram_bytes: int) -> None:
        with contextlib.suppress(OSError):  # The next wake is only slower.
            self._folder.parent.mkdir(0o700, exist_ok=True)
            wake_pages.note(self._pages, pid, ram_bytes)

    def restore_paused(self) -> None:
        with self._handle("restore") as domain:
            await_rest(domain)
            if domain.isActive():
                if not (self._lent.exists() and domain.hasManagedSaveImage()):  # Somebody else may be starting it.
                    return
                # A daemon was killed before it had checked the RAM.
                if domain.state()[0] != libvirt.VIR_DOMAIN_PAUSED or ram_file.runs_on(self._name, self._ram):
                    self._remove_image(domain)
                    return
                if not is_marked(domain.XMLDesc()):  # Somebody has booted it afresh.
                    return
                domain.destroy()
                Ties.read(self._ties).retied().write(self._ties)
            if domain.hasManagedSaveImage():
                self._restore(domain)

    def _restore(self, domain: libvirt.virDomain) -> None:
        known = Ties.read(self._ties)
        if disks := ties.changed(known.disks):
            raise Changed(
                f"{disks[0]} has changed since the VM was saved, and the guest would ruin it; put it back and run "
                f"`seamless wake {self._name}`, or boot the VM afresh with `virsh start --force-boot {self._name}`"
            )
        try:
            if self.is_laid_out() and self._restore_on_demand(domain):
                faults.point("disk.restored")
                self._remove_image(domain)
            else:
                domain.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED)
                ties.sync(places.SAVED)
        except Exception:
            with contextlib.suppress(OSError):
                known.retied().write(self._ties)
            raise

    def _restore_on_demand(self, domain: libvirt.virDomain) -> bool:
        try:
            self._lent.touch()
            ram_file.restore_paused(domain, self._rest, self._ram, is_shared=False)
        except (libvirt.libvirtError, SeamlessError, OSError) as error:
            if domain.isActive():  # The next try checks its RAM.
                raise
            self._lent.unlink(missing_ok=True)
            log.warning("its whole image is read, as it does not wake on demand: %s", error, extra={"vm": self._name})
            return False
        return True

    def _remove_image(self, domain: libvirt.virDomain) -> None:
        """For good, before the VM runs. While it is open its blocks are not freed, which would take time."""
        self._removed.enter_context(self._image.open("rb"))
        domain.managedSaveRemove()
        ties.sync(places.SAVED)

    def clear(self) -> None:
        with self._laying_out:
            self._removed.close()
            ram_file.take_back(self._ram)
            for file in (self._ties, self._ram, self._rest, self._lent):
                file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                self._folder.rmdir()
