"""The `seamless-agent` command. Each subcommand imports only what it needs: a zipapp has no bytecode cache."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from seamless.protocol.errors import SeamlessError
from seamless.protocol.release import VERSION

DEFAULT_CHANNEL = "/dev/virtio-ports/org.seamless.agent.0"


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

    inhibit = commands.add_parser(
        "inhibit", help="keep the VM awake while a command runs", usage="%(prog)s [--why TEXT] -- COMMAND..."
    )
    inhibit.add_argument("--why", metavar="TEXT", help="shown by `seamless why`; default: the program's name")
    inhibit.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER)
    inhibit.set_defaults(action=_inhibit, parser=inhibit)

    commands.add_parser("park", help="ask the host to park this VM").set_defaults(action=_park)
    return parser


def _serve(options: argparse.Namespace) -> int:
    import logging

    from seamless.guest_agent.server import serve

    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    serve(options.channel, options.keep_clock)
    return 0


def _inhibit(options: argparse.Namespace) -> int:
    from seamless.guest_agent.inhibit import run_inhibited

    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        options.parser.error("name the command to run")
    # The arguments may hold secrets, and the reason ends up in the host's logs.
    return run_inhibited(command, options.why or command[0])


def _park(_options: argparse.Namespace) -> int:
    from seamless.guest_agent.park_request import LIFETIME_SECONDS, request_park

    request_park()
    print(f"Asked the host to park this VM. The request lapses after {LIFETIME_SECONDS // 60} minutes.")
    return 0
