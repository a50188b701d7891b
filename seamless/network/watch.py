"""Sample the traffic on a running VM's tap. Between two drains the kernel does all the work."""

import errno
import socket
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network

from seamless.network import bpf
from seamless.network.frames import Packet, parse
from seamless.network.watch_filter import DHCP_BYTES, noise_filter

_BUFFER_BYTES = 128 << 10  # once it is full, the kernel only counts
_MAX_FRAMES = 512  # more than the buffer holds, so that a drain ends even while frames keep coming
_ETH_P_ALL, _SOL_PACKET, _PACKET_STATISTICS, _SO_ATTACH_FILTER, _SO_TIMESTAMPNS = 3, 263, 6, 26, 35
_TIMESPEC, _STATISTICS = struct.Struct("qq"), struct.Struct("II")


@dataclass(frozen=True, slots=True)
class Sighting:
    at: float  # when the frame passed, on the clock of `time.monotonic`
    to_vm: bool
    packet: Packet


@dataclass(frozen=True)
class Capture:
    sightings: tuple[Sighting, ...] = ()
    overflowed: bool = False  # there was more traffic than is worth reading
    problem: str | None = None  # why this watch sees nothing any more; only a new one may


class TrafficWatch:
    """Never raises: an interface that is missing, or that vanishes, shows in `Capture.problem`."""

    def __init__(self, interface: str, ignored: Sequence[IPv4Network | IPv6Network] = ()) -> None:
        self._interface = interface
        self._socket: socket.socket | None = None
        self._problem = f"the watch on {interface} is closed"
        try:
            self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)  # receives nothing until it is bound
            with bpf.reference_to(noise_filter(ignored)) as program:
                self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
            self._socket.setblocking(False)
            self._socket.bind((interface, _ETH_P_ALL))
        except OSError as error:
            self._give_up(error)

    def drain(self) -> Capture:
        """What passed since the last drain, oldest first."""
        if self._socket is not None:
            try:
                return _read(self._socket)
            except OSError as error:
                self._give_up(error)
        return Capture(problem=self._problem)

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _give_up(self, error: OSError) -> None:
        gone = error.errno in (errno.ENODEV, errno.ENETDOWN)
        self._problem = f"{self._interface} " + ("is down or gone" if gone else f"cannot be read ({error})")
        self.close()


def _read(watch: socket.socket) -> Capture:
    sightings: list[Sighting] = []
    while len(sightings) < _MAX_FRAMES:
        try:
            frame, ancillary, _, address = watch.recvmsg(DHCP_BYTES, socket.CMSG_SPACE(_TIMESPEC.size))
        except BlockingIOError:
            break
        seconds, nanoseconds = _TIMESPEC.unpack(ancillary[0][2])
        age = max(0.0, time.time() - seconds - nanoseconds / 1e9)  # the kernel stamps with the wall clock
        # What the host sends on a tap is what the VM receives.
        sightings.append(Sighting(time.monotonic() - age, address[2] == socket.PACKET_OUTGOING, parse(frame)))
    _, dropped = _STATISTICS.unpack(watch.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, _STATISTICS.size))
    return Capture(tuple(sightings), overflowed=dropped > 0 or len(sightings) == _MAX_FRAMES)
