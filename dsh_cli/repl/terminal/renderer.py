"""Writes frames to the terminal. A frame is the new scrollback rows, followed by the live rows."""

import contextlib
import os
import stat
import sys
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from prompt_toolkit.application import Application, get_app
from prompt_toolkit.data_structures import Point, Size
from prompt_toolkit.layout import AnyContainer, HSplit, VerticalAlign, Window
from prompt_toolkit.layout.screen import Char, Screen
from prompt_toolkit.output import ColorDepth, DummyOutput, Output
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.utils import get_bell_environment_variable, get_cwidth, is_dumb_terminal

# The original streams, saved before RedirectedStream replaces them.
_STDOUT = sys.stdout
_STDERR = sys.stderr
# Terminals that do not support synchronized output ignore these sequences.
_BEGIN_SYNCHRONIZED_OUTPUT = "\x1b[?2026h"
_END_SYNCHRONIZED_OUTPUT = "\x1b[?2026l"


class LiveRegion(HSplit):
    """The container of the live rows.

    While `should_hide_cursor()` is true, the terminal's cursor is hidden at the first live row, and a reverse-video
    cell simulates it. On a resize, each terminal rewraps the rows by its own rules, before dsh receives the signal.
    Erasing downward from the first row needs no row count, so it neither leaves stale rows nor erases scrollback.
    """

    def __init__(self, children: Sequence[AnyContainer], should_hide_cursor: Callable[[], bool]) -> None:
        super().__init__(children, window_too_small=Window(), align=VerticalAlign.TOP)
        self._should_hide_cursor = should_hide_cursor

    def write_to_screen(self, screen: Screen, *args: Any, **kwargs: Any) -> None:
        super().write_to_screen(screen, *args, **kwargs)
        if self._should_hide_cursor():
            window = get_app().layout.current_window
            column, row = screen.get_cursor_position(window)
            screen.data_buffer[row][column] = Char(screen.data_buffer[row][column].char, "reverse")
            screen.set_cursor_position(window, Point(0, 0))
            screen.show_cursor = False


class FrameRenderer:
    """Sends each frame in a single write, which prevents flicker."""

    supports_redraw = True

    def __init__(self) -> None:
        self.pending_output: list[str] = []  # Scrollback text for the next frame.
        self.output: Output = self._create_output()

    def begin_frame(self, app: Application[None]) -> None:
        assert isinstance(self.output, _FramedOutput)
        self.output.is_in_frame = not app.is_done
        self.output.write_raw(_BEGIN_SYNCHRONIZED_OUTPUT)
        if self.pending_output:
            app.renderer.erase()
            self.output.write_raw(self._drain_pending_output())

    def end_frame(self, app: Application[None]) -> None:
        assert isinstance(self.output, _FramedOutput)
        self.output.is_in_frame = False
        self.output.write_raw(_END_SYNCHRONIZED_OUTPUT)
        self.output.flush()

    def ring_bell(self) -> None:
        if get_bell_environment_variable():
            _write_text("\a", _get_terminal_stream())

    def flush_pending_output(self) -> None:
        _write_text(self._drain_pending_output())

    def _create_output(self) -> Output:
        color_depth = ColorDepth.from_env() or ColorDepth.DEPTH_4_BIT
        return _FramedOutput(_STDOUT, _get_terminal_size, None, color_depth, enable_bell=False, enable_cpr=False)

    def _drain_pending_output(self) -> str:
        text = "".join(self.pending_output)
        self.pending_output = []
        return text


