"""The host's systemd units: `seamless install-service`."""

import re
from pathlib import Path

from seamless.install.agent_bundle import unit_text
from seamless.linux.programs import run
from seamless.protocol.errors import Refused

DAEMON_UNIT = "seamless.service"
WAKE_UNIT = "seamless-wake.service"

_PACKAGED = "lib/systemd/system"
_START_SECONDS = 330  # longer than the units' own limits, so that systemd's verdict is the one shown
_STOP_SECONDS = 1620


def unit_texts(program: Path, config: Path | None, socket: Path | None) -> dict[str, str]:
    """Without a socket they follow the configuration as it is when they run."""
    values = {
        "@PROGRAM@": _quoted(str(program)),
        "@OPTIONS@": f" --config {_quoted(str(config)).replace('$', '$$')}" if config else "",
        "@SOCKET@": _quoted(f"SEAMLESS_SOCKET={socket}") if socket else "",
    }
    return {name: re.sub(r"@[A-Z]+@", lambda key: values[key[0]], unit_text(name)) for name in (DAEMON_UNIT, WAKE_UNIT)}


def install_units(program: Path, config: Path | None, socket: Path, root: Path = Path("/")) -> None:
    """Write, enable and start both units. A daemon that runs is restarted only if its unit changed."""
    directory, changed = _unit_directory(root), set()
    general = unit_texts(program, config, None)
    is_packaged = all(_text(root / _PACKAGED / name) == text for name, text in general.items())
    for name, text in unit_texts(program, config, socket).items():
        path = directory / name
        if is_packaged:
            if path.exists():  # One of an earlier installation would hide the package's, and its upgrades.
                run("systemctl", "disable", name)
                path.unlink()
                changed.add(name)
        elif _text(path) != text:
            draft = path.with_suffix(".new")
            draft.write_text(text)
            draft.chmod(0o644)
            draft.replace(path)
            changed.add(name)
    run("systemctl", "enable", DAEMON_UNIT, WAKE_UNIT)  # This also reloads the units.
    run("systemctl", "restart" if DAEMON_UNIT in changed else "start", DAEMON_UNIT, timeout=_START_SECONDS)
    run("systemctl", "start", WAKE_UNIT, timeout=_START_SECONDS)  # never restarted: stopping it moves VMs


def installed_units(root: Path = Path("/")) -> list[str]:
    folders = (_unit_directory(root), root / _PACKAGED)
    return [name for name in (WAKE_UNIT, DAEMON_UNIT) if any((folder / name).exists() for folder in folders)]


def start_daemon() -> None:
    run("systemctl", "start", DAEMON_UNIT, timeout=_START_SECONDS)


def remove_units(root: Path = Path("/")) -> None:
    """The caller has woken every VM. The journal and the configuration stay."""
    for name in installed_units(root):
        run("systemctl", "disable", "--now", name, timeout=_STOP_SECONDS)
        (_unit_directory(root) / name).unlink(missing_ok=True)
    run("systemctl", "daemon-reload")


def _text(path: Path) -> str | None:
    return path.read_text() if path.exists() else None


def _unit_directory(root: Path) -> Path:
    if not (root / "run/systemd/system").is_dir():
        raise Refused("this host was not booted with systemd; have its own service manager run `seamless daemon`")
    return root / "etc/systemd/system"


def _quoted(word: str) -> str:
    """By the rules of systemd.syntax(7), with specifiers escaped."""
    for special, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%")):
        word = word.replace(special, escaped)
    return f'"{word}"'
