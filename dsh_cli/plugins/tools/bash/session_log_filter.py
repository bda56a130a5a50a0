"""Keeps matches in session logs out of the results when the model searches the workspace."""

import os
import re
from pathlib import Path


class SessionLogFilter:
    """Filters the output of one command. Nothing is removed if `command` names `log_directory` explicitly."""

    def __init__(self, log_directory: Path, command: str) -> None:
        self._directory_name = b"" if log_directory.name in command else os.fsencode(log_directory.name)
        self.environment: dict[str, str] = {}
        # This variable makes prelude.sh exclude the directory from grep. Only the default name is excluded, because
        # a source directory could have the same name as a custom log directory.
        if self._directory_name == b".sessions" and "grep" in command:
            self.environment["DSH_SKIP_SESSIONS"] = "1"
        self._log_match_pattern = re.compile(
            rb"^(?:/[^\n:]*/|[^\s:]*/)?%b/[0-9a-f]{12}\.(?:jsonl|files/[\w-]+\.(?:txt|log))[:-].*\n?"
            % re.escape(self._directory_name),
            re.MULTILINE,
        )
        self._is_inside_match = False

    def remove_log_matches(self, block: bytes) -> bytes:
        """Remove the lines of `block` that start with the path of a session file. A line may span several blocks.

        This handles the searches that prelude.sh does not affect, such as `find | xargs grep`.
        """
        if self._is_inside_match:
            _, newline, block = block.partition(b"\n")
            self._is_inside_match = not newline
        if not self._directory_name or self._directory_name not in block:
            return block
        self._is_inside_match = bool(self._log_match_pattern.match(block, block.rfind(b"\n") + 1))
        return self._log_match_pattern.sub(b"", block)
