"""The ask_user tool, for multiple-choice questions. Only interactive runs register it, so others pay no tokens."""

from dsh_cli.core.errors import ToolError
from dsh_cli.core.tools import Invocation, Tool
from dsh_cli.host.context import Context

MAX_OPTIONS = 8


async def ask_user(invocation: Invocation, question: str, options: list[str]) -> str:
    """Ask the user to choose, when only they can decide. They may also answer in their own words."""
    distinct_options = [*dict.fromkeys(filter(None, map(str.strip, options)))]
    if not question.strip() or not 0 < len(distinct_options) <= MAX_OPTIONS:
        raise ToolError(f"Provide a non-empty question and 1 to {MAX_OPTIONS} distinct options.")
    # `comment` is the label of an extra option that accepts free text.
    answer = await invocation.agent.ask_user(question.strip(), *distinct_options, free_text_label="Type another answer")
    if answer is None:
        return "The user did not answer. Decide yourself, and say what you chose."
    return f"Answer: {answer}"


def apply(ctx: Context) -> None:
    """Plugin entry point: register the ask_user tool if a user is present to answer."""
    if ctx.launch_context.is_interactive:
        ctx.add_tool(Tool(ask_user, access="read", optional=True))
