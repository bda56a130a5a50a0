"""The input history of a project, stored in the user state directory with one JSON list per line.

Each list alternates typed and pasted text. A recalled paste is therefore collapsed again, and its content is still not
parsed as a command.
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from prompt_toolkit.history import History

from dsh_cli.repl.terminal.pastes import PasteStore
lazy from dsh_cli.util.paths import find_workspace_root, get_user_state_directory, hash_path

MAX_ENTRIES = 1_000
MAX_ENTRY_CHARS = 100_000


class InputHistory(History):
    """A prompt-toolkit history that masks secrets and preserves collapsed pastes."""

    def __init__(self, paste_store: PasteStore) -> None:
        super().__init__()
        self._paste_store = paste_store

    def load_history_strings(self) -> Iterator[str]:
        """Yield the entries, newest first. Trim the file if it has more than twice MAX_ENTRIES lines."""
        lines: list[bytes] = []
        with contextlib.suppress(OSError):
            lines = self._path.read_bytes().splitlines(keepends=True)
            if len(lines) > MAX_ENTRIES * 2:
                self._path.write_bytes(b"".join(lines[-MAX_ENTRIES:]))
        for line in reversed(lines[-MAX_ENTRIES:]):
            with contextlib.suppress(ValueError, TypeError, AttributeError):
                yield self._paste_store.join_segments(json.loads(line))

    def store_string(self, string: str) -> None:
        """Do nothing. Entries are written by `save_entry`, whose caller knows which secrets to mask."""

    def save_entry(self, collapsed_text: str, mask_secrets: Callable[[str], str]) -> None:
        """Append `collapsed_text` to the file, unless it exceeds MAX_ENTRY_CHARS with its pastes expanded."""
        segments = [mask_secrets(segment) for segment in self._paste_store.split_segments(collapsed_text)]
        if sum(map(len, segments)) > MAX_ENTRY_CHARS:
            return
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "w") as file:
                file.write(f"{json.dumps(segments)}\n")

    @functools.cached_property
    def _path(self) -> Path:
        """The history file. It is located on first use, so that util.paths is imported after the first frame."""
        return get_user_state_directory() / "history" / f"{hash_path(find_workspace_root(Path.cwd()))}.jsonl"
