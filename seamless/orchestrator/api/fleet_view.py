"""The fleet as one caller sees it. The API reaches the fleet through this class only."""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterator
from functools import partial

from seamless.orchestrator.api.access import CallerView
from seamless.orchestrator.fleet.locate import choose_host
from seamless.orchestrator.fleet.member import Member
from seamless.orchestrator.fleet.peer import Peer
from seamless.orchestrator.fleet.store import DirectoryDown
from seamless.orchestrator.vms.savings import of_fleet
from seamless.protocol.api import Drained, FleetHost, FleetVm, Progress, Report
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.peers import MIGRATION_SECONDS, Arrival, Landing
from seamless.service.workers import Workers

_SILENCE_SECONDS = 2 * MIGRATION_SECONDS
_TURN_SECONDS = 30
_REPORTS_AT_ONCE = 16
# A peer counts forwarded requests as its operator's, so tenants must not be able to use those connections up.
_TENANT_FORWARDS = threading.BoundedSemaphore(8)
_TENANT_LISTINGS = threading.BoundedSemaphore(2)  # Each reads the whole directory.


class FleetView:
    def __init__(self, member: Member | None, local: CallerView, workers: Workers, forwarded: bool) -> None:
        self._workers = workers
        self._optional_member = member
        self._local = local
        self._requester = local.requester
        self._forwarded = forwarded

    @property
    def _member(self) -> Member:
        if self._optional_member is None:
            raise Refused("this host is in no fleet; add a [fleet] table to its configuration, and restart the daemon")
        return self._optional_member

    def hosts(self) -> list[FleetHost]:
        """For the operator only."""
        return self._member.directory.hosts() if self._requester.operator else []

    def vms(self) -> Generator[FleetVm, None, None]:
        with self._turn(_TENANT_LISTINGS):
            yield from (vm for vm in self._member.directory.vms() if self._requester.owns(vm.owners))

    @contextlib.contextmanager
    def peer_with(self, name: str) -> Iterator[Peer | None]:
        """None if the request is for this host to answer, if only to say that there is no such VM."""
        if (host := self._locate(name)) is None:
            yield None
            return
        with self._turn(_TENANT_FORWARDS), self._peer(host) as peer:
            yield peer

    def report(self, seconds: float) -> Report:
        """The others are asked together, so that the waits for silent ones do not add up."""
        member, askers = self._member, threading.Semaphore(_REPORTS_AT_ONCE)
        reports, problems = [self._local.report(None, seconds)], []

        def ask(host: FleetHost) -> Report:
            with askers, member.peer(host, self._requester, _TURN_SECONDS * 4) as peer:
                return peer.report(seconds=seconds)

        with self._turn(_TENANT_LISTINGS):
            try:
                others = [each for each in member.directory.hosts() if each.name != member.name]
            except DirectoryDown as error:
                cause = f": {error}" if self._requester.operator else ""
                return of_fleet(reports, [f"the other hosts are left out{cause}"])
            for host, answer in [(each, self._workers.ahead("report", partial(ask, each))) for each in others]:
                try:
                    reports.append(answer())
                except SeamlessError as error:
                    problems.append(
                        f"{host.name} is left out: {error}" if self._requester.operator else "a host is left out"
                    )
        return of_fleet(reports, problems)

    def drain(self, host: str, undo: bool, progress: Callable[[Progress], None]) -> Drained:
        self._local.require_operator("drain a host")
        if host == self._member.name:
            return self._member.drain(undo, progress)
        if self._forwarded:
            raise Refused(f"the address of {host} leads to {self._member.name}; correct it under [fleet] on {host}")
        with self._peer(host) as peer:
            return peer.drain(host, undo=undo, progress=progress)

    def receive(
        self, name: str, arrival: Arrival, accept: Callable[[Landing], None], hung_up: Callable[[float], bool]
    ) -> None:
        self._local.require_operator("send a VM here")
        self._member.reception.receive(name, arrival, accept, hung_up)

    def _locate(self, name: str) -> str | None:
        member = self._optional_member
        if member is None or self._forwarded:
            return None
        # Another tenant's VM is treated like a missing one from here on.
        presence = member.presence(name) if self._local.sees(name) else "absent"
        if presence == "active":
            return None
        try:
            found = member.directory.find(name)
        except DirectoryDown as error:
            if presence == "stopped":
                return None
            raise SeamlessError(f"there is no VM named {name!r} on this host, and {error}") from error
        elsewhere = [vm for vm in found if vm.host != member.name and self._requester.owns(vm.owners)]
        return choose_host(elsewhere, defined_here=presence == "stopped")

    def _peer(self, name: str) -> Peer:
        if (host := self._member.directory.host(name)) is None:
            raise Refused(f"no live host of the fleet is named {name!r}; `seamless status --fleet` lists them")
        return self._member.peer(host, self._requester, _SILENCE_SECONDS)

    @contextlib.contextmanager
    def _turn(self, turns: threading.BoundedSemaphore) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not self._requester.operator:
                if not turns.acquire(timeout=_TURN_SECONDS):
                    raise Refused("the daemon has too many requests for the fleet; try again later")
                stack.callback(turns.release)
            yield
