"""Everything that the lab puts on the machine, by name."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

# Labs with different suffixes can run side by side. `down` deletes by this name, so it can never be another's.
SUFFIX = re.sub(r"[^a-z0-9]", "", os.environ.get("SEAMLESS_LAB", "").lower())[:12]
NAME = f"seamless-lab-{SUFFIX}" if SUFFIX else "seamless-lab"
CACHE = Path(os.environ.get("SEAMLESS_LAB_CACHE", "/var/cache/seamless-lab"))
STATE = Path(f"/var/lib/{NAME}")
RUN = Path(f"/run/{NAME}")  # The lab's services see this as their /run.
LOGS = STATE / "logs"
SWAP_FILE = STATE / "swap"
CONFIG = STATE / "seamless.toml"
SUPERVISOR_PID = RUN / "supervisor.pid"
SSH_KEY = CACHE / "ssh" / "id_ed25519"
SSH_HOST_KEY = CACHE / "ssh" / "ssh_host_ed25519_key"

SOCKET = RUN / "api.sock"
LIBVIRT_URI = f"qemu+unix:///system?socket={RUN}/libvirt/libvirt-sock"
DOCKER_HOST = f"unix://{RUN}/docker.sock"
OVS_RUN = RUN / "openvswitch"

HOST_NETNS = f"{NAME}.host"
CLIENT_NETNS = f"{NAME}.client"
BRIDGE = "br0"
# libvirt wants a suffix on the cgroup that holds its VMs.
CGROUP = f"{NAME}.partition"
MAX_VMS = 64


@dataclass(frozen=True)
class Station:
    """A host on the lab's network, whose addresses are from the ranges set aside for benchmarks."""

    name: str
    number: int

    @property
    def mac(self) -> str:
        return f"52:54:00:5e:00:{self.number:02x}"

    @property
    def ipv4(self) -> str:
        return f"198.18.0.{self.number}"

    @property
    def ipv6(self) -> str:
        return f"2001:2::{self.number}"


CLIENT = Station("client", 2)
VMS = tuple(Station(f"vm{number}", 10 + number) for number in range(1, MAX_VMS + 1))


def netns_path(name: str) -> Path:
    return Path("/run/netns") / name


def netns_name(role: str) -> str:
    return f"{NAME}.{role}"


def environment() -> dict[str, str]:
    return {"SEAMLESS_SOCKET": str(SOCKET), "LIBVIRT_DEFAULT_URI": LIBVIRT_URI, "SEAMLESS_CONFIG": str(CONFIG)}


def on_host() -> list[str]:
    """The words that run a command among the lab's services."""
    return ["nsenter", f"--target={SUPERVISOR_PID.read_text()}", "--mount", "--net", f"--wd={Path.cwd()}"]


def service_pid(service: str) -> int:
    return int((RUN / f"lab-{service}.pid").read_text())
