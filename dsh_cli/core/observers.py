"""Calls the observer methods of hooks in background tasks, so that they do not delay the turn."""

import asyncio
from collections import deque
from typing import TYPE_CHECKING, Any

from dsh_cli.core.errors import PLUGIN_EXCEPTIONS, format_exception
from dsh_cli.core.events import Event, Notice, Retrying
from dsh_cli.core.hooks import Hooks
from dsh_cli.core.model import ModelError
from dsh_cli.core.records import CallStarted, Note, Outcome, Reply, ToolResult, UserMessage
from dsh_cli.util.threads import invoke_callback

if TYPE_CHECKING:
    from dsh_cli.core.agent import Agent

type _ObserverCall = tuple[Agent, str, tuple[Any, ...]]  # The agent, the method name and the other arguments.

MAX_BACKLOG_EVENTS = 10_000
DRAIN_TIMEOUT_SECONDS = 2.0


class ObserverDispatcher:
    """Gives each Hooks instance its own queue, so it receives events in order and a slow one delays no other."""

    def __init__(self) -> None:
        self._queues: dict[int, deque[_ObserverCall]] = {}  # Keyed by the `id` of the Hooks instance.
        self._dispatch_tasks: set[asyncio.Task[None]] = set()
        self._reported_failures: set[tuple[type[Hooks], str]] = set()

    def notify_observers(self, agent: Agent, method_name: str, *arguments: Any) -> None:
        """Queue a call of `method_name` for each of the agent's hooks that overrides it."""
        default_method = getattr(Hooks, method_name)
        for hooks in agent.hooks:
            if getattr(type(hooks), method_name, None) in (None, default_method):
                continue
            if id(hooks) not in self._queues:
                self._queues[id(hooks)] = deque(maxlen=MAX_BACKLOG_EVENTS)
                task = asyncio.create_task(self._dispatch_queued_calls(hooks))
                self._dispatch_tasks.add(task)
                task.add_done_callback(self._dispatch_tasks.discard)
            self._queues[id(hooks)].append((agent, method_name, arguments))

    def handle_event(self, agent: Agent, event: Event) -> None:
        """Notify the observers that correspond to `event`, if any do."""
        match event:
            case UserMessage() | Note(from_user=True):
                self.notify_observers(agent, "on_message", event.text)
            case Reply():
                if event.reasoning:
                    self.notify_observers(agent, "on_thought", event.reasoning)
                self.notify_observers(agent, "on_reply", event)
            case CallStarted():
                self.notify_observers(agent, "on_call_start", agent.session.get_call(event.call_id))
            case ToolResult():
                method_name = "on_call_error" if event.failed else "on_call_end"
                self.notify_observers(agent, method_name, agent.session.get_call(event.call_id), event)
            case Retrying():
                self.notify_observers(agent, "on_model_error", ModelError(event.reason, "busy", event.seconds))
            case Outcome():
                if event.status == "done":
                    self.notify_observers(agent, "on_answer", event.text)
                self.notify_observers(agent, "on_turn_end", event)

    async def drain_queues(self) -> None:
        """Wait up to DRAIN_TIMEOUT_SECONDS for the queued calls to finish, and cancel the rest."""
        if self._dispatch_tasks:
            await asyncio.wait(self._dispatch_tasks, timeout=DRAIN_TIMEOUT_SECONDS)
        for task in self._dispatch_tasks:
            task.cancel()

    async def _dispatch_queued_calls(self, hooks: Hooks) -> None:
        queue = self._queues[id(hooks)]
        try:
            while queue:
                agent, method_name, arguments = queue.popleft()
                try:
                    await invoke_callback(getattr(hooks, method_name), agent, *arguments)
                except PLUGIN_EXCEPTIONS as error:
                    self._report_failure(agent, hooks, method_name, error)
        finally:
            del self._queues[id(hooks)]

    def _report_failure(self, agent: Agent, hooks: Hooks, method_name: str, error: BaseException) -> None:
        """Show the first failure of each observer method to the user, and pass every failure to `on_error`."""
        source = f"{type(hooks).__name__}.{method_name}"
        failure_key = (type(hooks), method_name)
        if failure_key not in self._reported_failures:
            self._reported_failures.add(failure_key)
            agent.emit(Notice(f"The hook {source} failed and was ignored: {format_exception(error)}"))
        if method_name != "on_error":
            self.notify_observers(agent, "on_error", source, error)
