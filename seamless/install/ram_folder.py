"""A tmpfs for the files that hold VMs' RAM. On a disk, the kernel would write each changed page out twice a minute."""

from pathlib import Path

from seamless.linux.programs import run
from seamless.protocol.errors import Refused

_OPTIONS = "size=0,mode=0751,nosuid,nodev"
_UNIT = """[Unit]
Description=RAM of VMs that SEaMLESS can move to another QEMU
Before=libvirtd.service virtqemud.service

[Mount]
What=tmpfs
Where={}
Type=tmpfs
Options={}

[Install]
WantedBy=local-fs.target
"""


def is_in_memory(folder: Path) -> bool:
    return folder.exists() and run("stat", "--file-system", "--format=%T", folder).strip() == "tmpfs"


def mount(folder: Path) -> None:
    """Until the next boot."""
    run("mount", "--types=tmpfs", f"--options={_OPTIONS}", "tmpfs", folder)


def provide(folder: Path, root: Path = Path("/")) -> None:
    if is_in_memory(folder):
        return
    if any(each.is_file() for each in folder.rglob("*")):
        raise Refused(f"{folder} is to become a tmpfs, and holds the RAM of running VMs; shut those down first")
    if not (root / "run/systemd/system").is_dir():
        raise Refused(f"this host was not booted with systemd; have it mount a tmpfs on {folder}, with {_OPTIONS}")
    unit = run("systemd-escape", "--path", "--suffix=mount", folder).strip()
    (root / "etc/systemd/system" / unit).write_text(_UNIT.format(str(folder).replace("%", "%%"), _OPTIONS))
    run("systemctl", "enable", "--now", unit, timeout=300)
