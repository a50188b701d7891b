"""The guest agent as one file, and the shell scripts that put it into a guest and take it out."""

import io
import shlex
import zipfile
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable

AGENT_PATH = "/usr/local/sbin/seamless-agent"

_PACKAGES = ("guest_agent", "linux", "protocol")
_SHEBANG = b"#!/usr/bin/python3\n"
_MAIN = b"from seamless.guest_agent.main import main\n\nmain()\n"

_PLACES = f"""\
set -eu
umask 022
service=seamless-agent.service
agent=$root{AGENT_PATH}
link=$root/usr/local/bin/seamless-agent
cron_link=$root/usr/bin/seamless-agent
unit=$root/etc/systemd/system/$service
enabled=$root/etc/systemd/system/multi-user.target.wants/$service
state=$root/run/seamless-agent
unfinished=$agent.unfinished
booted() {{ [ -d "$root/run/systemd/system" ]; }}
"""

# Each process costs up to half a second under emulation, so the path on which nothing changed prefers builtins.
_INSTALL = """\
new=$agent.new.$$
trap 'rm -f "$new" "$unit.new"' EXIT
trap 'exit 1' HUP INT TERM
[ -d "${agent%/*}" ] || mkdir -p "${agent%/*}"
cat > "$new"

same_agent() {
    [ -x "$agent" ] && sha256sum "$new" "$agent" | { read -r a _ && read -r b _ && [ "$a" = "$b" ]; }
}
same_unit() {
    [ -f "$unit" ] || return 1
    text=
    while IFS= read -r line; do text="$text$line
"; done < "$unit"
    [ "$text" = "$unit_text" ]
}

if ! same_agent; then
    if [ -z "$(/usr/bin/python3 "$new" --version)" ]; then
        echo "the new agent does not run: it arrived incomplete, or /usr/bin/python3 is not 3.9 or later" >&2
        exit 1
    fi
    chmod 755 "$new"
    sync "$new"
    : >> "$unfinished"
    mv -f "$new" "$agent"
fi
if ! same_unit; then
    mkdir -p "${unit%/*}"
    printf %s "$unit_text" > "$unit.new"
    sync "$unit.new"
    echo reload > "$unfinished"
    mv -f "$unit.new" "$unit"
fi
# Only root has sbin in its PATH, and `inhibit` is for every user.
[ -e "$link" ] || { mkdir -p "${link%/*}" && ln -sf ../sbin/seamless-agent "$link"; }
# Cron has only /usr/bin in its PATH. Some systems keep that read-only.
[ -e "$cron_link" ] || ln -sf ../local/sbin/seamless-agent "$cron_link" 2> /dev/null || true
[ -L "$enabled" ] || { : >> "$unfinished" && systemctl enable --quiet --no-reload "$service"; }

# The marker makes the next run finish the job if this one is cut short.
if [ ! -e "$unfinished" ] && { ! booted || systemctl is-active --quiet "$service"; }; then
    echo unchanged
    exit
fi
if booted; then
    [ ! -s "$unfinished" ] || systemctl daemon-reload
    systemctl restart "$service"
fi
rm -f "$unfinished"
echo installed
"""

_UNINSTALL = """\
if booted && { [ -f "$unit" ] || [ -f "$root/lib/systemd/system/$service" ]; }; then
    systemctl stop "$service"
fi
rm -f "$enabled" "$unit" "$unit.new" "$link" "$agent" "$agent".new.* "$unfinished" "$root/run/motd.d/seamless-agent"
[ ! -L "$cron_link" ] || rm -f "$cron_link"  # A file there is the package's.
rm -rf "$state" "$unit.d"
# Hooks are the guest's own work, so only empty directories go.
hooks=$root/etc/seamless-agent
rmdir "$hooks/before-park.d" "$hooks/after-wake.d" "$hooks" 2> /dev/null || true
if booted; then
    systemctl daemon-reload
    systemctl reset-failed "$service" 2> /dev/null || true
fi
"""


def build_agent() -> bytes:
    """An executable zipapp. The same sources always give the same bytes."""
    package = resources.files("seamless")
    members = {"__main__.py": _MAIN, "seamless/__init__.py": (package / "__init__.py").read_bytes()}
    for name in _PACKAGES:
        members.update(_sources(package / name, f"seamless/{name}"))
    bundle = io.BytesIO()
    bundle.write(_SHEBANG)
    # Stored, because compressed bytes differ between builds of zlib. ZipInfo's default date is fixed.
    with zipfile.ZipFile(bundle, "w", zipfile.ZIP_STORED) as archive:
        for name, content in sorted(members.items()):
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            archive.writestr(member, content)
    return bundle.getvalue()


def unit_text(name: str) -> str:
    return (resources.files("seamless.install") / "units" / name).read_text(encoding="utf-8")


def install_script(root: str = "") -> str:
    """Run it as root with `sh -c`, the bundle on its standard input. It prints `installed` or `unchanged`."""
    unit = shlex.quote(unit_text("seamless-agent.service"))
    return f"root={shlex.quote(root)}\n{_PLACES}unit_text={unit}\n{_INSTALL}"


def uninstall_script(root: str = "") -> str:
    """Removes all that the installation and the agent made."""
    return f"root={shlex.quote(root)}\n{_PLACES}{_UNINSTALL}"


def _sources(directory: Traversable, prefix: str) -> Iterator[tuple[str, bytes]]:
    for entry in directory.iterdir():
        if entry.is_dir():
            yield from _sources(entry, f"{prefix}/{entry.name}")
        elif entry.name.endswith(".py"):
            yield f"{prefix}/{entry.name}", entry.read_bytes()
