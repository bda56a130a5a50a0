"""Runs a workflow script in pydantic-monty's worker process, without access to files, the network or processes."""

import asyncio
import inspect
import json
import math
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from pydantic_monty import AsyncMonty, MontyError, MontyRuntimeError, MontySyntaxError, OSPolicy, ResourceLimits

from dsh_cli.core.errors import DshError
from dsh_cli.plugins.delegation.workflow.limits import Config
from dsh_cli.plugins.delegation.workflow.scheduler import cancel_tasks_on_exit
from dsh_cli.util.text import truncate_line, truncate_middle

_SCRIPT_PRELUDE = """
import asyncio, json

async def pipeline(items, *stages):
    async def run_stages(value):
        for stage in stages:
            value = stage(value)
            if type(value).__name__ in ('coroutine', 'Task'):
                value = await value
            if value is None:
                break
        return value
    return await asyncio.gather(*[run_stages(item) for item in items])
"""
_SCRIPT_FILENAME = "<python-input-1>"  # Monty numbers its inputs from 0, and the prelude is the first input.
_HOST_CALLS_PER_AGENT = 100


class ScriptError(Exception):
    """The script is invalid, raised an exception, exceeded a resource limit or returned an unusable result."""


async def execute_script(
    script: str, functions: dict[str, Callable[..., Any]], on_print: Callable[[str], None], config: Config
) -> Any:
    """Run `script` with `functions` as globals, and return the value of its last expression.

    If an async function in `functions` raises DshError, the script ends and cannot catch it. The error is re-raised.
    """
    fatal_error: asyncio.Future[DshError] = asyncio.get_running_loop().create_future()
    async with cancel_tasks_on_exit() as tasks:
        host_functions = dict(functions)
        for name, function in functions.items():
            if inspect.iscoroutinefunction(function):
                host_functions[name] = _wrap_host_function(function, tasks, fatal_error)
        script_task = asyncio.create_task(_run_in_worker(script, host_functions, on_print, config))
        tasks.add(script_task)
        try:
            await asyncio.wait([script_task, fatal_error], return_when=asyncio.FIRST_COMPLETED)
            if fatal_error.done():
                raise fatal_error.result()
            return script_task.result()
        finally:
            fatal_error.cancel()


def _wrap_host_function(
    function: Callable[..., Awaitable[Any]], tasks: set[asyncio.Task[Any]], fatal_error: asyncio.Future[DshError]
) -> Callable[..., Awaitable[Any]]:
    """Wrap `function` so that each call's task is added to `tasks`, and a DshError is delivered to `fatal_error`."""

    async def call_function(*args: Any, **kwargs: Any) -> Any:
        task = asyncio.current_task()
        if fatal_error.done() or task is None:
            raise RuntimeError("the workflow has ended")
        tasks.add(task)  # Monty does not cancel this task when the script ends.
        task.add_done_callback(tasks.discard)
        try:
            return await function(*args, **kwargs)
        except DshError as error:
            if not fatal_error.done():
                fatal_error.set_result(error)
            # Block until cancelled, so that the script does not continue as if only this subagent had failed.
            return await asyncio.Future()

    return call_function


async def _run_in_worker(
    script: str, host_functions: dict[str, Any], on_print: Callable[[str], None], config: Config
) -> Any:
    """Run the prelude and `script` in a new worker process. Convert Monty's errors to ScriptError."""
    limits = ResourceLimits(
        max_feed_duration_secs=config.max_seconds,
        max_total_sleep_secs=config.max_seconds,
        max_memory=config.max_memory_mb * 2**20,
        max_suspensions=10_000 + config.max_agents * _HOST_CALLS_PER_AGENT,
    )
    policy = OSPolicy(sleep_system_max=math.inf)  # By default, Monty silently caps each sleep at 10 seconds.
    try:
        async with AsyncMonty(max_processes=1) as pool, pool.checkout(limits=limits, os_policy=policy) as session:
            await session.feed_run(_SCRIPT_PRELUDE)
            return await session.feed_run(
                script, external_lookup=host_functions, print_callback=lambda _, text: on_print(text)
            )
    except (MontyRuntimeError, MontySyntaxError) as error:
        frames = [frame for frame in error.traceback() if frame.filename == _SCRIPT_FILENAME][-3:]
        traceback = "".join(f"\n  line {frame.line}: {truncate_line(frame.source_line or '', 200)}" for frame in frames)
        raise ScriptError(f"{truncate_middle(error.display('type-msg'), 2_000)}{traceback}") from None
    except MontyError as error:
        raise ScriptError(truncate_middle(str(error), 2_000)) from None


def serialize_value(value: object, max_chars: int) -> str:
    """Return a string unchanged, and any other value as JSON. Raise ValueError if the text exceeds `max_chars`.

    Encoding is incremental, because a small value with many references to one list can expand to a huge text.
    """
    encoded_chunks: Iterable[str]
    if isinstance(value, str):
        encoded_chunks = [value]
    else:
        encoded_chunks = json.JSONEncoder(ensure_ascii=False, default=_convert_to_json_value).iterencode(value)
    chunks = []
    char_count = 0
    for chunk in encoded_chunks:
        chunks.append(chunk)
        char_count += len(chunk)
        if char_count > max_chars:
            raise ValueError(f"a value exceeds {max_chars:,} characters when serialized")
    return "".join(chunks)


def _convert_to_json_value(value: object) -> object:
    """Return a JSON-serializable substitute for `value`. An instance of a script's class becomes its attributes."""
    if isinstance(value, set | frozenset):
        return list(value)
    if attributes := getattr(value, "attributes", None):
        return attributes
    if type(value).__module__ == "pydantic_monty":
        return {}
    return str(value)
