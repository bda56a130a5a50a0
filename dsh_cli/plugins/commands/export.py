"""Adds /export, which saves the whole conversation as a Markdown file."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from dsh_cli.core.agent import Agent
from dsh_cli.core.errors import UsageError
from dsh_cli.core.masking import SecretMask
from dsh_cli.core.records import (
    Call,
    Compaction,
    Delivery,
    Header,
    Note,
    Outcome,
    Record,
    Reply,
    Rewind,
    Setup,
    ToolResult,
    UserMessage,
)
from dsh_cli.core.session import merge_pending_note
from dsh_cli.host.context import Context
from dsh_cli.util.paths import resolve_user_path
from dsh_cli.util.text import escape_control_chars, format_code_block, format_count
from dsh_cli.util.threads import run_in_thread


async def handle_export_command(agent: Agent, destination: str) -> str:
    """Save the conversation as Markdown."""
    if not agent.session.is_saved:
        return "There is nothing to export yet."
    path = resolve_user_path(destination.strip() or ".", agent.cwd)
    log_entries = agent.session.read_records()
    mask = agent.registry.mask_secrets

    def write_file() -> None:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
            file.writelines(format_records_as_markdown((record for _, record in log_entries), mask))

    try:
        if path.is_dir() or destination.endswith("/"):
            path = _find_unused_path(path, agent.id)
        await run_in_thread(write_file)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Specify another path.") from None
    return f"Saved to {path}"


def format_records_as_markdown(records: Iterable[Record], mask: SecretMask) -> Iterator[str]:
    """Yield the Markdown blocks for `records`, with secrets masked and control characters escaped."""
    return (f"{escape_control_chars(mask(block))}\n\n" for block in _iter_markdown_blocks(records))


def _find_unused_path(directory: Path, session_id: str) -> Path:
    path = directory / f"dsh-{session_id}.md"
    copy_number = 1
    while os.path.lexists(path):
        copy_number += 1
        path = directory / f"dsh-{session_id}-{copy_number}.md"
    return path


def _iter_markdown_blocks(records: Iterable[Record]) -> Iterator[str]:
    calls_by_id: dict[str, Call] = {}
    pending_notes: list[Note] = []
    for record in records:
        match record:
            case Header():
                yield f"# {record.title or record.id}"
            case Setup():
                yield f"*Model {record.model}, persona {record.persona.name}.*"
            case UserMessage():
                yield f"## User\n\n{record.text}"
            case Note():
                pending_notes = merge_pending_note(pending_notes, record)
            case Delivery():  # The pending notes entered the history at this point.
                yield from map(_format_note, pending_notes)
                pending_notes = []
            case Reply():
                calls_by_id = {call.id: call for call in record.calls}
                yield from _format_reply(record)
            case ToolResult():
                yield from _format_tool_result(calls_by_id[record.call_id], record)
            case Compaction() if record.dropped:
                yield f"*Compaction summarized {format_count(record.dropped, 'message')} here.*"
            case Rewind():
                pending_notes = []
                yield f"*Rewound to before turn {record.turn}.*"
            case Outcome() if record.status != "done":
                yield f"*{record.text}*"


def _format_note(note: Note) -> str:
    if note.from_user:
        return f"## User\n\n{note.text}"
    return format_code_block(note.text)


def _format_reply(reply: Reply) -> Iterator[str]:
    yield "## dsh"
    if reply.reasoning.strip():
        yield f"<details><summary>Reasoning</summary>\n\n{format_code_block(reply.reasoning)}\n\n</details>"
    if reply.text.strip():
        yield reply.text


def _format_tool_result(call: Call, result: ToolResult) -> Iterator[str]:
    yield f"### {call.name}\n\n{format_code_block(_format_arguments(call))}\n\n{format_code_block(result.text)}"
    if result.file_change and result.display:
        yield format_code_block(result.display, "diff")


def _format_arguments(call: Call) -> str:
    lines = []
    for name, value in call.parsed.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        lines.append(f"{name}: {text}")
    return "\n".join(lines)


def apply(ctx: Context) -> None:
    """Plugin entry point: register /export."""
    ctx.add_command("export", handle_export_command, usage="[file]", anytime=True)
