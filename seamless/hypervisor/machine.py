"""What the daemon needs from a VM and from the hypervisor that runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from seamless.linux import procfs
from seamless.protocol.nic import Nic


@dataclass(frozen=True)
class Hardware:
    """Of a running VM."""

    uuid: str
    pid: int
    memory_bytes: int
    nics: tuple[Nic, ...]
    agent_channel: str  # a unix socket; empty if it has none
    has_balloon: bool
    network_obstacle: str = ""  # why its traffic cannot be diverted
    memory_obstacle: str = ""  # why its memory cannot leave RAM
    balloon_gives_way: bool = False  # The guest takes pages back from it before it would kill a process.
    tsc_runs_on: bool = False  # through a pause
    pause_obstacle: str = ""  # why a pause would put it at risk
    save_obstacle: str = ""  # why it cannot be saved to disk
    has_qemu_agent: bool = False  # qemu-guest-agent has its channel open.
    offers_tsc: bool = False  # The guest has cause to prefer it to kvm-clock.
    consoles: tuple[str, ...] = ()  # the terminals on the host that `virsh console` opens

    def is_alive(self) -> bool:
        """Whether this very QEMU still exists."""
        try:
            return self.uuid in procfs.text(f"/proc/{self.pid}/cmdline")
        except OSError as error:
            return not isinstance(error, (FileNotFoundError, ProcessLookupError))


@dataclass(frozen=True)
class Listed:
    uuid: str
    name: str
    state: str  # as `Machine.state` gives it


@dataclass(frozen=True)
class KnownLease:
    mac: str
    address: str
    client_id: bytes
    hostname: str
    iaid: int = 0  # of an IPv6 address


class QemuAgent(Protocol):
    """Methods raise `SeamlessError`, and none waits without a bound. What they return comes from the guest."""

    def addresses(self) -> list[tuple[str, str]]:
        """Each after its interface's MAC address."""

    def users(self) -> list[str]:
        """Who is logged in."""

    def lag_seconds(self) -> float:
        """How far the wall clock is behind the host's, at the least."""

    def set_clock(self) -> None: ...


class Machine(Protocol):
    """Methods raise `SeamlessError`."""

    def state(self) -> str:
        """One of "running", "paused", "saved" or "stopped"."""

    def memory_bytes(self) -> int: ...

    def hardware(self) -> Hardware: ...

    def revision(self) -> int:
        """Changes whenever the running VM's hardware may have. Asks nobody, and never raises."""

    def busy_with(self) -> str:
        """A job, such as a migration or a backup, that a park would disturb."""

    def disk_bytes(self) -> int:
        """Read and written since its QEMU started."""

    def leases(self) -> list[KnownLease]:
        """From the hypervisor's own DHCP servers. Never raises."""

    def viewers(self) -> int:
        """Connections to the running VM's graphical console, apart from those that libvirt has handed to it."""

    def qemu_agent(self) -> QemuAgent: ...

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def shut_down(self) -> None:
        """Ask the running guest to."""

    def save(self) -> None: ...

    def restore_paused(self) -> None: ...

    def migrate(self, uri: str, address: str | None, timeout_seconds: float) -> None:
        """Move the running VM and its definition to the libvirtd at `uri`. After a failure it runs here as before.

        Its memory goes straight to `address`, or without one inside libvirt's own connection.
        """

    def balloon_bytes(self) -> int:
        """The memory that the balloon leaves to the guest."""

    def set_balloon(self, left_bytes: int) -> None: ...

    def mark(self, parked: bool) -> None:
        """Tell other tools that the pause is a park."""

    def is_marked(self) -> bool:
        """The mark goes with the VM into a saved state, a snapshot or a migration."""

    def call_off_migration(self) -> bool:
        """False if none to another host is under way."""


class Hypervisor(Protocol):
    def list(self) -> list[Listed]:
        """All VMs. The number of requests that this takes does not grow with theirs."""

    def machine(self, uuid: str, name: str) -> Machine:
        """The name is for messages. If there is no such VM, the machine's methods raise `UnknownVm`."""

    def watch(self, on_change: Callable[[str, str], None]) -> None:
        """Call back with a VM's UUID, and "start", "power button", "reset", "migration" or, for the rest, "state".

        "viewer came" and "viewer left" frame a connection to its graphical console, and "viewer" is its admission.
        The UUID is empty when changes may have gone unreported.
        """
