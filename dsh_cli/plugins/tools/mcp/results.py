"""Converts the result of an MCP tool to the result that the model receives."""

import json
from typing import Any

lazy from mcp import types

from dsh_cli.core.agent import Agent
from dsh_cli.core.errors import ToolError
from dsh_cli.core.tools import Result
from dsh_cli.plugins.context import spill
from dsh_cli.textfile.reading import MAX_IMAGE_BYTES

MAX_RESULT_CHARS = 30_000
MAX_IMAGES = 4
_MAX_CAPTION_CHARS = 200
_SUPPORTED_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def convert_tool_result(agent: Agent, result: types.CallToolResult) -> Result:
    """Return the text and images of `result`. Raise ToolError if the server marked it as an error."""
    texts: list[str] = []
    image_urls: list[str] = []
    for part in result.content:
        if part.type == "text":
            texts.append(part.text)
        elif part.type == "resource_link":
            texts.append(f"[{part.name}: {part.uri}]")
        elif part.type == "resource":
            texts.append(getattr(part.resource, "text", f"[binary resource {part.resource.uri} omitted]"))
        elif (
            agent.model_info.images
            and part.mime_type in _SUPPORTED_IMAGE_TYPES
            and _is_within_image_limits(part.data, image_urls)
        ):
            image_urls.append(f"data:{part.mime_type};base64,{part.data}")
            texts.append("[An image is attached.]")
        else:
            texts.append(f"[{part.mime_type} content omitted]")
    structured_content = result.structured_content
    if structured_content is not None and _has_additional_data(structured_content, "\n".join(texts)):
        texts.append(json.dumps(structured_content, ensure_ascii=False))
    text = spill.truncate_and_spill(agent.session, "\n".join(texts), MAX_RESULT_CHARS)
    if result.is_error:
        raise ToolError(text or "The tool failed without an error message. Try another approach.")
    return Result(text, tuple(image_urls))


def _has_additional_data(structured_content: Any, text: str) -> bool:
    """Return whether `structured_content` adds to `text`. Most servers duplicate it, but some send only a caption."""
    if not text:
        return True
    if isinstance(structured_content, dict) and (
        structured_content.keys() == {"result"} or text in structured_content.values()
    ):
        return False
    return len(text) < _MAX_CAPTION_CHARS and not text.lstrip().startswith(("{", "["))


def _is_within_image_limits(base64_data: str, image_urls: list[str]) -> bool:
    total_bytes = sum(map(len, (base64_data, *image_urls))) * 3 // 4
    return len(image_urls) < MAX_IMAGES and total_bytes <= MAX_IMAGE_BYTES
