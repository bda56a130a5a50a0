"""Converts a program's raw output to the text that a terminal would display, and detects binary data."""

import re

_ESCAPE_SEQUENCE = re.compile(
    rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P_^][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])|[\x07\x0e\x0f]"
)
_CURSOR_TO_LINE_START = re.compile(rb"\x1b\[[01]?G")
_OVERWRITTEN_TEXT = re.compile(rb"^.*\r(?=[^\r\n])", re.MULTILINE)
_OVERWRITING_CARRIAGE_RETURN = re.compile(rb"\r(?<=[^\r\n]\r)\r*[^\r\n]")
# A translation table that maps the control bytes that are unusual in text to 1, and all other bytes to 0.
_NON_TEXT_BYTE_TABLE = bytes(byte < 32 and byte not in b"\a\b\t\n\v\f\r\x0e\x0f\x1b" for byte in range(256))


def normalize_terminal_output(data: bytes) -> bytes:
    """Remove the escape sequences from `data`, and apply its carriage returns and backspaces."""
    if b"\x1b" in data or b"\x07" in data:
        data = _ESCAPE_SEQUENCE.sub(b"", _CURSOR_TO_LINE_START.sub(b"\r", data))
    if b"\r" in data:
        data = _OVERWRITTEN_TEXT.sub(b"", data).replace(b"\r", b"")
    if b"\x08" in data:
        data = b"\n".join(map(_apply_backspaces, data.split(b"\n")))
    return data


def has_line_overwrites(data: bytes) -> bool:
    """Return whether a carriage return in `data` causes text to be overwritten."""
    return b"\r" in data and bool(_OVERWRITING_CARRIAGE_RETURN.search(data))


def _apply_backspaces(line: bytes) -> bytes:
    """Remove each backspace together with the preceding character."""
    first_segment, *segments = line.decode(errors="surrogateescape").split("\b")
    chars = list(first_segment)
    for segment in segments:
        chars[-1:] = segment
    return "".join(chars).encode(errors="surrogateescape")


def find_binary_span(data: bytes) -> tuple[int, int] | None:
    """Return the start and end offsets of the binary part of `data`, or None. NUL-separated names count as text."""
    non_text_flags = data.translate(_NON_TEXT_BYTE_TABLE)
    start = non_text_flags.find(1)
    end = non_text_flags.rfind(1) + 1
    if start < 0 or end - start < 32 or non_text_flags.count(1) * 20 < end - start:
        return None
    span = data[start:end]
    if b"\0\0\0" not in span and span.decode(errors="replace").count("\ufffd") * 50 < len(span):
        return None
    return data.rfind(b"\n", 0, start) + 1, end
