"""Docker for the sinks. Its defaults set the firewall's FORWARD policy to DROP, which cuts off bridged guests."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import docker

from seamless.linux.programs import run
from seamless.protocol.errors import Refused

HARMLESS = {"bridge": "none", "iptables": False, "ip6tables": False, "ip-forward": False, "ip-masq": False}
_SETTINGS = "etc/docker/daemon.json"
_SECONDS = 1800


def provide(docker_host: str, say: Callable[[str], None], root: Path = Path("/")) -> None:
    """One that answers is left as it is. None is installed or started unless its settings are harmless."""
    if _answers(docker_host):
        return
    path, is_installed = root / _SETTINGS, bool(shutil.which("dockerd"))
    if not is_installed and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(HARMLESS) + "\n")
    if _settings(path).get("iptables") is not False:
        raise Refused(
            f"Docker does not answer at {docker_host}, and starting it with its present settings could cut VMs off "
            f"the network; put {json.dumps(HARMLESS)} in {path} and run this again, or start it yourself"
        )
    if not is_installed:
        if not shutil.which("apt-get"):
            raise Refused(
                f"Docker is missing; install it, and run this again. {path} now tells it to leave the firewall alone"
            )
        say("Installing Docker, with settings that leave the firewall alone")
        # dockerd needs AppArmor's parser wherever the kernel has AppArmor.
        packages = ["docker.io", *(["apparmor"] if (root / "sys/kernel/security/apparmor").exists() else [])]
        options = ("--yes", "--no-install-recommends", "--no-remove", "--no-upgrade", "-oDPkg::Lock::Timeout=300")
        environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        run("apt-get", "install", *options, *packages, timeout=_SECONDS, env=environment)
    run("systemctl", "enable", "--now", "docker.service", timeout=_SECONDS)


def _answers(docker_host: str) -> bool:
    try:
        with docker.APIClient(docker_host, version="auto"):
            return True
    except (docker.errors.DockerException, OSError):
        return False


def _settings(path: Path) -> dict[str, object]:
    try:
        return dict(json.loads(path.read_bytes().strip() or "{}")) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise Refused(f"{path} is not a JSON object ({error}); correct it") from None
