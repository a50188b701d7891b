"""What carries frames between a gate and its sink: a tap on this host, or a VXLAN tunnel (RFC 7348) to a sink server.

The tunnel is a connected UDP socket at each end, and no device. It so ends with the process that holds it, and
cannot join a sink to the network except through the gate.
"""

import contextlib
import os
import secrets
import socket
import struct
import threading
import time
from typing import Protocol

from seamless.protocol.errors import SeamlessError

_HEADER = struct.Struct("!II")
_HAS_VNI = 0x08 << 24
_PROBE = bytes(12) + b"\x88\xb5"  # No addresses, and the EtherType for local experiments.
_ETHERNET_BYTES = 18
_IP_MTU_DISCOVER, _IP_PMTUDISC_DONT = 10, 0
_BUFFER_BYTES = 2 << 20
_FLUSH_SECONDS = 0.1
SILENT_SECONDS = 3.0


class Wire(Protocol):
    def fileno(self) -> int: ...

    def unwrap(self, data: bytes) -> bytes:
        """The frame in what was read from the descriptor, or nothing."""

    def send(self, frame: bytes) -> None:
        """As on any link, a frame is lost if its receiver has gone or is full."""

    def flush(self) -> None:
        """Wait until what was sent has reached the sink."""

    def is_cut(self) -> bool:
        """To be asked about once a second."""

    def close(self) -> None: ...


class TapWire:
    def __init__(self, tap: int) -> None:
        self._tap = tap

    def fileno(self) -> int:
        return self._tap

    def unwrap(self, data: bytes) -> bytes:
        return data

    def send(self, frame: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(self._tap, frame)

    def flush(self) -> None:
        """The kernel delivers a frame within the write."""

    def is_cut(self) -> bool:
        return False

    def close(self) -> None:
        os.close(self._tap)


class Tunnel:
    """The gate's end sends probes, and the sink's end, which is `echoing`, returns them."""

    def __init__(self, address: str, port: int = 0, vni: int = 0, echoing: bool = False) -> None:
        self.vni = vni or 1 + secrets.randbelow(2**24 - 1)
        self._header = _HEADER.pack(_HAS_VNI, self.vni << 8)
        self._echoing = echoing
        self._echoed = threading.Event()
        self._unanswered: list[float] = []
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._socket = socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, echoing)  # A server's tunnels share a port.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
            if family == socket.AF_INET:  # The sink has the guest's MTU, so a full frame may have to go in fragments.
                self._socket.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _IP_PMTUDISC_DONT)
            self._socket.bind((address, port))
        except OSError as error:
            self._socket.close()
            raise SeamlessError(f"VXLAN cannot use {address} port {port}: {error.strerror}") from error
        self.port: int = self._socket.getsockname()[1]

    def connect(self, address: str, port: int) -> None:
        self._socket.connect((address, port))

    def prove(self, mtu: int) -> None:
        """Take a small frame and a full one there and back. Nobody else may be reading yet."""
        peer = "{} port {}".format(*self._socket.getpeername())
        if not self._echoes(0):
            raise SeamlessError(f"VXLAN to {peer} gets no answer; open that UDP port")
        if not self._echoes(mtu + _ETHERNET_BYTES):
            raise SeamlessError(
                f"VXLAN to {peer} loses full frames; let IP fragments pass, or give that network an MTU of {mtu + 70}"
            )

    def _echoes(self, size_bytes: int) -> bool:
        probe = self._header + _PROBE.ljust(size_bytes, b"\0")
        self._socket.settimeout(0.25)
        try:
            for _ in range(8):
                with contextlib.suppress(OSError):
                    self._socket.send(probe)
                    if any(self._socket.recv(len(probe)) == probe for _ in range(64)):
                        return True
            return False
        finally:
            self._socket.setblocking(False)

    def fileno(self) -> int:
        return self._socket.fileno()

    def unwrap(self, data: bytes) -> bytes:
        frame = data[_HEADER.size :] if data.startswith(self._header) else b""
        if not frame.startswith(_PROBE):
            return frame
        if self._echoing:
            self.send(frame)
        else:
            self._unanswered = []
            self._echoed.set()
        return b""

    def send(self, frame: bytes) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(self._header + frame)

    def flush(self) -> None:
        self._echoed.clear()
        self.send(_PROBE)
        self._echoed.wait(_FLUSH_SECONDS)

    def is_cut(self) -> bool:
        unanswered, now = self._unanswered, time.monotonic()
        if len(unanswered) >= 3 and now - unanswered[0] >= SILENT_SECONDS:
            return True
        unanswered.append(now)
        self.send(_PROBE)
        return False

    def close(self) -> None:
        self._socket.close()
