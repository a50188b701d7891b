"""Help that shows a command as it is typed, without the Python types and braces that newer releases of typer add."""

from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup


def make_plain(app: typer.Typer) -> None:
    """Call it once all commands are registered. Each argument's `metavar` is then shown as it is written."""
    app.info.cls = _Group
    for command in app.registered_commands:
        command.cls = _Command
    for group in app.registered_groups:
        if group.typer_instance:
            make_plain(group.typer_instance)


def _hide_types(parameters: list[Any]) -> None:
    for parameter in parameters:
        if isinstance(parameter, TyperArgument) or parameter.is_flag:
            vars(parameter)["display_type_rich"] = lambda ctx: None  # typer has no setting for this.


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if isinstance(each, TyperArgument))
        return ["[OPTIONS]", *(each.metavar or str(each.name).upper() for each in arguments)]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


class _Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_types(self.get_params(ctx))
        super().format_help(ctx, formatter)
