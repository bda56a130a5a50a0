"""The main loop of the REPL, which connects the current session, the input dispatcher and the screen."""

import asyncio
import contextlib
import gc
import time
from collections.abc import Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.text import Text

from dsh_cli.api import Agent, CallDelta, Dsh, DshError, Notice, Question, ReasoningDelta, TextDelta
from dsh_cli.api.internal import Event, StorageError
from dsh_cli.frontend.listing import format_exit_summary, get_launch_notices, get_recovery_notices
from dsh_cli.repl.branches import BranchCommands
from dsh_cli.repl.commands import ChatCommands, SessionSwitch
from dsh_cli.repl.completion import InputCompleter
from dsh_cli.repl.dispatch import InputDispatcher
from dsh_cli.repl.outbox import PendingInput
from dsh_cli.repl.questions import QuestionPresenter
from dsh_cli.repl.terminal.screen import TerminalScreen
from dsh_cli.repl.terminal.surface import ChatSurface, InputAction, InputDraft
from dsh_cli.repl.view.printer import ScrollbackPrinter
from dsh_cli.repl.view.status import collect_status_parts, render_status_rows
from dsh_cli.repl.view.transcript import TranscriptView
from dsh_cli.util.text import format_duration, truncate_line

_STATUS_CACHE_SECONDS = 2  # The status line must expire, since the git branch can change without an event.
_MAX_LIVE_ROWS = 20
_MAX_PENDING_INPUT_ROWS = 3


