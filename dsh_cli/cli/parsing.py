"""Typer command classes that customize argument parsing."""

import functools
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from dsh_cli.frontend.exit_codes import EXIT_CODES
lazy from dsh_cli.api import Report
lazy from dsh_cli.cli.json_events import JsonEventWriter


class FastParseCommand(TyperCommand):
    """A command that skips type conversion for values that need none."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _install_fast_path(ctx)
        return super().parse_args(ctx, args)


class FastParseGroup(TyperGroup):
    """A command group that skips type conversion for values that need none."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _install_fast_path(ctx)
        return super().parse_args(ctx, args)


class JsonResultCommand(FastParseCommand):
    """A command that, with --json, writes the final `result` event even if its arguments are invalid."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        as_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            if as_json:
                report = Report("misconfigured", error=error.format_message())
                JsonEventWriter().write_result(report, EXIT_CODES["misconfigured"])
            raise


def _install_fast_path(context: Any) -> None:
    """Route the values of the command's parameters through `_convert_if_needed`.

    Typer imports pydantic to convert even an absent flag or a plain string. That import takes a third of the time
    until the REPL shows its prompt.
    """
    for parameter in context.command.get_params(context):
        process_value = functools.partial(_convert_if_needed, parameter, parameter.process_value)
        vars(parameter).setdefault("process_value", process_value)


def _convert_if_needed(parameter: Any, convert: Callable[[Any, Any], Any], context: Any, value: Any) -> Any:
    is_plain_string = isinstance(value, str) and value.isprintable() and parameter.type_descriptor.annotation is str
    is_absent = (value is None or value is False) and not parameter.required
    if is_plain_string or is_absent:
        return value
    return convert(context, value)
