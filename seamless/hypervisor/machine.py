"""What the daemon needs from a VM and from the hypervisor that runs it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from seamless.linux import procfs
from seamless.protocol.errors import SeamlessError
from seamless.protocol.nic import Nic


class Changed(SeamlessError):
    """A saved VM must not run, as its disks are not as it left them. The message has the way out."""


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
    shares_ram: bool = False  # It is one file, which another QEMU can take over.

    def is_outdated(self) -> bool:
        """Whether its QEMU's program has been replaced since it started."""
        try:
            return not os.stat(f"/proc/{self.pid}/exe").st_nlink
        except OSError:
            return False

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


class Shelf(Protocol):
    """Where a VM lies while it is parked with no QEMU. Methods raise `SeamlessError` or `OSError`."""

    def save(self, needed_bytes: int, proceed: Callable[[], None]) -> None:
        """If `proceed` raises, the save is called off unless it is all but done, and the VM stays paused."""

    def lay_out(self, is_wanted: Callable[[], bool]) -> bool:
        """Let the saved VM wake before its RAM has been read. False if it could already, or is wanted meanwhile."""

    def fetch(self) -> None:
        """Begin to read the pages that were last noted. Never raises."""

    def note_pages(self, pid: int, ram_bytes: int) -> None:
        """While the pages that its QEMU has mapped are those of a wake."""

    def restore_paused(self) -> None:
        """Goes on from wherever an earlier try ended. Does nothing if there is no saved state. May raise `Changed`."""

    def clear(self) -> None:
        """Erase all but the noted pages, and the hypervisor's own saved state."""


class QemuSwap(Protocol):
    """A VM's way from its QEMU to the installed one. Methods raise `SeamlessError` or `OSError`."""

    def share_ram(self) -> None:
        """Change its definition, so that from its next start it `shares_ram`."""

    def check(self) -> None:
        """Raise `Refused` if the installed QEMU is known not to take it."""

    def unplug(self, hardware: Hardware, needed_bytes: int) -> None:
        """End the paused VM's QEMU. `needed_bytes` are those of its RAM, if that has to be copied."""

    def is_unplugged(self) -> bool:
        """Whether there is a state to go on from."""

    def replug_paused(self, hardware: Hardware) -> str:
        """Like `Shelf.restore_paused`. Returns why the VM has its old QEMU's program again, if it has."""

    def clear(self) -> None: ...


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

    def shelf(self, folder: Path) -> Shelf:
        """The folder holds those of all VMs."""

    def qemu_swap(self, folder: Path) -> QemuSwap: ...

    def autostarts(self) -> bool:
        """Whether the hypervisor starts it at the host's boot."""

    def set_autostart(self, wanted: bool) -> None: ...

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
