"""Clients on the lab's client host, for the demo, the tests and the benchmarks."""

import itertools
import os
import re
import select
import socket
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass

from seamless.lab import layout, network
from seamless.linux import libc
from seamless.linux.programs import run
from seamless.protocol.errors import SeamlessError

KEEPALIVES = ("-oServerAliveInterval=2", "-oServerAliveCountMax=3")


def client_socket(
    address: str, kind: int = socket.SOCK_STREAM, namespace: str = layout.CLIENT_NETNS, protocol: int = 0
) -> socket.socket:
    """Of the address's family, and not yet connected."""
    with libc.in_network(layout.netns_path(namespace)):
        link = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind, protocol)
    link.settimeout(30)
    return link


@dataclass(frozen=True)
class Exchange:
    reply: str
    seconds: float  # from the first packet to the first byte of the reply


def http_get(address: str, path: str = "/", port: int = 80) -> Exchange:
    with client_socket(address) as link:
        started = time.monotonic()
        link.connect((address, port))
        link.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        first = link.recv(1 << 16)
        seconds = time.monotonic() - started
        return Exchange((first + b"".join(iter(lambda: link.recv(1 << 16), b""))).decode(), seconds)


class Login:
    """A stock ssh client with a terminal in the guest."""

    def __init__(self, target: str, *options: str, client: Sequence[str] = ()) -> None:
        """`client` is the words that run a command where the login begins, if not on the client host."""
        command = [*(client or network.on_client()), "ssh", "-tt", "-oBatchMode=yes", "-enone", *options, target]
        keyboard, self._typing = os.pipe()
        self._screen, output = os.pipe()
        self.process = subprocess.Popen(command, stdin=keyboard, stdout=output, stderr=output)
        os.close(keyboard)
        os.close(output)
        self._marks = itertools.count()
        self.run("PS1=; bind 'set enable-bracketed-paste off'")

    def type(self, text: str) -> None:
        with open(self._typing, "w", closefd=False) as keyboard:
            keyboard.write(text)

    def expect(self, pattern: bytes, seconds: float = 120) -> bytes:
        """All that the terminal shows until the pattern matches."""
        seen, deadline = bytearray(), time.monotonic() + seconds
        while not re.search(pattern, seen[-1 << 17 :], re.DOTALL):
            ready = select.select([self._screen], [], [], max(0, deadline - time.monotonic()))[0]
            data = os.read(self._screen, 1 << 16) if ready else b""
            if not data:
                raise SeamlessError(f"the login {'ended' if ready else 'is silent'} after {bytes(seen[-300:])!r}")
            seen += data
        return bytes(seen)

    def run(self, command: str) -> str:
        """What a shell command prints."""
        mark = next(self._marks)
        self.type(f"echo BEGIN''{mark}; {command}; echo END''{mark}\n")
        seen = self.expect(rb"END%d\r\n" % mark).decode().replace("\r\n", "\n")
        return seen.split(f"BEGIN{mark}\n")[1].split(f"END{mark}")[0].strip()

    def keystroke_seconds(self) -> float:
        """From a key until its echo."""
        started = time.monotonic()
        self.type(" ")
        self.expect(b" ")
        return time.monotonic() - started

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        os.close(self._typing)
        os.close(self._screen)


def client_bytes_received(port: int) -> list[int]:
    """On each of the client's connections to a port, in a fixed order."""
    listing = run(*network.on_client(), "ss", "-HOti", "state", "established", f"dport = :{port}").splitlines()
    rows = sorted(listing, key=lambda line: line.split()[2])
    return [int(line.partition("bytes_received:")[2].split()[0]) for line in rows]
