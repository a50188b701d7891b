"""Diversion on a Linux bridge, with tc on the VM's own tap.

The cut is on the VM's side of the bridge port, so nwfilter, VLANs and isolation see the gate's frames as the VM's.
"""

import contextlib
import json
import socket
from collections.abc import Callable

from seamless.linux.programs import ProgramFailed, run
from seamless.network import spanning_tree, taps
from seamless.network.diversion import Diversion
from seamless.protocol.errors import Refused
from seamless.protocol.nic import Nic

_PREFERENCE = 65000  # after the host's own filters
# The gate's frames carry this mark into the tap's ingress, so that they are not diverted back to it.
_MARK = 0x5E
_LOAD_MARK, _MATCH, _NO_MATCH = "32 0 0 4294963220", "6 0 0 4294967295", "6 0 0 0"
_EVERYTHING = f"1,{_MATCH}"
_MARKED = f"4,{_LOAD_MARK},21 0 1 {_MARK},{_MATCH},{_NO_MATCH}"
_UNMARKED = f"4,{_LOAD_MARK},21 0 1 {_MARK},{_NO_MATCH},{_MATCH}"


def _redirect(device: str, hook: str, program: str, direction: str, target: str) -> str:
    return (
        f"filter replace dev {device} {hook} pref {_PREFERENCE} handle 1 bpf bytecode '{program}' "
        f"action mirred {direction} redirect dev {target}"
    )


def _qdiscs(device: str) -> list[str]:
    return [qdisc["kind"] for qdisc in json.loads(run("tc", "-json", "qdisc", "show", "dev", device))]


def _exists(device: str) -> bool:
    return device in (name for _, name in socket.if_nameindex())


class BridgeDiversion(Diversion):
    _injector: socket.socket | None = None
    _stands_in = False  # The outer tap is the VM's port on the bridge.

    def check(self, tap_will_vanish: bool) -> None:
        try:
            qdiscs = _qdiscs(self.nic.tap)
        except ProgramFailed as error:
            raise Refused(f"its traffic cannot be diverted: {error}") from error
        if "ingress" in qdiscs:
            raise Refused(f"{self.nic.tap} has an ingress qdisc in the way; remove the NIC's outbound <bandwidth>")
        if tap_will_vanish and not self.can_outlive_tap:
            raise Refused("its NIC's nwfilter, VLAN or isolation would lapse while it is on disk; use --strategy swap")

    def divert(self) -> None:
        tap = self.nic.tap
        if not (self.has_tap() and _exists(tap)):  # If the VM is on disk, the outer tap is still on the bridge.
            return
        injector = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 0)
        injector.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, _MARK)
        way_out = [
            *(f"qdisc add dev {each} clsact" for each in (tap, self.inner_name) if "clsact" not in _qdiscs(each)),
            _redirect(self.inner_name, "egress", _MARKED, "ingress", tap),
        ]
        run("tc", "-batch", "-", stdin="\n".join(way_out).encode())
        self._use_injector(injector)
        self._stands_in = taps.has_master(self.outer_name)
        cut = [
            _redirect(tap, "ingress", _UNMARKED, "egress", self.inner_name),
            _redirect(tap, "egress", _EVERYTHING, "egress", self.outer_name),
        ]
        run("tc", "-batch", "-", stdin="\n".join(cut).encode())

    def _use_injector(self, injector: socket.socket | None) -> None:
        previous, self._injector = self._injector, injector
        if previous:
            previous.close()

    def to_network(self, frame: bytes) -> None:
        if not self._stands_in and (injector := self._injector):
            with contextlib.suppress(OSError):
                injector.sendto(frame, (self.inner_name, 0))
        else:
            super().to_network(frame)

    @property
    def can_outlive_tap(self) -> bool:
        return not self.nic.filtered

    def rejoin(self) -> bool:
        if has_bridge := _exists(self.nic.bridge):
            taps.copy_mtu(self.outer_name, self.nic.bridge)  # A bridge takes the lowest of its ports.
            self.outlive_tap(lambda: None)
        return has_bridge

    def outlive_tap(self, proceed: Callable[[], None]) -> None:
        taps.set_master(self.outer_name, self.nic.bridge)
        if not spanning_tree.await_forwarding(self.outer_name, proceed):
            raise Refused(f"STP on {self.nic.bridge} does not let a new port forward; use the `swap` strategy")
        self._stands_in = True

    def follow(self, nic: Nic) -> None:
        super().follow(nic)
        if not spanning_tree.is_mute(nic.tap):
            self._stand_down()

    def _stand_down(self) -> None:
        self._stands_in = False
        taps.set_master(self.outer_name, None)

    def release(self) -> None:
        """The empty qdisc stays, because the kernel drops the tap's frames while it adds or removes one."""
        tap = self.nic.tap
        if not _exists(tap):
            return
        if self._stands_in and self.has_tap():
            spanning_tree.await_forwarding(tap)
            self._stand_down()
        for hook in ("egress", "ingress"):
            # A tap's name is used again, so only a filter that leads to this diversion is ours.
            listing = run("tc", "filter", "show", "dev", tap, hook)
            if self.outer_name in listing or self.inner_name in listing:
                run("tc", "filter", "delete", "dev", tap, hook, "pref", str(_PREFERENCE))

    def close(self) -> None:
        self._use_injector(None)
        super().close()
