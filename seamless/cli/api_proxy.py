"""`seamless api-proxy`: what a remote client runs over SSH, so that the daemon sees the SSH user as its peer."""

import os
import select
import socket
import sys
from contextlib import suppress

from seamless.cli.output import print_json
from seamless.client.links import LocalLink, Unreachable

_CHUNK_BYTES = 1 << 16


def api_proxy() -> None:
    """Join stdin and stdout to the daemon's socket, until either side ends."""
    try:
        daemon = LocalLink().open()
    except Unreachable as error:
        print_json({"error": {"kind": error.kind, "message": f"on {socket.gethostname()}, {error}"}})
        return
    stdin = sys.stdin.fileno()
    with daemon, suppress(ConnectionResetError):
        while True:
            if daemon.fileno() in select.select([daemon.fileno(), stdin], [], [])[0]:
                if not (reply := daemon.recv(_CHUNK_BYTES)):
                    return
                sys.stdout.buffer.write(reply)
                sys.stdout.buffer.flush()
            elif request := os.read(stdin, _CHUNK_BYTES):
                with suppress(BrokenPipeError):  # The daemon's reason is still to be read.
                    daemon.sendall(request)
            else:
                return
