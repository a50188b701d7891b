"""A swap file that systemd switches on at each boot."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from seamless.linux.programs import ProgramFailed, run
from seamless.protocol.errors import Refused

PATH = "var/lib/seamless.swap"
UNIT = "var-lib-seamless.swap.swap"
_GIB = 1 << 30
_LEAST_BYTES = 64 << 20
_UNIT_TEXT = f"[Unit]\nDescription=Swap for parked VMs\n\n[Swap]\nWhat=/{PATH}\n\n[Install]\nWantedBy=swap.target\n"


def provide(size_bytes: int, say: Callable[[str], None], root: Path = Path("/")) -> None:
    file, unit = root / PATH, root / "etc/systemd/system" / UNIT
    if not file.exists():
        _check_size(size_bytes, file)
        say(f"Adding {size_bytes / _GIB:.3g} GiB of swap in {file}")
        _make(file, size_bytes)
    elif file.stat().st_size != size_bytes:
        raise Refused(
            f"{file} has {file.stat().st_size / _GIB:.3g} GiB already; to change that, wake the VMs, run "
            f"`systemctl stop {UNIT}`, and delete it"
        )
    unit.write_text(_UNIT_TEXT)
    run("systemctl", "enable", "--now", UNIT, timeout=300)


def _check_size(size_bytes: int, file: Path) -> None:
    if size_bytes < _LEAST_BYTES:
        raise Refused(f"{size_bytes} bytes of swap would hold no VM; give a size such as 16G")
    if (free_bytes := shutil.disk_usage(file.parent).free) < size_bytes + _GIB:
        raise Refused(
            f"{file.parent} has {free_bytes / _GIB:.1f} GiB free, and 1 GiB must stay free; ask for less swap"
        )


def _make(file: Path, size_bytes: int) -> None:
    draft = file.with_suffix(".new")
    try:
        draft.unlink(missing_ok=True)
        draft.touch(0o600, exist_ok=False)
        with contextlib.suppress(ProgramFailed):  # Btrfs needs this, and other file systems refuse it.
            run("chattr", "+C", draft)
        run("fallocate", f"--length={size_bytes}", draft, timeout=300)
        run("mkswap", draft, timeout=300)
        draft.rename(file)
    finally:
        draft.unlink(missing_ok=True)
