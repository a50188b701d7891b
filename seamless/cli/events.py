"""`seamless events`."""

import time
from contextlib import suppress
from datetime import datetime
from typing import Annotated

import typer

from seamless.cli.context import Json, OptionalVm, client
from seamless.cli.output import note, print_json, say
from seamless.cli.wording import moment
from seamless.config.quantities import parse_duration


def events(
    vm: OptionalVm = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on with new events until interrupted.")] = False,
    since: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Only those of the last 2h, say, or since a time like '2026-03-01 14:00'."),
    ] = None,
    kind: Annotated[
        list[str] | None,
        typer.Option("--kind", metavar="KIND", help="Only this kind, such as woke, or several: parked,park_failed."),
    ] = None,
    as_json: Json = False,
) -> None:
    """List the parks, wakes and failures, oldest first."""
    oldest = None if since is None else _unix_time(since)
    wanted = {each.strip().lower().replace("-", "_") for listed in kind or () for each in listed.split(",")} - {""}
    if kind and not wanted:
        raise typer.BadParameter("name a kind, such as woke or park_failed", param_hint="--kind")
    seen = set()
    with suppress(KeyboardInterrupt):
        for event in client().events(vm, follow=follow):
            seen.add(event.kind)
            if (oldest is not None and event.at < oldest) or (wanted and event.kind not in wanted):
                continue
            if as_json:
                print_json(event)
            else:
                say(f"{moment(event.at)}  {event.vm or '-'}  {event.kind}  {event.message}")
    if seen and (absent := wanted - seen):  # Each release adds kinds, so a misspelt one cannot be refused.
        note(f"No event is of the kind {' or '.join(sorted(absent))}. On record are: {', '.join(sorted(seen))}.")


def _unix_time(text: str) -> float:
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text.strip()).timestamp()
    try:
        return time.time() - parse_duration(text)
    except ValueError as error:
        raise typer.BadParameter(f'{error}, or give a time like "2026-03-01 14:00"', param_hint="--since") from None
