"""Tells the model when the date or the working directory differs from the one in its system prompt."""

from datetime import date

from dsh_cli.core.agent import Agent
from dsh_cli.host.context import Context


def _format_date_and_directory(agent: Agent) -> str:
    return f"Today is {date.today().isoformat()}, and the working directory is {agent.cwd}."


def apply(ctx: Context) -> None:
    """Plugin entry point: register the context provider for the date and the working directory."""
    ctx.add_context_provider("surroundings", _format_date_and_directory, is_in_system_prompt=True)