class DumbTerminalRenderer(FrameRenderer):
    """A renderer for output that supports no cursor movement except a carriage return.

    Only the cursor's row is redrawn. Any other live row is printed when it first appears.
    """

    supports_redraw = False

    def __init__(self) -> None:
        super().__init__()
        self._previous_other_rows: list[str] = []
        self._previous_cursor_row = ""
        self._echo_stream = _get_terminal_stream()

    def begin_frame(self, app: Application[None]) -> None:
        pass

    def end_frame(self, app: Application[None]) -> None:
        cursor_row, other_rows = _read_rendered_rows(app)
        scrollback_text = self._drain_pending_output()
        new_rows_text = "".join(f"{row}\n" for row in other_rows if row not in self._previous_other_rows)
        if scrollback_text or new_rows_text or not cursor_row.startswith(self._previous_cursor_row):
            self._erase_cursor_row()
            self._print_scrollback(scrollback_text)
            _write_text(new_rows_text + cursor_row, self._echo_stream)
        else:
            _write_text(cursor_row.removeprefix(self._previous_cursor_row), self._echo_stream)
        self._previous_other_rows = other_rows
        self._previous_cursor_row = cursor_row

    def _erase_cursor_row(self) -> None:
        if self._previous_cursor_row:
            _write_text(f"\r{' ' * get_cwidth(self._previous_cursor_row)}\r", self._echo_stream)

    def _print_scrollback(self, text: str) -> None:
        _write_text(text)
        if stat.S_ISREG(os.fstat(_STDOUT.fileno()).st_mode):  # The user cannot see a stdout that is a regular file.
            _write_text(text, _STDERR)

    def _create_output(self) -> Output:
        return _OffscreenOutput()


class _FramedOutput(Vt100_Output):
    """VT100 output that is buffered until the current frame ends."""

    is_in_frame = False

    def flush(self) -> None:
        if not self.is_in_frame:
            with contextlib.suppress(OSError):  # If the terminal has closed, SIGHUP ends the chat.
                super().flush()

    def erase_down(self) -> None:
        """Erase the current row, and then erase downward from its second column.

        tmux treats an erase from the top left corner as a screen clear, and copies the screen to its scrollback.
        """
        self.write_raw("\x1b[K\x1b7\x1b[C\x1b[J\x1b8")

    def disable_bracketed_paste(self) -> None:
        """Do nothing within a frame, where prompt-toolkit calls this only as part of erasing the live rows."""
        if not self.is_in_frame:
            super().disable_bracketed_paste()


class _OffscreenOutput(DummyOutput):
    """Output that reports the terminal's size and discards all writes."""

    def get_size(self) -> Size:
        return _get_terminal_size()

    def get_rows_below_cursor_position(self) -> int:
        """Report the count as unknown, so that prompt-toolkit renders only the rows that the layout needs."""
        raise NotImplementedError


def create_renderer() -> FrameRenderer:
    if _STDOUT.isatty() and not is_dumb_terminal():
        return FrameRenderer()
    return DumbTerminalRenderer()


def _read_rendered_rows(app: Application[None]) -> tuple[str, list[str]]:
    """Return the plain text of the last frame: the cursor's row, padded up to the cursor, and other non-blank rows."""
    screen = app.renderer.last_rendered_screen
    if not screen:
        return "", []
    column_count = _get_terminal_size().columns
    cell_rows = (screen.data_buffer[row_index] for row_index in range(screen.height))
    rows = ["".join(cells[column].char for column in range(column_count)).rstrip() for cells in cell_rows]
    cursor = screen.get_cursor_position(app.layout.current_window)
    cursor_row = rows.pop(cursor.y)
    cursor_row += " " * (cursor.x - get_cwidth(cursor_row))
    return cursor_row, [row for row in rows if row]


def _get_terminal_stream() -> TextIO:
    return _STDOUT if _STDOUT.isatty() else _STDERR


def _get_terminal_size() -> Size:
    with contextlib.suppress(OSError):
        columns, rows = os.get_terminal_size(sys.stdin.fileno())
        return Size(rows or 24, columns or 80)
    return Size(24, 80)


def _write_text(text: str, stream: TextIO = _STDOUT) -> None:
    with contextlib.suppress(OSError):
        print(text, end="", file=stream, flush=True)
