"""Who is calling the API, and what they may see and do."""

import grp
import os
import pwd
import socket
import struct
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass, replace

from seamless.orchestrator.api.operations import Operations
from seamless.orchestrator.vms.policies import Author
from seamless.protocol.api import (
    TENANT_POLICY_KEYS,
    Event,
    Explanation,
    Finding,
    Policy,
    Progress,
    Report,
    Unparked,
    Upgraded,
    VmStatus,
)
from seamless.protocol.errors import Refused, UnknownVm
from seamless.protocol.peers import OPERATOR, Requester

_SO_PEERGROUPS = 59  # which Python's socket module does not name
_UCRED = struct.Struct("iII")  # pid, uid, gid
_MAX_OPTION_BYTES = 1024  # the most that socket.getsockopt accepts


@dataclass(frozen=True)
class Credentials:
    """What the kernel recorded when the peer connected."""

    uid: int
    gids: frozenset[int]

    @property
    def operator(self) -> bool:
        return self.uid in (0, os.geteuid())


def peer_credentials(connection: socket.socket) -> Credentials:
    _pid, uid, gid = _UCRED.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
    gids = {gid}
    with suppress(OSError):  # With more than 256 groups, the group database alone decides.
        gids.update(memoryview(connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _MAX_OPTION_BYTES)).cast("I"))
    return Credentials(uid, frozenset(gids))


def owner_names(credentials: Credentials) -> frozenset[str]:
    """Every entry of a VM's `owners` that means this caller. It may wait for a directory service."""
    names, gids = set(), set(credentials.gids)
    with suppress(KeyError):
        user = pwd.getpwuid(credentials.uid)
        names.add(user.pw_name)
        gids.update(os.getgrouplist(user.pw_name, user.pw_gid))
    for gid in gids:
        with suppress(KeyError):
            names.add("@" + grp.getgrgid(gid).gr_name)
    return frozenset(names)


class CallerView:
    """The service as one caller sees it. The API reaches the service through this class only."""

    def __init__(self, service: Operations, credentials: Credentials, requester: Requester | None = None) -> None:
        """`requester` is the one for whom another host's daemon asks."""
        if requester and not credentials.operator:
            raise Refused("only the host's operator may ask on behalf of somebody else; a fleet's hosts log in as root")
        self._service = service
        self.requester = requester or (
            OPERATOR if credentials.operator else Requester(names=tuple(sorted(owner_names(credentials))))
        )
        self._operator = self.requester.operator
        user = next((each for each in self.requester.names if not each.startswith("@")), f"uid {credentials.uid}")
        self._author = Author("the operator" if self._operator else user, is_tenant=not self._operator)

    def names(self) -> list[str]:
        return [name for name in self._service.names() if self.sees(name)]

    def statuses(self) -> list[VmStatus]:
        found = []
        for name in self.names():
            with suppress(UnknownVm):  # It was undefined after the listing.
                found.append(self.status(name))
        if not self._operator or not (needed_bytes := sum(status.saved_bytes for status in found)):
            return found
        shortfall_bytes = max(0, needed_bytes - self._service.room_bytes())
        return [replace(status, shortfall_bytes=shortfall_bytes) for status in found]

    def status(self, name: str) -> VmStatus:
        return self._redact(self._service.status(self._own(name)))

    def park(self, name: str, strategy: str | None, dry_run: bool, progress: Callable[[Progress], None]) -> VmStatus:
        return self._redact(self._service.park(self._own(name), strategy, dry_run, progress))

    def wake(self, name: str) -> VmStatus:
        return self._redact(self._service.wake(self._own(name)))

    def shutdown(self, name: str) -> VmStatus:
        self._own(name)
        self.require_operator("shut a VM down")
        return self._service.shutdown(name)

    def wake_or_save(self, progress: Callable[[Progress], None]) -> list[Unparked]:
        self.require_operator("save VMs to disk")
        return self._service.wake_or_save(progress)

    def prepare_reboot(self, progress: Callable[[Progress], None]) -> list[Unparked]:
        self.require_operator("save VMs to disk")
        return self._service.prepare_reboot(progress)

    def upgrade(self, name: str, prepare: bool, copy: bool, progress: Callable[[Progress], None]) -> Upgraded:
        self._own(name)
        self.require_operator("upgrade a VM")
        return self._service.upgrade(name, prepare, copy, progress)

    def why(self, name: str) -> Explanation:
        return self._service.why(self._own(name))

    def examine(self, name: str) -> list[Finding]:
        return self._service.examine(self._own(name))

    def keep_awake(self, name: str, reason: str) -> AbstractContextManager[None]:
        return self._service.keep_awake(self._own(name), reason)

    def policy(self, name: str, changes: Mapping[str, str | None]) -> Policy:
        self._own(name)
        for key in changes:
            if not self._operator and key not in TENANT_POLICY_KEYS:
                raise Refused(f"a VM's owner may not change {key!r}; owners may set {', '.join(TENANT_POLICY_KEYS)}")
        return self._service.policy(name, changes, self._author)

    def keep_awake_for(self, name: str, seconds: float, reason: str) -> None:
        self._service.keep_awake_for(self._own(name), seconds, reason, self._author)

    def report(self, name: str | None, seconds: float) -> Report:
        names = self.names() if name is None else [self._own(name)]
        return self._service.report(names, seconds, self._operator and name is None)

    def events(self, name: str | None, follow: bool) -> Generator[Event | None, None, None]:
        """None stands for a quiet second, and for each event that is not for this caller."""
        if name is not None and name not in self.names():
            raise UnknownVm.named(name)
        with closing(self._service.events(follow, of_namesakes=self._operator and name is None)) as events:
            for event in events:
                yield event if event and name in (None, event.vm) and self.sees(event.vm) else None

    def reload(self) -> list[Finding]:
        self.require_operator("reload the configuration")
        return self._service.reload()

    def require_operator(self, action: str) -> None:
        if not self._operator:
            raise Refused(f"only the host's operator may {action}; run it as root")

    def sees(self, name: str, afresh: bool = False) -> bool:
        # An event of the host has no VM name, which an owners pattern such as "*" would match.
        return self._operator or (name != "" and self.requester.owns(self._service.owners(name, afresh)))

    def _own(self, name: str) -> str:
        if not self.sees(name, afresh=True):
            raise UnknownVm.named(name)
        return name

    def _redact(self, status: VmStatus) -> VmStatus:
        return status if self._operator else replace(status, shared_bytes=0, sink_server=None)
