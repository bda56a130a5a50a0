"""An open ACP session, which connects one agent to the editor."""

import asyncio
import contextlib
import os
import re
from contextvars import ContextVar
from typing import Any

from acp import schema

from dsh_cli.acp.calls import ToolCallState
from dsh_cli.acp.controls import SessionControls
from dsh_cli.acp.errors import build_request_error
from dsh_cli.acp.event_translator import EventTranslator
from dsh_cli.acp.outbox import EditorConnection, SessionUpdateQueue, format_plain_block
from dsh_cli.acp.prompts import EditorPrompt, PromptBlock
from dsh_cli.acp.questions import QuestionForwarder
from dsh_cli.acp.startup import format_trust_advice
from dsh_cli.api import Agent, Call, Context, Dsh, DshError, Hooks, Outcome, Question, UsageError
from dsh_cli.api.internal import BusyError, Event, Fact, StorageError
from dsh_cli.frontend.listing import get_launch_notices, get_recovery_notices

_SLASH_COMMAND_PATTERN = re.compile(r"\s*/([\w-]+)(?:\s+|\Z)")
# An editor discards the updates that arrive before the response that opens their session.
_INITIAL_UPDATE_DELAY_SECONDS = 0.05
# The tool call that the current asyncio task started last. A question from that task concerns this call.
_current_call_state: ContextVar[ToolCallState | None] = ContextVar("current_call_state", default=None)


