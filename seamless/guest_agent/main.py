"""The `seamless-agent` command. Each subcommand imports only what it needs: a zipapp has no bytecode cache."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from seamless.protocol.errors import SeamlessError
from seamless.protocol.release import VERSION

DEFAULT_CHANNEL = "/dev/virtio-ports/org.seamless.agent.0"
_NOT_RUNNING = 3  # as from `systemctl status`


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    options = _parser().parse_args(arguments)
    try:
        sys.exit(options.action(options))
    except SeamlessError as error:
        print(f"seamless-agent: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="seamless-agent", description="The guest's side of SEaMLESS.")
    parser.add_argument("--version", action="version", version=f"seamless-agent {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    serve = commands.add_parser("serve", help="answer the host; seamless-agent.service runs this")
    serve.add_argument("--channel", metavar="PATH", default=DEFAULT_CHANNEL, help="default: %(default)s")
    serve.add_argument("--keep-clock", action="store_true", help="do not set the wall clock at a wake")
    serve.set_defaults(action=_serve)

    commands.add_parser(
        "status",
        help="show this VM's parks, and what inhibits parking",
        description="Show whether the agent runs, the last park and wake, the parks since boot, and what inhibits "
        "parking now. Any user may. The exit status is 3 if the agent does not answer.",
    ).set_defaults(action=_status)

    inhibit = commands.add_parser(
        "inhibit",
        help="keep the VM awake for a time, or while a command runs",
        description="Keep the VM from being parked. Any user may. `seamless-agent status` lists the inhibitors.",
        usage="%(prog)s [--why TEXT] --for DURATION\n"
        "       %(prog)s [--why TEXT] --end [--all]\n"
        "       %(prog)s [--why TEXT] -- COMMAND...",
    )
    timed = inhibit.add_mutually_exclusive_group()
    timed.add_argument(
        "--for",
        dest="seconds",
        metavar="DURATION",
        type=_duration,
        help="such as 45min, 8h or 2d. Returns at once, and outlasts your login but not a reboot. "
        "It replaces your earlier one with the same reason",
    )
    timed.add_argument("--end", action="store_true", help="end what you began with --for; with --why, only that one")
    inhibit.add_argument("--all", action="store_true", help="with --end, as root: end those of every user")
    inhibit.add_argument(
        "--why", metavar="TEXT", help="shown to all users, and by `seamless why` on the host; default: a command's name"
    )
    inhibit.add_argument(
        "command", metavar="COMMAND", nargs=argparse.REMAINDER, help="keep the VM awake until it exits, with its status"
    )
    inhibit.set_defaults(action=_inhibit, parser=inhibit)

    commands.add_parser("park", help="ask the host to park this VM").set_defaults(action=_park)
    return parser


def _serve(options: argparse.Namespace) -> int:
    import logging

    from seamless.guest_agent.server import serve

    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    serve(options.channel, options.keep_clock)
    return 0


def _status(_options: argparse.Namespace) -> int:
    from seamless.guest_agent.status import status

    text, answers = status()
    _show(text)
    return 0 if answers else _NOT_RUNNING


def _duration(text: str) -> float:
    from seamless.guest_agent.times import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _inhibit(options: argparse.Namespace) -> int:
    from seamless.guest_agent.inhibit import run_inhibited

    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if options.all and not options.end:
        options.parser.error("--all goes only with --end")
    if options.seconds or options.end:
        if command:
            options.parser.error(f"{'--end' if options.end else '--for'} takes no command, but {command[0]!r} follows")
        return _inhibit_by_time(options)
    if not command:
        options.parser.error("give a time, as in --for 8h, or a command to run")
    # The arguments may hold secrets, and the reason ends up in the host's logs.
    return run_inhibited(command, options.why or command[0])


def _inhibit_by_time(options: argparse.Namespace) -> int:
    from seamless.guest_agent.times import moment
    from seamless.guest_agent.user_requests import End, Inhibit, Request, ask, reason

    why = options.why and reason(options.why)
    if options.end:
        ended = [f"Ended: {each.describe()}" for each in ask(Request(end=End(why, options.all)))]
        whose = "There is" if options.all else "You have"
        _show("\n".join(ended) or f"{whose} no timed inhibitor{' with that reason' if why else ''} to end.")
    else:
        (begun,) = ask(Request(inhibit=Inhibit(options.seconds, why or "")))
        _show(f"This VM stays awake until {moment(begun.until)}. To end that early: seamless-agent inhibit --end")
    return 0


def _show(text: str) -> None:
    """Another user's words may not fit this one's locale."""
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def _park(_options: argparse.Namespace) -> int:
    from seamless.guest_agent.park_request import LIFETIME_SECONDS, request_park

    request_park()
    print(f"Asked the host to park this VM. The request lapses after {LIFETIME_SECONDS // 60} minutes.")
    return 0
