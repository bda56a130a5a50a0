"""A plugin that adds a scripted model, which calls the `echo` tool when a message starts with "echo "."""

import json

from dsh_cli.api import Call, Model, Note, Reply, TextDelta, ToolResult


class EchoModel(Model):
    names = frozenset({"mock-echo"})

    async def complete(self, request, emit):
        # Skip notes, which dsh adds to the conversation itself.
        last_message = next(message for message in reversed(request.messages) if not isinstance(message, Note))
        if isinstance(last_message, ToolResult):
            reply = Reply(f"It answered: {last_message.text}")
        elif last_message.text.startswith("echo "):
            arguments = json.dumps({"text": last_message.text.removeprefix("echo ")})
            call = Call(f"call_{len(request.messages)}", "echo", arguments)
            reply = Reply("Calling the tool.", calls=(call,))
        else:
            reply = Reply(f"You said: {last_message.text}\n\nStart a message with `echo` to use the tool.")
        emit(TextDelta(reply.text))
        return reply


def apply(ctx):
    ctx.add_model(EchoModel())
