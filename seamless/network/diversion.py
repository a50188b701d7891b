"""One NIC, cut between the VM and its bridge so that every frame in either direction passes the gate."""

import abc
import contextlib
import hashlib
import os
import socket
import threading
from collections.abc import Callable

from seamless.network import taps
from seamless.network.frames import packed_mac
from seamless.protocol.nic import Nic

_SOL_PACKET, _PACKET_QDISC_BYPASS = 263, 20
TAP_PREFIXES = ("slo-", "sli-")


class Diversion(abc.ABC):
    """Frames for the VM are read from `outer`, and frames from it from `inner`. Every method can be repeated."""

    def __init__(self, nic: Nic, vm_uuid: str) -> None:
        self.nic = nic
        self.mac = packed_mac(nic.mac)
        suffix = hashlib.sha256(f"{vm_uuid} {nic.mac}".encode()).hexdigest()[:11]
        self.outer_name, self.inner_name = (prefix + suffix for prefix in TAP_PREFIXES)
        self.outer = self.inner = -1
        # A tap ends with its QEMU, and its name may then be given to another VM's.
        self.has_tap: Callable[[], bool] = lambda: True
        self._sender: socket.socket | None = None
        self._filter, self._filtering = b"", threading.Lock()

    def open(self) -> None:
        like, address = (self.nic.tap, "") if self.has_tap() else (self.nic.bridge, f"fe{self.nic.mac[2:]}")
        self.outer = taps.open_gate_tap(self.outer_name, like, address)
        self.inner = taps.open_gate_tap(self.inner_name, like, address)
        self._sender = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 0)
        self._sender.setsockopt(_SOL_PACKET, _PACKET_QDISC_BYPASS, 1)  # and so the diversion itself
        self._sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        self._aim_at_tap()

    def _aim_at_tap(self) -> None:
        """The socket then keeps to the device, whoever gets its name later."""
        with contextlib.suppress(OSError):
            if self._sender and self.has_tap():
                self._sender.bind((self.nic.tap, 0))

    def to_vm(self, frame: bytes) -> None:
        with contextlib.suppress(OSError):  # As on any link, a frame is lost if its receiver has gone or is full.
            if self._sender:
                self._sender.send(frame)

    def to_network(self, frame: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(self.outer, frame)

    @property
    def is_filtered(self) -> bool:
        return bool(self._filter)

    def set_filter(self, program: bytes) -> None:
        """Of the frames for the VM, until an empty one is set. Any thread may call this."""
        # The kernel may have no room for a program, which only costs time. The device may also have been deleted.
        with self._filtering, contextlib.suppress(OSError):
            if program != self._filter and self.outer >= 0:
                if self._filter:  # If the new one is refused, the old one must not stay.
                    self._filter = b""
                    taps.set_filter(self.outer, b"")
                if program:
                    taps.set_filter(self.outer, program)
                    self._filter = program

    def close(self) -> None:
        self.set_filter(b"")
        for descriptor in (self.outer, self.inner):
            if descriptor >= 0:
                os.close(descriptor)
        if self._sender:
            self._sender.close()
        self.outer, self.inner, self._sender = -1, -1, None
        for name in (self.outer_name, self.inner_name):
            taps.delete_link(name)

    @abc.abstractmethod
    def check(self, tap_will_vanish: bool) -> None:
        """Raise `Refused` unless the NIC can be diverted. Changes nothing."""

    @abc.abstractmethod
    def divert(self) -> None: ...

    @abc.abstractmethod
    def outlive_tap(self, proceed: Callable[[], None]) -> None:
        """Keep receiving after the VM's tap is gone. While it waits it calls `proceed`, which may raise."""

    @property
    def can_outlive_tap(self) -> bool:
        """With the NIC's filters in effect."""
        return True

    @abc.abstractmethod
    def rejoin(self) -> bool:
        """Stand in for a VM on disk again, after the host's boot. False while the bridge is not there."""

    def follow(self, nic: Nic) -> None:
        """Divert the new tap of a VM that was restored from disk."""
        self.nic = nic
        self._aim_at_tap()
        self.divert()

    @abc.abstractmethod
    def release(self) -> None:
        """Join the VM to its bridge again. Frames that are under way still reach the gate."""

    def confirm_release(self) -> None:
        """Once the gate has passed on the last of those frames. Afterwards no more are sent to it."""
        self.release()
