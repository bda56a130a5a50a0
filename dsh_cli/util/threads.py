"""Runs blocking functions in daemon threads, and protects awaitables from cancellation.

The default executor of asyncio is not used, because its threads would delay an interrupt or the exit of the process.
"""

import asyncio
import functools
import importlib
import inspect
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

type _JobQueue = queue.SimpleQueue[Callable[[], None]]

_MAX_IDLE_WORKERS = 4
_idle_worker_queues: list[_JobQueue] = []
os.register_at_fork(after_in_child=_idle_worker_queues.clear)


def start_in_thread[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` in an idle or new daemon thread, and return a future for its result."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run_job() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:  # An asyncio future rejects StopIteration, and would never complete.
            future.set_exception(RuntimeError("StopIteration").with_traceback(error.__traceback__))
        except BaseException as error:
            future.set_exception(error)

    try:
        _idle_worker_queues.pop().put(run_job)
    except IndexError:
        job_queue: _JobQueue = queue.SimpleQueue()
        job_queue.put(run_job)
        threading.Thread(target=_run_worker, args=(job_queue,), daemon=True).start()
    return future


def _run_worker(job_queue: _JobQueue) -> None:
    """Run the first job in `job_queue`, then wait for more unless enough workers are idle already.

    Workers are reused because starting a thread blocks the caller for up to a millisecond.
    """
    job_queue.get()()
    while len(_idle_worker_queues) < _MAX_IDLE_WORKERS:
        _idle_worker_queues.append(job_queue)
        job_queue.get()()


async def run_in_thread[T](function: Callable[[], T]) -> T:
    """Return the result of `function`, called in a thread. Cancellation discards the result but does not stop it."""
    return await asyncio.wrap_future(start_in_thread(function))


async def await_uncancellable[T](awaitable: Awaitable[T]) -> T:
    """Await `awaitable` to completion. If the caller was cancelled meanwhile, raise CancelledError afterwards."""
    task = asyncio.ensure_future(awaitable)
    was_cancelled = False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            was_cancelled = True
    if was_cancelled:
        task.exception()  # Marks any exception as retrieved, so that asyncio does not log it.
        raise asyncio.CancelledError
    return task.result()


async def preload_module(module_name: str) -> None:
    """Import `module_name` in a thread, so that its first use does not block the event loop."""
    await run_in_thread(lambda: importlib.import_module(module_name))


async def invoke_callback(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user-supplied `function`, which may be async. A synchronous one runs in a thread, so it may block."""
    bound_function = functools.partial(function, *arguments)
    if inspect.iscoroutinefunction(function):
        result = bound_function()
    else:
        result = await run_in_thread(bound_function)
    if inspect.isawaitable(result):
        return await result
    return result
