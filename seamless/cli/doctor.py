"""`seamless doctor`: check the host and a VM, and give the fix for each problem."""

import os
from pathlib import Path

import typer

from seamless.cli.context import Json, OptionalVm, client, known_vms
from seamless.cli.on_host import ConfigOption, host_config, is_remote
from seamless.cli.output import print_json
from seamless.protocol.api import Finding
from seamless.protocol.errors import SeamlessError, UnknownVm
from seamless.protocol.text import printable

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


def doctor(context: typer.Context, vm: OptionalVm = None, config: ConfigOption = None, as_json: Json = False) -> None:
    """Check the host, and a VM if one is named. Exits with 1 if there is a problem."""
    # Anyone else would be told of problems that the daemon, which runs as root, does not have.
    is_operator = os.geteuid() == 0 and not is_remote(context)
    findings = [*(_host_findings(context, config) if is_operator else ()), *_daemon_findings(vm)]
    if as_json:
        print_json(findings)
    else:
        _show(findings)
        if not is_operator:
            typer.echo("The host's own checks need root on the host, and were left out.")
    if any(finding.level == "problem" for finding in findings):
        raise typer.Exit(1)


def _host_findings(context: typer.Context, path: Path | None) -> list[Finding]:
    try:
        from seamless.config.doubts import doubts
        from seamless.config.file import DEFAULT_PATH
        from seamless.doctor.host import check_host
    except ModuleNotFoundError as error:
        detail = f"not checked, because the Python module {error.name} is missing"
        return [Finding("host", "warning", detail, "run `pip install 'seamless-vm[host]'`, or name a host with --host")]
    try:
        config = host_config(context, path)
    except SeamlessError as error:
        # The other checks would look in the default places, which this host may not use.
        return [Finding("configuration", "problem", str(error), "correct the file; the other checks depend on it")]
    source = path or (DEFAULT_PATH if DEFAULT_PATH.exists() else f"the defaults, as there is no {DEFAULT_PATH}")
    return [Finding("configuration", "ok", str(source)), *doubts(config, known_vms()), *check_host(config)]


def _daemon_findings(vm: str | None) -> list[Finding]:
    daemon = client()
    try:
        running = Finding("daemon", "ok", f"it answers; VMs visible to you: {len(daemon.names())}")
    except SeamlessError as error:
        detail, _, fix = str(error).partition("; ")
        return [Finding("daemon", "problem", detail, fix or "see `journalctl -u seamless` on the host")]
    if vm is None:
        return [running]
    try:
        return [running, *daemon.examine(vm)]
    except UnknownVm:
        return [running, Finding("VM", "problem", f"there is no VM named {vm!r}", "`seamless status` lists the VMs")]
    except SeamlessError as error:
        return [running, Finding("VM", "problem", str(error), "see `journalctl -u seamless` on the host")]


def _show(findings: list[Finding]) -> None:
    width = max(len(printable(finding.check)) for finding in findings)
    for finding in findings:
        level = typer.style(f"{printable(finding.level):7}", fg=_COLOURS.get(finding.level))
        typer.echo(f"{level}  {printable(finding.check):{width}}  {printable(finding.detail)}")
        if finding.fix:
            typer.echo(f"{'':7}  {'':{width}}  fix: {printable(finding.fix)}")
