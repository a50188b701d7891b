"""The `seamless` command: its subcommands, and how every failure becomes a message and an exit status."""

import io
import os
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import Annotated, NoReturn, Protocol, runtime_checkable

import typer

from seamless.cli import (
    agent,
    api_proxy,
    config,
    daemon,
    doctor,
    events,
    fleet,
    install_service,
    keep_awake,
    lab,
    parking,
    policy,
    report,
    setup,
    sink_server,
    status,
    upgrade,
    watching,
)
from seamless.cli.context import choose_host
from seamless.cli.help import make_plain
from seamless.cli.output import note, print_error, print_json, say
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.release import VERSION

_HOST_MODULES = (
    "docker",
    "etcd3gw",
    "libvirt",
    "os_ken",
    "prometheus_client",
    "ptrace",
    "pydantic",
    "pydantic_core",
    "pyroute2",
)

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
app.command()(parking.park)
app.command()(parking.wake)
app.command()(parking.shutdown)
app.command()(status.status)
app.command()(policy.policy)
app.command()(watching.why)
app.command()(events.events)
app.command()(watching.top)
app.command()(report.report)
app.command()(keep_awake.keep_awake)
app.command()(upgrade.upgrade)
app.command()(upgrade.prepare_reboot)
app.command()(policy.reload)
app.command()(fleet.drain)
app.command()(setup.setup)
app.command()(daemon.daemon)
app.command()(daemon.sink_image)
app.command()(sink_server.sink_server)
app.command(hidden=True)(sink_server.sink_proxy)
app.command()(doctor.doctor)
app.command()(install_service.install_service)
app.command(hidden=True)(api_proxy.api_proxy)
app.add_typer(agent.app, name="agent")
app.add_typer(config.app, name="config")
app.add_typer(lab.app, name="lab")
make_plain(app)


@runtime_checkable
class _UsageError(Protocol):
    """The class is click's in older releases of typer, and typer's own in newer ones."""

    exit_code: int

    def format_message(self) -> str: ...


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"seamless {VERSION}")
        raise typer.Exit


@app.callback()
def _global_options(
    context: typer.Context,
    host: Annotated[
        str | None, typer.Option(metavar="ssh://USER@HOST[:PORT]", help="Use that host's daemon, over SSH.")
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Give an idle VM's memory back to its host while the VM stays reachable."""
    if host is not None and context.invoked_subcommand in ("daemon", "sink-image", "lab", "config"):
        raise typer.BadParameter(f"`{context.invoked_subcommand}` works only on this machine", param_hint="--host")
    choose_host(context, host)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    as_json = "--json" in takewhile(lambda word: word != "--", arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A guest's text may not fit the locale.
    try:
        sys.exit(app(arguments, prog_name="seamless", standalone_mode=False) or 0)
    except (typer.Abort, KeyboardInterrupt):
        sys.exit(130)
    except Exception as error:
        if isinstance(error, _UsageError):
            _print_usage_error(error, as_json)
            sys.exit(error.exit_code)
        if os.environ.get("SEAMLESS_DEBUG"):
            raise
        print_error(_explain(error), as_json)
        sys.exit(1)


def _print_usage_error(error: _UsageError, as_json: bool) -> None:
    message = error.format_message()
    if as_json:
        print_json({"error": {"kind": "usage", "message": message}})
    if message:  # It is empty when the help was printed instead.
        print_error(SeamlessError(message), as_json=False)
        context = getattr(error, "ctx", None)
        note(f"Try `{context.command_path if context else 'seamless'} --help`.")


def _explain(error: Exception) -> SeamlessError:
    if isinstance(error, SeamlessError):
        return error
    if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] in _HOST_MODULES:
        return Refused(
            f"this command needs the Python module {error.name}, which is not installed; "
            "install the host's packages with `pip install 'seamless-vm[host]'`"
        )
    return SeamlessError(f"unexpected {type(error).__name__}: {error}; set SEAMLESS_DEBUG=1 to see where it arose")
