"""Classifies a server's error response as a ModelError, with advice for the user."""

import contextlib
import re
import time
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
lazy from email.utils import parsedate_to_datetime

from dsh_cli.core.model import ModelError
from dsh_cli.plugins.llm.endpoint import ModelEndpoint
from dsh_cli.plugins.llm.request_body import MISSING_REASONING_CONTENT, OPTIONAL_FIELDS
from dsh_cli.util.text import truncate_line

# These patterns match the lowercase error messages of various servers, which share no error codes.
_CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"context[ _](?:length|size|window)|prompt is too long|exceeds? the maximum number of tokens"
)
_CONTEXT_WINDOW_PATTERN = re.compile(r"context (?:length|size|window)(?: is| of)? \(?(\d+)|tokens > (\d+)")
_REQUEST_TOKENS_PATTERN = re.compile(
    r"(\d+) (?:in the messages|input tokens|tokens >)|(?:request \(|requested about |resulted in )(\d+)"
)
_RESERVED_TOKENS_PATTERN = re.compile(r"(\d+) in the (?:completion|output)|is too large: (\d+)")
_UNSUPPORTED_FIELD_PATTERN = re.compile(
    r"unrecognized|unknown|unsupported|unexpected|extra (?:in|f)|not (?:support|permit|allow)"
)
_MODERATION_PATTERN = re.compile(r"content exists risk|content_filter|content_policy|data_inspection_failed")

_NO_STATUS = 0  # For an error inside a stream that has no numeric code.
_RETRYABLE_STATUSES = (_NO_STATUS, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)


@dataclass
class UnsupportedFieldError(ModelError):
    """The server rejected the optional request field `field_name`. The request can be retried without it."""

    field_name: str = ""


def classify_server_error(
    endpoint: ModelEndpoint, status: int | None, body: Any, retry_after: str | None = None
) -> ModelError:
    """Return the ModelError for an error response. `status` is None for an error that arrived inside a stream."""
    fields = body if isinstance(body, dict) else {"message": body}
    if status is None:
        status = fields["code"] if isinstance(fields.get("code"), int) else _NO_STATUS
    server_message = _extract_server_message(fields, body, endpoint.api_key)
    reason = truncate_line(server_message, 500).rstrip(".")
    message = f"{endpoint.host} returned {status or 'an error'}: {reason}."
    search_text = f"{server_message[:4000]} {fields.get('code')} {fields.get('type')}".lower()

    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        action = "Check" if endpoint.api_key else "Set"
        return ModelError(f"{message} {action} {endpoint.api_key_source}.", "denied")
    if status == HTTPStatus.PAYMENT_REQUIRED or "insufficient_quota" in search_text:
        return ModelError(f"{message} Add funds to the account balance, then resume the session.", "denied")
    if _is_context_overflow(status, search_text):
        return _build_overflow_error(message, search_text)
    if _MODERATION_PATTERN.search(search_text):
        return ModelError(message, "moderated")
    if status in _RETRYABLE_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return ModelError(message, "busy", _parse_retry_after(retry_after), http_status=status)
    if field_name := _find_rejected_field(search_text):
        return UnsupportedFieldError(message, "refused", field_name=field_name)
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED) or status < HTTPStatus.BAD_REQUEST:
        return ModelError(f"{message} Check the model name and the base URL, which often ends in /v1.", "refused")
    return ModelError(message, "refused")


def _extract_server_message(fields: dict[str, Any], body: Any, api_key: str | None) -> str:
    """Return the server's message, followed by that of any upstream provider, with `api_key` masked."""
    metadata = fields.get("metadata")
    upstream_message = metadata.get("raw", "") if isinstance(metadata, dict) else ""
    message = f"{fields.get('message') or body or 'no reason given'} {upstream_message}"
    if api_key:
        message = re.sub(rf"\b{re.escape(api_key)}\b", "[API key]", message)
    return message


def _is_context_overflow(status: int, search_text: str) -> bool:
    if status == HTTPStatus.CONTENT_TOO_LARGE:
        return True
    return status != HTTPStatus.TOO_MANY_REQUESTS and bool(_CONTEXT_OVERFLOW_PATTERN.search(search_text))


def _build_overflow_error(message: str, search_text: str) -> ModelError:
    """Build the error for a context overflow, with the token counts that the server's message states."""
    available_tokens = None
    if context_window := _extract_number(_CONTEXT_WINDOW_PATTERN, search_text):
        available_tokens = context_window - (_extract_number(_RESERVED_TOKENS_PATTERN, search_text) or 0)
        if available_tokens <= 0:  # The tokens reserved for the reply fill the window, so compaction cannot help.
            return ModelError(f"{message} Lower `maxTokens` in the `llm-deepseek` entry of cordis.yml.", "refused")
    request_tokens = _extract_number(_REQUEST_TOKENS_PATTERN, search_text)
    return ModelError(message, "overflow", context_window=available_tokens, request_tokens=request_tokens)


def _find_rejected_field(search_text: str) -> str | None:
    if "reasoning_content" in search_text and "must be passed back" in search_text:
        return MISSING_REASONING_CONTENT
    if _UNSUPPORTED_FIELD_PATTERN.search(search_text):
        return next((name for name in OPTIONAL_FIELDS if re.search(rf"\b{name}\b", search_text)), None)
    return None


def _extract_number(pattern: re.Pattern[str], text: str) -> int | None:
    """Return the number in whichever of the two groups of `pattern` matches."""
    if match := pattern.search(text):
        return int(match[1] or match[2])
    return None


def _parse_retry_after(header: str | None) -> float | None:
    """Return the delay in seconds of a Retry-After header, which is a number or an HTTP date."""
    if not header:
        return None
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    with contextlib.suppress(ValueError):
        return max(parsedate_to_datetime(header).timestamp() - time.time(), 0)
    return None
