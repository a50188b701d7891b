"""Start a QEMU on RAM that is already in a file.

libvirt names the file after an ID that it picks as it starts the VM, and has no way to be given one. It writes that ID
down before QEMU runs, and QEMU then needs tens of milliseconds to get to the file. So the file is put in place
meanwhile, and the paused VM is checked for it. If that race is lost, the VM is ended before it has run.
"""

import contextlib
import errno
import os
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import libvirt

from seamless.hypervisor import places
from seamless.linux import libc
from seamless.linux.memory import Area, areas_of
from seamless.protocol.errors import SeamlessError

_NAME = "pc.ram"
_POLL_SECONDS = 0.001
_ATTEMPTS = 3
_ID = re.compile(rb"<domain [^>]*\bid='(\d+)'")


def ram_area(pid: int, size_bytes: int) -> Area | None:
    with contextlib.suppress(OSError):  # The VM has ended.
        return next((each for each in areas_of(pid) if each.end - each.start == size_bytes and each.accessible), None)
    return None


def runs_on(name: str, ram: Path) -> bool:
    """Whether the QEMU of the VM with this name has mapped the whole of that very file."""
    with contextlib.suppress(OSError, ValueError):
        pid, facts = int((places.RUNNING / f"{name}.pid").read_text()), ram.stat()
        return any(
            os.path.samestat(facts, os.stat(each.file_in(pid)))
            for each in areas_of(pid)
            if each.inode and not each.offset and each.end - each.start == facts.st_size
        )
    return False


def restore_paused(domain: libvirt.virDomain, state: Path, ram: Path, is_shared: bool) -> None:
    """After a failure, any QEMU that is left is unchecked. Only shared RAM keeps its name in libvirt's folder."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        with contextlib.ExitStack() as lent, ThreadPoolExecutor(1) as pool:
            status = places.RUNNING / f"{domain.name()}.xml"
            restore = pool.submit(domain.connect().restoreFlags, str(state), None, libvirt.VIR_DOMAIN_SAVE_PAUSED)
            with contextlib.suppress(OSError):  # The check below decides.
                while not (number := _domain_id(status)) and not restore.done():
                    time.sleep(_POLL_SECONDS)
                for folder in places.ram_folder().glob(f"{number}-*"):
                    lent.enter_context(_lending(ram, folder, is_shared))
            if not (error := restore.exception()):
                if runs_on(domain.name(), ram):
                    return
                domain.destroy()
            elif not (number and attempts_left) or domain.isActive():
                raise error
    raise SeamlessError(f"QEMU did not take its RAM from {ram}")


def _domain_id(status: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return int(found[1]) if (found := _ID.search(status.read_bytes())) else 0
    return 0


@contextlib.contextmanager
def _lending(ram: Path, folder: Path, for_good: bool) -> Iterator[None]:
    owner, place = folder.stat(), folder / _NAME
    os.chown(ram, owner.st_uid, owner.st_gid)
    try:
        try:
            os.link(ram, place)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            os.close(os.open(place, os.O_CREAT | os.O_EXCL, 0o600))
            with standing_in(ram, place):
                yield
        else:
            yield
    finally:
        if not for_good:
            with contextlib.suppress(FileNotFoundError):
                os.chown(ram, 0, 0)
                place.unlink()


@contextlib.contextmanager
def standing_in(file: Path, place: Path) -> Iterator[None]:
    """Whoever opens `place` meanwhile gets the file."""
    libc.mount(file, place, flags=libc.MS_BIND)
    try:
        yield
    finally:
        stand_down(file, place)


def stand_down(file: Path, place: Path) -> None:
    with contextlib.suppress(OSError):  # It stands in no longer.
        if file.samefile(place):
            libc.syscall(libc.Call.UMOUNT2, os.fsencode(place), libc.MNT_DETACH)


def take_back(ram: Path) -> None:
    """After a daemon was killed, or the power was cut, while the file was lent."""
    for place in places.ram_folder().glob(f"*/{_NAME}"):
        stand_down(ram, place)
        with contextlib.suppress(FileNotFoundError):
            if ram.samefile(place):
                place.unlink()
