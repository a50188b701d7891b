"""`seamless keep-awake`."""

import shlex
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import Annotated

import typer

from seamless.cli.context import Json, Vm, client
from seamless.cli.output import print_json, say
from seamless.cli.wording import duration, moment
from seamless.client import Refused
from seamless.config.quantities import parse_duration, show_duration
from seamless.protocol.text import printable


def keep_awake(
    vm: Vm,
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- COMMAND...]", help="Runs on this machine. Its exit status is passed on."),
    ] = None,
    period: Annotated[
        str | None,
        typer.Option(
            "--for", metavar="DURATION", help="Keep it awake this long, such as 8h, and return at once. 0 ends that."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Wake a VM, and keep it awake for a time or while a command runs."""
    if period is not None and not command:
        _keep_for(vm, period, as_json)
        return
    if period is not None or not command:
        raise typer.BadParameter("give either --for DURATION, such as --for 8h, or a command after `--`")
    with client().keep_awake(vm, printable(f"the command {shlex.quote(command[0])} (`seamless keep-awake`)")[:255]):
        status = _run(command)
    raise typer.Exit(status if status >= 0 else 128 - status)


def _keep_for(vm: str, period: str, as_json: bool) -> None:
    try:
        seconds = parse_duration(period)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--for") from None
    client().keep_awake_for(vm, seconds, f"`seamless keep-awake --for {show_duration(seconds)}`")
    if as_json:
        print_json({"name": vm, "seconds": seconds})
    elif seconds:
        say(f"{vm} stays awake for {duration(seconds)}, until {moment(time.time() + seconds)}.")
        say(f"To end that sooner, run `seamless keep-awake {shlex.quote(vm)} --for 0`.")
    else:
        say(f"{vm} is no longer kept awake by `keep-awake --for`.")


def _run(command: Sequence[str]) -> int:
    """Outlive the command, whichever signal ends it."""
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        raise Refused(f"cannot run {command[0]!r}: {error.strerror}; check the command after `--`") from error
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the command as well.
    terminate = signal.signal(signal.SIGTERM, lambda number, _frame: child.send_signal(number))
    try:
        return child.wait()
    finally:
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, terminate)
