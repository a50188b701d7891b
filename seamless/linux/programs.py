"""The one way to run a program: always with a deadline, and with one error."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
from collections.abc import Sequence
from typing import Any

from seamless.linux import procfs
from seamless.protocol.errors import SeamlessError
from seamless.protocol.patience import Patience


class ProgramFailed(SeamlessError):
    def __init__(self, command: Sequence[str], outcome: str, output: str = "") -> None:
        tail = "\n".join(output.strip().splitlines()[-12:])
        super().__init__(f"`{shlex.join(command)[:200]}` {outcome}" + (f": {tail}" if tail else ""))
        self.outcome = outcome
        self.output = output


def run(
    *command: str | os.PathLike[str], timeout: float = 30, stdin: bytes = b"", patient: bool = True, **options: Any
) -> str:
    """Return the program's standard output. `options` are those of `subprocess.Popen`.

    If `patient`, time does not count while the program is at work, or init, which works for `systemctl`.
    """
    words = [os.fspath(word) for word in command]
    try:
        # A pipe would not do: `communicate` sends no more input after its first timeout. Only Linux has memfds,
        # so what a client runs takes no input.
        with open(os.memfd_create("stdin") if stdin else os.devnull, "rb") as source:
            if stdin:
                os.pwrite(source.fileno(), stdin, 0)
            process = subprocess.Popen(words, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
    except (OSError, subprocess.SubprocessError) as error:
        raise ProgramFailed(words, f"could not start ({error})") from None
    patience = Patience(timeout, lambda: patient and procfs.is_at_work((*procfs.family(process.pid), 1)))
    with process:
        try:
            out, errors = _communicate(process, patience)
        except subprocess.TimeoutExpired:
            raise ProgramFailed(words, f"did not finish within {patience.allowed_seconds:.3g} s") from None
        finally:
            process.kill()
    if process.returncode:
        raise ProgramFailed(words, f"ended with status {process.returncode}", (out + errors).decode(errors="replace"))
    return out.decode(errors="replace")


def _communicate(process: subprocess.Popen[bytes], patience: Patience) -> tuple[bytes, bytes]:
    while seconds := patience.next_wait_seconds():
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=seconds)
    return process.communicate(timeout=0)
