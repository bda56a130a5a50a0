"""Diffs that are shown to the user. Each hunk starts with `@@ line N`, where N is its first line in the new text."""

from dsh_cli.textfile.document import escape_raw_bytes
from dsh_cli.textfile.line_matcher import LineMatcher
from dsh_cli.util.diff_format import FileHeading, format_file_heading

MAX_DISPLAY_CHARS = 32_000  # Applies to diffs that are shown automatically, not to those that the user requests.

_BLOCK_CHARS = 4_096
_CONTEXT_LINES = 2


def format_text_diff(before: str, after: str, max_compared_chars: int = 2_000_000) -> str:
    """Return the hunks that turn `before` into `after`, comparing at most `max_compared_chars` of the changed range."""
    annotations = []
    if before and after and before.endswith("\n") != after.endswith("\n"):
        change = "added" if after.endswith("\n") else "removed"
        annotations.append(f"[Newline {change} at end of file.]")
    skipped_line_count, before, after = _trim_common_ends(before, after)
    if max(len(before), len(after)) > max_compared_chars:
        before = _truncate_at_line_end(before, max_compared_chars)
        after = _truncate_at_line_end(after, max_compared_chars)
        annotations.append("[Diff truncated: the rest is too large to compare.]")
    return "\n".join(filter(None, [_format_hunks(before, after, skipped_line_count), *annotations]))


def format_file_header(name: str, remark: str = "") -> str:
    """Return the heading that precedes the hunks of the file `name` in a diff of several files."""
    return format_file_heading(FileHeading(escape_raw_bytes(name), remark))


def _truncate_at_line_end(text: str, max_chars: int) -> str:
    """Return the complete lines within `max_chars`, or the first `max_chars` characters if there are none."""
    prefix = text[:max_chars]
    return prefix.rpartition("\n")[0] or prefix


def _trim_common_ends(before: str, after: str) -> tuple[int, str, str]:
    """Return the number of leading lines removed, and both texts without most of their common prefix and suffix."""
    shorter_length = min(len(before), len(after))
    prefix_length = 0
    while prefix_length + _BLOCK_CHARS <= shorter_length:
        block = slice(prefix_length, prefix_length + _BLOCK_CHARS)
        if before[block] != after[block]:
            break
        prefix_length += _BLOCK_CHARS
    suffix_length = 0
    while prefix_length + suffix_length + _BLOCK_CHARS < shorter_length:
        block = slice(-suffix_length - _BLOCK_CHARS, -suffix_length or None)
        if before[block] != after[block]:
            break
        suffix_length += _BLOCK_CHARS
    # One common block stays at each end to supply the context lines.
    start = before.rfind("\n", 0, max(prefix_length - _BLOCK_CHARS, 0)) + 1
    suffix_length = max(suffix_length - _BLOCK_CHARS, 0)
    return (
        before.count("\n", 0, start),
        before[start : len(before) - suffix_length],
        after[start : len(after) - suffix_length],
    )


def _split_lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def _format_hunks(before: str, after: str, skipped_line_count: int) -> str:
    old_lines = _split_lines(before)
    new_lines = _split_lines(after)
    diff_lines = []
    for hunk in LineMatcher(old_lines, new_lines).get_grouped_opcodes(_CONTEXT_LINES):
        _, _, _, first_new_index, _ = hunk[0]
        diff_lines.append(f"@@ line {skipped_line_count + first_new_index + 1}")
        for tag, old_start, old_end, new_start, new_end in hunk:
            if tag == "equal":
                diff_lines += (f" {line}" for line in old_lines[old_start:old_end])
            else:
                diff_lines += (f"-{line}" for line in old_lines[old_start:old_end])
                diff_lines += (f"+{line}" for line in new_lines[new_start:new_end])
    return escape_raw_bytes("\n".join(line.removesuffix("\r") for line in diff_lines))
