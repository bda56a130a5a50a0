"""A plugin that adds the `echo` tool."""


def echo(text: str) -> str:
    """Return the text in uppercase."""
    return f"ECHO: {text.upper()}"


def apply(ctx):
    ctx.add_tool(echo, access="read")
