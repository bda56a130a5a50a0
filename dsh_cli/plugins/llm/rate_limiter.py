"""Limits the number of concurrent requests to a server after it has returned HTTP 429."""

import asyncio
import contextlib
import math
import weakref
from collections import deque
from collections.abc import AsyncIterator
from http import HTTPStatus

from dsh_cli.core.model import ModelError

LIMIT_RESET_SECONDS = 20  # The limit is removed after this long without an HTTP 429.

_LIMITERS_BY_LOOP: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[object, AdaptiveRateLimiter]] = (
    weakref.WeakKeyDictionary()
)


class AdaptiveRateLimiter:
    """An adaptive concurrency limit, which is initially unlimited.

    An HTTP 429 lowers the limit to the number of other active requests. Each reply raises it by `1 / limit`.
    """

    def __init__(self) -> None:
        self.reply_count = 0
        self._active_count = 0
        self._concurrency_limit = math.inf
        self._paused_until = 0.0  # In event loop time.
        self._waiters: deque[asyncio.Future[None]] = deque()

    @staticmethod
    def get_shared_limiter(server_key: object) -> AdaptiveRateLimiter:
        """Return the limiter that all requests for `server_key` on the running event loop share."""
        limiters = _LIMITERS_BY_LOOP.setdefault(asyncio.get_running_loop(), {})
        return limiters.setdefault(server_key, AdaptiveRateLimiter())

    @contextlib.asynccontextmanager
    async def acquire_slot(self) -> AsyncIterator[None]:
        """Wait until a request may start, and adjust the limit according to the result of the block."""
        loop = asyncio.get_running_loop()
        if loop.time() > self._paused_until + LIMIT_RESET_SECONDS:
            self._concurrency_limit = math.inf
        waiter = loop.create_future()
        self._waiters.append(waiter)
        self._wake_waiters()
        try:
            await waiter
            while (remaining_seconds := self._paused_until - loop.time()) > 0:
                await asyncio.sleep(remaining_seconds)
            yield
            self.reply_count += 1
            self._concurrency_limit += 1 / self._concurrency_limit
        except ModelError as error:
            if error.http_status == HTTPStatus.TOO_MANY_REQUESTS:
                self._concurrency_limit = max(min(self._concurrency_limit, self._active_count - 1), 1)
                self.pause_requests(0)  # Restarts the LIMIT_RESET_SECONDS interval.
            raise
        finally:
            if not waiter.cancelled():  # A cancelled waiter was never counted as active.
                self._active_count -= 1
            self._wake_waiters()

    def pause_requests(self, seconds: float) -> None:
        """Delay all requests that have not started until at least `seconds` from now."""
        self._paused_until = max(self._paused_until, asyncio.get_running_loop().time() + seconds)

    def _wake_waiters(self) -> None:
        while self._waiters and self._active_count + 1 <= self._concurrency_limit:
            waiter = self._waiters.popleft()
            if not waiter.cancelled():
                self._active_count += 1
                waiter.set_result(None)
