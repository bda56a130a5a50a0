"""Runs batch tasks on a Dask cluster, with one LocalRunner per worker.

No API key or environment variable is sent to the cluster.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable, Coroutine
from importlib import metadata
from typing import Any, Self

from distributed import Client, Future, KilledWorker, Worker, get_worker
from distributed.client import FutureCancelledError

from dsh_cli.api import DshError, Notice, Retrying, Spend, UsageError
from dsh_cli.api.internal import get_type_adapter
from dsh_cli.batch.runner import (
    BatchRunnerOptions,
    BatchTaskResult,
    LocalRunner,
    ProgressCallback,
    ProgressEvent,
    TaskValidationResult,
)
from dsh_cli.batch.tasks import BatchTask
from dsh_cli.frontend.exit_codes import print_stderr
from dsh_cli.util.text import truncate_line

CONNECT_TIMEOUT_SECONDS = 10
POLL_INTERVAL_SECONDS = 1
IDLE_TIMEOUT_SECONDS = 60  # A worker closes a batch's runner after this idle time, because the client may have died.

type _WorkerFunction = Callable[..., Coroutine[Any, Any, Any]]

_EVENT_TYPES_BY_NAME: dict[str, type[ProgressEvent]] = {
    event_type.__name__: event_type for event_type in (Spend, Retrying, Notice)
}
_DSH_VERSION = metadata.version("dsh-cli")
_VERSION_ADVICE = "Install the same version of dsh on every worker."

_worker_states_by_batch_id: dict[str, _WorkerBatchState] = {}  # Used only in worker processes.


class ClusterRunner:
    """Has the task methods of LocalRunner, and forwards each call to the cluster's workers."""

    _monitor_task: asyncio.Task[None]

    def __init__(self, client: Client, options: BatchRunnerOptions) -> None:
        self.thread_count = 0
        self._client = client
        self._options = options
        self._batch_id = f"dsh-{secrets.token_hex(6)}"  # Also the event topic, and the prefix of the Dask task keys.
        self._task_futures: set[Future[Any]] = set()
        self._is_stopping = False
        self._is_stop_immediate = False

    @classmethod
    async def connect(cls, address: str, options: BatchRunnerOptions, on_progress: ProgressCallback) -> Self:
        """Connect to the scheduler at `address`, and wait until it has at least one worker."""
        for logger_name in ("distributed", "distributed.client"):
            logging.getLogger(logger_name).setLevel(logging.CRITICAL)  # Dask also raises each error that it logs.
        try:
            client = await Client(address, asynchronous=True, set_as_default=False, timeout=CONNECT_TIMEOUT_SECONDS)
        except (OSError, ValueError, TypeError, RuntimeError, ImportError) as error:
            raise UsageError(
                f"Cannot reach the scheduler at {address}: {truncate_line(str(error), 300)}. "
                "Pass the address that `dask scheduler` prints. A tls:// address also requires certificates."
            ) from None

        def handle_worker_event(timestamped_message: tuple[float, dict[str, Any]]) -> None:
            _, message = timestamped_message
            event_type = _EVENT_TYPES_BY_NAME[message["kind"]]
            on_progress(message["task"], get_type_adapter(event_type).validate_python(message["fields"]))

        runner = cls(client, options)
        client.subscribe_topic(runner._batch_id, handle_worker_event)
        if not await client.nthreads():
            print_stderr(f"Waiting for a worker to join {address}.")
            await client.wait_for_workers(1)
        runner.thread_count = sum((await client.nthreads()).values())
        runner._monitor_task = asyncio.create_task(runner._monitor_workers(address))
        return runner

    async def validate_task(self, task: BatchTask) -> TaskValidationResult:
        """Validate `task` on every worker, because one misconfigured worker would fail every task that it receives."""
        responses = {}
        with contextlib.suppress(OSError):
            if self._client.status == "running":
                remote_call = self._build_remote_call(LocalRunner.validate_task, task)
                responses = await self._client.run(remote_call, on_error="return")
        validations: list[TaskValidationResult] = []
        for address, response in responses.items():
            if isinstance(response, OSError):  # The worker has died.
                continue
            if not isinstance(response, TaskValidationResult):
                raise _convert_worker_error(response)
            if response.error:
                return TaskValidationResult(error=f"on the worker {address}: {response.error}")
            validations.append(response)
        if not validations:
            raise DshError("The scheduler or its workers are unreachable. Restart them, then run this command again.")
        return validations[0]

    async def run_task(self, task: BatchTask, use_worktree: bool) -> BatchTaskResult:
        """Run `task` on a worker. If the worker dies, the scheduler reruns it, and only that result is returned."""
        result = BatchTaskResult()
        future = None
        try:
            remote_call = self._build_remote_call(LocalRunner.run_task, task, use_worktree)
            future = self._client.submit(remote_call, key=f"{self._batch_id}-{secrets.token_hex(6)}")
            self._task_futures.add(future)
            result = await future
        except KilledWorker as error:
            result.report.mark_failed("failed", f"{error.allowed_failures + 1} workers died while running this task.")
        except Exception as error:
            if self._client.status != "running":
                raise DshError("Lost the connection to the scheduler.") from None
            if not isinstance(error, FutureCancelledError):
                raise _convert_worker_error(error) from None
            if not self._is_stopping:  # The scheduler cancelled the future, for example because it was restarted.
                raise DshError(f"The scheduler cancelled the batch's tasks: {error.reason}.") from None
            result.is_aborted = True
        finally:
            self._task_futures.discard(future)
        return result

    async def stop_tasks(self, immediately: bool) -> None:
        self._is_stopping = True
        self._is_stop_immediate |= immediately
        await self._run_on_all_workers(self._build_remote_call(LocalRunner.stop_tasks, self._is_stop_immediate))
        if await self._has_no_workers():  # Without a worker, the futures would never complete.
            await self._client.cancel(list(self._task_futures))

    async def close(self) -> None:
        self._monitor_task.cancel()
        await self._run_on_all_workers(_close_worker_state, self._batch_id)
        await self._client.close()

    def _build_remote_call(self, method: Callable[..., Any], *arguments: object) -> _WorkerFunction:
        return _RemoteCall(self._batch_id, self._options, method, arguments).run_on_worker

    async def _monitor_workers(self, address: str) -> None:
        """Report when the last worker leaves. While the batch is stopping, repeat the stop request instead."""
        had_no_workers = False
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            if self._is_stopping:  # Workers may have joined or left since the last stop request.
                await self.stop_tasks(self._is_stop_immediate)
                continue
            has_no_workers = await self._has_no_workers()
            if has_no_workers and not had_no_workers:
                print_stderr(f"No workers remain. Waiting for one to join {address}.")
            had_no_workers = has_no_workers

    async def _has_no_workers(self) -> bool:
        """Return True only if the scheduler is reachable and has no workers."""
        with contextlib.suppress(OSError):
            return self._client.status == "running" and not await self._client.nthreads()
        return False

    async def _run_on_all_workers(self, function: _WorkerFunction, *arguments: object) -> None:
        with contextlib.suppress(Exception):  # A worker that misses the call cleans up through its own monitor task.
            if self._client.status == "running":
                await self._client.run(function, *arguments, on_error="ignore")


