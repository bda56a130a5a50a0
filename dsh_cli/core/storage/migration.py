"""Derives the typed fields that records written by dsh 0.1.0 lack.

Version 0.1.0 stored this information only in a tool result's text. The patterns below match that version's wording and
must not follow later changes to dsh's messages.
"""

import re
from typing import Any

_COMMAND_FAILURE = re.compile(r"^\[(?:exit code: (\d+)|timed out)\b.*\](?=(?:\n\[.*\])*\Z)", re.MULTILINE)
_MAX_TRAILER_CHARS = 2_000
_ERROR_KIND = re.compile(r"Error: (?:the user )?(interrupted|declined) ")
_CHECKLIST_SUMMARY = re.compile(r"Saved: (\d+ of \d+ completed)\.")


def migrate_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON fields of a stored record, with those added that an older version did not write."""
    if fields.get("type") != "result" or "exit_code" in fields:  # Later versions always write it, even as null.
        return fields
    text = fields.get("text")
    if not isinstance(text, str):
        return fields
    if fields.get("failed"):
        return _derive_error_fields(text) | fields
    return _derive_success_fields(text, str(fields.get("display", ""))) | fields


def _derive_error_fields(text: str) -> dict[str, Any]:
    if not (match := _ERROR_KIND.match(text)):
        return {}
    return {"error_kind": match[1], "partial_output": text.partition(" So far:\n")[2]}


def _derive_success_fields(text: str, display: str) -> dict[str, Any]:
    if display.startswith("@@"):  # A diff.
        return {"file_change": "created" if text.startswith("Created ") else "modified"}
    if match := _CHECKLIST_SUMMARY.fullmatch(text):
        return {"summary": match[1]}
    if match := _COMMAND_FAILURE.search(text, max(len(text) - _MAX_TRAILER_CHARS, 0)):
        return {"exit_code": int(match[1])} if match[1] else {"error_kind": "timeout"}
    return {}
