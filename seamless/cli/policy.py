"""`seamless policy` and `reload`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from seamless.cli.context import Json, client
from seamless.cli.output import note, print_json, print_table, say, table, warn
from seamless.cli.selection import Vms, for_each, for_each_match, is_pattern, require_vms_or_all
from seamless.cli.wording import NO_VMS
from seamless.client import Policy


def policy(
    vms: Vms = None,
    everything: Annotated[bool, typer.Option("--all", help="Every VM that this host has now.")] = False,
    idle_after: Annotated[
        str | None, typer.Option(metavar="20s|off", help="Park the VM once it has been idle this long.")
    ] = None,
    observe_only: Annotated[
        bool | None,
        typer.Option(
            "--observe-only/--no-observe-only", help="Do not park it when idle; only record what that would save."
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, such as max_park=8h.")
    ] = None,
    unset: Annotated[list[str] | None, typer.Option(metavar="KEY", help="Remove an override.")] = None,
    as_json: Json = False,
) -> None:
    """Show or change when and how a VM is parked.

    A change is an override: it is stored for that VM, and takes precedence over the configuration file.
    """
    require_vms_or_all(vms, everything)
    changes: list[tuple[str, str | None]] = [_split(assignment) for assignment in assignments or ()]
    changes += [(_key(name), None) for name in unset or ()]
    if idle_after is not None:
        changes.append(("idle_after", idle_after))
    if observe_only is not None:
        changes.append(("observe_only", str(observe_only).lower()))
    keys = [key for key, _value in changes]
    if repeated := next((key for key in keys if keys.count(key) > 1), None):
        raise typer.BadParameter(f"{repeated!r} is given more than once")

    listed: list[Policy] = []

    def apply(vm: str) -> None:
        result = client().policy(vm, dict(changes))
        warn(result.warnings)
        if as_json:
            print_json(result)
        elif changes:
            _confirm(result, keys)
        else:
            listed.append(result)

    if vms and len(vms) == 1 and not is_pattern(vms[0]):
        apply(vms[0])
        if listed:
            _show_one(listed[0])
        return
    try:
        count = for_each_match(vms, apply, as_json) if vms else for_each(client().names(), apply, as_json)
    finally:
        if listed:
            _show_several(listed)
    if not count and not as_json:
        say(NO_VMS)


def _confirm(result: Policy, keys: Sequence[str]) -> None:
    for key in keys:
        if key not in result.effective:
            note(f"warning: there is no setting {key!r}; `seamless policy {result.name}` lists the settings")
            continue
        value = result.effective[key] or "empty"
        if key in result.overrides:
            say(f"{result.name}: {key} is now {value}.")
        else:
            origin = f"from {result.sources[key]}" if key in result.sources else "the default"
            say(f"{result.name}: {key} is back to {value}, {origin}.")
    if "idle_after" in keys and result.effective.get("observe_only") == "true":
        say(f"{result.name} is only observed, and will not be parked until you give --no-observe-only.")


def _show_one(result: Policy) -> None:
    rows = [
        (key, value or "-", "override" if key in result.overrides else result.sources.get(key, "default"))
        for key, value in result.effective.items()
    ]
    print_table(table(("SETTING", "VALUE", "FROM"), rows))


def _show_several(results: Sequence[Policy]) -> None:
    keys = ("idle_after", "observe_only", "strategy")
    rows = [
        (
            result.name,
            *(result.effective.get(key, "-") for key in keys),
            ", ".join(f"{key}={value}" for key, value in result.overrides.items()) or "-",
        )
        for result in results
    ]
    print_table(table(("VM", *(key.upper().replace("_", " ") for key in keys), "OVERRIDES"), rows))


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
