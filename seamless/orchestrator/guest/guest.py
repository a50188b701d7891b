"""What the daemon can ask of a guest, whatever runs in it."""

import abc
import enum
import math
from collections.abc import Callable

from seamless.hypervisor.machine import Hardware
from seamless.linux import procfs
from seamless.protocol.errors import Refused
from seamless.protocol.guest import CatchUp, Checkpoint, Confirmation, Memory
from seamless.protocol.idle import Identify, Identity, IgnoreRules, Schedule, Usage
from seamless.protocol.inventory import Inventory
from seamless.protocol.state import Delta, Snapshot, Update


class Capability(enum.Flag):
    NONE = 0
    COPIES = enum.auto()  # Its gateways can be checkpointed, and their state grafted back.
    REHEARSAL = enum.auto()  # It can go through its part of a wake beforehand.
    CLOCK = enum.auto()  # Its wall clock can be set.
    INSIGHT = enum.auto()  # Its inventory is whole, and it knows its own timers and leases.


class Guest(abc.ABC):
    """One boot of a guest, which is not trusted. Methods raise `SeamlessError`, and none waits without a bound.

    A kind of guest must provide the abstract methods. It overrides those that have a default if it knows better, and
    those of each capability that it declares.
    """

    kind = ""  # The journal stores it.
    can = Capability.NONE

    def __init__(self, hardware: Hardware) -> None:
        self.was_reset = self.is_paused = False
        self.is_setting_clock = False  # A pause would leave that request hanging.
        self.has_right_time = False  # It is known to, after its wake.
        self.frozen_until = math.inf  # on the monotonic clock. Until then it has surely not thawed its originals.
        self.pause_by = math.inf  # Any later, a watchdog could kill a frozen original.
        self.is_wanted: Callable[[], bool] = lambda: False  # Its park must turn round, and soon.
        self.follow(hardware)

    def follow(self, hardware: Hardware) -> None:
        """Another QEMU has taken over its saved state."""
        self.hardware = hardware

    def is_there(self) -> bool:
        """Whether it is still the boot that was parked, with the originals of the copies."""
        return not self.was_reset and self.hardware.is_alive()

    def deserves_time(self) -> bool:
        """Whether a late answer may be mere slowness, and is worth waiting for."""
        return not self.is_wanted() and procfs.is_at_work([self.hardware.pid])

    @abc.abstractmethod
    def inventory(self) -> Inventory:
        """Its addresses, sockets and gateways. A guest without `COPIES` gives the reason as `copy_obstacle`."""

    @abc.abstractmethod
    def usage(self, ignore: IgnoreRules) -> Usage: ...

    def recent_inventory(self) -> Inventory:
        """One that may be a moment old."""
        return self.inventory()

    def check(self) -> None:  # noqa: B027
        """Raise `Refused`, with the cure, unless it is ready for a park."""

    def schedule(self) -> Schedule:
        return Schedule(())

    def addresses(self) -> list[tuple[str, str]]:
        """That it may have, each after its NIC's MAC address. Only for a guest without `INSIGHT`. Never raises."""
        return []

    def identify(self, request: Identify) -> Identity:
        return Identity()

    def start_updates(self) -> None:
        raise Refused("it cannot be asked to start its updates")

    def memory(self) -> Memory:
        return Memory(self.hardware.memory_bytes, 0)

    def before_park(self) -> None:  # noqa: B027
        """Run its hooks."""

    def warm_up(self) -> None:  # noqa: B027
        """Bring back from swap what it will be asked for next."""

    def probe_peers(self, count: int) -> None:  # noqa: B027
        """Send a frame on each connection, from which the gate learns to answer the peer's probes."""

    def confirm(self) -> Confirmation:
        """Whether anything has happened in it that should turn the park round, and which peers it would probe."""
        return Confirmation("")

    def set_clock(self, timeout_seconds: float) -> None:  # noqa: B027
        """With `INSIGHT` it may be called while the VM is still paused."""

    def after_wake(self, parked_seconds: float, for_work: bool = False) -> None:  # noqa: B027
        """Undo whatever is left of the park in it, and run its hooks."""

    def note_paused(self, is_paused: bool) -> None:
        """After a step has paused it, and before one resumes it."""
        self.is_paused = is_paused

    # With `COPIES`:

    def checkpoint(self, request: Checkpoint, timeout_seconds: float) -> Snapshot:
        raise NotImplementedError

    def catch_up(self, request: CatchUp, timeout_seconds: float) -> Update:
        raise NotImplementedError

    def read(self, source: str, offset: int, length: int, timeout_seconds: float) -> bytes:
        raise NotImplementedError

    def hand_over(self, token: str, timeout_seconds: float) -> None:
        raise NotImplementedError

    def graft(self, token: str, delta: Delta, timeout_seconds: float) -> None:
        raise NotImplementedError

    # With `REHEARSAL`, which also uses `graft`:

    def prepare_rehearsal(self, token: str) -> Delta:
        raise NotImplementedError

    def rehearse_serving(self) -> None:
        raise NotImplementedError
