"""Creates a Dsh for the working directory and MCP servers that an editor specifies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from acp import schema

from dsh_cli.api import Dsh, UsageError
from dsh_cli.api.internal import UntrustedError
from dsh_cli.frontend.options import CliOptions
from dsh_cli.util.threads import run_in_thread

type EditorMcpServer = schema.McpServerStdio | schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer


def parse_working_directory(cwd: str) -> Path:
    if not Path(cwd).is_absolute() or "\0" in cwd:
        raise UsageError(f"cwd must be an absolute path, but is {cwd!r}.")
    return Path(cwd)


async def launch_dsh(options: CliOptions, cwd: Path | str, mcp_servers: Sequence[EditorMcpServer] = ()) -> Dsh:
    """Create an interactive Dsh in a thread, with `mcp_servers` added to its configuration."""
    settings = {}
    if mcp_servers:
        settings["mcp"] = {"servers": {server.name: _build_mcp_options(server) for server in mcp_servers}}
    try:
        return await run_in_thread(lambda: options.create_dsh(cwd, attended=True, settings=settings))
    except UntrustedError as error:
        raise UsageError(error.describe_problem(), advice=format_trust_advice(Path(cwd).absolute())) from None


def format_trust_advice(cwd: Path) -> str:
    """Explain how to trust the project in `cwd`.

    The advice avoids `dsh acp --trust`, because that flag in an editor's settings would trust every project.
    """
    return f"Review the configuration, run `dsh config --trust` in {cwd}, then start a new session."


def _build_mcp_options(server: EditorMcpServer) -> dict[str, Any]:
    """Convert `server` to an item of the `servers` option of the `mcp` entry.

    The empty "url" or "command" overrides the other transport if a configuration file has a server of the same name.
    """
    if isinstance(server, schema.McpServerStdio):
        environment = {variable.name: variable.value for variable in server.env}
        return {"type": "stdio", "command": server.command, "args": server.args, "env": environment, "url": ""}
    if isinstance(server, schema.AcpMcpServer):
        raise UsageError(f"The MCP server {server.name} uses the unsupported ACP transport. Use stdio, HTTP or SSE.")
    headers = {header.name: header.value for header in server.headers}
    return {"type": server.type, "url": server.url, "headers": headers, "command": ""}
