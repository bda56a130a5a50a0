"""Makes the input schema of an MCP tool acceptable to the model API. One invalid schema would fail every request."""

import contextlib
import copy
import math
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from jsonschema import Draft202012Validator, FormatChecker
from pydantic_core import SchemaError, SchemaValidator, core_schema

_FORMAT_CHECKER = FormatChecker(formats=())
_META_SCHEMA_VALIDATOR = Draft202012Validator(Draft202012Validator.META_SCHEMA, format_checker=_FORMAT_CHECKER)
_MAX_REPAIRS = 100
_MAX_DEPTH = 100  # DeepSeek parses at most 128 levels of JSON.
_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$id")  # Removed, except for a $ref that is a pointer from the root.
_RUST_ONLY_REGEX_SYNTAX = re.compile(r"\\a|\(\?[a-zA-Z-]")


def sanitize_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `schema` without its invalid keywords. The MCP server still validates the arguments."""
    with contextlib.suppress(RecursionError):
        schema = {key: copy.deepcopy(value) for key, value in schema.items() if key not in ("$schema", "title")}
        for _ in range(_MAX_REPAIRS):
            if not _try_remove_invalid_keyword([schema, *_sanitize_node(schema, schema)]):
                return {"properties": {}} | schema | {"type": "object"}
    return {"type": "object", "properties": {}}


@_FORMAT_CHECKER.checks("regex", raises=SchemaError)
def _is_supported_regex(pattern: object) -> bool:
    """Return whether `pattern` is valid in both JavaScript and Rust, as DeepSeek requires.

    pydantic_core compiles it with Rust's engine. Python's `re` accepts more patterns, and prints warnings.
    """
    if not isinstance(pattern, str):
        return True
    SchemaValidator(core_schema.str_schema(pattern=pattern))
    return not _RUST_ONLY_REGEX_SYNTAX.search(pattern)


def _try_remove_invalid_keyword(schemas: list[dict[str, Any]]) -> bool:
    """Remove the first keyword in `schemas` that violates the meta-schema. Return False if all are valid."""
    for schema in {id(schema): schema for schema in schemas}.values():
        error = next(_META_SCHEMA_VALIDATOR.iter_errors(schema), None)
        if error is not None:
            _remove_keyword(schema, [*error.absolute_path])
            return True
    return False


def _remove_keyword(node: Any, path: list[str | int]) -> None:
    """Delete the innermost object member on `path`."""
    while path and isinstance(path[-1], int):
        path.pop()
    for key in path[:-1]:
        node = node[key]
    if path:
        del node[path[-1]]


def _sanitize_node(node: Any, root: dict[str, Any], depth: int = 0) -> Iterator[dict[str, Any]]:
    """Fix, in place, the references and values that the meta-schema accepts but the model API does not.

    Yield the target of each $ref, because it may be in a location that the meta-schema does not validate.
    """
    if isinstance(node, list):
        for child in node:
            yield from _sanitize_node(child, root, depth + 1)
    elif isinstance(node, dict):
        for key, value in [*node.items()]:
            if key == "$ref" and isinstance(value, str) and (target := _resolve_reference(value, root)) is not None:
                node[key] = "#" + quote(unquote(value)[1:], safe="/$")
                yield target
            elif (key in _REFERENCE_KEYWORDS and isinstance(value, str)) or not _is_supported_value(value, depth):
                del node[key]
        for child in node.values():
            yield from _sanitize_node(child, root, depth + 1)


def _is_supported_value(value: object, depth: int) -> bool:
    """Return False for NaN, an infinity, a value at _MAX_DEPTH, or a list that contains one of these."""
    if depth >= _MAX_DEPTH:
        return False
    if isinstance(value, list):
        return all(_is_supported_value(item, depth + 1) for item in value)
    return not isinstance(value, float) or math.isfinite(value)


def _resolve_reference(reference: str, root: dict[str, Any]) -> dict[str, Any] | None:
    """Return the object that `reference` points to, or None unless it is a valid JSON pointer from `root`."""
    base, *segments = unquote(reference).split("/")
    if base != "#":
        return None
    node: Any = root
    try:
        for segment in segments:
            key = int(segment) if isinstance(node, list) else segment.replace("~1", "/").replace("~0", "~")
            node = node[key]
    except LookupError, TypeError, ValueError:
        return None
    return node if isinstance(node, dict) else None
