"""Checks that a server responds and accepts the API key, using only requests that are not billed."""

from http import HTTPStatus

from dsh_cli.core.model import ModelError
from dsh_cli.core.registry import Finding
from dsh_cli.plugins.llm.endpoint import ModelEndpoint
lazy from dsh_cli.plugins.llm.transport import ModelTransport

_TIMEOUT_SECONDS = 10
_MISSING_ROUTE_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
_INVALID_REQUEST_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_CONTENT)


async def check_endpoint_health(endpoint: ModelEndpoint, transport: ModelTransport, model: str) -> list[Finding]:
    """Request the list of models or, if the server has no such route, a chat completion with no messages."""
    error = await _try_request(transport, "/models", None)
    if error and error.http_status in _MISSING_ROUTE_STATUSES:
        error = await _try_request(transport, "/chat/completions", {"model": model, "messages": []})
        if error and error.http_status in _INVALID_REQUEST_STATUSES:
            error = None  # A working server is expected to reject the empty request.
    key_source = f"from {endpoint.api_key_source}" if endpoint.api_key else "not set"
    if not error:
        return [
            Finding("key", ok=True, text=f"{key_source}; not rejected by the server"),
            Finding("endpoint", ok=True, text=endpoint.base_url),
        ]
    if error.kind == "denied":
        return [Finding("key", ok=False, text=str(error)), Finding("endpoint", ok=True, text=endpoint.base_url)]
    return [Finding("key", ok=True, text=f"{key_source}; not verified"), Finding("endpoint", ok=False, text=str(error))]


async def _try_request(transport: ModelTransport, path: str, body: object) -> ModelError | None:
    """Send a request, and return its error, or None if it succeeds."""
    try:
        await transport.request_json(path, body, _TIMEOUT_SECONDS)
    except ModelError as error:
        return error
    return None
