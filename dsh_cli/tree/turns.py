"""The options, result and event stream of a turn that `tree.turn` or `tree.stream` runs."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Self, TypedDict

from dsh_cli.core.agent import Agent
from dsh_cli.core.errors import PLUGIN_EXCEPTIONS, LimitError, ToolError, TurnStatus, format_exception
from dsh_cli.core.events import Event
from dsh_cli.core.hooks import Hooks
from dsh_cli.core.records import Call, CallStarted, Outcome, Reply, ToolResult
from dsh_cli.tree.context import logger
from dsh_cli.util.threads import invoke_callback


class TurnOptions(TypedDict, total=False):
    """The keyword arguments of `tree.turn` and `tree.stream`."""

    # The number of replies whose tool calls may run. A further reply with calls ends the turn with the status `limit`.
    max_tool_rounds: int
    cancel: asyncio.Event  # Setting this event interrupts the turn.
    on_tool_call: Callable[[Call], object]
    on_tool_result: Callable[[Call, ToolResult], object]


@dataclass
class TurnResult:
    """The outcome of a turn. The defaults describe a turn that was cancelled before it started."""

    status: TurnStatus = "interrupted"
    text: str = "Interrupted."  # The answer if `status` is "done", and otherwise the reason why the turn ended.
    tool_rounds: int = 0  # The number of replies whose tool calls were run.
    tool_calls: int = 0  # The number of tool calls that were started.
    reply: Reply | None = None  # The model's last reply.

    def handle_event(self, event: Event) -> None:
        match event:
            case Reply():
                self.reply = event
            case CallStarted():
                self.tool_calls += 1
            case Outcome():
                self.status = event.status
                self.text = event.text


@dataclass
class ActiveTurn:
    """The state of a turn that is queued or running."""

    options: TurnOptions
    result: TurnResult = field(default_factory=TurnResult)
    on_event: Callable[[Event], None] = lambda event: None

    @property
    def is_at_round_limit(self) -> bool:
        max_rounds = self.options.get("max_tool_rounds")
        return max_rounds is not None and self.result.tool_rounds >= max_rounds


class TurnHooks(Hooks):
    """Enforces `max_tool_rounds` and runs the tool callbacks, for the agents in `active_turns`."""

    def __init__(self) -> None:
        self.active_turns: dict[Agent, ActiveTurn] = {}

    async def before_call(self, agent: Agent, call: Call) -> None:
        if turn := self.active_turns.get(agent):
            if turn.is_at_round_limit:
                raise ToolError("The call was not run because this turn has reached its limit of tool rounds.")
            await _run_tool_callback(turn.options.get("on_tool_call"), call)

    async def after_step(self, agent: Agent, calls: list[tuple[Call, ToolResult]]) -> None:
        if turn := self.active_turns.get(agent):
            if turn.is_at_round_limit:
                raise LimitError(f"Stopped: the turn reached the max_tool_rounds limit of {turn.result.tool_rounds}.")
            turn.result.tool_rounds += 1
            for call, result in calls:
                await _run_tool_callback(turn.options.get("on_tool_result"), call, result)


class TurnStream:
    """An async iterator over the events of a turn, which runs whether or not they are read.

    As an async context manager, the stream interrupts the turn on exit.
    """

    def __init__(self, turn: ActiveTurn, task: asyncio.Task[None]) -> None:
        self._turn = turn
        self._task = task
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        turn.on_event = self._events.put_nowait
        task.add_done_callback(lambda _: self._events.shutdown())

    async def __aiter__(self) -> AsyncIterator[Event]:
        while True:
            try:
                event = await self._events.get()
            except asyncio.QueueShutDown:
                break
            yield event
        await self.result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()
        await asyncio.wait([self._task])

    def cancel(self) -> None:
        """Interrupt the turn, or remove it from the queue if it has not started."""
        if not self._task.cancelling():
            self._task.cancel()

    async def result(self) -> TurnResult:
        """Wait for the turn to end, and return its result. Raise the exception of a turn that could not run."""
        await asyncio.wait([self._task])
        if not self._task.cancelled():
            self._task.result()
        return self._turn.result


def cancel_on_event(cancel_event: asyncio.Event, task: asyncio.Task[None]) -> None:
    """Cancel `task` as soon as `cancel_event` is set."""
    watcher = asyncio.create_task(cancel_event.wait())
    watcher.add_done_callback(lambda _: task.cancel())
    task.add_done_callback(lambda _: watcher.cancel())
    if cancel_event.is_set():
        task.cancel()


async def _run_tool_callback(callback: Callable[..., object] | None, *arguments: object) -> None:
    """Run `callback`, if there is one. An exception is logged, and does not affect the turn."""
    try:
        if callback:
            await invoke_callback(callback, *arguments)
    except PLUGIN_EXCEPTIONS as error:
        logger.warning(
            "Ignoring an exception in an on_tool_call or on_tool_result callback: %s", format_exception(error)
        )
