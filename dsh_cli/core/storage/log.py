"""The session log: an append-only file of records, locked against a second writer."""

import contextlib
import fcntl
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from dsh_cli.core.errors import StorageError, UsageError
from dsh_cli.core.records import Record
from dsh_cli.core.storage import codec
from dsh_cli.util.files import fsync_directory, get_stat_signature, release_lock, stage_replacement, try_lock

_GITIGNORE_CONTENT = "/.gitignore\n/*.jsonl\n/*.files/\n/*.tmp\n"


class SessionLog:
    """The log file of one session.

    The file is inside the workspace, where `git clean -x` or a project-wide `sed -i` can delete or modify it. While the
    log is open, it is therefore mirrored to an anonymous backup file, from which it is restored.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.truncated_bytes = 0  # The length of the incomplete last line that `open` discarded.
        self._fd: int | None = None
        self._backup_file: IO[bytes] | None = None
        self._stat_signature: tuple[int, int, int] | None = None  # Taken after this object's last write.
        self._size_bytes = 0
        self._record_count = 0
        self._needs_fsync = False

    @property
    def is_open(self) -> bool:
        return self._fd is not None

    def create(self, records: Sequence[Record]) -> None:
        """Create the file with `records` as its content, and keep it open and locked."""
        lines = [codec.encode_record(record, index)[1] for index, record in enumerate(records)]
        data = b"".join(lines)
        with self._wrap_write_errors():
            self._replace_file(lambda fd: _write_at_offset(fd, data, 0))
            self._create_backup()
        self._size_bytes = len(data)
        self._record_count = len(lines)

    def open(self, apply_record: Callable[[Record], None], validate: Callable[[], None]) -> None:
        """Lock the file, pass each record to `apply_record`, and then call `validate`.

        An incomplete last line is discarded once `validate` has returned. Any other invalid line raises StorageError.
        """
        try:
            self._fd = os.open(self.path, os.O_RDWR | os.O_NOFOLLOW)
            if not try_lock(self._fd):
                raise UsageError(f"Session {self.path.stem} is open in another dsh process. Close it there first.")
            self._replay_records(self._fd, apply_record, validate)
            with self._wrap_write_errors():
                self._create_backup()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise StorageError(f"Cannot open {self.path}: {error.strerror}.") from None
            raise

    def append(self, records: Sequence[Record]) -> list[Record]:
        """Write all of `records` or none, and return them as they are stored."""
        encoded = self._encode_records(records)
        data = b"".join(line for _, line in encoded)
        with self._wrap_write_errors():
            self._restore_if_modified()
            assert self._fd is not None and self._backup_file
            try:
                _write_at_offset(self._fd, data, self._size_bytes)
                _write_at_offset(self._backup_file.fileno(), data, self._size_bytes)
            except OSError:
                os.ftruncate(self._fd, self._size_bytes)
                self._backup_file.truncate(self._size_bytes)
                raise
            finally:
                self._stat_signature = get_stat_signature(os.fstat(self._fd))
        self._size_bytes += len(data)
        self._record_count += len(records)
        self._needs_fsync = True
        return [record for record, _ in encoded]

    def sync(self) -> None:
        """Flush the appended records to disk."""
        with self._wrap_write_errors():
            self._restore_if_modified()
            if self._fd is not None and self._needs_fsync:
                os.fsync(self._fd)
        self._needs_fsync = False

    def read_records(self) -> Iterator[tuple[float, Record]]:
        """Return the timestamps and records that have been written so far. The iterator excludes later appends."""
        self.sync()

        def iter_records(record_count: int) -> Iterator[tuple[float, Record]]:
            with self.path.open("rb") as file:
                lines = filter(bytes.strip, file)
                yield from map(codec.decode_timestamped_record, lines, range(record_count), strict=False)

        return iter_records(self._record_count)

    def close(self) -> None:
        if self._backup_file:
            with contextlib.suppress(OSError, StorageError):
                if self.path.exists():  # A missing log is not restored, since the user may have deleted the session.
                    self._restore_if_modified()
            self._backup_file.close()
        if self._fd is not None:
            release_lock(self._fd)
            os.close(self._fd)
        self._fd = None
        self._backup_file = None

    def _encode_records(self, records: Sequence[Record]) -> list[tuple[Record, bytes]]:
        """Encode `records` with the sequence numbers that follow the last logged record."""
        return [codec.encode_record(record, index) for index, record in enumerate(records, self._record_count)]

    def _create_backup(self) -> None:
        assert self._fd is not None
        self._stat_signature = get_stat_signature(os.fstat(self._fd))
        backup_file = tempfile.TemporaryFile(dir=self.path.parent, buffering=0)  # noqa: SIM115
        _copy_content(self._fd, backup_file.fileno())
        self._backup_file = backup_file

    def _restore_if_modified(self) -> None:
        """Restore the log from the backup if another process has changed, replaced or deleted it."""
        assert self._fd is not None and self._backup_file
        with contextlib.suppress(FileNotFoundError):
            current_stat = self.path.lstat()
            if get_stat_signature(current_stat) == self._stat_signature:
                return
            if not os.path.samestat(current_stat, os.fstat(self._fd)) and is_locked(self.path):
                raise StorageError(
                    f"{self.path} was replaced and is open in another dsh process. Continue the session there."
                )
        self._replace_file(functools.partial(_copy_content, self._backup_file.fileno()))

    def _replay_records(self, fd: int, apply_record: Callable[[Record], None], validate: Callable[[], None]) -> None:
        """Apply and validate the records in the file, and then repair its last line if that is incomplete."""
        ends_with_newline = True
        with os.fdopen(os.dup(fd), "rb") as file:
            for line_number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        apply_record(codec.decode_record(line, self._record_count))
                        self._record_count += 1
                except codec.NewerFormatError as error:
                    raise StorageError(f"Cannot read {self.path}: {error}. Upgrade dsh.") from None
                except ValueError as error:
                    if line.endswith(b"\n") or line_number == 1:
                        raise StorageError(
                            f"{self.path} is corrupt at line {line_number}: {error}. The file is unchanged. "
                            "Fix that line, or back up the file and delete that line and all later lines "
                            "to resume from the last valid record."
                        ) from None
                    self.truncated_bytes = len(line)
                    break
                self._size_bytes += len(line)
                ends_with_newline = line.endswith(b"\n")
        validate()
        if self.truncated_bytes:
            os.ftruncate(fd, self._size_bytes)
        if not ends_with_newline:
            self._size_bytes += os.pwrite(fd, b"\n", self._size_bytes)

    def _replace_file(self, write_content: Callable[[int], None]) -> None:
        """Have `write_content` fill a new file, and rename that to `path` only once it is locked and complete."""
        directory = self.path.parent
        ensure_log_directory(directory)
        with contextlib.ExitStack() as cleanup_on_error:
            with stage_replacement(self.path) as temporary_path:
                fd = os.open(temporary_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                cleanup_on_error.callback(os.close, fd)
                fcntl.flock(fd, fcntl.LOCK_EX)  # Held until `close`, so `hold_lock` does not fit.
                write_content(fd)
                os.fsync(fd)
            cleanup_on_error.pop_all()
        if self._fd is not None:
            os.close(self._fd)
        self._fd = fd
        self._stat_signature = get_stat_signature(os.fstat(fd))
        fsync_directory(directory)

    @contextlib.contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Cannot save the session in {self.path.parent}: {error.strerror}. Earlier records are intact. "
                "Free some disk space, or set `persistenceRoot` in the `stdio-agent` entry of cordis.yml "
                "to a writable directory."
            ) from None


def ensure_log_directory(directory: Path) -> None:
    """Create the private `directory` for session logs, with a .gitignore file that excludes them."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    gitignore_path = directory / ".gitignore"
    if gitignore_path.is_symlink():
        return
    if not gitignore_path.exists() or gitignore_path.stat().st_size == 0:
        gitignore_path.write_text(_GITIGNORE_CONTENT)


def is_locked(path: Path) -> bool:
    """Return whether the file at `path` is locked through another handle."""
    with path.open("rb") as file:
        return not try_lock(file)


def _write_at_offset(fd: int, data: bytes, offset: int) -> None:
    written_bytes = 0
    while written_bytes < len(data):
        written_bytes += os.pwrite(fd, memoryview(data)[written_bytes:], offset + written_bytes)


def _copy_content(source_fd: int, target_fd: int) -> None:
    with os.fdopen(os.dup(source_fd), "rb") as source, os.fdopen(os.dup(target_fd), "wb") as target:
        source.seek(0)
        shutil.copyfileobj(source, target)
