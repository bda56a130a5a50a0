"""The lifecycle of one MCP server: a task keeps the connection open until dsh exits or the connection is lost."""

import asyncio
import re
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

lazy from mcp import Client, types

from dsh_cli.config.proxies import resolve_proxy_url
from dsh_cli.core.errors import ToolError
from dsh_cli.host.context import LaunchContext
from dsh_cli.plugins.tools.mcp.options import McpServerOptions
from dsh_cli.util.paths import resolve_user_path
from dsh_cli.util.text import format_count, read_file_tail, truncate_line
from dsh_cli.util.threads import preload_module
lazy from dsh_cli.plugins.tools.mcp.client import connect_to_server, is_connection_lost, list_tools

_STDERR_TAIL_BYTES = 400


class ServerConnection:
    """The connection to one server. `on_tools_listed` is called once, when the server first lists its tools."""

    def __init__(
        self,
        name: str,
        server_options: McpServerOptions,
        launch_context: LaunchContext,
        on_tools_listed: Callable[[ServerConnection], None],
    ) -> None:
        self.name = name
        self.server_options = server_options
        self.tools: list[types.Tool] | None = None  # The first listing. A reconnection does not update it.
        self.error_message = ""
        self.startup_finished = asyncio.Event()  # Set when the server is ready or has failed.
        self.task: asyncio.Task[None] | None = None
        self._launch_context = launch_context
        self._on_tools_listed = on_tools_listed
        self._client: Client | None = None
        self._stop_requested = asyncio.Event()

    @property
    def status_text(self) -> str:
        """A phrase that completes "The MCP server NAME ..."."""
        if self.error_message:
            return f"failed: {self.error_message}"
        if self.tools is None:
            return "has not started yet"
        return f"has {format_count(len(self.tools), 'tool')}"

    def start(self, environment: Mapping[str, str]) -> None:
        self.error_message = ""
        self._stop_requested = asyncio.Event()
        self.startup_finished.clear()
        self.task = asyncio.create_task(self._run_connection(environment))

    def stop(self) -> None:
        self._stop_requested.set()
        if self.task and not self._client:
            self.task.cancel()

    async def call_tool(
        self, tool_name: str, arguments: dict[str, Any], timeout_seconds: float
    ) -> types.CallToolResult:
        """Call a tool, first reconnecting to an HTTP server that has failed. Raise ToolError on failure."""
        try:
            async with asyncio.timeout(timeout_seconds):
                # A stdio server is never restarted, because the model may have modified its program files by now.
                if self.error_message and self.server_options.url:
                    self.start({})
                await self.startup_finished.wait()
                if self._client:
                    return await self._client.call_tool(tool_name, arguments)
        except TimeoutError:
            raise ToolError(
                f"The call to the MCP server {self.name} timed out after {timeout_seconds:g} s. "
                "It may have had side effects."
            ) from None
        except Exception as error:
            cause = _describe_error(error)
            if self.task and self._client and is_connection_lost(error, is_http=bool(self.server_options.url)):
                self.error_message = cause
                self._client = None
                self._stop_requested.set()
                await asyncio.wait([self.task])
            raise ToolError(
                f"The call to the MCP server {self.name} failed: {cause}. It may have had side effects."
            ) from None
        raise ToolError(
            f"The MCP server {self.name} is unavailable ({self.error_message}). Continue without it, and tell the user."
        )

    async def _run_connection(self, environment: Mapping[str, str]) -> None:
        """Connect, then wait until a stop is requested. A failure is stored in `error_message`."""
        options = self.server_options
        with tempfile.TemporaryFile("a+") as stderr:
            try:
                await preload_module("dsh_cli.plugins.tools.mcp.client")
                cwd = resolve_user_path(options.cwd, self._launch_context.cwd)
                proxy_url = resolve_proxy_url(options.url, self._launch_context.environment)
                async with connect_to_server(options, cwd, {**environment, **options.env}, proxy_url, stderr) as client:
                    if self.tools is None:
                        self.tools = await list_tools(client)
                        self._on_tools_listed(self)
                    self._client = client
                    self.startup_finished.set()
                    await self._stop_requested.wait()
            except Exception as error:
                self.error_message = self.error_message or _describe_error(error)
            finally:
                stderr_tail = truncate_line(read_file_tail(stderr, _STDERR_TAIL_BYTES), _STDERR_TAIL_BYTES)
                if stderr_tail and self.error_message:
                    self.error_message += f"; stderr: {stderr_tail}"
                self._client = None
                self.startup_finished.set()


def _describe_error(error: BaseException) -> str:
    """Return one line for the first leaf of `error`, without URL query strings, which may contain secrets."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return truncate_line(re.sub(r"\?\S+", "?…", str(error)) or type(error).__name__, 300).rstrip(".")