class ChatController:
    """Routes the user's actions to the dispatcher, and the agent's events to the transcript."""

    def __init__(self, dsh: Dsh, surface: ChatSurface, printer: ScrollbackPrinter) -> None:
        self._dsh = dsh
        self._surface = surface
        self._printer = printer
        self._screen: TerminalScreen | None = None
        self._question_presenter: QuestionPresenter | None = None
        if isinstance(surface, TerminalScreen):
            self._screen = surface
            self._question_presenter = QuestionPresenter(surface, printer, self._spawn_task)
        self._exit_future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._commands = ChatCommands(dsh, surface, self._request_exit)
        self._dispatcher = InputDispatcher(surface, self._spawn_task, self._handle_input_finished)
        self._completer = InputCompleter(lambda: self._dispatcher.agent, dsh.launch_context)
        self._tasks: set[asyncio.Task[None]] = set()
        self._status_parts: list[str] = []
        self._status_expires_at = 0.0
        self._is_gc_frozen = False

    async def run(self, agent: Agent, initial_prompt: str) -> None:
        """Chat in `agent`'s session until the user exits, and then close the current session."""
        await self._dsh.use(self._commands.apply)
        await self._dsh.use(BranchCommands(self._dsh, self._commands).apply)
        self._printer.mask_secrets = agent.registry.mask_secrets
        self._printer.print_rows(self._printer.render_paragraphs(_abbreviate_home(agent.cwd), "dim"))
        self._printer.print_rows(self._printer.render_paragraphs(self._dsh.application.config.welcome))
        for notice in get_launch_notices(self._dsh):
            self._printer.print_notice(notice)
        self._attach_agent(agent)
        self._surface.render_activity = self._render_activity_rows
        self._surface.render_status = self._render_status_rows
        if initial_prompt.strip():
            self._dispatcher.submit_draft(InputDraft.from_text(initial_prompt))
        if self._screen:
            self._screen.editor.completer = self._completer
            for action in self._screen.drain_actions():
                if isinstance(action, InputDraft):
                    # The user submitted this draft before any turn was visible, so it must not steer one.
                    action = replace(action, is_deferred=True)
                self._handle_action(action)
        reader_task = self._spawn_task(self._read_actions())
        try:
            await self._exit_future
        finally:
            reader_task.cancel()
            await self._shut_down()

    async def _read_actions(self) -> None:
        while True:
            self._handle_action(await self._surface.read_action())

    def _handle_action(self, action: InputDraft | InputAction) -> None:
        dispatcher = self._dispatcher
        match action:
            case InputDraft():
                if self._screen:
                    self._screen.editor.history.save_entry(action.collapsed_text, self._printer.mask_secrets)
                dispatcher.submit_draft(action)
            case InputAction.INTERRUPT:
                dispatcher.interrupt()
            case InputAction.EXPAND:
                dispatcher.transcript.expand_collapsed_blocks()
            case InputAction.RECALL:
                if not dispatcher.recall_pending_inputs() and self._screen:
                    self._screen.editor.buffer.history_backward()
            case InputAction.TOGGLE_PLAN_MODE:
                try:
                    self._dsh.plan_mode(dispatcher.agent, not self._dsh.plan_mode(dispatcher.agent))
                except DshError as error:
                    dispatcher.transcript.show_error(str(error))
            case InputAction.QUIT:
                self._request_exit()
        self._surface.request_redraw()

    def _handle_event(self, source: Agent, event: Event) -> None:
        dispatcher = self._dispatcher
        # A session that the user has switched away from can still emit notices, such as a background job's result.
        if source.root is not dispatcher.agent and not isinstance(event, Notice):
            return
        if isinstance(event, Question) and self._question_presenter:
            self._question_presenter.enqueue_question(source, event, ring_bell=dispatcher.is_in_turn)
        dispatcher.transcript.handle_event(source, event)
        if not isinstance(event, TextDelta | ReasoningDelta | CallDelta):
            self._status_expires_at = 0.0
            if source is dispatcher.agent:
                dispatcher.handle_event(event)
        elif not self._is_gc_frozen:
            # All modules are imported by the first delta. The garbage collector's first pass over their objects
            # would pause the stream for 0.1 s.
            self._is_gc_frozen = True
            gc.freeze()
        self._surface.request_redraw()

    def _attach_agent(self, agent: Agent, show_history: bool = True) -> None:
        """Make `agent` the current agent, with a new transcript."""
        transcript = TranscriptView(self._printer, agent)
        self._dispatcher.agent = agent
        self._dispatcher.transcript = transcript
        if show_history:
            transcript.show_recent_history()
        for notice in get_recovery_notices(agent):
            transcript.show_notice(notice)
        agent.listen(self._handle_event)

    async def _close_agent(self, show_summary: bool = True) -> None:
        agent = self._dispatcher.agent
        await agent.close()
        if agent.session.is_saved and show_summary:
            self._printer.print_block(format_exit_summary(agent, "\n"), "dim")

    async def _handle_input_finished(self) -> None:
        """Invalidate the caches after a turn or command, and perform the session switch that a command requested."""
        self._completer.invalidate_file_index()
        self._status_expires_at = 0.0
        if switch := self._commands.pending_switch:
            self._commands.pending_switch = None
            await self._switch_session(switch)

    async def _switch_session(self, switch: SessionSwitch) -> None:
        previous_agent = self._dispatcher.agent
        next_agent = switch.next_agent
        if switch.archive_previous:
            await previous_agent.archive()
        elif "dsh:tree" in previous_agent.registry.services:
            await self._dsh.tree.switch(previous_agent.id, next_agent.id)
        # The summary's `dsh resume` hint is omitted for forked sessions, which /switch can reach.
        involves_branch = previous_agent.session.header.branch or next_agent.session.header.branch
        await self._close_agent(show_summary=not involves_branch)
        self._printer.print_block(switch.announcement, "", "● ")
        self._attach_agent(next_agent, switch.show_history)
        if switch.initial_prompt:
            self._dispatcher.pending_inputs.insert(0, PendingInput(InputDraft.from_text(switch.initial_prompt), None))

    def _spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task that shutdown waits for. If the task raises an exception, `run` ends with that exception."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._handle_task_done)
        return task

    def _handle_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled():
            return
        error = task.exception()
        if error and not self._exit_future.done():
            self._exit_future.set_exception(error)

    def _request_exit(self) -> None:
        if not self._exit_future.done():
            self._exit_future.set_result(None)

    async def _shut_down(self) -> None:
        with contextlib.suppress(StorageError):
            self._dispatcher.close()
        if self._question_presenter:
            self._question_presenter.close()
        while self._tasks:
            await asyncio.wait(self._tasks)
        self._surface.render_activity = self._surface.render_status = list
        await self._close_agent()

    def _render_activity_rows(self) -> list[str]:
        """Return the live rows above the editor: the progress of the turn or command, and the pending inputs."""
        if not self._surface.is_busy:
            return [""]
        pending_inputs = self._dispatcher.pending_inputs[-_MAX_PENDING_INPUT_ROWS:]
        pending_rows = [self._render_pending_input(pending_input) for pending_input in pending_inputs]
        if self._screen and self._screen.has_dialog:
            return ["", *self._printer.format_live_rows(pending_rows)]
        max_rows = min(self._surface.size[1] // 2, _MAX_LIVE_ROWS) - len(pending_rows)
        progress_rows = self._dispatcher.transcript.render_live_rows(max_rows, self._describe_activity())
        return self._printer.format_live_rows([*progress_rows, *pending_rows, Text()])

    def _describe_activity(self) -> str:
        dispatcher = self._dispatcher
        if dispatcher.is_stopping:
            return "Interrupting"
        key_hints = "Esc interrupts · Enter steers · Tab queues" if dispatcher.is_in_turn else "Esc interrupts"
        return f"Working {format_duration(time.monotonic() - dispatcher.started_at)} · {key_hints}"

    def _render_pending_input(self, pending_input: PendingInput) -> Text:
        label = "steering" if pending_input.steering_task else "queued"
        preview = truncate_line(self._printer.sanitize_text(pending_input.draft.display_text), 200)
        return Text(f"↳ {label}: {preview}", "dim")

    def _render_status_rows(self) -> list[str]:
        if time.monotonic() > self._status_expires_at:
            self._status_parts = collect_status_parts(self._dispatcher.agent)
            self._status_expires_at = time.monotonic() + _STATUS_CACHE_SECONDS
        return render_status_rows(self._printer, self._status_parts)


def _abbreviate_home(directory: Path) -> str:
    if Path.home() in directory.parents:
        return f"~/{directory.relative_to(Path.home())}"
    return str(directory)
