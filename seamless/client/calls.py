"""The API's operations as methods."""

import json
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, Self

from seamless.client.links import LocalLink, SshLink, Stream, Unreachable
from seamless.protocol.api import (
    API_VERSION,
    Drained,
    Event,
    Explanation,
    Finding,
    FleetHost,
    FleetStatus,
    FleetVm,
    Policy,
    Progress,
    Report,
    Unparked,
    Upgraded,
    VmStatus,
)
from seamless.protocol.codec import from_plain
from seamless.protocol.errors import BadMessage, Refused, RolledBack, SeamlessError, UnknownVm

_ERRORS = {error.kind: error for error in (BadMessage, Refused, RolledBack, UnknownVm, Unreachable)}
_MAX_REPLY_BYTES = 64 << 20


class Client:
    """Talks to one host's daemon. Threads may share a client. Every method raises `SeamlessError` on failure.

    Without arguments it uses the socket in `$SEAMLESS_SOCKET`, or else the default one. With
    `host="ssh://user@host[:port]"` it logs in there, and has that user's rights.
    """

    def __init__(self, *, host: str | None = None, socket: str | os.PathLike[str] | None = None) -> None:
        if host is not None and socket is not None:
            raise ValueError("give a host or a socket, not both")
        self._link = LocalLink(socket) if host is None else SshLink(host)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the SSH connection, if there is one."""
        self._link.close()

    def names(self) -> list[str]:
        """The names of the VMs that you may see."""
        return list(from_plain(tuple[str, ...], self._call("names")))

    def statuses(self) -> list[VmStatus]:
        """The status of every VM that you may see."""
        return list(from_plain(tuple[VmStatus, ...], self._call("status")))

    def status(self, vm: str) -> VmStatus:
        """The VM's state, memory and gateways."""
        return from_plain(VmStatus, self._call("status", vm=vm))

    def park(
        self,
        vm: str,
        *,
        strategy: str | None = None,
        dry_run: bool = False,
        progress: Callable[[Progress], None] | None = None,
    ) -> VmStatus:
        """Return when the VM is parked. A dry run changes nothing, and returns the gateways as they would be."""
        return from_plain(VmStatus, self._call("park", progress, vm=vm, strategy=strategy, dry_run=dry_run))

    def wake(self, vm: str) -> VmStatus:
        """Return when the VM serves."""
        return from_plain(VmStatus, self._call("wake", vm=vm))

    def shutdown(self, vm: str) -> VmStatus:
        """Wake the VM if it is parked, and ask its guest to shut down. Only the operator may."""
        return from_plain(VmStatus, self._call("shutdown", vm=vm))

    def wake_or_save(self, *, progress: Callable[[Progress], None] | None = None) -> list[Unparked]:
        """End every park on the host, saving VMs to disk as far as they do not fit in memory. Only the operator may."""
        return list(from_plain(tuple[Unparked, ...], self._call("wake_or_save", progress)))

    def prepare_reboot(self, *, progress: Callable[[Progress], None] | None = None) -> list[Unparked]:
        """Take parked VMs to disk, and end the parks that could not outlast a reboot. Only the operator may."""
        return list(from_plain(tuple[Unparked, ...], self._call("prepare_reboot", progress)))

    def upgrade(
        self, vm: str, *, prepare: bool = False, copy: bool = False, progress: Callable[[Progress], None] | None = None
    ) -> Upgraded:
        """Move the VM onto the installed QEMU. The options are those of the command. Only the operator may."""
        return from_plain(Upgraded, self._call("upgrade", progress, vm=vm, prepare=prepare, copy=copy))

    def fleet(self) -> FleetStatus:
        """The fleet's live hosts, and the VMs on them that you may see."""
        vms: list[FleetVm] = []
        with closing(self._replies("fleet")) as replies:
            for reply in replies:
                vms += from_plain(tuple[FleetVm, ...], reply.get("vms", []))
        return FleetStatus(from_plain(tuple[FleetHost, ...], reply["result"]), tuple(vms))

    def drain(self, host: str, *, undo: bool = False, progress: Callable[[Progress], None] | None = None) -> Drained:
        """Move a host's VMs to the fleet's other hosts, and have it take none until `undo`. Only the operator may."""
        return from_plain(Drained, self._call("drain", progress, host=host, undo=undo))

    def report(self, vm: str | None = None, *, seconds: float = 7 * 86400, fleet: bool = False) -> Report:
        """What the VMs that you may see have saved in the last `seconds`, on this host or on all of the fleet's."""
        return from_plain(Report, self._call("report", vm=vm, seconds=seconds, fleet=fleet))

    def why(self, vm: str) -> Explanation:
        """Why the VM is in its present state."""
        return from_plain(Explanation, self._call("why", vm=vm))

    def policy(self, vm: str, changes: Mapping[str, str | None] | None = None) -> Policy:
        """Apply the changes, such as `{"idle_after": "20s"}`, and return the policy. None removes an override."""
        return from_plain(Policy, self._call("policy", vm=vm, changes=dict(changes or {})))

    def examine(self, vm: str) -> list[Finding]:
        """The daemon's checks of one VM, as `seamless doctor` shows them."""
        return list(from_plain(tuple[Finding, ...], self._call("examine", vm=vm)))

    def reload(self) -> list[Finding]:
        """Have the daemon read its configuration again, and return its warnings. Only the operator may."""
        return list(from_plain(tuple[Finding, ...], self._call("reload") or []))

    def events(self, vm: str | None = None, *, follow: bool = False) -> Generator[Event, None, None]:
        """The stored events, oldest first. With `follow`, then each new one until you close the generator."""
        with closing(self._replies("events", vm=vm, follow=follow)) as replies:
            for reply in replies:
                if "event" in reply:
                    yield from_plain(Event, reply["event"])

    @contextmanager
    def keep_awake(self, vm: str, reason: str = "a client of the API") -> Iterator[None]:
        """Wake the VM, and keep it from being parked until the block, this process or the daemon ends."""
        with closing(self._replies("keep_awake", vm=vm, reason=reason)) as replies:
            if not any("held" in reply for reply in replies):
                raise BadMessage("the daemon did not confirm that it keeps the VM awake")
            yield

    def keep_awake_for(self, vm: str, seconds: float, reason: str = "a client of the API") -> None:
        """Wake the VM, and have the daemon keep it from being parked for this long. 0 ends such a hold."""
        self._call("keep_awake", vm=vm, reason=reason, seconds=seconds)

    def _call(self, op: str, progress: Callable[[Progress], None] | None = None, **arguments: object) -> Any:
        with closing(self._replies(op, **arguments)) as replies:
            for reply in replies:
                if progress is not None and "progress" in reply:
                    progress(from_plain(Progress, reply["progress"]))
        return reply["result"]

    def _replies(self, op: str, **arguments: object) -> Generator[dict[str, Any], None, None]:
        """Each line of the answer, the result last."""
        stream: Stream = self._link.open()
        with closing(stream):
            with suppress(OSError, EOFError):  # A daemon that turns us away has said why before it hung up.
                stream.sendall(json.dumps({"version": API_VERSION, "op": op, **arguments}).encode() + b"\n")
            for line in _lines(stream):
                reply = _parse_reply(line)
                yield reply
                if "result" in reply:
                    return
            raise Unreachable(self._link.explain_end(stream))


def _lines(stream: Stream) -> Iterator[bytes]:
    rest = b""
    with suppress(OSError):
        while part := stream.recv(1 << 16):
            *lines, rest = (rest + part).split(b"\n")
            yield from lines
            if len(rest) > _MAX_REPLY_BYTES:
                raise BadMessage("the daemon's reply does not end")


def _parse_reply(line: bytes) -> dict[str, Any]:
    try:
        reply = json.loads(line)
    except (ValueError, RecursionError):
        reply = None
    if not isinstance(reply, dict):
        raise BadMessage(
            f"{line[:80]!r} is no reply of a SEaMLESS daemon; check SEAMLESS_SOCKET or, over SSH, that your shell's "
            "start-up files print nothing"
        )
    if "error" in reply:
        error = from_plain(dict[str, str], reply["error"])
        raise _ERRORS.get(error.get("kind", ""), SeamlessError)(error.get("message", "the daemon gave no reason"))
    return reply
