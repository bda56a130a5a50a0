"""Formats each event that the user should see as one line of plain text, with control characters escaped."""

from typing import Literal, NamedTuple

from dsh_cli.api import Call, Notice, Retrying, ToolResult
from dsh_cli.api.internal import CallStarted, Compaction, Event
from dsh_cli.util.text import escape_control_chars, format_count, truncate_line
lazy from dsh_cli.api import Agent

_MAX_LINE_CHARS = 200
# The tool parameters that best identify a call, in order of preference.
_SUBJECT_PARAMETERS = ("command", "file_path", "description", "prompt", "job_id", "question")


class ActivityLine(NamedTuple):
    """One line of progress output. Front ends use `kind` to choose its style."""

    kind: Literal["call", "failure", "notice"]
    text: str


def describe_event(source: Agent, event: Event) -> ActivityLine | None:
    """Return the progress line for an `event` that `source` emitted, or None if the event is not shown."""
    match event:
        case CallStarted():
            line = ActivityLine("call", f"● {format_call_title(source.session.step_calls[event.call_id])}")
        case ToolResult(failed=True):
            line = ActivityLine("failure", f"  {truncate_line(event.text, _MAX_LINE_CHARS)}")
        case Retrying():
            line = ActivityLine("notice", f"{event.reason} Retry {event.attempt} in {event.seconds:.1f} s.")
        case Notice():
            line = ActivityLine("notice", event.text)
        case Compaction(reason="threshold" | "overflow"):  # The other kinds are reported where they are triggered.
            counts = f"{format_count(event.dropped, 'message')} summarized, {len(event.replaced):,} shortened"
            line = ActivityLine("notice", f"Compacted: {counts}. The session log keeps the originals.")
        case _:
            return None
    subagent_prefix = f"{'  ' * source.subagent_depth}[{source.id[:6]}] " if source.parent else ""
    return ActivityLine(line.kind, escape_control_chars(subagent_prefix + line.text))


def format_call_title(call: Call) -> str:
    """Return the tool name followed by the call's subject, on one line."""
    return f"{call.name} {truncate_line(get_call_subject(call), _MAX_LINE_CHARS)}".rstrip()


def get_call_subject(call: Call) -> str:
    """Return the string argument that best identifies `call`, such as its command or path, or "" if it has none."""
    arguments = call.parsed
    for value in (*map(arguments.get, _SUBJECT_PARAMETERS), *arguments.values()):
        if value and isinstance(value, str):
            return value
    return ""
