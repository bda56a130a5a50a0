"""A pool of reusable git worktrees. Each task starts from the same snapshot of the project.

A task is one independent prompt, as in `dsh batch`. It leases a worktree: it has exclusive use until it releases it.
Worktrees are reused because creating one is slow, and because a new path in the system prompt causes a cache miss.
"""

import asyncio
import contextlib
import os
import re
import shutil
import stat
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from dsh_cli.core.errors import DshError
from dsh_cli.gitrepo import metadata
from dsh_cli.host.context import Context
from dsh_cli.plugins.workspace import worktree_scripts
from dsh_cli.plugins.workspace.worktrees import GitWorktree, WorktreeManager, format_unsaved_paths
from dsh_cli.util.files import try_lock
from dsh_cli.util.threads import run_in_thread

inject = ("dsh:worktrees",)  # The services that this plugin requires.

MAX_PATCH_BYTES = 64_000_000

_MAX_SCANNED_PATHS = 5_000
_CLOCK_TOLERANCE_NS = 1_000_000


@dataclass(frozen=True)
class WorktreeResult:
    """The changes that a task made in its worktree."""

    base: str  # The commit from which the task started.
    branch: str | None = None  # The git branch with the changes, or None if the task changed and committed nothing.
    files: list[str] = field(default_factory=list)  # The changed paths, relative to the worktree root.
    patch: bytes = b""
    error_message: str = ""  # Explains why `branch` or `patch` is incomplete.


@dataclass
class ProjectBaseline:
    """A snapshot of a project, taken when its first worktree is acquired.

    Pools for different directories of the same project can share one baseline.
    """

    excluded_paths: Iterable[Path] = ()  # Untracked files to omit from the snapshot.
    commit: str = ""  # The id of the snapshot commit, or "" until the first worktree is acquired.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(frozen=True)
class _PooledWorktree:
    worktree: GitWorktree
    lock_file: IO[bytes]  # Holds the lock that reserves the worktree's name for this process.


@dataclass(frozen=True)
class _AcquisitionTime:
    file_time_ns: int  # Read from the file system's clock, which may be coarser than the system clock.
    clock_offset_ns: int  # The result of `_get_clock_offset_ns`.


class WorktreePool:
    """Leases each worktree to one task at a time, and resets it to the baseline commit between tasks."""

    def __init__(self, manager: WorktreeManager) -> None:
        self._manager = manager
        self._default_baseline = ProjectBaseline()
        self._pooled_worktrees: dict[Path, _PooledWorktree] = {}  # Keyed by worktree root.
        self._idle_worktrees: list[GitWorktree] = []
        self._acquisition_times: dict[Path, _AcquisitionTime] = {}  # Keyed by worktree root.

    def get_unavailable_reason(self) -> str:
        """Return the reason why worktrees cannot be created in this workspace, or "" if they can."""
        try:
            self._manager.require_source_root(None)
        except DshError as error:
            return error.describe_problem()
        return ""

    async def acquire_worktree(self, baseline: ProjectBaseline | None = None) -> GitWorktree:
        """Lease a worktree whose files match `baseline`. The caller must return it with `release_worktree`."""
        worktree = await self._reuse_or_create_worktree(baseline or self._default_baseline)
        worktree.cwd.mkdir(parents=True, exist_ok=True)
        lock_fd = self._pooled_worktrees[worktree.root].lock_file.fileno()
        os.utime(lock_fd)
        self._acquisition_times[worktree.root] = _AcquisitionTime(os.fstat(lock_fd).st_ctime_ns, _get_clock_offset_ns())
        return worktree

    async def release_worktree(self, root: Path, name: str, message: str) -> WorktreeResult:
        """Commit the changes under `root` to the git branch `dsh/{name}`, and return the worktree to the pool.

        If some changes cannot be committed, the directory is preserved instead, and `error_message` gives its path.
        """
        worktree = self._pooled_worktrees[root].worktree
        if _is_unmodified(root, self._acquisition_times.pop(root)):
            self._idle_worktrees.append(worktree)
            return WorktreeResult(worktree.base_commit)
        git_branch = f"dsh/{name}"
        try:
            output = await self._manager.run_script(
                worktree,
                worktree_scripts.COMMIT_AND_RESET_SCRIPT,
                worktree.base_commit,
                git_branch,
                message,
                max_bytes=MAX_PATCH_BYTES,
            )
        except DshError as error:
            directory = self._preserve_directory(worktree, name)
            error_message = f"Could not save the task's changes to git. Its files are in {directory}. {error}"
            return WorktreeResult(worktree.base_commit, error_message=error_message)
        result, unsaved_paths = _parse_release_output(output, worktree.base_commit, git_branch)
        if unsaved_paths:
            directory = self._preserve_directory(worktree, name)
            error_message = f"These paths could not be committed: {unsaved_paths}. They are preserved in {directory}."
            return replace(result, error_message=error_message)
        self._idle_worktrees.append(worktree)
        return result

    async def close(self) -> None:
        """Remove the idle worktrees and release all locks."""
        for worktree in self._idle_worktrees:
            await self._remove_worktree(worktree)
        for pooled_worktree in self._pooled_worktrees.values():
            pooled_worktree.lock_file.close()

    async def _reuse_or_create_worktree(self, baseline: ProjectBaseline) -> GitWorktree:
        async with baseline.lock:
            if not baseline.commit:
                return await self._initialize_baseline(baseline)
        for worktree in reversed(self._idle_worktrees):
            if worktree.base_commit == baseline.commit:
                self._idle_worktrees.remove(worktree)
                return worktree
        return await self._create_worktree(worktree_scripts.CHECKOUT_COMMIT_SCRIPT, baseline.commit)

    async def _initialize_baseline(self, baseline: ProjectBaseline) -> GitWorktree:
        """Create and return a worktree with the project's current files, and set `baseline.commit` to its commit."""
        source_root = self._manager.require_source_root(None)
        await self._remove_stale_worktrees()
        exclude_flags = [
            "--exclude=/" + re.sub(r"([][*?\\ ])", r"\\\1", str(path.relative_to(source_root)))
            for path in baseline.excluded_paths
            if path.is_relative_to(source_root)
        ]
        worktree = await self._create_worktree(worktree_scripts.CHECKOUT_SNAPSHOT_SCRIPT, source_root, *exclude_flags)
        baseline.commit = worktree.base_commit
        return worktree

    async def _create_worktree(self, checkout_script: str, *arguments: str | Path) -> GitWorktree:
        worktree, lock_file = self._reserve_name()
        try:
            # A killed process may have left a worktree with this name. Its task will be rerun, so it can be deleted.
            await self._remove_worktree(worktree)
            worktree = await self._manager.add_worktree(worktree, checkout_script, *arguments, create_git_branch=False)
        except BaseException:
            lock_file.close()
            raise
        self._pooled_worktrees[worktree.root] = _PooledWorktree(worktree, lock_file)
        return worktree

    def _reserve_name(self) -> tuple[GitWorktree, IO[bytes]]:
        """Lock the lowest-numbered worktree name that no process holds. Return the worktree and its lock file."""
        index = 0
        while True:
            worktree = self._manager.resolve_worktree(f"{metadata.POOLED_WORKTREE_PREFIX}{index}")
            if lock_file := _try_lock_name(worktree):
                return worktree, lock_file
            index += 1

    async def _remove_stale_worktrees(self) -> None:
        """Remove the pooled worktrees that no process has locked. Killed processes leave these behind."""
        worktrees_directory = self._manager.resolve_worktree(metadata.POOLED_WORKTREE_PREFIX).root.parent
        for lock_path in worktrees_directory.glob("*.lock"):
            worktree = self._manager.resolve_worktree(lock_path.stem)
            if lock_file := _try_lock_name(worktree):
                with lock_file:
                    await self._remove_worktree(worktree)

    async def _remove_worktree(self, worktree: GitWorktree) -> None:
        admin_directory = metadata.find_worktree_git_directory(worktree.root)
        await run_in_thread(lambda: shutil.rmtree(worktree.root, ignore_errors=True))
        self._manager.remove_admin_directory(admin_directory)

    def _preserve_directory(self, worktree: GitWorktree, name: str) -> Path:
        """Remove `worktree` from the pool and from git, and return the plain directory that now holds its files."""
        admin_directory = metadata.find_worktree_git_directory(worktree.root)
        directory = worktree.root.rename(worktree.root.with_name(f"kept-{name}"))
        if admin_directory:
            (directory / ".git").unlink()
        self._manager.remove_admin_directory(admin_directory)
        self._pooled_worktrees.pop(worktree.root).lock_file.close()
        return directory


