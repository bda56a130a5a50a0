"""A replacement for stdout and stderr that sends the output of plugins to the scrollback."""

import asyncio
import contextlib
import io
from collections.abc import Callable

from dsh_cli.util.text import escape_control_chars


class RedirectedStream(io.StringIO):
    """A text stream that any thread can write to. It passes complete lines to `print_text` on the event loop."""

    def __init__(self, print_text: Callable[[str], None]) -> None:
        super().__init__()
        self._print_text = print_text
        self._loop = asyncio.get_running_loop()
        self._partial_line = ""

    def write(self, text: str) -> int:
        complete_lines, newline, self._partial_line = (self._partial_line + text).rpartition("\n")
        if newline:
            with contextlib.suppress(RuntimeError):  # A thread can still write after the event loop has closed.
                self._loop.call_soon_threadsafe(self._print_text, escape_control_chars(complete_lines + newline))
        return len(text)
