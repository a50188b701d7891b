"""The far end of a daemon's SSH connection: it joins stdin and stdout to the sink server's socket."""

import contextlib
import os
import socket
import sys
import threading
from pathlib import Path

from seamless.protocol.errors import Refused

_CHUNK_BYTES = 1 << 18


def connect(path: Path) -> socket.socket:
    link = socket.socket(socket.AF_UNIX)
    if number := link.connect_ex(str(path)):
        link.close()
        raise Refused(f"no sink server listens on {path}: {os.strerror(number)}; start `seamless sink-server` there")
    return link


def join(path: Path) -> None:
    """Until either side ends."""
    link = connect(path)

    def inward() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(sys.stdin.fileno(), _CHUNK_BYTES):
                link.sendall(data)
            link.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=inward, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := link.recv(_CHUNK_BYTES):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
