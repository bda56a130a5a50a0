"""Atomic file replacement and advisory file locks."""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

type FileHandle = int | IO[Any]


def get_stat_signature(stat: os.stat_result) -> tuple[int, int, int]:
    """Return a value that differs once the file has been changed or replaced."""
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def fsync_directory(directory: Path) -> None:
    """Make a rename in `directory` survive a power failure, on file systems that support it."""
    with contextlib.suppress(OSError):
        fd = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def try_lock(file: FileHandle) -> bool:
    """Take an exclusive lock on `file` without waiting. Return False if it is locked through another handle."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def release_lock(file: FileHandle) -> None:
    """Release the lock on `file`. Closing is not enough while a child process that is starting shares the handle."""
    fcntl.flock(file, fcntl.LOCK_UN)


@contextlib.contextmanager
def hold_lock(path: Path, open_flags: int = os.O_RDONLY) -> Iterator[None]:
    """Wait for an exclusive lock on the file or directory `path`, and hold it within the block."""
    fd = os.open(path, open_flags, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        release_lock(fd)
        os.close(fd)


@contextlib.contextmanager
def stage_replacement(path: Path, temporary_name: str = "") -> Iterator[Path]:
    """Yield an unused path beside `path`, and rename it over `path` if the block succeeds. Otherwise delete it.

    By default the temporary name is random. Give `temporary_name` if a lock excludes other writers: a file that a
    killed process left under that name is then removed.
    """
    temporary_path = path.with_name(temporary_name or f".dsh-{secrets.token_hex(8)}.tmp")
    if temporary_name:
        temporary_path.unlink(missing_ok=True)
    try:
        yield temporary_path
        temporary_path.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
        raise


def write_atomically(
    path: Path, data: bytes, *, mode: int = 0o666, durable: bool = False, temporary_name: str = ""
) -> None:
    """Replace `path` with `data`, so that readers see the old or the new content. With `durable`, wait for the disk."""
    with (
        stage_replacement(path, temporary_name) as temporary_path,
        os.fdopen(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file,
    ):
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    if durable:
        fsync_directory(path.parent)
