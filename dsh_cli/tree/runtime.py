"""Serializes the operations on each session, tracks its holders, and closes it when it is idle.

A holder is any hashable value that identifies a client. `tree.attach` registers one to keep a session open.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any

from dsh_cli.core.agent import Agent
from dsh_cli.tree.context import logger


@dataclass(frozen=True)
class _IdleTimer:
    idle_since: float  # A value of time.monotonic().
    task: asyncio.Task[None]  # Closes the session when the timeout expires.


class SessionRuntime:
    """The operation queues, holders and idle timers of the sessions that `Tree` has opened."""

    def __init__(
        self, find_open_agent: Callable[[str], Agent | None], get_idle_timeout_seconds: Callable[[], float]
    ) -> None:
        self._find_open_agent = find_open_agent
        self._get_idle_timeout_seconds = get_idle_timeout_seconds
        self.holders: dict[str, set[Hashable]] = {}  # By session id.
        self.is_stopped = False
        self._session_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._operation_tasks: set[asyncio.Task[Any]] = set()
        self._idle_timers: dict[str, _IdleTimer] = {}

    def enqueue_operation[T](self, session_id: str, operation: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        """Return a task that runs `operation` after all operations enqueued earlier for `session_id`."""

        async def run_operation() -> T:
            async with self._session_locks[session_id]:
                return await operation()

        task = asyncio.create_task(run_operation())
        self._operation_tasks.add(task)
        task.add_done_callback(self._operation_tasks.discard)
        return task

    def attach_holder(self, session_id: str, holder: Hashable) -> None:
        self.holders.setdefault(session_id, set()).add(holder)
        self.cancel_idle_timer(session_id)

    async def detach_holder(self, session_id: str, holder: Hashable) -> None:
        """Remove `holder`, and start the idle timer if it was the last one.

        If the idle timeout is 0 and no operation is running, return only after the session has been closed.
        """
        holders = self.holders.get(session_id, set())
        if holder not in holders:
            return
        holders.remove(holder)
        if holders:
            return
        del self.holders[session_id]
        timer_task = self._start_idle_timer(session_id, time.monotonic())
        if not self._get_idle_timeout_seconds() and not self._session_locks[session_id].locked():
            await asyncio.wait([timer_task])

    def cancel_idle_timer(self, session_id: str) -> None:
        if timer := self._idle_timers.pop(session_id, None):
            timer.task.cancel()

    def reset_idle_timer(self, session_id: str) -> None:
        """Restart the idle timer of `session_id`, if it has one. Call this when a turn has ended."""
        if session_id in self._idle_timers:
            self._start_idle_timer(session_id, time.monotonic())

    def reschedule_idle_timers(self) -> None:
        """Apply a changed idle timeout to the running timers, keeping the time that has already elapsed."""
        for session_id, timer in list(self._idle_timers.items()):
            self._start_idle_timer(session_id, timer.idle_since)

    async def close_session(self, session_id: str) -> None:
        """Close the session, even if it has holders."""
        self.holders.pop(session_id, None)
        self.cancel_idle_timer(session_id)
        if agent := self._find_open_agent(session_id):
            await agent.close()

    async def stop(self) -> None:
        """Cancel all operations and idle timers."""
        self.is_stopped = True
        for task in self._operation_tasks:
            task.cancel()
        await asyncio.gather(*self._operation_tasks, return_exceptions=True)
        for session_id in list(self._idle_timers):
            self.cancel_idle_timer(session_id)

    def _start_idle_timer(self, session_id: str, idle_since: float) -> asyncio.Task[None]:
        async def close_after_timeout() -> None:
            await asyncio.sleep(idle_since + self._get_idle_timeout_seconds() - time.monotonic())
            async with self._session_locks[session_id]:
                del self._idle_timers[session_id]  # From here on, `cancel_idle_timer` cannot interrupt the close.
                if agent := self._find_open_agent(session_id):
                    logger.info("Closing the idle session %s", session_id)
                    await agent.close()

        self.cancel_idle_timer(session_id)
        task = asyncio.create_task(close_after_timeout())
        self._idle_timers[session_id] = _IdleTimer(idle_since, task)
        return task
