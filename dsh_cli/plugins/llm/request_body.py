"""Serializes a chat request. A message always gives the same bytes, which keeps the server's prompt cache valid."""

import weakref
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

from pydantic_core import to_json

from dsh_cli.core.model import Request
from dsh_cli.core.records import Message, Reply, ToolResult
from dsh_cli.core.session import get_message_images
from dsh_cli.plugins.llm.endpoint import ModelEndpoint
from dsh_cli.plugins.llm.options import Config

type JsonObject = dict[str, Any]

# The fields that are omitted from later requests if the server rejects them by name.
OPTIONAL_FIELDS = (
    "stream_options",
    "thinking",
    "reasoning_effort",
    "reasoning_content",
    "reasoning_details",
    "reasoning",
    "max_tokens",
)
# A pseudo-field: the server rejects replies that lack `reasoning_content`. DeepSeek's models do so, even when they are
# served under a name that does not identify them.
MISSING_REASONING_CONTENT = "no reasoning_content"


class _EncodingOptions(NamedTuple):
    """Everything other than the message itself that affects a message's JSON."""

    supports_deepseek_fields: bool
    supports_images: bool
    requires_reasoning_content: bool
    unsupported_fields: frozenset[str]


class _EncodedMessage(NamedTuple):
    options: _EncodingOptions
    json: bytes
    deferred_images: list[JsonObject]  # The images of a tool result that must be sent in a later user message.
    eviction_reference: object  # A weak reference, whose callback evicts this item when the message is collected.


# The key is `id(message)`. The cache pays off because each request repeats the messages of the previous request.
_message_cache: dict[int, _EncodedMessage] = {}


def build_request_body(
    request: Request, endpoint: ModelEndpoint, config: Config, supports_images: bool, unsupported_fields: frozenset[str]
) -> bytes:
    """Return the JSON body of a streaming chat completion request, without `unsupported_fields`."""
    setup = request.setup
    body: JsonObject = {"model": setup.model, "stream": True, "stream_options": {"include_usage": True}}
    if setup.tools:
        body["tools"] = [{"type": "function", "function": vars(tool)} for tool in setup.tools]
    if max_tokens := request.max_tokens or config.max_tokens:
        field_name = "max_completion_tokens" if "max_tokens" in unsupported_fields else "max_tokens"
        body[field_name] = max_tokens
    body = _omit_fields(body | _build_effort_fields(setup.effort, endpoint), unsupported_fields) | config.extra_body

    # DeepSeek's models require `reasoning_content` on every reply, whichever provider hosts them.
    requires_reasoning_content = (
        endpoint.supports_deepseek_fields
        or "deepseek" in setup.model.lower()
        or MISSING_REASONING_CONTENT in unsupported_fields
    )
    options = _EncodingOptions(
        endpoint.supports_deepseek_fields, supports_images, requires_reasoning_content, unsupported_fields
    )
    messages_json = b",".join(_iter_message_json(request, options))
    unclosed_body_json = to_json(_omit_fields(body, {"messages"}))[:-1]
    return b'%b,"messages":[%b]}' % (unclosed_body_json, messages_json)


def _omit_fields(fields: JsonObject, names: Set[str]) -> JsonObject:
    return {name: value for name, value in fields.items() if name not in names}


def _build_effort_fields(effort: str | None, endpoint: ModelEndpoint) -> JsonObject:
    """Return the request fields that set the reasoning effort, which differ between providers."""
    fields: JsonObject = {}
    if endpoint.supports_deepseek_fields:
        if effort == "none":
            return {"thinking": {"type": "disabled"}}
        fields["thinking"] = {"type": "enabled"}
    elif effort and endpoint.host == "openrouter.ai":
        return {"reasoning": {"effort": effort}}
    if effort:
        fields["reasoning_effort"] = effort
    return fields


def _iter_message_json(request: Request, options: _EncodingOptions) -> Iterator[bytes]:
    if request.setup.system:
        yield to_json({"role": "system", "content": request.setup.system})
    # Most servers accept images only in user messages, so images from tools follow the step's last tool result.
    deferred_images: list[JsonObject] = []
    for message in request.messages:
        encoded = _message_cache.get(id(message))
        if encoded is None or encoded.options != options:
            encoded = _encode_and_cache_message(message, options)
        if deferred_images and not isinstance(message, ToolResult):
            yield _encode_image_message(deferred_images)
            deferred_images = []
        deferred_images += encoded.deferred_images
        yield encoded.json
    if deferred_images:
        yield _encode_image_message(deferred_images)


def _encode_image_message(image_parts: list[JsonObject]) -> bytes:
    return to_json({"role": "user", "content": [{"type": "text", "text": "The images that you read:"}, *image_parts]})


def _encode_and_cache_message(message: Message, options: _EncodingOptions) -> _EncodedMessage:
    image_parts: list[JsonObject] = []
    if options.supports_images:
        image_parts = [{"type": "image_url", "image_url": {"url": url}} for url in get_message_images(message)]
    content: str | list[JsonObject] = message.text
    deferred_images = []
    if isinstance(message, ToolResult) and not options.supports_deepseek_fields:
        deferred_images = image_parts
    elif image_parts:
        content = [{"type": "text", "text": message.text}, *image_parts]

    if isinstance(message, Reply):
        fields = _build_assistant_message(message, options.requires_reasoning_content)
        fields = _omit_fields(fields, options.unsupported_fields)
    elif isinstance(message, ToolResult):
        fields = {"role": "tool", "tool_call_id": message.call_id, "content": content}
    else:
        fields = {"role": "user", "content": content}

    cache_key = id(message)
    cache = _message_cache  # The callback may run at interpreter shutdown, after module globals have been cleared.
    eviction_reference = weakref.ref(message, lambda _: cache.pop(cache_key, None))
    encoded = _EncodedMessage(options, to_json(fields), deferred_images, eviction_reference)
    cache[cache_key] = encoded
    return encoded


def _build_assistant_message(reply: Reply, requires_reasoning_content: bool) -> JsonObject:
    # A reply with only reasoning gets a placeholder, because servers reject one with neither content nor tool calls.
    message: JsonObject = {"role": "assistant", "content": reply.text if reply.text or reply.calls else "…"}
    if reply.reasoning or requires_reasoning_content:
        message["reasoning_content"] = reply.reasoning
    if reply.replay.get("as_reasoning"):
        message["reasoning"] = reply.reasoning
    if details := reply.replay.get("reasoning_details"):
        message["reasoning_details"] = details
    if reply.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in reply.calls
        ]
    return message
