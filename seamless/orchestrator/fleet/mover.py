"""The source's side of a migration: find a host with room, have it keep that room, and hand the VM over."""

import threading
import time
from collections.abc import Callable

from seamless.config.settings import MIB
from seamless.orchestrator.cycle.cycle import Vm
from seamless.orchestrator.cycle.lifecycle import Lifecycle
from seamless.orchestrator.fleet.directory import Directory
from seamless.orchestrator.fleet.peer import Peer
from seamless.orchestrator.store.events import Events
from seamless.orchestrator.vms.policies import Policies
from seamless.orchestrator.vms.registry import Registry
from seamless.protocol.api import FleetHost
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.peers import MIGRATION_SECONDS, Arrival, Landing

_MOST_HOSTS_ASKED = 5


class Mover:
    def __init__(
        self,
        host: str,
        directory: Directory,
        peer: Callable[[FleetHost], Peer],
        registry: Registry,
        policies: Policies,
        events: Events,
    ) -> None:
        self._host, self._directory, self._peer = host, directory, peer
        self._registry, self._policies, self._events = registry, policies, events
        self.turn = threading.Lock()  # One VM at a time: a migration reads all of a VM's memory back from swap.

    def move(self, name: str, reason: str, report: Callable[[str], None] = lambda _: None) -> str:
        """Returns the new host. A failure is an event too. The caller has the turn."""
        lifecycle = self._registry.get(name).lifecycle
        try:
            return self._move(lifecycle, reason, report)
        except SeamlessError as error:
            self._event(lifecycle.vm, "migration_failed", f"{reason}, but it stays here: {error}")
            raise

    def _event(self, vm: Vm, kind: str, message: str) -> None:
        self._events.add(vm.name, kind, message, vm.uuid)

    def _move(self, lifecycle: Lifecycle, reason: str, report: Callable[[str], None]) -> str:
        self._check(lifecycle)
        vm, policy = lifecycle.vm, self._policies.of(lifecycle.vm)
        settings = policy.overrides, policy.effective, self._policies.terms(vm)
        arrival = Arrival(self._host, vm.uuid, vm.machine.memory_bytes(), *settings)
        failures = []
        for host in self._candidates(arrival.memory_bytes):
            try:
                # Room first, so that a parked VM with nowhere to go stays parked.
                with self._peer(host) as peer, peer.receive(vm.name, arrival) as landing:
                    report(f"Moving it to {host.name}")
                    seconds = self._migrate(lifecycle, host, landing)
                    self._hand_over_policy(vm, arrival, peer)
            except SeamlessError as error:
                failures.append(f"{host.name}: {error}")
                try:
                    self._check(lifecycle)
                except SeamlessError as obstacle:
                    failures.append(f"now {obstacle}")
                    break
            else:
                self._event(vm, "migrated", f"{reason}; it moved to {host.name} in {seconds:.1f} s")
                return host.name
        raise SeamlessError("; ".join(failures))

    def _check(self, lifecycle: Lifecycle) -> None:
        if holders := list(lifecycle.kept_awake):  # Such as a backup, which expects the VM to stay where it is.
            raise Refused(f"it is kept awake for {holders[0]}")
        if not lifecycle.cycle:
            if (state := lifecycle.vm.machine.state()) != "running":
                raise Refused(f"it is {state}")
            if job := lifecycle.vm.machine.busy_with():
                raise Refused(f"{job} is under way")

    def _candidates(self, needed_bytes: int) -> list[FleetHost]:
        hosts = [
            host
            for host in self._directory.hosts()
            if host.name != self._host and host.takes_vms and not host.draining and host.room_bytes >= needed_bytes
        ]
        if not hosts:
            raise Refused(f"no other host that takes VMs has {needed_bytes // MIB} MiB of room")
        return sorted(hosts, key=lambda host: -host.room_bytes)[:_MOST_HOSTS_ASKED]

    def _migrate(self, lifecycle: Lifecycle, host: FleetHost, landing: Landing) -> float:
        self._check(lifecycle)
        with lifecycle.keep_awake(f"its migration to {host.name}"):
            started = time.monotonic()
            lifecycle.vm.machine.migrate(landing.uri, landing.address, MIGRATION_SECONDS)
            return time.monotonic() - started

    def _hand_over_policy(self, vm: Vm, arrival: Arrival, peer: Peer) -> None:
        """The destination has had it since before the migration, during which it may have been changed."""
        then, now = arrival.overrides, self._policies.of(vm).overrides
        try:
            if changes := {key: now.get(key) for key in {*then, *now} if then.get(key) != now.get(key)}:
                peer.policy(vm.name, changes)
            self._policies.replace(vm, {})
        except SeamlessError as error:  # The VM has moved all the same.
            self._event(vm, "policy_left", f"check its policy on the new host: {error}")
