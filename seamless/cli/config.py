"""`seamless config`: check a configuration file without a daemon."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from seamless.cli.context import known_vms
from seamless.cli.output import warn
from seamless.protocol.errors import Refused

app = typer.Typer(help="Work with the configuration file.", no_args_is_help=True)


@app.command()
def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The TOML file.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Validate a configuration file and print the settings in effect."""
    try:
        from seamless.config.doubts import doubts
        from seamless.config.file import CONFIG_VERSION, describe, describe_rule, load_config
    except ModuleNotFoundError as error:  # A client on a laptop lacks pydantic.
        raise Refused(f"checking a file needs {error.name}; install seamless-vm[host], or run this on a host") from None

    loaded = load_config(file)
    warn(doubts(loaded, known_vms()))
    rules = [describe_rule(rule) for rule in loaded.rules]
    names = ("daemon", "sink_server", "fleet", "defaults")
    single = {name: describe(table) if (table := getattr(loaded, name)) else None for name in names}
    if as_json:
        document = {"version": CONFIG_VERSION, **single, "vm": rules}
        typer.echo(json.dumps(document, indent=2))
        return
    tables = [_table(f"[{name}]", settings) for name, settings in single.items() if settings]
    tables += (_table("[[vm]]", rule) for rule in rules)
    typer.echo("\n\n".join([f"# {file} is valid. The settings in effect:", *tables]))


def _table(header: str, settings: Mapping[str, str]) -> str:
    return "\n".join([header, *(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())])
