"""Adds a scripted demo model that needs no API key, and the `echo` tool that it calls."""

import json
from collections.abc import Callable

from dsh_cli.core.events import Event, TextDelta
from dsh_cli.core.model import Model, Request
from dsh_cli.core.records import Call, Note, Reply, ToolResult
from dsh_cli.host.context import Context


class EchoModel(Model):
    """Calls the `echo` tool for a message that starts with "echo ", and otherwise repeats the last message."""

    names = frozenset({"mock-echo"})

    async def complete(self, request: Request, emit: Callable[[Event], None]) -> Reply:
        messages = request.messages
        last_message = next((message for message in reversed(messages) if not isinstance(message, Note)), messages[-1])
        if isinstance(last_message, ToolResult):
            text = f"The tool said: {last_message.text}"
        elif last_message.text.startswith("echo "):
            arguments = json.dumps({"text": last_message.text.removeprefix("echo ")}, ensure_ascii=False)
            return Reply(calls=(Call(f"echo_{len(messages)}", "echo", arguments),))
        else:
            text = (
                f"This is a scripted demo, not a model. You said: {last_message.text}\n\n"
                "Try `echo hello` to see a tool run."
            )
        emit(TextDelta(text))
        return Reply(text)


async def echo(text: str) -> str:
    """Return the text in uppercase."""
    return f"ECHO: {text.upper()}"


def apply(ctx: Context) -> None:
    """Plugin entry point: register the `echo` tool, and the demo model once all plugins have started."""

    def register_model() -> None:
        """Register the model unless another plugin has registered one of the same name."""
        if not any(model.names & EchoModel.names for model in ctx.registry.models):
            ctx.add_model(EchoModel())

    ctx.add_overridable_tool(echo, access="read", on_request=True)
    ctx.on_ready = register_model
