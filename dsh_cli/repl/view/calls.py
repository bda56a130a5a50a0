"""Rendering of tool calls: live rows with the output tail while a call runs, and scrollback rows for its result."""

import functools
import itertools
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from rich.text import Text

from dsh_cli.api import ToolResult
from dsh_cli.api.internal import ERROR_PREFIX, NO_OUTPUT, CallInfo, format_exit_status
from dsh_cli.frontend.activity import get_call_subject
from dsh_cli.repl.view.collapsed import EXPAND_KEY, CollapsedBlocks
from dsh_cli.repl.view.diffs import format_diff_stats, render_diff
from dsh_cli.repl.view.printer import ACCENT_COLOR, ScrollbackPrinter, truncate_row
from dsh_cli.util.text import format_count, format_duration, truncate_line

_MAX_OUTPUT_ROWS = 4
_MAX_DIFF_ROWS = 40
_MAX_ERROR_ROWS = 3
_NUMBERED_LINE_PATTERN = re.compile(r"(?m)^\d+: ")


@dataclass
class RunningCall:
    """The display state of a tool call that has started and has no result yet."""

    tool_name: str
    subject: str  # The argument that identifies the call, such as its shell command or path.
    get_output_tail: Callable[[], str] = str
    started_at: float = field(default_factory=time.monotonic)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.started_at


