"""Colored rendering of the diff format that the file tools produce."""

from collections.abc import Iterator

from rich.text import Text

from dsh_cli.repl.view.printer import wrap_text
from dsh_cli.util.diff_format import parse_file_heading

_STYLES_BY_SIGN = {"+": "green", "-": "red", " ": "dim"}


def format_diff_stats(diff: str) -> str:
    """Return the counts of added and removed lines, such as "+3 -1". A count of zero is omitted."""
    counts_by_sign = {sign: f"\n{diff}".count(f"\n{sign}") for sign in "+-"}
    return " ".join(f"{sign}{count:,}" for sign, count in counts_by_sign.items() if count)


def render_diff(diff: str, width: int) -> Iterator[Text]:
    """Yield the rows of `diff`, with line numbers on added and unchanged lines."""
    lines = diff.split("\n")
    line_number: int | None = None
    has_previous_hunk = False
    for index, line in enumerate(lines):
        if heading := parse_file_heading(line):
            yield Text(f"  {heading.label}", "bold")
            has_previous_hunk = False
        elif line.startswith("@@"):
            if has_previous_hunk:
                yield Text("      ⋮", "dim")
            hunk_start = line.rpartition(" ")[2]
            line_number = int(hunk_start) if hunk_start.isdecimal() else None
            has_previous_hunk = True
        elif line.startswith("-"):
            yield from _render_hunk_line(lines, index, None, width)
        elif line.startswith(("+", " ")):
            yield from _render_hunk_line(lines, index, line_number, width)
            if line_number:
                line_number += 1
        elif line:
            yield from wrap_text(Text.assemble((line, "dim")), width, Text("  "), Text("  "))
            line_number = None  # Lines may have been omitted here.


def _render_hunk_line(lines: list[str], index: int, line_number: int | None, width: int) -> list[Text]:
    """Render `lines[index]`. A long line is wrapped instead of truncated, since the change may be at its end."""
    sign = lines[index][0]
    content = lines[index][1:]
    style = _STYLES_BY_SIGN[sign]
    label = "" if line_number is None else str(line_number)
    gutter = Text.assemble((f"{label:>5} ", "dim"), (f"{sign} ", style))
    text = Text.assemble((content, style))
    if paired_line := _find_paired_line(lines, index):
        text.stylize("bold", *_find_changed_range(content, paired_line[1:]))
    text.expand_tabs(4)
    return wrap_text(text, width, gutter, Text(" " * 8), break_long_words=True)


def _find_paired_line(lines: list[str], index: int) -> str | None:
    """If `lines[index]` is part of a change that replaces exactly one line with one line, return the other line."""
    for removed_index, paired_index in ((index, index + 1), (index - 1, index - 1)):
        surrounding_lines = lines[max(removed_index - 1, 0) : removed_index + 3]
        signs = "".join(line[:1] or " " for line in surrounding_lines).ljust(4)
        if signs[1:3] == "-+" and signs[0] != "-" and signs[3] != "+":
            return lines[paired_index]
    return None


def _find_changed_range(line: str, other_line: str) -> tuple[int, int]:
    """Return the start and end of `line` without the prefix and suffix that it shares with `other_line`."""
    start = measure_common_prefix(line, other_line)
    suffix_length = measure_common_prefix(line[start:][::-1], other_line[start:][::-1])
    return start, len(line) - suffix_length


def measure_common_prefix(first: str, second: str) -> int:
    """Return the length of the longest common prefix of `first` and `second`."""
    for index, (first_char, second_char) in enumerate(zip(first, second, strict=False)):
        if first_char != second_char:
            return index
    return min(len(first), len(second))
