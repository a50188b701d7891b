"""The host's systemd units: `seamless install-service`."""

from pathlib import Path

from seamless.install.agent_bundle import unit_text
from seamless.linux.programs import run
from seamless.protocol.errors import Refused

DAEMON_UNIT = "seamless.service"
WAKE_UNIT = "seamless-wake.service"

_START_SECONDS = 330  # longer than the units' own limits, so that systemd's verdict is the one shown
_STOP_SECONDS = 1620


def install_units(program: Path, config: Path | None, socket: Path, root: Path = Path("/")) -> None:
    """Write, enable and start both units. A daemon that runs is restarted only if its unit changed."""
    directory = _unit_directory(root)
    values = {
        "@PROGRAM@": _quoted(str(program)),
        "@OPTIONS@": f" --config {_quoted(str(config)).replace('$', '$$')}" if config else "",
        "@SOCKET@": _quoted(f"SEAMLESS_SOCKET={socket}"),
    }
    if (directory / "sockets.target.wants/virtqemud.socket").is_symlink():
        # libvirt's modular daemons conflict with libvirtd, so wanting it would stop them.
        values["Wants=libvirtd.service"] = "Wants=virtqemud.service"
    changed = set()
    for name in (DAEMON_UNIT, WAKE_UNIT):
        text, path = unit_text(name), directory / name
        for placeholder, value in values.items():
            text = text.replace(placeholder, value)
        if not path.exists() or path.read_text() != text:
            draft = path.with_suffix(".new")
            draft.write_text(text)
            draft.chmod(0o644)
            draft.replace(path)
            changed.add(name)
    run("systemctl", "enable", DAEMON_UNIT, WAKE_UNIT)  # This also reloads the units.
    run("systemctl", "restart" if DAEMON_UNIT in changed else "start", DAEMON_UNIT, timeout=_START_SECONDS)
    run("systemctl", "start", WAKE_UNIT, timeout=_START_SECONDS)  # never restarted: stopping it wakes every VM


def installed_units(root: Path = Path("/")) -> list[str]:
    return [name for name in (WAKE_UNIT, DAEMON_UNIT) if (_unit_directory(root) / name).exists()]


def start_daemon() -> None:
    run("systemctl", "start", DAEMON_UNIT, timeout=_START_SECONDS)


def remove_units(root: Path = Path("/")) -> None:
    """The caller has woken every VM. The journal and the configuration stay."""
    for name in installed_units(root):
        run("systemctl", "disable", "--now", name, timeout=_STOP_SECONDS)
        (_unit_directory(root) / name).unlink()
    run("systemctl", "daemon-reload")


def _unit_directory(root: Path) -> Path:
    if not (root / "run/systemd/system").is_dir():
        raise Refused("this host was not booted with systemd; have its own service manager run `seamless daemon`")
    return root / "etc/systemd/system"


def _quoted(word: str) -> str:
    """By the rules of systemd.syntax(7), with specifiers escaped."""
    for special, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%")):
        word = word.replace(special, escaped)
    return f'"{word}"'
