"""Truncates long command output to its head, its error lines, its tail and the path of a file with all of it."""

import contextlib
import functools
import re
import tempfile
from collections import deque

from dsh_cli.core.session import Session
from dsh_cli.plugins.context import spill
from dsh_cli.util.text import escape_control_chars

MAX_UNTRUNCATED_BYTES = 30_720
MAX_EXCERPT_BYTES = 8_000
MAX_SPILL_FILE_BYTES = 64_000_000
_ERROR_LINES_PER_END = 10  # An excerpt keeps this many of the first error lines, and as many of the last.
_MAX_CANDIDATES_PER_KEYWORD = 4_000  # Bounds the work for a block of very many short lines.

_ERROR_KEYWORDS = (b"err", b"fail", b"fatal", b"panic", b"exception", b"traceback", b"not ok", b"\ne  ")
_ERROR_LINE = re.compile(
    rb"(?i:\b(?:error|fail|failed|failure|fatal|panic|panicked|exception|traceback)\b)"
    rb"|[a-z](?:Error|Exception)\b|\bERR!|^E  |^not ok"
)
_PASSED_TEST_LINE = re.compile(rb"\bPASS(?:ED)?\b|\.\.\. ok$|^ok ")


class OutputExcerpt:
    """Accumulates output, and keeps at most `max_buffer_bytes` of the complete copy in RAM."""

    def __init__(self, max_buffer_bytes: int) -> None:
        self._max_untruncated_bytes = min(MAX_UNTRUNCATED_BYTES, max_buffer_bytes)
        self._max_excerpt_bytes = min(MAX_EXCERPT_BYTES, max_buffer_bytes)
        self._spool_file = tempfile.SpooledTemporaryFile(max_size=max_buffer_bytes)  # noqa: SIM115
        self._head = b""
        self._tail = b""
        self._total_bytes = 0
        self._spooled_bytes = 0
        self._newline_count = 0
        # Both collections hold (line number, line).
        self._first_errors: list[tuple[int, bytes]] = []
        self._last_errors: deque[tuple[int, bytes]] = deque(maxlen=_ERROR_LINES_PER_END)

    def append(self, data: bytes) -> None:
        # Spooling stops after a failed write, so that the file never has a gap.
        if self._spooled_bytes == self._total_bytes < MAX_SPILL_FILE_BYTES:
            with contextlib.suppress(OSError):
                self._spooled_bytes += self._spool_file.write(data[: MAX_SPILL_FILE_BYTES - self._total_bytes])
        self._collect_errors(data)
        self._head += data[: self._max_untruncated_bytes - len(self._head)]
        self._tail = (self._tail + data[-self._max_excerpt_bytes :])[-self._max_excerpt_bytes :]
        self._total_bytes += len(data)
        self._newline_count += data.count(b"\n")

    def finalize_text(self, session: Session) -> str:
        """Return the whole output if it is short, or else an excerpt. Nothing can be appended afterwards."""
        data = self._head if self._total_bytes <= self._max_untruncated_bytes else self._build_excerpt(session)
        with contextlib.suppress(OSError):
            self._spool_file.close()
        return escape_control_chars(data.decode(errors="replace")).rstrip("\n")

    def _collect_errors(self, data: bytes) -> None:
        line_starts = _find_error_line_starts(data)
        if len(line_starts) > _ERROR_LINES_PER_END * 20:
            del line_starts[_ERROR_LINES_PER_END * 10 : -_ERROR_LINES_PER_END * 10]
        line_number = self._newline_count + 1
        previous_start = 0
        for line_start in line_starts:
            line_number += data.count(b"\n", previous_start, line_start)
            previous_start = line_start
            line = data[line_start : line_start + 200].partition(b"\n")[0]
            if any(line == known_line for _, known_line in (*self._first_errors, *self._last_errors)):
                continue
            if len(self._first_errors) < _ERROR_LINES_PER_END:
                self._first_errors.append((line_number, line))
            else:
                self._last_errors.append((line_number, line))

    def _build_excerpt(self, session: Session) -> bytes:
        head = self._head[: self._max_excerpt_bytes // 4]
        head = head[: head.rfind(b"\n") + 1] or head + b"\n"
        error_lines = [
            b"%d: %s\n" % (line_number, line)
            for line_number, line in (*self._first_errors, *self._last_errors)
            if line not in head
        ]
        while sum(map(len, error_lines)) > self._max_excerpt_bytes * 2 // 5:
            del error_lines[len(error_lines) // 2]
        tail = self._tail[-(self._max_excerpt_bytes - len(head) - sum(map(len, error_lines))) :]
        tail = tail.partition(b"\n")[2] or tail
        error_lines = [line for line in error_lines if line.partition(b": ")[2] not in tail]
        line_count = self._newline_count
        if not self._tail.endswith(b"\n"):
            line_count += 1
        location = self._save_full_output(session)
        annotation = f"[Truncated: {line_count:,} lines, {self._total_bytes:,} bytes in total. {location}]\n"
        parts = [head, annotation.encode(errors="replace")]
        if error_lines:
            parts += [b"[Omitted lines that look like errors:]\n", *error_lines, b"[Last lines:]\n"]
        return b"".join([*parts, tail])

    def _save_full_output(self, session: Session) -> str:
        """Save the full output in a spill file. Return a sentence with its path or the reason for the failure."""
        try:
            path = spill.save_spill_file(session, self._spool_file)
        except OSError as error:
            return f"The full output could not be saved: {error.strerror}"
        if self._spooled_bytes == self._total_bytes:
            return f"Full output: {path}"
        return f"The first {self._spooled_bytes:,} bytes are in {path}"


def _is_error_line(line: bytes) -> bool:
    return not _PASSED_TEST_LINE.search(line) and bool(_ERROR_LINE.search(line))


def _find_error_line_starts(data: bytes) -> list[int]:
    """Return the sorted offsets of the lines in `data` that look like errors.

    A substring search selects the candidate lines, because _ERROR_LINE is too slow to run on all of a large output.
    """
    lowercase_data = data.lower()
    is_error_line = functools.cache(_is_error_line)
    line_starts = set()
    for keyword in _ERROR_KEYWORDS:
        index = lowercase_data.find(keyword)
        for _ in range(_MAX_CANDIDATES_PER_KEYWORD):
            if index < 0:
                break
            line_start = data.rfind(b"\n", 0, index + 1) + 1
            line_end = data.find(b"\n", index + 1)
            if line_end < 0:
                line_end = len(data)
            if is_error_line(data[line_start : min(line_end, line_start + 1000)]):
                line_starts.add(line_start)
            index = lowercase_data.find(keyword, line_end)
    return sorted(line_starts)
