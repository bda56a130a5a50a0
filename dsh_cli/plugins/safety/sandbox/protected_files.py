"""Detecting and reverting changes to the protected files that the backend cannot make read-only."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

_MAX_FILE_BYTES = 4_000_000
_MAX_FILE_COUNT = 500

# The mode and content of a regular file, or the mode and target of a symbolic link.
type _FileState = tuple[int, bytes]


class ProtectedFileSnapshot:
    """The state of the files at and below `paths` when the snapshot was created."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = list(paths)
        self._original_states = _read_file_states(self._paths)

    def find_changed_paths(self) -> list[Path]:
        """Return the files that were created, modified or deleted since the snapshot."""
        current_states = _read_file_states(self._paths)
        all_paths = current_states.keys() | self._original_states.keys()
        changed_paths = sorted(
            path for path in all_paths if current_states.get(path) != self._original_states.get(path)
        )
        # Deleting a whole repository is allowed, because it leaves no hook or configuration that git could run.
        return [path for path in changed_paths if path in current_states or not _is_repository_deleted(path)]

    def restore_changed_files(self, get_backup_root: Callable[[], Path]) -> str:
        """Restore the changed files, and return a clause that describes the result, or "" if none changed.

        The changed versions are moved to a new directory in `get_backup_root()`, in case the user made the changes.
        """
        changed_paths = self.find_changed_paths()
        if not changed_paths:
            return ""
        path_list = ", ".join(map(str, changed_paths))
        try:
            backup_directory = Path(tempfile.mkdtemp(dir=get_backup_root(), prefix="put-back-"))
            for index, path in enumerate(changed_paths):
                if os.path.lexists(path):
                    shutil.move(path, backup_directory / f"{index}-{path.name}")
                if path in self._original_states:
                    _recreate_file(path, *self._original_states[path])
        except OSError as error:
            return f"dsh could not restore {path_list} ({error.strerror})"
        return f"dsh restored {path_list} (any changed version is saved in {backup_directory})"


def _is_repository_deleted(deleted_path: Path) -> bool:
    """Return whether `deleted_path` is a `.git` entry, or was in a git directory that no longer exists."""
    git_directories = (
        directory
        for directory in deleted_path.parents
        if directory.name == ".git" or directory.parent.name in ("worktrees", "modules")
    )
    return deleted_path.name == ".git" or not all(map(Path.exists, git_directories))


def _read_file_states(paths: list[Path]) -> dict[Path, _FileState]:
    """Read `paths` and the contents of directories among them, skipping git's sample hooks and large files."""
    states: dict[Path, _FileState] = {}
    queued_paths = list(paths)
    for path in queued_paths:
        with contextlib.suppress(OSError):
            stat_result = path.lstat()
            mode = stat_result.st_mode
            if stat.S_ISLNK(mode):
                states[path] = (mode, os.fsencode(path.readlink()))
            elif stat.S_ISDIR(mode) and len(queued_paths) < _MAX_FILE_COUNT:
                queued_paths += [child for child in path.iterdir() if child.suffix != ".sample"]
            elif stat.S_ISREG(mode) and stat_result.st_size <= _MAX_FILE_BYTES:
                states[path] = (mode, path.read_bytes())
    return states


def _recreate_file(path: Path, mode: int, content: bytes) -> None:
    """Create a regular file or a symbolic link at `path`. Raise OSError if an ancestor is now a symbolic link."""
    path.parent.mkdir(exist_ok=True)
    if path.parent.resolve() != path.parent:
        raise OSError(0, "a parent directory is now a symbolic link")
    if stat.S_ISLNK(mode):
        path.symlink_to(os.fsdecode(content))
    else:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
            os.fchmod(file.fileno(), stat.S_IMODE(mode))