class ToolCallView:
    """Renders running and finished tool calls, and stores output that it truncates in `collapsed_blocks`."""

    def __init__(self, printer: ScrollbackPrinter, collapsed_blocks: CollapsedBlocks) -> None:
        self._printer = printer
        self._collapsed_blocks = collapsed_blocks

    def render_running_calls(self, calls: list[RunningCall], spinner: str, max_rows: int) -> list[Text]:
        """Render a heading for each call that fits in `max_rows`, and divide the other rows among their output."""
        visible_calls = calls[: max(max_rows, 1)]
        output_rows_per_call = min((max_rows - len(visible_calls)) // max(len(visible_calls), 1), _MAX_OUTPUT_ROWS)
        rows = []
        for call in visible_calls:
            marker = Text(f"{spinner} ", ACCENT_COLOR)
            duration = format_duration(call.elapsed_seconds)
            rows.append(self._render_heading(marker, call.tool_name, call.subject, [duration]))
            if output_rows_per_call > 0 and (tail := self._printer.sanitize_text(call.get_output_tail()).rstrip()):
                rows += map(_render_output_line, tail.split("\n")[-output_rows_per_call:])
        if hidden_count := len(calls) - len(visible_calls):
            rows.append(Text(f"  and {hidden_count} more", "dim"))
        return rows

    def print_result(
        self, call_info: CallInfo, result: ToolResult, elapsed_seconds: float = 0, subagent_title: str = ""
    ) -> None:
        """Print the heading of a finished call, followed by an excerpt of its output and its diff."""
        printer = self._printer
        call = call_info.call
        subject = get_call_subject(call)
        title = f"{call.name} {subject}"
        diff = printer.sanitize_text(result.display) if result.file_change else ""
        details, body_rows = self._summarize_result(call_info, result, title, bool(diff), bool(subagent_title))
        if subagent_title:
            details.insert(0, f"by {truncate_line(subagent_title, 24)}")
        if failure := _describe_command_failure(result):
            details.append(failure)
        if diff_stats := format_diff_stats(diff):
            details.append(diff_stats)
        if elapsed_seconds >= 1:
            details.append(format_duration(elapsed_seconds))
        if diff:
            body_rows += self._render_diff_excerpt(title, diff)
        marker = Text("✗ ", "red") if result.failed or failure else Text("● ", "green")
        printer.print_rows([self._render_heading(marker, call.name, subject, details), *body_rows])
        if body_rows:
            printer.request_blank_line()

    def _summarize_result(
        self, call_info: CallInfo, result: ToolResult, title: str, has_diff: bool, is_subagent: bool
    ) -> tuple[list[str], list[Text]]:
        """Return the details for the heading of `result`, and the rows that show its output."""
        printer = self._printer
        if result.error_kind in ("interrupted", "declined"):  # The text of such a result is advice for the model.
            return [result.error_kind], self._render_output_tail(title, printer.sanitize_text(result.partial_output))
        text = printer.sanitize_text(result.text)
        if result.failed:
            rows = printer.render_paragraphs(text.removeprefix(ERROR_PREFIX)[:1_000], "red", "  ")
            error_rows = rows[:_MAX_ERROR_ROWS]
            return [], error_rows + self._collapse_overflow(title, text, error_rows, len(rows) - _MAX_ERROR_ROWS)
        if call_info.kind == "read":
            self._collapsed_blocks.add_text_block(title, text)
            if result.images:
                return ["image"], []
            return [format_count(len(_NUMBERED_LINE_PATTERN.findall(text)), "line")], []
        if call_info.kind == "checklist":
            return [result.summary or text.rstrip(".")], []
        if call_info.kind == "shell" and not is_subagent:
            return [], self._render_output_tail(title, _strip_exit_status(text, result.exit_code))
        if has_diff:
            return [], []
        if result.display:
            text = printer.sanitize_text(result.display)
        return [], self._render_output_head(title, text)

    def _render_heading(self, marker: Text, tool_name: str, subject: str, details: list[str]) -> Text:
        """Render a call's heading. If it is too wide, `subject` is truncated so that `details` stay visible."""
        sanitize_text = self._printer.sanitize_text
        suffix = Text.assemble((sanitize_text("".join(f" · {detail}" for detail in details)), "dim"))
        subject = truncate_line(sanitize_text(subject[:3_000]).strip().replace("\n", " ↵ "), 300)
        heading = Text.assemble(marker, (tool_name, "bold"), f" {subject}".rstrip())
        return truncate_row(heading, max(self._printer.width - suffix.cell_len, 16)) + suffix

    def _render_output_head(self, title: str, text: str) -> list[Text]:
        lines = text.split("\n")
        rows = [truncate_row(_render_output_line(line), self._printer.width) for line in lines[:_MAX_OUTPUT_ROWS]]
        return rows + self._collapse_overflow(title, text, rows, len(lines) - _MAX_OUTPUT_ROWS)

    def _render_output_tail(self, title: str, text: str) -> list[Text]:
        lines = [] if text.strip() in ("", NO_OUTPUT) else text.strip("\n").split("\n")
        rows = [truncate_row(_render_output_line(line), self._printer.width) for line in lines[-_MAX_OUTPUT_ROWS:]]
        return self._collapse_overflow(title, text, rows, len(lines) - _MAX_OUTPUT_ROWS) + rows

    def _collapse_overflow(self, title: str, text: str, visible_rows: list[Text], hidden_count: int) -> list[Text]:
        """Store `text` as a collapsed block unless it and `title` are fully visible.

        Return a row that reports `hidden_count`, or no rows if no line is hidden.
        """
        is_row_truncated = any(row.plain.endswith("…") for row in visible_rows)
        is_title_truncated = "\n" in title or len(title) > self._printer.width - 20
        if hidden_count > 0 or is_row_truncated or is_title_truncated:
            self._collapsed_blocks.add_text_block(title, text)
        if hidden_count > 0:
            return [Text(f"  … {format_count(hidden_count, 'more line')} ({EXPAND_KEY})", "dim")]
        return []

    def _render_diff_excerpt(self, title: str, diff: str) -> list[Text]:
        render_full_diff = functools.partial(render_diff, diff, self._printer.width)
        rows = list(itertools.islice(render_full_diff(), _MAX_DIFF_ROWS + 1))
        if len(rows) <= _MAX_DIFF_ROWS:
            return rows
        self._collapsed_blocks.add_block(title, render_full_diff)
        return [*rows[:_MAX_DIFF_ROWS], Text(f"  … diff truncated ({EXPAND_KEY})", "dim")]


def _describe_command_failure(result: ToolResult) -> str:
    if result.error_kind == "timeout":
        return "timed out"
    if result.exit_code:
        return f"exit code {result.exit_code}"
    return ""


def _strip_exit_status(text: str, exit_code: int | None) -> str:
    """Remove the exit status from a command's output, since the heading shows it."""
    if not exit_code:
        return text
    before, _, after = text.rpartition(f"[{format_exit_status(exit_code)}]")
    return before + after


def _render_output_line(line: str) -> Text:
    return Text(f"  │ {line}", "dim")
