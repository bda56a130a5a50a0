"""Restoring the closed session logs that a command modified, for backends that cannot protect them.

An open log is not backed up here, because its writer keeps a copy and restores the log itself.
"""

import contextlib
import os
import shutil
from pathlib import Path

from dsh_cli.core.storage.log import is_locked


class SessionLogBackups:
    """Keeps a copy in `backup_directory` of each closed session log in `log_directory`."""

    def __init__(self, log_directory: Path, backup_directory: Path) -> None:
        self._log_directory = log_directory
        self._backup_directory = backup_directory

    def update_backups(self) -> None:
        """Copy each closed log that differs from its backup. Delete the outdated backups of open or deleted logs."""
        self._backup_directory.mkdir(parents=True, exist_ok=True)
        for name in self._find_differing_names():
            log_path = self._log_directory / name
            backup_path = self._backup_directory / name
            backup_path.unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                if not is_locked(log_path):
                    shutil.copy2(log_path, backup_path)

    def restore_modified_logs(self) -> str:
        """Restore the modified or deleted logs, and return a clause that describes the result, or "" if there are none.

        A log that was only appended to is kept, because its session was resumed while the command ran.
        """
        modified_names = [
            name
            for name in self._find_differing_names()
            if (self._backup_directory / name).exists() and not self._starts_with_backup(name)
        ]
        if not modified_names:
            return ""
        try:
            for name in modified_names:
                self._log_directory.mkdir(mode=0o700, exist_ok=True)
                (self._log_directory / name).unlink(missing_ok=True)
                shutil.copy2(self._backup_directory / name, self._log_directory / name)
        except OSError as error:
            return f"dsh could not restore the session logs from {self._backup_directory} ({error.strerror})"
        return "dsh restored the session logs"

    def _find_differing_names(self) -> set[str]:
        signatures = _read_log_signatures(self._log_directory) ^ _read_log_signatures(self._backup_directory)
        return {name for name, *_ in signatures}

    def _starts_with_backup(self, name: str) -> bool:
        with contextlib.suppress(OSError):
            return (self._log_directory / name).read_bytes().startswith((self._backup_directory / name).read_bytes())
        return False


def _read_log_signatures(directory: Path) -> set[tuple[str, int, int]]:
    """Return the name, size and mtime of each log in `directory`, or an empty set if it cannot be read."""
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        logs = (entry for entry in entries if entry.name.endswith(".jsonl") and entry.is_file(follow_symlinks=False))
        return {(log.name, log.stat().st_size, log.stat().st_mtime_ns) for log in logs}
    return set()