class AcpSession(Hooks):
    """Runs the editor's prompts on `agent`, one at a time, and sends the agent's events to the editor."""

    def __init__(self, dsh: Dsh, agent: Agent, editor: EditorConnection) -> None:
        self._dsh = dsh
        self.agent = agent
        self._update_queue = SessionUpdateQueue(editor, agent.id, agent.registry.mask_secrets)
        self._event_translator = EventTranslator(agent, self._update_queue)
        self._call_reporter = self._event_translator.call_reporter
        self._question_forwarder = QuestionForwarder(self._update_queue, self._call_reporter)
        self.controls = SessionControls(dsh, agent, self._update_queue)
        self._pending_notices = [*get_launch_notices(dsh, format_trust_advice(dsh.cwd)), *get_recovery_notices(agent)]
        self._prompt_task: asyncio.Task[Outcome] | None = None
        self._cancel_count = 0
        self.close_task: asyncio.Task[None] | None = None

    def apply(self, context: Context) -> None:
        """Plugin entry point: register the session's hooks and event listener."""
        context.add_hooks(self, first=True)
        self.agent.listen(self._handle_event)

    async def before_request(self, agent: Agent) -> None:
        """Apply backpressure: the agent waits while the editor is not reading, which bounds the update queue."""
        if agent is self.agent:
            self.controls.send_updates()
        await self._update_queue.flush()

    async def before_call(self, agent: Agent, call: Call) -> None:
        """Record `call` as the current one, so that an approval request is shown on it in the editor."""
        _current_call_state.set(self._call_reporter.open_calls.get((agent, call.id)))

    def build_initial_state(self) -> dict[str, Any]:
        """Return the fields of the response that opens the session, and schedule the updates that follow it."""
        asyncio.get_running_loop().call_later(_INITIAL_UPDATE_DELAY_SECONDS, self._refresh_controls)
        return self.controls.build_initial_state()

    async def replay_history(self) -> None:
        await self._wait_until_idle()
        await self._event_translator.replay_history()

    async def set_option(self, option_id: str, value: str) -> None:
        await self.controls.set_option(option_id, value)
        await self._update_queue.flush()

    async def run_prompt(self, blocks: list[PromptBlock]) -> schema.StopReason:
        """Run a prompt and return its stop reason. Raise RequestError if the turn fails."""
        initial_cancel_count = self._cancel_count
        await self._wait_until_idle()
        if self._cancel_count > initial_cancel_count:
            return "cancelled"
        self._prompt_task = prompt_task = asyncio.create_task(self._execute_prompt(EditorPrompt(self.agent, blocks)))
        try:
            await asyncio.wait([prompt_task])
        except asyncio.CancelledError:  # The editor cancelled the request, or the connection has closed.
            self.cancel_prompt()
            raise
        outcome = Outcome("interrupted") if prompt_task.cancelled() else prompt_task.result()
        if outcome.status == "limit":
            self._update_queue.send_message(format_plain_block(outcome.text))
        self._refresh_controls()
        await self._update_queue.flush()
        match outcome.status:
            case "done":
                return "end_turn"
            case "interrupted":
                return "cancelled"
            case "limit":
                return "max_tokens" if outcome.is_token_limit else "max_turn_requests"
        raise build_request_error(outcome.status, self._update_queue.sanitize_text(outcome.text))

    def cancel_prompt(self) -> None:
        """Cancel the running prompt, and any prompt that is waiting to start."""
        self._cancel_count += 1
        if self._prompt_task and not self._prompt_task.cancelling():
            self._prompt_task.cancel()

    async def close(self) -> None:
        """Close the session. Repeated calls wait for the same shutdown, which a cancelled caller does not abort."""
        if not self.close_task:
            self.close_task = asyncio.create_task(self._release_resources())
        await asyncio.shield(self.close_task)

    async def _release_resources(self) -> None:
        self.cancel_prompt()
        if self._prompt_task:
            await asyncio.wait([self._prompt_task])
        await self._dsh.__aexit__(None)

    async def _wait_until_idle(self) -> None:
        """Wait for a cancelled prompt to end, because an editor may send the next one immediately after cancelling.

        Raise BusyError if a prompt is running and has not been cancelled.
        """
        while self._prompt_task and not self._prompt_task.done():
            if not self._prompt_task.cancelling():
                raise BusyError("This session is already running a prompt. Wait for it to finish, or cancel it.")
            await asyncio.wait([self._prompt_task])
        if self.close_task:
            raise UsageError("This session is closing. Load it again.")

    async def _execute_prompt(self, prompt: EditorPrompt) -> Outcome:
        while self._pending_notices:
            self._update_queue.send_notice(self._pending_notices.pop(0))
        try:
            if not prompt.text.strip():
                raise UsageError("The prompt is empty. Enter a task or a question.")
            await prompt.add_attachments(self._update_queue)
            model_prompt = await self._run_slash_command(prompt.text)
            if not model_prompt:
                return Outcome("done")
            return await self.agent.run(model_prompt)
        except DshError as error:
            return Outcome(error.status, str(error))
        finally:
            self._event_translator.end_reply()
            self._call_reporter.fail_open_calls(self.agent)
            with contextlib.suppress(StorageError):
                prompt.withdraw_attachments()

    async def _run_slash_command(self, text: str) -> str:
        """Run the slash command in `text`, if there is one. Return the prompt for the model, or "" if there is none."""
        match = _SLASH_COMMAND_PATTERN.match(text)
        if not match:
            return text
        command_name = match[1]
        if command_name not in self.agent.registry.commands and os.path.isdir(f"/{command_name}"):  # noqa: PTH112
            return text  # The text starts with a path, as in "/tmp is full".
        output_kind = self.agent.registry.get_command(command_name).gives
        output = await self.agent.command(command_name, text[match.end() :].strip())
        if output_kind == "prompt":
            return output
        if output:
            self._update_queue.send_message(format_plain_block(output, output_kind))
        return ""

    def _handle_event(self, source: Agent, event: Event) -> None:
        if isinstance(event, Question):
            self._question_forwarder.forward_question(source, event, _get_current_call_state(source))
            return
        self._event_translator.handle_event(source, event)
        if source is self.agent and isinstance(event, Fact) and event.key == "todos":
            self._refresh_controls()

    def _refresh_controls(self) -> None:
        if not self.close_task:
            self.controls.send_updates()


def _get_current_call_state(agent: Agent) -> ToolCallState | None:
    """Return the unfinished tool call of `agent` that the current asyncio task is running, if any."""
    call_state = _current_call_state.get()
    if call_state and call_state.is_open and call_state.source_agent is agent:
        return call_state
    return None
