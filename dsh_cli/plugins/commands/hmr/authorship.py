"""Detects files that the agent may have modified: those that changed during a turn or one of its background jobs."""

import contextlib
import math
import time
from collections.abc import Iterable
from pathlib import Path

from dsh_cli.config.files import read_bytes
from dsh_cli.config.trust import compute_sha256
from dsh_cli.core.errors import UsageError

_CLOCK_TOLERANCE_SECONDS = 0.02  # File timestamps come from a coarser clock than `time.time`.


class AuthorshipTracker:
    """Collects in `untrusted_paths` the tracked files that changed while the agent was active."""

    def __init__(self) -> None:
        self.untrusted_paths: set[Path] = set()  # A later edit by the user does not remove a path.
        self._digests: dict[Path, str | None] = {}
        self._activity_intervals: list[tuple[float, float]] = []  # An interval in progress ends at infinity.

    @property
    def tracked_paths(self) -> set[Path]:
        return set(self._digests)

    @property
    def _is_agent_active(self) -> bool:
        return bool(self._activity_intervals) and self._activity_intervals[-1][1] == math.inf

    def begin_agent_activity(self) -> None:
        if not self._is_agent_active:
            self.scan_files(())
            self._activity_intervals.append((time.time() - _CLOCK_TOLERANCE_SECONDS, math.inf))

    def end_agent_activity(self) -> None:
        if self._is_agent_active:
            self.scan_files(())
            start_time, _ = self._activity_intervals[-1]
            self._activity_intervals[-1] = (start_time, time.time())

    def scan_files(self, additional_paths: Iterable[Path]) -> None:
        """Start tracking `additional_paths`, and check all files: tracked files by digest, and new ones by ctime."""
        for path in {*self._digests, *additional_paths}:
            digest = _hash_file(path)
            if path in self._digests:
                is_untrusted = self._is_agent_active and digest != self._digests[path]
            else:
                is_untrusted = self._was_changed_during_activity(path)
            if is_untrusted:
                self.untrusted_paths.add(path)
            self._digests[path] = digest

    def _was_changed_during_activity(self, path: Path) -> bool:
        try:
            change_times = (path.stat().st_ctime, path.lstat().st_ctime)
        except OSError:
            return False
        return any(start <= ctime <= end for start, end in self._activity_intervals for ctime in change_times)


def _hash_file(path: Path) -> str | None:
    """Return the SHA-256 of `path`, or None if it is not a readable file."""
    with contextlib.suppress(UsageError, OSError):
        if path.is_file():
            return compute_sha256(read_bytes(path))
    return None
