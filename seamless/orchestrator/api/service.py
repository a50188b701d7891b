"""What the API, the metrics and the automatic parker may ask of the daemon. Every method is thread-safe."""

from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from seamless.protocol.api import Event, Explanation, Finding, Policy, Progress, Unparked, VmStatus


class Service(Protocol):
    """Methods raise `SeamlessError`; those that take a name raise `UnknownVm.named(name)` if there is no such VM."""

    def names(self) -> list[str]: ...

    def owners(self, name: str) -> tuple[str, ...]:
        """User names, and group names after an `@`. Never raises."""

    def status(self, name: str) -> VmStatus: ...

    def park(self, name: str, strategy: str | None, dry_run: bool, progress: Callable[[Progress], None]) -> VmStatus:
        """Returns when the VM is parked. A dry run returns the gateways as they would be."""

    def wake(self, name: str) -> VmStatus: ...

    def room_bytes(self) -> int:
        """The memory that wakes may still take. Negative if the host is short of it."""

    def wake_or_save(self, progress: Callable[[Progress], None]) -> list[Unparked]:
        """End every park. VMs that do not fit in memory are woken one at a time, and saved to disk."""

    def why(self, name: str) -> Explanation: ...

    def policy(self, name: str, changes: Mapping[str, str | None]) -> Policy:
        """Store the overrides (None removes one) and return the result."""

    def keep_awake(self, name: str, reason: str) -> AbstractContextManager[None]:
        """Wake the VM, and refuse to park it until the context ends."""

    def events(self, follow: bool) -> Generator[Event | None, None, None]:
        """The stored events, oldest first. With `follow`, then each new one, and None after each quiet second."""

    def examine(self, name: str) -> list[Finding]:
        """The checks of one VM for `seamless doctor`."""

    def reload(self) -> None:
        """Read the configuration again. A bad one raises, and the old settings stay."""
