"""Forwards questions to the editor: a choice becomes a permission request, and free text becomes a form."""

import asyncio
from typing import Any

from acp import RequestError, schema
from pydantic import ValidationError

from dsh_cli.acp.calls import ToolCallReporter, ToolCallState, add_subagent_prefix
from dsh_cli.acp.diffs import ToolCallContent, build_text_content, convert_diff_hunks
from dsh_cli.acp.outbox import SessionUpdateQueue, generate_id
from dsh_cli.api import Agent, Question
from dsh_cli.util.text import escape_control_chars, truncate_line

_FREE_TEXT_OPTION_ID = "words"
_SKIP_OPTION_ID = "skip"


class QuestionForwarder:
    """Asks the editor each Question of a session, and resolves the question with the response."""

    def __init__(self, update_queue: SessionUpdateQueue, call_reporter: ToolCallReporter) -> None:
        self._update_queue = update_queue
        self._call_reporter = call_reporter
        self._editor = update_queue.editor
        self._question_tasks: set[asyncio.Task[None]] = set()

    def forward_question(self, source: Agent, question: Question, call_state: ToolCallState | None) -> None:
        """Ask `question` in the background. `call_state` is the tool call that it concerns, if any."""
        task = asyncio.create_task(self._resolve_question(source, question, call_state))
        self._question_tasks.add(task)
        task.add_done_callback(self._question_tasks.discard)
        question.answer.add_done_callback(lambda _: task.cancel())

    async def _resolve_question(self, source: Agent, question: Question, call_state: ToolCallState | None) -> None:
        answer = None
        try:
            if question.draft:  # The user edits this text instead of selecting an option.
                answer = await self._request_text(question.text, question.draft)
            elif call_state:
                answer = await self._ask_about_call(call_state, question)
            else:
                answer = await self._ask_standalone_question(source, question)
        except (RequestError, ValidationError, ConnectionError) as error:
            self._update_queue.send_notice(
                f"The editor did not answer the request, so it was declined: {truncate_line(str(error), 200)}"
            )
        finally:
            if not question.answer.done():
                question.answer.set_result(answer)

    async def _ask_about_call(self, call_state: ToolCallState, question: Question) -> str | None:
        content = self._build_content(call_state.source_agent, question)
        answer = await self._request_choice(
            question, tool_call_id=call_state.id, title=call_state.title, kind=call_state.kind, content=content
        )
        # The editor shows the call as awaiting permission until it receives another update.
        if call_state.status == "in_progress":
            self._call_reporter.send_update(call_state)
        return answer

    async def _ask_standalone_question(self, source: Agent, question: Question) -> str | None:
        """Present `question` as a synthetic tool call, because ACP permission requests must refer to a call."""
        first_line = self._update_queue.sanitize_text(question.text).partition("\n")[0]
        title = add_subagent_prefix(source, truncate_line(first_line, 200))
        call_fields: dict[str, Any] = {"tool_call_id": generate_id(), "title": title, "kind": "other"}
        self._update_queue.send_update(schema.ToolCallStart(status="pending", **call_fields))
        answer = None
        try:
            content = self._build_content(source, question) if question.text != title else None
            answer = await self._request_choice(question, content=content, **call_fields)
        finally:
            summary = self._update_queue.sanitize_text(f"{question.text}\n→ {answer or 'No answer.'}")
            status: schema.ToolCallStatus = "completed" if answer else "failed"
            self._update_queue.send_update(
                schema.ToolCallProgress(status=status, content=[build_text_content(summary)], **call_fields)
            )
        return answer

    async def _request_choice(self, question: Question, **call_fields: Any) -> str | None:
        """Send a permission request. Return the selected option, the text that the user typed, or None."""
        labels_by_id = {str(index): label for index, label in enumerate(question.options)}
        options = self._build_options(question, labels_by_id)
        await self._update_queue.flush()
        response = await self._editor.client.request_permission(
            self._update_queue.session_id, schema.ToolCallUpdate(**call_fields), options
        )
        if not isinstance(response.outcome, schema.AllowedOutcome):
            return None
        if response.outcome.option_id != _FREE_TEXT_OPTION_ID:
            return labels_by_id.get(response.outcome.option_id)
        text = await self._request_text(question.comment)  # `comment` is the label of the free-text option.
        if text in question.options:
            return f"{text}."  # Typed text must differ from every option, so that it never counts as approval.
        return text

    async def _request_text(self, label: str, initial_text: str = "") -> str | None:
        """Show a form with one text field. Return its text, or None if it is declined, blank or unsupported."""
        update_queue = self._update_queue
        if not self._editor.supports_forms:
            update_queue.send_notice(
                "This editor does not support text forms. Decline the request, then describe the changes in a message."
            )
            return None
        label = update_queue.sanitize_text(label)
        field = schema.ElicitationStringPropertySchema(title=label, default=update_queue.sanitize_text(initial_text))
        form = schema.ElicitationSchema(type="object", properties={"text": field}, required=["text"])
        mode = schema.ElicitationFormSessionMode(session_id=update_queue.session_id, requested_schema=form)
        await update_queue.flush()
        response = await self._editor.client.create_elicitation(label, mode)
        if not isinstance(response, schema.AcceptElicitationResponse) or not response.content:
            return None
        return str(response.content.get("text", "")).strip() or None

    def _build_options(self, question: Question, labels_by_id: dict[str, str]) -> list[schema.PermissionOption]:
        options = [
            self._build_option(option_id, label, _get_option_kind(question, label))
            for option_id, label in labels_by_id.items()
        ]
        if all(option.kind != "reject_once" for option in options):
            options.append(self._build_option(_SKIP_OPTION_ID, "Skip", "reject_once"))
        if question.comment and self._editor.supports_forms:
            options.append(self._build_option(_FREE_TEXT_OPTION_ID, question.comment, "reject_once"))
        return options

    def _build_option(self, option_id: str, label: str, kind: schema.PermissionOptionKind) -> schema.PermissionOption:
        name = escape_control_chars(self._update_queue.sanitize_text(label))
        return schema.PermissionOption(option_id=option_id, name=name, kind=kind)

    def _build_content(self, source: Agent, question: Question) -> list[ToolCallContent]:
        """Convert the question's text to content blocks. It is never truncated, because the user approves it."""
        text = self._update_queue.sanitize_text(question.text)
        if question.syntax == "text":
            return [build_text_content(text)]
        code, _, question_line = text.rpartition("\n")
        if question.syntax == "diff":
            return [*convert_diff_hunks(code, source.cwd), build_text_content(question_line)]
        return [build_text_content(code, "bash"), build_text_content(question_line)]


def _get_option_kind(question: Question, label: str) -> schema.PermissionOptionKind:
    if label == question.reject_option:
        return "reject_once"
    if label == question.always_option:
        return "allow_always"
    return "allow_once"
