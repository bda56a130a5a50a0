"""Connects to one server through the official MCP SDK. This module is slow to import, so a thread preloads it."""

import contextlib
import logging
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus
from importlib import metadata
from pathlib import Path
from typing import TextIO

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from pydantic import ValidationError

from dsh_cli.plugins.tools.mcp.options import McpServerOptions

MAX_TOOLS = 500
_MAX_EVENT_BYTES = 64_000_000  # The SDK's default of 1 MiB is too small for many screenshots.
_CLIENT_INFO = types.Implementation(name="dsh", version=metadata.version("dsh-cli"))
# A restarted server answers the requests of an earlier session with HTTP 400, which has one of these codes.
_SESSION_LOST_CODES = (types.CONNECTION_CLOSED, types.INVALID_REQUEST)
# The SDK uses this message for an HTTP error status whose body is not an MCP error.
_SDK_HTTP_ERROR_MESSAGE = "Server returned an error response"

# Without a handler, the SDK's loggers would print tracebacks to the user's terminal.
for _logger_name in ("mcp", "client"):
    logging.getLogger(_logger_name).addHandler(logging.NullHandler())


@contextlib.asynccontextmanager
async def connect_to_server(
    options: McpServerOptions, cwd: Path, environment: Mapping[str, str], proxy_url: str | None, stderr: TextIO
) -> AsyncIterator[Client]:
    """Start or connect to the server that `options` describes, and yield a client after the handshake."""
    last_http_status = 0  # The SDK's errors do not include the status code.

    async def record_http_status(response: httpx2.Response) -> None:
        nonlocal last_http_status
        last_http_status = response.status_code

    def create_http_client(*_args: object, **_kwargs: object) -> httpx2.AsyncClient:
        """Return a client with no read timeout. The SDK's default ends an `sse` session after five idle minutes."""
        return httpx2.AsyncClient(
            transport=httpx2.AsyncHTTPTransport(proxy=proxy_url),
            trust_env=False,
            timeout=httpx2.Timeout(30, read=None),
            headers=options.headers,
            event_hooks={"response": [record_http_status]},
        )

    async def open_client(mode: str) -> Client:
        if options.command:
            parameters = StdioServerParameters(
                command=options.command, args=[*options.args], env={**environment}, cwd=cwd
            )
            transport = stdio_client(parameters, stderr)
        elif options.type == "sse":
            transport = sse_client(
                options.url, httpx_client_factory=create_http_client, max_sse_event_size=_MAX_EVENT_BYTES
            )
        else:
            http_client = await stack.enter_async_context(create_http_client())
            transport = streamable_http_client(
                options.url, http_client=http_client, max_sse_event_size=_MAX_EVENT_BYTES
            )
        # The model reads results as text, so a result that violates the tool's output schema is still useful.
        client = Client(transport, mode=mode, client_info=_CLIENT_INFO, validate_tool_results=False)
        return await stack.enter_async_context(client)

    async with contextlib.AsyncExitStack() as stack:
        try:
            # The first request of "auto" mode terminates many older servers, so that mode is tried first only on
            # streamable HTTP, where requests are independent.
            client = await open_client("legacy" if options.command or options.type == "sse" else "auto")
        except* ConnectionClosedError:
            raise
        except* MCPError, httpx2.HTTPStatusError:
            if last_http_status >= HTTPStatus.BAD_REQUEST:
                raise ConnectionError(_describe_http_error(last_http_status)) from None
            if not options.command:
                raise
            client = await open_client("auto")  # The server may be too new to support the legacy handshake.
        yield client


def _describe_http_error(status_code: int) -> str:
    if status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return (
            f"the server returned HTTP {status_code}. Set an API key in its headers option; dsh does not support OAuth"
        )
    return f"the server returned HTTP {status_code}. Check its url option"


async def list_tools(client: Client) -> list[types.Tool]:
    """Return the server's first MAX_TOOLS tools. Raise ValueError if its response is invalid."""
    if not client.server_capabilities.tools:
        return []
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(MAX_TOOLS):  # Bounded, because a server could return empty pages indefinitely.
        try:
            page = await client.list_tools(cursor=cursor)
        except ValidationError as error:
            location = ".".join(map(str, error.errors()[0]["loc"]))
            raise ValueError(f"the server's tool list is invalid at {location}") from None
        tools += page.tools
        cursor = page.next_cursor
        if not cursor or len(tools) >= MAX_TOOLS:
            break
    return tools[:MAX_TOOLS]


def is_connection_lost(error: Exception, is_http: bool) -> bool:
    """Return whether `error` means that the MCP session has ended. Other errors leave it and its state intact."""
    if isinstance(error, ConnectionClosedError | SessionNotFoundError):
        return True
    if not is_http or not isinstance(error, MCPError):
        return False
    return error.code in _SESSION_LOST_CODES or error.message == _SDK_HTTP_ERROR_MESSAGE
