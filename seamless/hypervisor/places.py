"""Where libvirt keeps what its API does not tell."""

import contextlib
import re
from pathlib import Path

RUNNING = Path("/run/libvirt/qemu")
SAVED = Path("/var/lib/libvirt/qemu/save")
QEMU_CONF = Path("/etc/libvirt/qemu.conf")
_LOGS, _TAIL_BYTES = Path("/var/log/libvirt/qemu"), 256 << 10
_RAM = Path("/var/lib/libvirt/qemu/ram")


def qemu_conf() -> str:
    return QEMU_CONF.read_text(errors="replace") if QEMU_CONF.exists() else ""


def ram_folder() -> Path:
    """It has a folder for each QEMU whose RAM is a file, named after the domain's ID."""
    found = re.search(r"""^\s*memory_backing_dir\s*=\s*["'](.+?)["']""", qemu_conf(), re.MULTILINE)
    return Path(found[1], "libvirt/qemu") if found else _RAM


def last_start(name: str) -> str:
    """When libvirt last started a QEMU for the VM. Empty if its log no longer says."""
    with contextlib.suppress(OSError), (_LOGS / f"{name}.log").open("rb") as log:
        log.seek(max(0, log.seek(0, 2) - _TAIL_BYTES))
        return bytes([b"", *re.findall(rb"(?m)^([-\d]+ [\d:.+]+): starting up", log.read())][-1]).decode()
    return ""
