"""Reports each tool call to the editor, from the model's request to the result."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acp import schema

from dsh_cli.acp.diffs import (
    ToolCallContent,
    build_text_content,
    convert_diff_hunks,
    find_first_changed_line,
    read_small_text_file,
)
from dsh_cli.acp.outbox import SessionUpdateQueue, generate_id
from dsh_cli.acp.prompts import build_image_block
from dsh_cli.api import Agent, Call, ToolResult
from dsh_cli.api.internal import PLUGIN_EXCEPTIONS, CallInfo, ToolKind
from dsh_cli.frontend.activity import format_call_title
from dsh_cli.util.text import escape_control_chars, replace_lone_surrogates, truncate_line, truncate_middle

_ACP_TOOL_KINDS: dict[ToolKind, schema.ToolKind] = {
    "read": "read",
    "edit": "edit",
    "shell": "execute",
    "search": "search",
    "fetch": "fetch",
    "checklist": "think",
    "subagent": "think",
    "workflow": "think",
}
_MAX_RESULT_CHARS = 16_000
_MAX_LINE_NUMBER = 2**32 - 1
_OUTPUT_POLL_INTERVAL_SECONDS = 0.5


@dataclass(eq=False)
class ToolCallState:
    """The state of one tool call, as reported to the editor."""

    source_agent: Agent
    call: Call
    file_path: Path | None
    id: str = field(default_factory=generate_id)  # `call.id` is not unique: some servers reuse it in later replies.
    status: schema.ToolCallStatus = "pending"
    old_text: str | None = None  # The text of `file_path` before an edit.
    command_diff: str = ""  # The diff of the files that a shell command changed.
    output_poll_task: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        return self.status in ("pending", "in_progress")

    @property
    def kind(self) -> schema.ToolKind:
        return _ACP_TOOL_KINDS.get(CallInfo(self.source_agent, self.call).kind, "other")

    @property
    def title(self) -> str:
        title = format_call_title(self.call)
        if self.kind == "execute":
            title = title.removeprefix(f"{self.call.name} ")
        return add_subagent_prefix(self.source_agent, title)


def add_subagent_prefix(source: Agent, title: str) -> str:
    """Return `title` with control characters escaped, prefixed with the session title if `source` is a subagent."""
    if source.parent:
        title = f"[{truncate_line(source.session.header.title, 40)}] {title}"
    return escape_control_chars(title)


class ToolCallReporter:
    """Sends the updates for a session's tool calls. `is_live` is False for calls that are replayed from the log."""

    def __init__(self, update_queue: SessionUpdateQueue) -> None:
        self._update_queue = update_queue
        self.open_calls: dict[tuple[Agent, str], ToolCallState] = {}  # The key is the agent and `call.id`.

    def announce_call(self, source: Agent, call: Call) -> None:
        """Report a call that the model has requested and that has not started yet."""
        arguments = call.parsed
        call_state = ToolCallState(source, call, _find_target_file(CallInfo(source, call)))
        self.open_calls[source, call.id] = call_state
        offset = arguments.get("offset")
        line_number = offset if isinstance(offset, int) and 1 <= offset <= _MAX_LINE_NUMBER else None
        self._update_queue.send_update(
            schema.ToolCallStart(
                tool_call_id=call_state.id,
                title=call_state.title,
                name=call.name,
                kind=call_state.kind,
                status=call_state.status,
                locations=_build_locations(call_state, line_number),
                raw_input=arguments,
            )
        )

    def start_call(self, call_state: ToolCallState) -> None:
        call_state.status = "in_progress"
        if call_state.file_path and call_state.kind == "edit":
            call_state.old_text = read_small_text_file(call_state.file_path)
        self.send_update(call_state, content=[])

    def poll_output(self, call_state: ToolCallState, get_output_tail: Callable[[], str]) -> None:
        """Start sending the call's latest output periodically, unless polling has already started."""
        if not call_state.output_poll_task:
            call_state.output_poll_task = asyncio.create_task(self._send_output_updates(call_state, get_output_tail))

    def finish_call(self, call_state: ToolCallState, result: ToolResult, is_live: bool = True) -> None:
        del self.open_calls[call_state.source_agent, call_state.call.id]
        if call_state.output_poll_task:
            call_state.output_poll_task.cancel()
        call_state.status = "failed" if result.is_unsuccessful else "completed"
        if call_state.file_path and result.file_change and result.display:
            content = self._build_edit_content(call_state, call_state.file_path, result, is_live)
            locations = _build_locations(call_state, find_first_changed_line(result.display))
            self.send_update(call_state, content=content, locations=locations)
            return
        content = [build_text_content(truncate_middle(result.display or result.text, _MAX_RESULT_CHARS))]
        content += [schema.ContentToolCallContent(content=build_image_block(data_url)) for data_url in result.images]
        content += convert_diff_hunks(call_state.command_diff, call_state.source_agent.workspace.root)
        self.send_update(call_state, content=content)

    def fail_open_calls(self, source: Agent, is_live: bool = True) -> None:
        """Report as failed the calls of `source` that a crash or a session log error left without a result."""
        for call_state in list(self.open_calls.values()):
            if call_state.source_agent is source:
                self.finish_call(call_state, ToolResult(call_state.call.id, "Interrupted.", failed=True), is_live)

    def send_update(self, call_state: ToolCallState, **fields: Any) -> None:
        """Send the call's current status, together with any other `fields` of ToolCallProgress."""
        update = schema.ToolCallProgress(tool_call_id=call_state.id, status=call_state.status, **fields)
        self._update_queue.send_update(update)

    async def _send_output_updates(self, call_state: ToolCallState, get_output_tail: Callable[[], str]) -> None:
        last_output = ""
        while True:
            await asyncio.sleep(_OUTPUT_POLL_INTERVAL_SECONDS)
            if self._update_queue.is_sending:
                continue
            output = get_output_tail()
            if output != last_output:
                last_output = output
                self.send_update(call_state, content=[build_text_content(self._update_queue.sanitize_text(output))])

    def _build_edit_content(
        self, call_state: ToolCallState, path: Path, result: ToolResult, is_live: bool
    ) -> list[ToolCallContent]:
        """Return the file's complete old and new text if both are available, and otherwise the logged hunks."""
        is_new_file = result.file_change == "created"
        old_text = call_state.old_text
        new_text = None
        if is_live and (is_new_file or old_text is not None):
            new_text = read_small_text_file(path)
        if new_text is None:
            return list(convert_diff_hunks(result.display, path, is_new_file))
        if old_text:
            old_text = self._update_queue.sanitize_text(old_text)
        new_text = self._update_queue.sanitize_text(new_text)
        path_text = replace_lone_surrogates(str(path))
        return [schema.FileEditToolCallContent(path=path_text, old_text=old_text, new_text=new_text)]


def _find_target_file(call_info: CallInfo) -> Path | None:
    """Return the file that the call writes or reads, or None if it cannot be determined."""
    with contextlib.suppress(*PLUGIN_EXCEPTIONS):  # The arguments have not been validated yet.
        if call_info.tool and call_info.tool.writes:
            return Path(call_info.tool.writes(call_info.agent, call_info.arguments))
        return call_info.file_path
    return None


def _build_locations(call_state: ToolCallState, line_number: int | None) -> list[schema.ToolCallLocation]:
    if not call_state.file_path:
        return []
    return [schema.ToolCallLocation(path=replace_lone_surrogates(str(call_state.file_path)), line=line_number)]
