"""HTTP requests through the openai package. This module is slow to import, so the adapter imports it in a thread."""

import asyncio
import contextlib
import json
import ssl
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import httpx2
import openai
from pydantic_core import from_json

from dsh_cli.core.model import ModelError
from dsh_cli.plugins.llm.endpoint import ModelEndpoint
from dsh_cli.plugins.llm.errors import classify_server_error
from dsh_cli.plugins.llm.reply_accumulator import ReplyAccumulator
from dsh_cli.plugins.llm.sse import iter_event_data

_REQUEST_HEADERS = {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": "dsh"}
_CONNECT_TIMEOUT_SECONDS = 20
_DRAIN_TIMEOUT_SECONDS = 0.1  # After `[DONE]`, the body must be read to its end for the connection to be reused.
_MIN_RESCHEDULE_INTERVAL_SECONDS = 0.01  # Rescheduling the timeout costs more than processing a chunk.


class ModelTransport:
    """An HTTP client for one endpoint. It reports every failure as a ModelError, and never retries."""

    def __init__(self, endpoint: ModelEndpoint) -> None:
        self._endpoint = endpoint
        # Loading the system's CA certificates is slow, so plain HTTP gets an empty SSL context instead.
        is_https = endpoint.base_url.lower().startswith("https")
        verify = True if is_https else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        limits = httpx2.Limits(max_connections=None, keepalive_expiry=60)
        self._client = openai.AsyncOpenAI(
            base_url=endpoint.base_url,
            api_key="replaced by _replace_headers",
            max_retries=0,
            timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),
            http_client=httpx2.AsyncClient(
                transport=httpx2.AsyncHTTPTransport(verify=verify, proxy=endpoint.proxy_url, limits=limits),
                event_hooks={"request": [self._replace_headers]},
                trust_env=False,
            ),
        )

    async def stream_completion(
        self,
        body: bytes,
        accumulator: ReplyAccumulator,
        first_token_timeout_seconds: float,
        stall_timeout_seconds: float,
    ) -> None:
        """Send `body`, and add each chunk of the reply to `accumulator`. Keep-alives do not reset the timeouts."""
        get_time = asyncio.get_running_loop().time
        timeout_seconds = first_token_timeout_seconds
        last_reschedule_time = None
        is_done = False
        try:
            async with asyncio.timeout(timeout_seconds) as timeout, self._open_stream(body) as events:
                async for data in events:
                    if is_done:
                        continue
                    if data.startswith(b"[DONE]"):
                        is_done = True
                        timeout.reschedule(get_time() + _DRAIN_TIMEOUT_SECONDS)
                        continue
                    chunk = self._parse_chunk(data)
                    has_content = accumulator.add_chunk(chunk)
                    now = get_time()
                    if last_reschedule_time is None:  # The first choice starts the reply, even if it has no content.
                        should_reschedule = bool(chunk.get("choices"))
                    else:
                        should_reschedule = (
                            has_content and now - last_reschedule_time > _MIN_RESCHEDULE_INTERVAL_SECONDS
                        )
                    if should_reschedule:
                        timeout_seconds = stall_timeout_seconds
                        timeout.reschedule(now + timeout_seconds)
                        last_reschedule_time = now
            return
        except TimeoutError:
            message = f"The request timed out: {self._endpoint.host} sent no output for {timeout_seconds:g} s."
            model_error = ModelError(message, "busy")
        except openai.APIStatusError as error:
            model_error = classify_server_error(
                self._endpoint, error.status_code, error.body, error.response.headers.get("retry-after")
            )
        except (openai.APIConnectionError, httpx2.HTTPError, OSError) as error:
            model_error = self._build_connection_error(error)
        except ValueError, RecursionError:
            model_error = ModelError(f"{self._endpoint.host} sent a chunk that is not JSON.", "busy")
        # An error after the end of the reply is ignored, because the reply is complete and has been billed.
        if not accumulator.finish_reason and not is_done:
            raise model_error

    async def request_json(self, path: str, body: object, timeout_seconds: float) -> Any:
        """POST `body` to `path`, or send a GET request if `body` is empty, and return the parsed JSON response."""
        host = self._endpoint.host
        try:
            async with asyncio.timeout(timeout_seconds):
                if body:
                    return await self._client.post(path, body=body, cast_to=object)
                return await self._client.get(path, cast_to=object)
        except TimeoutError:
            raise ModelError(f"{host} did not respond within {timeout_seconds:g} s.", "busy") from None
        except openai.APIStatusError as error:
            model_error = classify_server_error(self._endpoint, error.status_code, error.body)
            raise replace(model_error, http_status=error.status_code) from None
        except (openai.APIConnectionError, httpx2.HTTPError, OSError) as error:
            raise self._build_connection_error(error) from None
        except openai.APIError, ValueError:
            raise ModelError(f"{host} did not respond with JSON.", "refused") from None

    async def close(self) -> None:
        await self._client.close()

    @contextlib.asynccontextmanager
    async def _open_stream(self, body: bytes) -> AsyncIterator[AsyncIterator[bytes]]:
        """Send a chat completion request, and yield an iterator over the data of its server-sent events."""
        url = f"{self._endpoint.base_url}/chat/completions"  # An absolute URL avoids the client's slow URL joining.
        response = await self._client.post(url, content=body, cast_to=httpx2.Response, stream=True)
        async with contextlib.aclosing(response):
            content_type = response.headers.get("content-type", "")
            if content_type.startswith("application/json"):
                self._parse_chunk(await response.aread())  # Raises the server's own error if the body contains one.
            if content_type.startswith(("application/json", "text/html")):
                advice = "Check the base URL, which often ends in /v1."
                raise ModelError(f"{self._endpoint.host} did not respond with an event stream. {advice}", "refused")
            yield iter_event_data(response.aiter_bytes())

    def _parse_chunk(self, data: bytes) -> Any:
        """Parse `data` as JSON. Raise ModelError if it is an error object."""
        try:
            chunk = from_json(data)
        except ValueError:
            chunk = json.loads(data)  # This parser is slower, but accepts lone surrogates.
        if isinstance(chunk, dict) and (chunk.get("error") or chunk.get("object") == "error"):
            raise classify_server_error(self._endpoint, None, chunk.get("error") or chunk)
        return chunk

    async def _replace_headers(self, request: httpx2.Request) -> None:
        """Replace all headers, because openai adds some from OPENAI_* variables that are not meant for this server."""
        clean_request = httpx2.Request(request.method, request.url, headers=_REQUEST_HEADERS, content=request.content)
        request.headers = clean_request.headers
        if self._endpoint.api_key:
            request.headers["Authorization"] = f"Bearer {self._endpoint.api_key}"

    def _build_connection_error(self, error: BaseException) -> ModelError:
        """Describe a connection failure by its root cause."""
        while cause := error.__cause__ or error.__context__:
            error = cause
        destination = self._endpoint.host
        if self._endpoint.proxy_url:
            destination += " through the proxy"
        message = f"The connection to {destination} failed: {str(error).rstrip('.') or type(error).__name__}."
        if isinstance(error, ssl.SSLCertVerificationError):
            return ModelError(f"{message} To trust a private certificate authority, set SSL_CERT_FILE.", "refused")
        return ModelError(f"{message} Check the network and the base URL.", "busy")
