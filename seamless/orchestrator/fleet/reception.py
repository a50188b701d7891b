"""The destination's side of a migration: it alone decides whether it has room, and keeps that room."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from seamless.config.file import describe
from seamless.config.settings import FleetSettings
from seamless.orchestrator.capacity.admission import Admission
from seamless.orchestrator.fleet.membership import Membership
from seamless.orchestrator.store.events import Events
from seamless.orchestrator.vms.policies import Policies
from seamless.orchestrator.vms.registry import ABSENT, Entry, Registry
from seamless.protocol.errors import Refused, SeamlessError, UnknownVm
from seamless.protocol.peers import MIGRATION_SECONDS, Arrival, Landing

_LOOK_SECONDS = 1.0
_HOLD_SECONDS = 2 * MIGRATION_SECONDS  # A source that lost power never hangs up. One that lives wakes the VM first.
_OF_THE_HOST = ("sink_servers",)  # settings that describe the network around a host rather than the VM


class Reception:
    def __init__(
        self,
        settings: FleetSettings,
        membership: Membership,
        registry: Registry,
        policies: Policies,
        admission: Admission,
        events: Events,
    ) -> None:
        self._settings, self._membership, self._registry = settings, membership, registry
        self._policies, self._admission, self._events = policies, admission, events
        self._lock = threading.Lock()
        self._expected: set[str] = set()

    def is_idle(self) -> bool:
        with self._lock:
            return not self._expected

    def receive(
        self, name: str, arrival: Arrival, accept: Callable[[Landing], None], hung_up: Callable[[float], bool]
    ) -> None:
        """Returns when the VM has come, or no longer will."""
        with self._expecting(name) as landing:
            self._check_name(name, arrival)
            entry = self._registry.expect(arrival.uuid, name)
            vm, overrides = entry.vm, self._overrides(name, arrival)
            earlier = self._policies.of(vm).overrides, self._policies.terms(vm)
            with (
                self._admission.reserving(arrival.memory_bytes) as reservation,
                entry.lifecycle.keep_awake(f"its migration from {arrival.source}"),
            ):
                # Before the VM, so that it never runs here without its owners, even if this daemon dies meanwhile.
                self._policies.replace(vm, overrides, arrival.terms)
                try:
                    accept(landing)
                    deadline = time.monotonic() + _HOLD_SECONDS
                    # libvirt's migration goes on if only the SSH connection broke. Until its end the VM is paused here.
                    while time.monotonic() < deadline:
                        if hung_up(_LOOK_SECONDS):
                            if self._state(entry) not in ("paused", "unknown"):
                                break
                            time.sleep(_LOOK_SECONDS)
                        reservation.size_bytes = max(0, arrival.memory_bytes - entry.awake_bytes())
                finally:
                    if self._state(entry) in (ABSENT, "stopped"):
                        self._policies.replace(vm, *earlier)
                    else:
                        self._events.add(name, "arrived", f"it came from {arrival.source}", vm.uuid)

    @contextlib.contextmanager
    def _expecting(self, name: str) -> Iterator[Landing]:
        if not self._settings.migration_uri:
            raise Refused("it takes no VM, as it has no migration_uri under [fleet]")
        with self._lock:
            if self._membership.draining:
                raise Refused("it is being drained")
            if name in self._expected:
                raise self._namesake(name, "name is on its way here")
            self._expected.add(name)
        try:
            yield Landing(self._settings.migration_uri, self._settings.migration_address)
        finally:
            with self._lock:
                self._expected.remove(name)

    def _check_name(self, name: str, arrival: Arrival) -> None:
        """A stopped definition of the very same VM is replaced."""
        with contextlib.suppress(UnknownVm):
            here = self._registry.current(name)
            if here.lifecycle.cycle or here.listed_state != "stopped" or here.vm.uuid != arrival.uuid:
                raise self._namesake(name, "name is here already")
        if (twin := self._registry.known(arrival.uuid)) and twin.vm.name != name and twin.is_present:
            raise self._namesake(name, "UUID is here already")

    def _namesake(self, name: str, whereabouts: str) -> Refused:
        """The refusal ends in an event of the VM, whose owner must not learn of somebody else's."""
        self._events.add("", "arrival_refused", f"{name} cannot come: a VM of that {whereabouts}")
        return Refused("it declines this VM; its own `seamless events` say why")

    def _overrides(self, name: str, arrival: Arrival) -> dict[str, str]:
        """The VM's own, and whatever else this host's configuration would change for it, such as its owners."""
        here = describe(self._policies.applied(name, arrival.overrides))
        differing = {
            key: value
            for key, value in arrival.effective.items()
            if here.get(key, value) != value and key not in _OF_THE_HOST
        }
        overrides = {**differing, **arrival.overrides}
        self._policies.check(name, {key: value for key, value in overrides.items() if key in here})
        return overrides

    def _state(self, entry: Entry) -> str:
        try:
            self._registry.note_change()
            self._registry.catch_up()
        except SeamlessError:
            return "unknown"
        return entry.listed_state
