"""Rendering of the model's todo list."""

from rich.text import Text

from dsh_cli.api.internal import Session
from dsh_cli.repl.view.printer import ACCENT_COLOR, ScrollbackPrinter
from dsh_cli.util.text import truncate_line

# Each value is the marker, the marker's color and the style of the todo's text.
_STYLES_BY_STATUS = {
    "completed": ("☑", "green", "dim"),
    "in_progress": ("▶", ACCENT_COLOR, "bold"),
    "pending": ("☐", "", ""),
}


def render_todos(printer: ScrollbackPrinter, session: Session, max_rows: int = 1_000) -> list[Text]:
    """Render the session's todos. If they exceed `max_rows`, render those around the first incomplete one."""
    todos = session.facts.get("todos", [])
    if len(todos) <= max_rows:
        return [_render_todo(printer, todo) for todo in todos]
    visible_count = max(max_rows - 1, 1)
    start = next((index for index, todo in enumerate(todos) if todo["status"] != "completed"), len(todos))
    if visible_count > 1:
        start -= 1  # Include the preceding todo for context.
    start = max(min(start, len(todos) - visible_count), 0)
    rows = [_render_todo(printer, todo) for todo in todos[start : start + visible_count]]
    completed_count = sum(todo["status"] == "completed" for todo in todos)
    return [*rows, Text(f"    {completed_count} of {len(todos)} completed", "dim")]


def _render_todo(printer: ScrollbackPrinter, todo: dict[str, str]) -> Text:
    marker, marker_color, text_style = _STYLES_BY_STATUS[todo["status"]]
    content = truncate_line(printer.sanitize_text(todo["content"]), 300)
    return Text.assemble("  ", (marker, marker_color), " ", (content, text_style))
