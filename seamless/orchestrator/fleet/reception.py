"""The destination's side of a migration: it alone decides whether it has room, and keeps that room."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from seamless.config.file import describe
from seamless.config.settings import FleetSettings
from seamless.hypervisor.machine import Machine
from seamless.orchestrator.fleet.membership import Standing
from seamless.orchestrator.vms import reports
from seamless.protocol.errors import Refused, SeamlessError, UnknownVm
from seamless.protocol.peers import MIGRATION_SECONDS, Arrival, Landing

if TYPE_CHECKING:
    from seamless.orchestrator.daemon import Daemon

_LOOK_SECONDS = 1.0
_HOLD_SECONDS = 2 * MIGRATION_SECONDS  # A source that lost power never hangs up. One that lives wakes the VM first.
_OF_THE_HOST = ("sink_servers",)  # settings that describe the network around a host rather than the VM


class Reception:
    def __init__(self, daemon: "Daemon", settings: FleetSettings, standing: Standing) -> None:
        self._daemon = daemon
        self._settings = settings
        self._standing = standing
        self._lock = threading.Lock()
        self._expected: set[str] = set()

    def is_idle(self) -> bool:
        with self._lock:
            return not self._expected

    def receive(
        self, name: str, arrival: Arrival, accept: Callable[[Landing], None], hung_up: Callable[[float], bool]
    ) -> None:
        """Returns when the VM has come, or no longer will."""
        daemon, machine = self._daemon, self._daemon.hypervisor.machine(name)
        with self._expecting(name) as landing:
            self._check_name(name, machine, arrival)
            overrides, earlier = self._overrides(name, arrival), daemon.host.journal.policies.get(name, {})
            with (
                daemon.host.admission.reserving(arrival.memory_bytes) as reservation,
                daemon.lifecycle(name, known=True).keep_awake(f"its migration from {arrival.source}"),
            ):
                # Before the VM, so that it never runs here without its owners, even if this daemon dies meanwhile.
                daemon.replace_policy(name, overrides)
                try:
                    accept(landing)
                    deadline = time.monotonic() + _HOLD_SECONDS
                    # libvirt's migration goes on if only the SSH connection broke. Until its end the VM is paused here.
                    while time.monotonic() < deadline:
                        if hung_up(_LOOK_SECONDS):
                            if _state(machine) not in ("paused", "unknown"):
                                break
                            time.sleep(_LOOK_SECONDS)
                        reservation.size_bytes = max(0, arrival.memory_bytes - reports.awake_bytes(machine))
                finally:
                    if _state(machine) in ("absent", "stopped"):
                        daemon.replace_policy(name, earlier)
                    else:
                        daemon.host.events.add(name, "arrived", f"it came from {arrival.source}")

    @contextlib.contextmanager
    def _expecting(self, name: str) -> Iterator[Landing]:
        if not self._settings.migration_uri:
            raise Refused("it takes no VM, as it has no migration_uri under [fleet]")
        with self._lock:
            if self._standing.draining:
                raise Refused("it is being drained")
            if name in self._expected:
                raise self._namesake(name, "is on its way here")
            self._expected.add(name)
        try:
            yield Landing(self._settings.migration_uri, self._settings.migration_address)
        finally:
            with self._lock:
                self._expected.remove(name)

    def _check_name(self, name: str, machine: Machine, arrival: Arrival) -> None:
        """A stopped definition of the very same VM is replaced."""
        with contextlib.suppress(UnknownVm):
            if name in self._daemon.cycle_states() or machine.state() != "stopped" or machine.uuid() != arrival.uuid:
                raise self._namesake(name, "is here already")

    def _namesake(self, name: str, whereabouts: str) -> Refused:
        """The refusal ends in an event of the VM, whose owner must not learn of somebody else's."""
        self._daemon.host.events.add("", "arrival_refused", f"{name} cannot come: a VM of that name {whereabouts}")
        return Refused("it declines this VM; its own `seamless events` say why")

    def _overrides(self, name: str, arrival: Arrival) -> dict[str, str]:
        """The VM's own, and whatever else this host's configuration would change for it, such as its owners."""
        config = self._daemon.config
        here = describe(config.for_vm(name, arrival.overrides))
        differing = {
            key: value
            for key, value in arrival.effective.items()
            if here.get(key, value) != value and key not in _OF_THE_HOST
        }
        overrides = {**differing, **arrival.overrides}
        config.for_vm(name, overrides)
        return overrides


def _state(machine: Machine) -> str:
    try:
        return machine.state()
    except UnknownVm:
        return "absent"
    except SeamlessError:
        return "unknown"
