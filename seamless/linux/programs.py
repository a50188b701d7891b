"""The one way to run a program: always with a deadline, and with one error."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Sequence
from typing import Any

from seamless.protocol.errors import SeamlessError


class ProgramFailed(SeamlessError):
    def __init__(self, command: Sequence[str], outcome: str, output: str = "") -> None:
        tail = "\n".join(output.strip().splitlines()[-12:])
        super().__init__(f"`{shlex.join(command)[:200]}` {outcome}" + (f": {tail}" if tail else ""))
        self.outcome = outcome
        self.output = output


def run(*command: str | os.PathLike[str], timeout: float = 30, stdin: bytes = b"", **options: Any) -> str:
    """Return the program's standard output. `options` are those of `subprocess.run`."""
    words = [os.fspath(word) for word in command]
    try:
        done = subprocess.run(words, input=stdin, capture_output=True, timeout=timeout, check=False, **options)
    except subprocess.TimeoutExpired:
        raise ProgramFailed(words, f"did not finish within {timeout:.3g} s") from None
    except (OSError, subprocess.SubprocessError) as error:
        raise ProgramFailed(words, f"could not start ({error})") from None
    if done.returncode:
        output = (done.stdout + done.stderr).decode(errors="replace")
        raise ProgramFailed(words, f"ended with status {done.returncode}", output)
    return str(done.stdout.decode(errors="replace"))
