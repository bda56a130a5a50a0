"""Keyboard input that resolves two ambiguities in what terminals send: Esc or Alt, and pasted or typed text."""

import itertools
import re
import select
from collections.abc import Iterator

from prompt_toolkit.input.ansi_escape_sequences import ANSI_SEQUENCES
from prompt_toolkit.input.vt100 import Vt100Input
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys

# prompt-toolkit has no names for these two keys, so they use the names of function keys that no keyboard has.
LONE_ESCAPE = Keys.ControlF24
SHIFT_ENTER = Keys.ControlF23
ESCAPE_TIMEOUT_SECONDS = 0.025

_PASTE_TIMEOUT_SECONDS = 0.015
_MAX_TYPED_CHARS = 1_000  # A longer burst of input is treated as a paste.
_TRAILING_NEWLINE_PATTERN = re.compile(r"(?:\r\n?|\n)\Z")

ANSI_SEQUENCES.update({"\x1b[13;2u": SHIFT_ENTER, "\x1b[27;2;13~": SHIFT_ENTER})


class KeyboardInput(Vt100Input):
    """VT100 input that detects unbracketed pastes, and reports LONE_ESCAPE for an Esc that no other key follows."""

    def read_keys(self) -> list[KeyPress]:
        self.vt100_parser.feed(self._read_burst())
        key_presses = self._buffer
        self._buffer = []
        return list(_detect_pastes(key_presses))

    def flush_keys(self) -> list[KeyPress]:
        key_presses = super().flush_keys()
        return [KeyPress(LONE_ESCAPE, "") if key_press.key == Keys.Escape else key_press for key_press in key_presses]

    def _read_burst(self) -> str:
        """Read all available input. After a newline, wait briefly: only further input tells a paste from Enter."""
        chunks = []
        timeout_seconds = 0.0
        while select.select([self.fileno()], [], [], timeout_seconds)[0]:
            chunk = self.stdin_reader.read(65_536)
            if not chunk:
                break
            chunks.append(chunk)
            if "\r" in chunk or "\n" in chunk or len(chunk) > _MAX_TYPED_CHARS:
                timeout_seconds = _PASTE_TIMEOUT_SECONDS
        return "".join(chunks)


def _detect_pastes(key_presses: list[KeyPress]) -> Iterator[KeyPress]:
    """Replace each run of text that looks pasted with one paste event, for terminals without bracketed paste."""

    def is_text_key(index: int) -> bool:
        key_press = key_presses[index]
        is_character = key_press.data in ("\r", "\n", "\t") or not isinstance(key_press.key, Keys)
        return is_character and (index == 0 or key_presses[index - 1].key != Keys.Escape)

    for is_text, indexes in itertools.groupby(range(len(key_presses)), is_text_key):
        group = [key_presses[index] for index in indexes]
        if not is_text:
            yield from group
            continue
        text = "".join(key_press.data for key_press in group)
        line = _TRAILING_NEWLINE_PATTERN.sub("", text)
        if "\r" in line or "\n" in line:
            yield KeyPress(Keys.BracketedPaste, text)
        elif len(line) > _MAX_TYPED_CHARS or "\t" in line.rstrip("\t"):
            yield KeyPress(Keys.BracketedPaste, line)
            yield from group[len(line) :]
        else:
            yield from group
