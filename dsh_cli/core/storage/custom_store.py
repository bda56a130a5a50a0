"""Stores sessions in a user-supplied backend, such as a database, instead of in files."""

import contextlib
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from dsh_cli.core.errors import DshError, StorageError, UsageError
from dsh_cli.core.records import Record
from dsh_cli.core.storage import codec
from dsh_cli.core.storage.file_store import SessionStore, StoredSession, parse_header
from dsh_cli.core.storage.log import SessionLog


class Storage(Protocol):
    """A backend for session logs and session metadata. One Dsh uses it at a time, but from several threads.

    The session metadata (`card`) is one small text per session, in which the session tree keeps its mutable state.
    """

    def ids(self) -> Iterable[str]:
        """Return the ids of all stored sessions."""

    def lines(self, session_id: str) -> Iterable[str]:
        """Return the log lines of the session in the order of appending, or no lines if `session_id` is unknown."""

    def append(self, session_id: str, lines: Sequence[str]) -> None:
        """Append `lines` to the session's log atomically, and persist them before returning."""

    def card(self, session_id: str) -> str | None:
        """Return the session metadata that `put_card` last stored, or None."""

    def put_card(self, session_id: str, text: str) -> None:
        """Replace the session metadata with `text`."""

    def remove(self, session_id: str) -> None:
        """Delete the session's log lines and metadata."""


class MemoryStorage:
    """A Storage that keeps sessions in RAM. Use it in tests, or as a reference implementation."""

    def __init__(self) -> None:
        self._lines_by_id: dict[str, list[str]] = {}
        self._metadata_by_id: dict[str, str] = {}

    def ids(self) -> list[str]:
        return [*self._lines_by_id]

    def lines(self, session_id: str) -> list[str]:
        return [*self._lines_by_id.get(session_id, ())]

    def append(self, session_id: str, lines: Sequence[str]) -> None:
        self._lines_by_id.setdefault(session_id, []).extend(lines)

    def card(self, session_id: str) -> str | None:
        return self._metadata_by_id.get(session_id)

    def put_card(self, session_id: str, text: str) -> None:
        self._metadata_by_id[session_id] = text

    def remove(self, session_id: str) -> None:
        self._lines_by_id.pop(session_id, None)
        self._metadata_by_id.pop(session_id, None)


class CustomSessionStore(SessionStore):
    """A SessionStore on top of `storage`. Long output still goes to files under `root`, for shell commands to read."""

    def __init__(self, root: Path, storage: Storage) -> None:
        super().__init__(root)
        self.storage = storage
        self.open_ids: set[str] = set()
        self._metadata_lock = threading.Lock()

    def list_ids(self) -> list[str]:
        with _wrap_backend_errors():
            return [*self.storage.ids()]

    def find_session(self, session_id: str) -> StoredSession | None:
        first_line = next(self._read_lines(session_id), None)
        if not first_line:
            return None
        header = parse_header(first_line)
        return StoredSession(self.root, session_id, header.created if header else 0, header)

    def get_log(self, session_id: str) -> SessionLog:
        return _CustomSessionLog(self, session_id)

    def is_open(self, session_id: str) -> bool:
        return session_id in self.open_ids

    def remove_session(self, session_id: str) -> None:
        with _wrap_backend_errors():
            self.storage.remove(session_id)
        shutil.rmtree(self.root / f"{session_id}.files", ignore_errors=True)

    def read_metadata(self, session_id: str) -> bytes:
        with _wrap_backend_errors():
            return (self.storage.card(session_id) or "").encode()

    def list_ids_with_metadata(self) -> list[str]:
        return self.list_ids()

    def update_metadata(self, session_id: str, transform: Callable[[bytes], bytes]) -> None:
        with self._metadata_lock, _wrap_backend_errors():
            old_metadata = self.read_metadata(session_id)
            new_metadata = transform(old_metadata)
            if new_metadata != old_metadata:
                self.storage.put_card(session_id, new_metadata.decode())

    def _read_lines(self, session_id: str) -> Iterator[bytes]:
        with _wrap_backend_errors():
            yield from (f"{line}\n".encode() for line in self.storage.lines(session_id))

    def _list_owned_sessions(self) -> Iterable[StoredSession]:
        return self.list_sessions()


class _CustomSessionLog(SessionLog):
    """A SessionLog whose lines are in a Storage. No file exists at `path`."""

    def __init__(self, store: CustomSessionStore, session_id: str) -> None:
        super().__init__(store.root / f"{session_id}.jsonl")
        self._store = store
        self._session_id = session_id
        self._is_open = False

    @property
    def is_open(self) -> bool:
        return self._is_open

    def create(self, records: Sequence[Record]) -> None:
        self.append(records)
        self._mark_open()

    def open(self, apply_record: Callable[[Record], None], validate: Callable[[], None]) -> None:
        if self._store.is_open(self._session_id):
            raise UsageError(f"Session {self._session_id} is already open. Close it first.")
        with _wrap_backend_errors():
            for record in self._store.read_records(self._session_id):
                apply_record(record)
                self._record_count += 1
        validate()
        self._mark_open()

    def append(self, records: Sequence[Record]) -> list[Record]:
        encoded = self._encode_records(records)
        with _wrap_backend_errors():
            self._store.storage.append(self._session_id, [line.decode().removesuffix("\n") for _, line in encoded])
        self._record_count += len(records)
        return [record for record, _ in encoded]

    def sync(self) -> None:
        """Do nothing, since `Storage.append` persists its lines before it returns."""

    def read_records(self) -> Iterator[tuple[float, Record]]:
        lines = self._store._read_lines(self._session_id)
        return map(codec.decode_timestamped_record, lines, range(self._record_count), strict=False)

    def close(self) -> None:
        if self._is_open:
            self._store.open_ids.discard(self._session_id)
        self._is_open = False

    def _mark_open(self) -> None:
        self._is_open = True
        self._store.open_ids.add(self._session_id)


@contextlib.contextmanager
def _wrap_backend_errors() -> Iterator[None]:
    """Convert any exception other than a DshError to a StorageError."""
    try:
        yield
    except DshError:
        raise
    except Exception as error:
        raise StorageError(f"The storage backend failed: {type(error).__name__}: {error}.") from error
