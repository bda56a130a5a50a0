"""Fetches one page within size and time limits. Each request, including a redirect, uses an authorized address."""

import asyncio
import functools
import re
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import httpx2

from dsh_cli.config.environment import LayeredEnvironment
from dsh_cli.config.proxies import resolve_proxy_url
from dsh_cli.core.errors import ToolError
from dsh_cli.plugins.tools.web.addresses import IpAddress, resolve_host
from dsh_cli.process.watchdog import spawn_detached
from dsh_cli.util.threads import run_in_thread

MAX_RESPONSE_BYTES = 5_000_000
MAX_REDIRECTS = 5

_REQUEST_HEADERS = {
    "User-Agent": "dsh",
    "Accept": "text/markdown, text/html;q=0.9, */*;q=0.8",
    "Accept-Encoding": "identity",
}
_TEXT_CONTENT_TYPE = re.compile(r"^text/|[/+-](?:json|ndjson|xml|javascript|yaml|toml|sh|sql)\b")
# Browsers decode these declared charsets with a superset.
_CHARSET_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "iso-8859-1": "cp1252", "us-ascii": "cp1252"}

# Takes a host, a port and the host's addresses, and raises ToolError if connecting is not allowed.
type HostAuthorizer = Callable[[str, int, list[IpAddress]], Awaitable[None]]


@dataclass
class PageFetcher:
    """An HTTP client that calls `authorize_host` before each request."""

    environment: LayeredEnvironment
    authorize_host: HostAuthorizer
    timeout_seconds: float  # Covers all redirects, but not the time spent in `authorize_host`.

    async def fetch_page(self, requested_url: str) -> str:
        """Return the text at `requested_url`, with HTML converted to Markdown. Raise ToolError on failure."""
        url = initial_url = _parse_url(requested_url)
        deadline = time.monotonic() + self.timeout_seconds
        try:
            for _ in range(MAX_REDIRECTS + 1):
                host = url.raw_host.decode()
                async with asyncio.timeout(deadline - time.monotonic()):
                    addresses = await run_in_thread(functools.partial(resolve_host, host))
                proxy_url = resolve_proxy_url(str(url), self.environment)
                if not addresses and not proxy_url:
                    raise ToolError(f"Cannot resolve the host {host}. Check the URL.")
                default_port = 443 if url.scheme == "https" else 80
                authorization_start = time.monotonic()
                await self.authorize_host(host, url.port or default_port, addresses)
                deadline += time.monotonic() - authorization_start
                async with asyncio.timeout(deadline - time.monotonic()):
                    response, body = await _request_url(url, addresses, proxy_url)
                    if not response.has_redirect_location:
                        return await _format_response(response, body, url, was_redirected=url != initial_url)
                url = _parse_url(str(url.join(response.headers["location"])))
        except TimeoutError:
            raise ToolError(
                f"The request to {url.host} timed out after {self.timeout_seconds:g} s. Try another source."
            ) from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            raise ToolError(f"Cannot fetch {url}: {error or type(error).__name__}. Try another source.") from None
        raise ToolError(f"{requested_url} redirects more than {MAX_REDIRECTS} times. Try another source.")


def _parse_url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text.strip())
    except httpx2.InvalidURL, ValueError:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or (url.port or 0) > 65_535:
        raise ToolError(f"Cannot fetch {text[:200]}. Use a valid http or https URL without credentials.")
    return url


async def _request_url(
    url: httpx2.URL, addresses: list[IpAddress], proxy_url: str | None
) -> tuple[httpx2.Response, bytes]:
    """Request `url` from the first of `addresses` that accepts a connection. A proxy resolves the host name itself."""
    targets = [url] if proxy_url else [url.copy_with(host=str(address)) for address in addresses]
    # Loading the CA certificates is slow, and direct plain HTTP does not need them.
    verify = url.scheme == "https" or bool(proxy_url)
    transport = await run_in_thread(lambda: httpx2.AsyncHTTPTransport(verify=verify, proxy=proxy_url))
    async with httpx2.AsyncClient(
        transport=transport, trust_env=False, timeout=httpx2.Timeout(None, connect=10)
    ) as client:
        for target in targets[:-1]:
            try:
                return await _request_target(client, target, url)
            except httpx2.ConnectError, httpx2.ConnectTimeout:
                continue
        return await _request_target(client, targets[-1], url)


async def _request_target(
    client: httpx2.AsyncClient, target: httpx2.URL, url: httpx2.URL
) -> tuple[httpx2.Response, bytes]:
    """GET `target` under the host name of `url`. A body longer than MAX_RESPONSE_BYTES keeps one extra byte."""
    headers = _REQUEST_HEADERS | {"Host": url.netloc.decode()}
    extensions = {"sni_hostname": url.raw_host.decode()} if target != url else {}
    body = bytearray()
    async with client.stream("GET", target, headers=headers, extensions=extensions) as response:
        if response.has_redirect_location:
            return response, b""
        content_type = response.headers.get("content-type", "text/plain").lower()
        if not _TEXT_CONTENT_TYPE.search(content_type):
            raise ToolError(f"{url} is {content_type[:80]}, not text. Download it with curl if you need it.")
        async for chunk in response.aiter_bytes():
            body += chunk[: MAX_RESPONSE_BYTES + 1 - len(body)]
            if len(body) > MAX_RESPONSE_BYTES:
                break
    return response, bytes(body)


async def _format_response(response: httpx2.Response, body: bytes, url: httpx2.URL, was_redirected: bool) -> str:
    annotations = []
    if was_redirected:
        annotations.append(f"[Redirected to {url}]")
    if not response.is_success:
        annotations.append(f"[HTTP status {response.status_code}]")
    if len(body) > MAX_RESPONSE_BYTES:
        annotations.append(f"[Only the first {MAX_RESPONSE_BYTES:,} bytes were read]")
    charset = (response.charset_encoding or "").lower()
    charset = _CHARSET_SUPERSETS.get(charset, charset)
    if "html" in response.headers.get("content-type", "").lower():
        text = await _convert_html_in_subprocess(body, str(url), charset)
    else:
        try:
            text = body.decode(charset or "utf-8-sig", "replace")
        except LookupError:
            raise ToolError(f"{url} has the unknown charset {charset[:40]}. Download it with curl.") from None
    return "\n".join([*annotations, text.strip() or "[The page has no text. It may need JavaScript.]"])


async def _convert_html_in_subprocess(html: bytes, url: str, charset: str) -> str:
    argv = [sys.executable, "-P", str(Path(__file__).with_name("html_to_markdown.py")), url, charset]
    process = spawn_detached(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        stdout, _ = await run_in_thread(lambda: process.communicate(html))
    finally:
        process.kill()
    if process.returncode:
        raise ToolError(f"{url} is too large or complex to convert to Markdown. Download it with curl, and search it.")
    return stdout.decode()
