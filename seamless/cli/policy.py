"""`seamless policy` and `reload`."""

from typing import Annotated

import typer

from seamless.cli.context import Json, Vm, client
from seamless.cli.output import print_json, print_table, say, table, warn


def policy(
    vm: Vm,
    idle_after: Annotated[
        str | None, typer.Option(metavar="20s|off", help="Park the VM once it has been idle this long.")
    ] = None,
    observe_only: Annotated[
        bool | None, typer.Option("--observe-only/--no-observe-only", help="Only report what would be parked.")
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, such as max_park=8h.")
    ] = None,
    unset: Annotated[list[str] | None, typer.Option(metavar="KEY", help="Go back to the configured value.")] = None,
    as_json: Json = False,
) -> None:
    """Show or change when and how a VM is parked."""
    changes: list[tuple[str, str | None]] = [_split(assignment) for assignment in assignments or ()]
    changes += [(_key(name), None) for name in unset or ()]
    if idle_after is not None:
        changes.append(("idle_after", idle_after))
    if observe_only is not None:
        changes.append(("observe_only", str(observe_only).lower()))
    keys = [key for key, _value in changes]
    if repeated := next((key for key in keys if keys.count(key) > 1), None):
        raise typer.BadParameter(f"{repeated!r} is given more than once")

    result = client().policy(vm, dict(changes))
    warn(result.warnings)
    if as_json:
        print_json(result)
        return
    rows = [
        (key, value or "-", "seamless policy" if key in result.overrides else "configuration")
        for key, value in result.effective.items()
    ]
    print_table(table(("SETTING", "VALUE", "FROM"), rows))


def reload(as_json: Json = False) -> None:
    """Have the daemon read its configuration again. If that is not valid, the old settings stay."""
    warn(client().reload())
    if as_json:
        print_json({"reloaded": True})
    else:
        say("The daemon has read its configuration again.")


def _split(assignment: str) -> tuple[str, str]:
    name, equals, value = assignment.partition("=")
    if not equals or not name.strip():
        raise typer.BadParameter(f"write KEY=VALUE, such as max_park=8h, not {assignment!r}", param_hint="--set")
    return _key(name), value


def _key(name: str) -> str:
    return name.strip().replace("-", "_")
