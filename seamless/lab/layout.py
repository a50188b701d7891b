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
FAULTS = RUN / "faults"  # of its daemons, as `seamless.service.faults` describes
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
MAX_HOSTS = 8
# With more than one host, this namespace has the management network that joins them, and etcd.
FABRIC_NETNS = f"{NAME}.fabric"
FABRIC_ADDRESS = "198.19.0.254"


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


@dataclass(frozen=True)
class Host:
    """One libvirtd, switch, dockerd and daemon. The first has the lab's own folders and the VMs."""

    number: int

    @property
    def name(self) -> str:
        return f"host{self.number}"

    @property
    def address(self) -> str:
        """On the management network."""
        return f"198.19.0.{self.number}"

    @property
    def netns(self) -> str:
        return HOST_NETNS if self.number == 1 else netns_name(self.name)

    @property
    def state(self) -> Path:
        return STATE if self.number == 1 else STATE / self.name

    @property
    def run(self) -> Path:
        """Its services see this as their /run."""
        return RUN if self.number == 1 else RUN / self.name

    @property
    def logs(self) -> Path:
        return self.state / LOGS.name

    @property
    def config(self) -> Path:
        return self.state / CONFIG.name

    @property
    def supervisor_pid(self) -> Path:
        return self.run / SUPERVISOR_PID.name

    @property
    def socket(self) -> Path:
        return self.run / SOCKET.name

    @property
    def ovs_run(self) -> Path:
        return self.run / OVS_RUN.name

    @property
    def libvirt_uri(self) -> str:
        return LIBVIRT_URI.replace(str(RUN), str(self.run))

    @property
    def docker_host(self) -> str:
        return DOCKER_HOST.replace(str(RUN), str(self.run))


HOSTS = tuple(Host(number) for number in range(1, MAX_HOSTS + 1))
CLIENT = Station("client", 2)
VMS = tuple(Station(f"vm{number}", 10 + number) for number in range(1, MAX_VMS + 1))


def netns_path(name: str) -> Path:
    return Path("/run/netns") / name


def netns_name(role: str) -> str:
    return f"{NAME}.{role}"


def environment(host: Host = HOSTS[0]) -> dict[str, str]:
    return {
        "SEAMLESS_SOCKET": str(host.socket),
        "LIBVIRT_DEFAULT_URI": host.libvirt_uri,
        "SEAMLESS_CONFIG": str(host.config),
    }


def on_host(host: Host = HOSTS[0]) -> list[str]:
    """The words that run a command among a host's services."""
    return ["nsenter", f"--target={host.supervisor_pid.read_text()}", "--mount", "--net", "--uts", f"--wd={Path.cwd()}"]


def service_pid(service: str, host: Host = HOSTS[0]) -> int:
    return int((host.run / f"lab-{service}.pid").read_text())
