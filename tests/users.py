"""Real users, with no root."""

import os
import sys
import tempfile

from seamless.cli.main import main

OWNER, STRANGER = 65534, 1  # nobody and daemon, which every Debian has


def run_as(socket, uid, *arguments):
    """The exit status and the output of `seamless`. It forks, as the checkout may be closed to other users."""
    with tempfile.TemporaryFile("w+") as file:
        if not (child := os.fork()):
            status = 70
            try:
                sys.stdout = sys.stderr = file
                os.environ["SEAMLESS_SOCKET"] = str(socket)
                os.setgroups([])
                os.setresgid(uid, uid, uid)
                os.setresuid(uid, uid, uid)
                main(list(arguments))
            except SystemExit as ended:
                status = ended.code or 0
            finally:
                file.flush()
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        file.seek(0)
        return status, file.read()