def _parse_release_output(output: bytes, base_commit: str, git_branch: str) -> tuple[WorktreeResult, str]:
    """Parse the output of COMMIT_AND_RESET_SCRIPT into the result and the formatted list of unsaved paths."""
    tip_commit, unsaved_paths, pre_rebase_commit, diff = output.split(b"\0", 3)
    raw_diff, _, patch = diff.partition(b"\0\0")
    error_message = ""
    if len(output) == MAX_PATCH_BYTES:
        patch = b""
        error_message = f"The patch exceeds {MAX_PATCH_BYTES:,} bytes and was omitted. Use the git branch instead."
    elif pre_rebase_commit:
        error_message = (
            f"The task left a rebase unfinished. The commit before the rebase is {pre_rebase_commit.decode()}."
        )
    result = WorktreeResult(
        base_commit,
        branch=None if tip_commit.decode() == base_commit else git_branch,
        files=os.fsdecode(raw_diff).split("\0")[1::2],
        patch=patch,
        error_message=error_message,
    )
    return result, format_unsaved_paths(os.fsdecode(unsaved_paths))


def _get_clock_offset_ns() -> int:
    """Return the offset of the system clock from the monotonic clock. It decreases if the system clock is set back."""
    return time.time_ns() - time.monotonic_ns()


def _is_unmodified(root: Path, since: _AcquisitionTime) -> bool:
    """Return True if timestamps prove that the worktree at `root` and its git directory are unchanged.

    This check avoids starting many git processes. It returns False when in doubt, for example for a large project.
    """
    if _get_clock_offset_ns() <= since.clock_offset_ns - _CLOCK_TOLERANCE_NS:
        return False  # The system clock was set back, so file timestamps are unreliable.
    pending_paths = [str(root), str(metadata.find_git_directory(root))]
    with contextlib.suppress(OSError):
        for _ in range(_MAX_SCANNED_PATHS):
            path = pending_paths.pop()
            path_stat = os.lstat(path)
            if path_stat.st_ctime_ns >= since.file_time_ns:
                return False
            if stat.S_ISDIR(path_stat.st_mode):
                pending_paths += [entry.path for entry in os.scandir(path)]
            if not pending_paths:
                return True
    return False


def _try_lock_name(worktree: GitWorktree) -> IO[bytes] | None:
    """Lock the name of `worktree` and return the open lock file, or return None if the name is already locked."""
    worktree.root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock_file = worktree.root.with_suffix(".lock").open("wb")
    if try_lock(lock_file):
        return lock_file
    lock_file.close()
    return None


def apply(ctx: Context) -> None:
    """Plugin entry point: register the worktree pool as a service."""
    pool = WorktreePool(ctx.service("dsh:worktrees", WorktreeManager))
    ctx.provide("dsh:worktree-pool", pool)
    ctx.on_unload(pool.close)
