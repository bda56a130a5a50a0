"""Formatting the full effect of a tool call for an approval prompt."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from dsh_cli.core.call_info import CallInfo
from dsh_cli.textfile.diffs import format_file_header, format_text_diff


def format_call_preview(call_info: CallInfo, file_path: Path | None, is_hidden: bool) -> str:
    """Return the call's shell command, its diff if it changes `file_path`, or else its name and arguments.

    If `is_hidden` is true, the current content of `file_path` is not shown.
    """
    arguments = call_info.arguments
    if call_info.kind == "shell":
        if call_info.workdir:
            return f"$ {call_info.command}\n(in {call_info.workdir})"
        return f"$ {call_info.command}"
    if file_path is None:
        indent = 2 if arguments.keys() - {"url"} else None  # A lone URL fits on one line.
        return f"{call_info.call.name} {json.dumps(arguments, ensure_ascii=False, indent=indent)}"
    if "content" in arguments:
        return _format_write_preview(file_path, str(arguments["content"]), is_hidden)
    return _format_edit_preview(file_path, arguments)


def _format_edit_preview(file_path: Path, arguments: dict[str, Any]) -> str:
    diff = format_text_diff(str(arguments.get("old_string", "")), str(arguments.get("new_string", "")))
    # The line numbers are relative to the two strings and not to the file, so remove them.
    diff = re.sub(r"(?m)^@@ line .*", "@@", diff)
    annotation = "every occurrence" if arguments.get("replace_all") else ""
    return f"{format_file_header(str(file_path), annotation)}\n{diff}"


def _format_write_preview(file_path: Path, new_content: str, is_hidden: bool) -> str:
    old_content = ""
    annotation = ""
    with contextlib.suppress(OSError):
        if file_path.is_file():
            if is_hidden:
                annotation = "overwrites the whole file"
            else:
                old_content = file_path.read_text("utf-8-sig", "replace")
    diff = format_text_diff(old_content, new_content.replace("\r\n", "\n"))
    return f"{format_file_header(str(file_path), annotation)}\n{diff}"
