"""Watches a small set of files for changes."""

import asyncio
import contextlib
from collections.abc import Callable, Set
from pathlib import Path

lazy from watchfiles import awatch

_WATCH_STEP_MS = 20


class FileWatcher:
    """Watches the files' parent directories non-recursively, so the cost does not depend on the project's size."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._watched_paths: set[Path] = set()
        self._stop_event = asyncio.Event()  # Cancelling a task instead would wait seconds for the watchfiles thread.
        self._tasks: list[asyncio.Task[None]] = []

    def watch_files(self, paths: Set[Path]) -> None:
        """Replace the watched set with `paths`. For a symlink, both the link and its target are watched."""
        requested_paths = {*(path.parent.resolve() / path.name for path in paths), *map(Path.resolve, paths)}
        if requested_paths == self._watched_paths:
            return
        self._stop_event.set()
        self._stop_event = asyncio.Event()
        self._watched_paths = requested_paths
        self._tasks.append(asyncio.create_task(self._watch_until_stopped(self._stop_event)))

    async def close(self) -> None:
        self._stop_event.set()
        await asyncio.gather(*self._tasks)

    async def _watch_until_stopped(self, stop_event: asyncio.Event) -> None:
        directories = {path.parent for path in self._watched_paths if path.parent.is_dir()}
        # A failure is harmless, because the files are also checked before each turn. Once watchfiles has started,
        # it raises its errors in an ExceptionGroup.
        with contextlib.suppress(OSError, RuntimeError, ExceptionGroup):
            async for changes in awatch(
                *directories, watch_filter=None, recursive=False, step=_WATCH_STEP_MS, stop_event=stop_event
            ):
                if any(Path(changed_path) in self._watched_paths for _, changed_path in changes):
                    self._on_change()
