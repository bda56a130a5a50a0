"""Converts file changes to the pairs of old and new text from which an editor renders a diff."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from acp import schema

from dsh_cli.acp.outbox import build_text_block, format_plain_block
from dsh_cli.util.diff_format import parse_file_heading

type ToolCallContent = schema.ContentToolCallContent | schema.FileEditToolCallContent

_MAX_FILE_BYTES = 256_000


def build_text_content(text: str, syntax: str = "") -> ToolCallContent:
    """Return `text` as tool call content in a Markdown code block."""
    return schema.ContentToolCallContent(content=build_text_block(format_plain_block(text, syntax)))


def read_small_text_file(path: Path) -> str | None:
    """Return the text of `path`, or None unless it is a readable UTF-8 file of at most _MAX_FILE_BYTES."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES:
            return path.read_bytes().decode("utf-8-sig")
    return None


def convert_diff_hunks(diff: str, path: Path, is_new_file: bool = False) -> Iterator[ToolCallContent]:
    """Yield one content block per hunk or remark in `diff`, which is in dsh's own diff format.

    `path` is the changed file or, if `diff` has file headings, the directory to which they are relative.
    """
    file_path = path
    for section in re.split(r"\n(?![-+ ])", diff):
        first_line, *body_lines = section.split("\n")
        if heading := parse_file_heading(first_line):
            file_path = path / heading.name
            if heading.remark:
                yield build_text_content(heading.label)
        elif first_line.startswith("@@"):
            old_text = None if is_new_file else _join_hunk_lines(body_lines, excluded_marker="+")
            new_text = _join_hunk_lines(body_lines, excluded_marker="-")
            yield schema.FileEditToolCallContent(path=str(file_path), old_text=old_text, new_text=new_text)
        elif section.strip():
            # The section is a remark, followed by any diff lines whose hunk header was lost to truncation.
            text = section if file_path == path else f"{file_path.name}: {section}"
            yield build_text_content(text, "diff")


def _join_hunk_lines(lines: list[str], excluded_marker: str) -> str:
    return "".join(f"{line[1:]}\n" for line in lines if line[0] != excluded_marker)


def find_first_changed_line(diff: str) -> int | None:
    """Return the number, in the new text, of the first changed line. Return None unless `diff` starts with a hunk."""
    match = re.match(r"@@ line (\d+)\n((?: .*\n)*)", diff)
    if not match:
        return None
    start_line, leading_context = match.groups()
    return int(start_line) + leading_context.count("\n")
