"""Runs one turn: requests a reply, runs its tool calls, and repeats until the model answers."""

import asyncio
from typing import TYPE_CHECKING, cast, get_args

from dsh_cli.core.calls import fail_unanswered_calls, run_calls
from dsh_cli.core.errors import PLUGIN_EXCEPTIONS, DshError, TokenLimitError, TurnStatus, format_exception
from dsh_cli.core.events import Event, Notice, ReasoningDelta, Retrying, TextDelta
from dsh_cli.core.model import ModelError, Request
from dsh_cli.core.records import Call, Delivery, Outcome, Reply, ToolResult, UserMessage

if TYPE_CHECKING:
    from dsh_cli.core.agent import Agent

MAX_RECOVERIES = 4  # The number of times that `recover` hooks can have one model request resent.
MAX_CONTINUATIONS = 2  # The number of times in a row that the model is asked to continue a truncated reply.
_CONTINUATION_NOTE = "Your reply reached the output token limit. Continue exactly where it stopped, and be brief."


async def run_turn(agent: Agent, prompt: str) -> Outcome:
    """Run a turn for `prompt`, and log and return its outcome, including after a failure or an interrupt."""
    session = agent.session
    try:
        fail_unanswered_calls(session)
        await _begin_turn(agent, prompt)
        _deliver_notes(agent)
        session.append(UserMessage(prompt))
        session.sync()
        outcome = Outcome("done", await _run_steps(agent))
    except asyncio.CancelledError:
        outcome = Outcome("interrupted", "Interrupted.")
    except PLUGIN_EXCEPTIONS as error:  # An exception in a plugin ends the turn, but the session stays usable.
        agent.notify_observers("on_error", "turn", error)
        message = session.mask_secrets(format_exception(error))
        outcome = Outcome(_get_turn_status(error), message, is_token_limit=isinstance(error, TokenLimitError))
    finally:
        await _end_turn(agent)
    fail_unanswered_calls(session)
    session.append(outcome)
    session.sync()
    return outcome


def _get_turn_status(error: BaseException) -> TurnStatus:
    # A plugin's subclass may use `status` for another value, such as an HTTP status, which the log cannot store.
    if isinstance(error, DshError) and error.status in get_args(TurnStatus):
        return error.status
    return "failed"


async def _begin_turn(agent: Agent, prompt: str) -> None:
    """Run the hooks and notify the observers that come before `prompt` is logged."""
    if not agent.parent:
        for hook in agent.hooks:
            await hook.between_turns(agent)
    if not agent.has_entered_session:
        agent.has_entered_session = True
        if agent.parent:
            agent.parent.notify_observers("on_session_fork", agent)
        agent.notify_observers("on_session_enter")
    if note_text := await agent.run_prompt_hooks(prompt):
        agent.note(note_text)
    agent.notify_observers("on_turn_start", agent.session.mask_secrets(prompt))
    for hook in agent.hooks:
        await hook.before_turn(agent)


async def _end_turn(agent: Agent) -> None:
    """Run every `after_turn` hook, even if an earlier one fails or is cancelled, and clear the turn state."""
    for hook in agent.hooks:
        try:
            await hook.after_turn(agent)
        except asyncio.CancelledError:
            pass  # The turn is already ending.
        except PLUGIN_EXCEPTIONS as error:
            agent.emit(Notice(f"The hook {type(hook).__name__}.after_turn failed: {format_exception(error)}"))
    agent.clear_turn_state()


async def _run_steps(agent: Agent) -> str:
    """Run steps until the model answers while no urgent note is queued, and return the answer."""
    session = agent.session
    while True:
        reply = await _request_reply(agent)
        if reply.calls:
            await _run_step_calls(agent, reply.calls)
        elif reply.cut_off:
            _request_continuation(agent)
        else:
            for hook in agent.hooks:
                await hook.before_answer(agent)
            if not session.has_urgent_note:
                return session.answer


async def _run_step_calls(agent: Agent, calls: tuple[Call, ...]) -> None:
    await run_calls(agent, calls)
    results = [message for message in agent.session.messages[-len(calls) :] if isinstance(message, ToolResult)]
    for hook in agent.hooks:
        await hook.after_step(agent, list(zip(calls, results, strict=True)))


def _request_continuation(agent: Agent) -> None:
    """Queue a note that asks for the rest of a truncated reply. Raise DshError beyond MAX_CONTINUATIONS."""
    truncation_count = len(agent.session.answer_parts)
    if truncation_count > MAX_CONTINUATIONS:
        raise DshError(
            f"The reply reached the output token limit {truncation_count} times in a row. "
            "Ask for a shorter answer, or increase `maxTokens` in the `llm-deepseek` entry of cordis.yml."
        )
    agent.note(_CONTINUATION_NOTE, key="continue")


async def _request_reply(agent: Agent) -> Reply:
    """Return the next reply. After a ModelError, resend the request if a `recover` hook has removed the cause."""
    recovery_count = 0
    while True:
        _deliver_notes(agent)
        for hook in agent.hooks:
            await hook.before_request(agent)
        _deliver_notes(agent)  # The hooks may have queued more notes.
        try:
            return await _stream_reply(agent)
        except ModelError as error:
            if recovery_count == MAX_RECOVERIES or not await _run_recover_hooks(agent, error):
                raise
        recovery_count += 1


async def _run_recover_hooks(agent: Agent, error: ModelError) -> bool:
    for hook in agent.hooks:
        if await hook.recover(agent, error):
            return True
    return False


async def _stream_reply(agent: Agent) -> Reply:
    """Send one model request and emit its events. Log the reply, and return it as stored, with secrets masked."""
    text_chunks: list[str] = []
    reasoning_chunks: list[str] = []

    def handle_event(event: Event) -> None:
        match event:
            case TextDelta():
                text_chunks.append(event.text)
            case ReasoningDelta():
                reasoning_chunks.append(event.text)
            case Retrying():
                text_chunks.clear()
                reasoning_chunks.clear()
        agent.emit(event)

    session = agent.session
    try:
        reply = await agent.send_model_request(Request(session.setup, session.messages), handle_event)
    except asyncio.CancelledError:
        if text_chunks:  # The user has seen the partial reply, so the model's history must include it.
            session.append(Reply("".join(text_chunks), "".join(reasoning_chunks), cut_off=True))
            agent.note("The user interrupted your last reply.", key="interrupted")
        raise
    if not (isinstance(reply, Reply) and isinstance(reply.text, str) and isinstance(reply.reasoning, str)):
        raise DshError(
            f"The model adapter for {session.setup.model} returned an invalid value. "
            "Its complete() method must return a Reply whose text and reasoning are strings."
        )
    session.append(reply)
    return cast(Reply, session.messages[-1])


def _deliver_notes(agent: Agent) -> None:
    """Move the queued notes (user-role messages other than the prompt) into the history."""
    if agent.session.pending_notes:
        agent.session.append(Delivery())