def _convert_worker_error(error: Exception) -> DshError:
    if isinstance(error, DshError):
        return error
    return UsageError(f"A worker failed: {type(error).__name__}: {error}. {_VERSION_ADVICE}")


class _RemoteCall:
    """A call of a LocalRunner method, to be pickled and sent to a worker.

    The object is opaque to Dask, which would otherwise search the arguments for tasks and futures.
    """

    def __init__(
        self, batch_id: str, options: BatchRunnerOptions, method: Callable[..., Any], arguments: tuple[object, ...]
    ) -> None:
        self._batch_id = batch_id
        self._options = options
        self._method = method
        self._arguments = arguments
        self._client_version = _DSH_VERSION

    async def run_on_worker(self, dask_worker: Worker | None = None) -> Any:
        """Call the method on this worker's runner for the batch, creating the runner if necessary.

        `Client.run` passes the worker to a parameter named `dask_worker`. `get_worker` works only in a submitted task.
        """
        if self._client_version != _DSH_VERSION:
            raise UsageError(
                f"A worker has dsh {_DSH_VERSION}, but the client has {self._client_version}. {_VERSION_ADVICE}"
            )
        state = _worker_states_by_batch_id.get(self._batch_id)
        if state is None:
            state = _WorkerBatchState(self._batch_id, self._options, dask_worker or get_worker())
            _worker_states_by_batch_id[self._batch_id] = state
        state.active_call_count += 1
        try:
            return await self._method(state.runner, *self._arguments)
        finally:
            state.active_call_count -= 1


class _WorkerBatchState:
    """The runner that a worker keeps for one batch, and the task that closes it when it is idle."""

    def __init__(self, batch_id: str, options: BatchRunnerOptions, worker: Worker) -> None:
        def publish_event(task_key: str, event: ProgressEvent) -> None:
            worker.log_event(batch_id, {"task": task_key, "kind": type(event).__name__, "fields": vars(event)})

        self.runner = LocalRunner(options, publish_event)
        self.active_call_count = 0
        self.monitor_task = asyncio.create_task(self._monitor_batch(batch_id, worker))

    async def _monitor_batch(self, batch_id: str, worker: Worker) -> None:
        idle_seconds = 0
        while idle_seconds < IDLE_TIMEOUT_SECONDS:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            if self.active_call_count:
                idle_seconds = 0
            else:
                idle_seconds += POLL_INTERVAL_SECONDS
            # If the client dies, Dask marks its tasks as cancelled but lets them run, with no budget to limit them.
            if any(call.state == "cancelled" and str(call.key).startswith(batch_id) for call in worker.state.executing):
                await self.runner.stop_tasks(immediately=True)
        await _worker_states_by_batch_id.pop(batch_id).runner.close()


async def _close_worker_state(batch_id: str) -> None:
    if state := _worker_states_by_batch_id.pop(batch_id, None):
        state.monitor_task.cancel()
        await state.runner.close()
