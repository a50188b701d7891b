"""survey.py ROOT: print, as JSON, what the roles need to know of this machine. Changes nothing."""

import contextlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

UNITS = Path("/etc/systemd/system")
COMMAND = Path("/usr/local/bin/seamless")
DOCKER_SETTINGS = Path("/etc/docker/daemon.json")


def text(path):
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def linked(link):
    return link.resolve().name if link.is_symlink() and link.exists() else ""


def packages():
    if not shutil.which("dpkg-query"):
        return []
    listing = subprocess.check_output(["dpkg-query", "-Wf", "${db:Status-Status} ${Package}\n"], text=True)
    return [line.split()[1] for line in listing.splitlines() if line.startswith("installed ")]


def has_unit(name):
    asking = ["systemctl", "cat", name]
    return bool(shutil.which("systemctl")) and not subprocess.run(asking, capture_output=True, check=False).returncode


def is_docker_harmless():
    try:
        return json.loads(DOCKER_SETTINGS.read_bytes())["iptables"] is False
    except (OSError, ValueError, LookupError, TypeError):
        return False


def swap():
    """What seamless-swap.service was written for."""
    found = dict(re.findall(r"^X-(\w+)=(.*)$", text(UNITS / "seamless-swap.service"), re.MULTILINE))
    return {"file": found["File"], "mib": int(found["MiB"]), "encrypted": found["Encrypted"] == "yes"} if found else {}


def host_keys():
    return [" ".join(text(path).split()[:2]) for path in sorted(Path("/etc/ssh").glob("ssh_host_*_key.pub"))]


def main():
    root, system = Path(sys.argv[1]), {}
    with contextlib.suppress(OSError):
        system = platform.freedesktop_os_release()
    config, current, passed = text("/etc/seamless/seamless.toml"), linked(root / "current"), linked(root / "passed")
    search = f"{os.environ.get('PATH', '')}:/usr/local/sbin:/usr/sbin"
    survey = {
        "system": f"{system.get('ID')} {system.get('VERSION_ID')} {platform.machine()}",
        "systemd": Path("/run/systemd/system").is_dir(),
        "apparmor": text("/sys/module/apparmor/parameters/enabled").startswith("Y"),
        "packages": packages(),
        "programs": [n for n in ("docker", "dockerd", "etcd", "libvirtd", "virtqemud") if shutil.which(n, path=search)],
        "units": sorted({path.name for path in UNITS.rglob("seamless*.service")}),
        "etcd_unit": has_unit("etcd.service"),
        "owned": [path.name for path in root.glob("owned/*")],
        "docker_configured": DOCKER_SETTINGS.exists(),
        "docker_harmless": is_docker_harmless(),
        "manual_installation": (root / "pyvenv.cfg").exists(),
        "foreign_config": bool(config) and not config.startswith("# Written by SEaMLESS's Ansible roles"),
        "managed": (root / "releases").is_dir() or (root / "owned").is_dir(),
        "command_is_ours": COMMAND.is_symlink() and root in COMMAND.readlink().parents,
        "releases": [path.parent.name for path in root.glob("releases/*/complete")],
        "current": current,
        "passed": passed,
        "previous": linked(root / "previous"),
        # False after a run that was cut short between a change and its gate.
        "settled": bool(passed) and current == passed and config == text(root / "passed/seamless.toml"),
        "swap": swap(),
        "host_keys": host_keys(),
    }
    print(json.dumps(survey))


main()
