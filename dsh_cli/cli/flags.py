"""Flags that several commands share, and helpers for declaring commands."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn
lazy import asyncio

import typer

from dsh_cli.api import UsageError
from dsh_cli.frontend.options import CliOptions


def _validate_cost_limit(usd: float | None) -> float | None:
    if usd is not None and not 0 < usd < float("inf"):
        raise typer.BadParameter("must be a finite amount greater than 0, such as 2.50")
    return usd


def _define_flag(value_type: Any, help_text: str, *flag_names: str, **typer_options: Any) -> Any:
    """Return the annotation that declares a flag to typer."""
    return Annotated[value_type, typer.Option(*flag_names, help=help_text, show_default=False, **typer_options)]


# Typer inspects this alias at run time, so it cannot be a `type` statement.
_SandboxMode = Literal["read-only", "workspace-write", "off"]
# Each key is the CliOptions field that the flag sets.
_FLAG_ANNOTATIONS = {
    "model": _define_flag(str | None, "Model name. Default: deepseek-flash.", metavar="NAME"),
    "effort": _define_flag(
        str | None, "Reasoning effort: none, minimal, low, medium, high, xhigh or max.", metavar="LEVEL"
    ),
    "base_url": _define_flag(
        str | None, "URL of another OpenAI-compatible server. Its API key is read from DSH_API_KEY.", metavar="URL"
    ),
    "persona": _define_flag(
        str | None, "Persona name (coding, minimal, reviewer, planner or your own) or file path.", metavar="NAME"
    ),
    "strategy": _define_flag(
        str | None, "Agent strategy: react (default), plan-solve, fusion or orchestrator.", metavar="NAME"
    ),
    "plan": _define_flag(bool | None, "Turn plan mode on or off. It blocks changes until you approve a plan."),
    "sandbox": _define_flag(
        _SandboxMode | None, "Sandbox mode: read-only, workspace-write (default) or off.", metavar="MODE"
    ),
    "max_steps": _define_flag(int | None, "Stop a turn after N steps (model replies).", metavar="N", min=1),
    "token_budget": _define_flag(int | None, "Stop after using N tokens.", metavar="N", min=1),
    "max_cost": _define_flag(
        float | None, "Stop at this cost in US dollars. Default: 10.", metavar="USD", callback=_validate_cost_limit
    ),
    "config": _define_flag(
        Path | None, "Configuration file to use instead of the project's cordis.yml.", metavar="FILE"
    ),
    "trust": _define_flag(bool, "Trust the project's current configuration.", "--trust"),
    "latest": _define_flag(bool, "Resume the latest session in the working directory.", "--continue"),
    "session_id": _define_flag(str | None, "Resume the session with this id.", "--resume", metavar="ID"),
    "keep_jobs": _define_flag(bool, "Leave background commands running when dsh exits.", "--keep-jobs"),
}
CONFIG_FLAGS = ("config", "trust")
LIMIT_FLAGS = ("sandbox", "max_steps", "token_budget", "max_cost")
SESSION_FLAGS = ("model", "effort", "base_url", "persona", "strategy", "plan", *LIMIT_FLAGS, *CONFIG_FLAGS)


def add_shared_flags(*field_names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds the flags for the CliOptions fields `field_names` to a command.

    The command receives their values as one CliOptions in its first parameter.
    """

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def invoke_command(**arguments: Any) -> None:
            options = CliOptions(**{name: arguments.pop(name) for name in field_names})
            command(options, **arguments)

        _, *parameters = inspect.signature(command).parameters.values()
        parameters += map(_build_flag_parameter, field_names)
        vars(invoke_command)["__signature__"] = inspect.Signature(parameters)
        invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return invoke_command

    return decorate_command


def _build_flag_parameter(field_name: str) -> inspect.Parameter:
    return inspect.Parameter(
        field_name,
        inspect.Parameter.KEYWORD_ONLY,
        default=getattr(CliOptions, field_name),
        annotation=_FLAG_ANNOTATIONS[field_name],
    )


def require_extra(extra: str, module_name: str) -> None:
    """Raise UsageError with installation instructions if `module_name`, which `extra` provides, is missing."""
    if find_spec(module_name) is None:
        raise UsageError(
            f"This command requires the `{extra}` extra, which is not installed. Run `pip install '.[{extra}]'` in the "
            f"dsh checkout, or `uv tool install 'dsh-cli[{extra}] @ git+URL'`."
        )


def replace_invalid_utf8(argument: str) -> str:
    """Replace the undecodable bytes in a command-line `argument` with U+FFFD."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")


def run_and_exit(coroutine: Coroutine[Any, Any, int]) -> NoReturn:
    """Run `coroutine` in a new event loop, and exit with the code that it returns."""
    raise typer.Exit(asyncio.run(coroutine))
