"""The prompt-toolkit application that runs for the whole chat. It draws live rows below the terminal's scrollback."""

import asyncio
import contextlib
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from prompt_toolkit.application import Application
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.formatted_text import ANSI
from prompt_toolkit.key_binding import DynamicKeyBindings, KeyBindings, merge_key_bindings
from prompt_toolkit.layout import (
    ConditionalContainer,
    DynamicContainer,
    FormattedTextControl,
    HSplit,
    Layout,
    VerticalAlign,
    Window,
)
from prompt_toolkit.search import accept_search, stop_search
from prompt_toolkit.styles import Style

from dsh_cli.repl.terminal.dialogs import TYPING_PAUSE_SECONDS, BaseDialog
from dsh_cli.repl.terminal.editor import InputEditor
from dsh_cli.repl.terminal.keyboard import ESCAPE_TIMEOUT_SECONDS, LONE_ESCAPE, KeyboardInput
from dsh_cli.repl.terminal.renderer import LiveRegion, create_renderer
from dsh_cli.repl.terminal.stream_redirect import RedirectedStream
from dsh_cli.repl.terminal.surface import ChatSurface, InputAction, InputDraft

_MIN_FRAME_INTERVAL_SECONDS = 0.04
_TYPEAHEAD_DELAY_SECONDS = 0.003  # The time to echo keys that were already typed, before imports compete for the GIL.
_ANIMATION_INTERVAL_SECONDS = 0.1
_INPUT_METHOD_TIMEOUT_SECONDS = 2.0
_RESIZE_DEBOUNCE_SECONDS = 0.6
# These styles use only the terminal's palette and no background colors, so they are readable in every theme.
_STYLES = {
    "prompt": "bold ansicyan",
    "key": "bold ansicyan",
    "paste": "ansicyan",
    "completion-menu": "noinherit",
    "completion-menu.completion.current": "noinherit bold ansicyan",
    "completion-menu.meta.completion": "noinherit dim",
    "completion-menu.meta.completion.current": "noinherit",
    "scrollbar.background": "noinherit",
    "scrollbar.button": "noinherit",
    "incsearch": "noinherit underline",
    "incsearch.current": "noinherit reverse",
}


class _FailFastApplication(Application[None]):
    """An application that exits with the exception if rendering a frame fails.

    If the event loop handled the exception, its report would wait for the next frame, which could fail too.
    """

    def _redraw(self, render_as_done: bool = False) -> None:
        try:
            super()._redraw(render_as_done)
        except Exception as error:
            if self.is_done:
                raise
            self.exit(exception=error)


class TerminalScreen(ChatSurface):
    """The chat surface for a terminal. It draws the activity rows, a dialog, the editor and the status line."""

    def __init__(self) -> None:
        super().__init__()
        self._actions: asyncio.Queue[InputDraft | InputAction] = asyncio.Queue()
        self._renderer = create_renderer()
        self._keyboard = KeyboardInput(sys.stdin)
        self.editor = InputEditor(self, self._actions.put_nowait, complete_while_typing=self._renderer.supports_redraw)
        self._dialog: BaseDialog[Any] | None = None
        self._deferred_output: list[str] | None = None  # None while output is not deferred.
        self._activity_rows: list[str] = []
        self._status_rows: list[str] = []
        self._redraw_timer: asyncio.TimerHandle | None = None
        self._next_frame_at = 0.0
        self._last_frame_at = 0.0
        self._first_frame_drawn = asyncio.Event()
        self._raw_mode = self._keyboard.raw_mode()  # Exiting this context restores the current terminal attributes.
        self._last_size = self.size
        self._resized_at = float("-inf")
        empty_window = Window(height=0)
        dialog_container = DynamicContainer(lambda: self._dialog.container if self._dialog else empty_window)
        editor_container = ConditionalContainer(self.editor.container, ~Condition(self._has_modal_dialog))
        self._input_container = HSplit(
            [dialog_container, editor_container], window_too_small=Window(), align=VerticalAlign.TOP
        )
        self._app = self._create_application()

    @property
    def size(self) -> tuple[int, int]:
        rows, columns = self._renderer.output.get_size()
        return columns, rows

    @property
    def has_dialog(self) -> bool:
        return self._dialog is not None

    @contextlib.asynccontextmanager
    async def run_application(self) -> AsyncIterator[None]:
        """Run the application within the block. Cancel the calling task if the terminal closes or a frame fails."""
        caller_task = asyncio.current_task()
        assert caller_task

        def cancel_caller(_: object) -> None:
            if not caller_task.cancelling():
                caller_task.cancel()

        app_task = asyncio.create_task(self._app.run_async(set_exception_handler=False, handle_sigint=False))
        app_task.add_done_callback(cancel_caller)
        asyncio.get_running_loop().add_signal_handler(signal.SIGCONT, self._handle_sigcont)
        try:
            await self._first_frame_drawn.wait()
            await asyncio.sleep(_TYPEAHEAD_DELAY_SECONDS)
            with (
                contextlib.redirect_stdout(RedirectedStream(self.print_text)),
                contextlib.redirect_stderr(RedirectedStream(self.print_text)),
            ):
                yield
        finally:
            app_task.remove_done_callback(cancel_caller)
            asyncio.get_running_loop().remove_signal_handler(signal.SIGCONT)
            self.editor.close()
            await asyncio.sleep(0)  # The application can exit only after `app_task` has started.
            if self._app.future and not self._app.future.done():
                self._app.exit()
            try:
                with contextlib.suppress(EOFError):
                    await app_task
            finally:
                self._renderer.flush_pending_output()

    def restore_terminal(self) -> None:
        """Erase the live rows and leave raw mode, for a forced exit that cannot wait for `run_application`."""
        self._app.renderer.erase()
        self._raw_mode.__exit__(None, None, None)

    async def read_action(self) -> InputDraft | InputAction:
        action = await self._actions.get()
        self._resume_output()  # The user may need the output of a command such as /diff to answer a question.
        return action

    def drain_unsent_texts(self) -> list[str]:
        """Remove the unread actions. Return the text of the drafts among them, and the text in the editor."""
        texts = [action.text for action in self.drain_actions() if isinstance(action, InputDraft)]
        texts.append(self.editor.paste_store.expand_placeholders(self.editor.buffer.text))
        return [text for text in texts if text.strip()]

    def drain_actions(self) -> list[InputDraft | InputAction]:
        """Remove and return the actions that `read_action` has not returned yet."""
        return [self._actions.get_nowait() for _ in range(self._actions.qsize())]

    def print_text(self, text: str) -> None:
        if self._deferred_output is None:
            self._print_immediately(text)
        else:
            self._deferred_output.append(text)

    @contextlib.contextmanager
    def defer_output(self) -> Iterator[Callable[[str], None]]:
        """Buffer printed text within the block, so that a question stays directly above its options.

        Yield a function that prints without buffering.
        """
        self._deferred_output = []
        try:
            yield self._print_immediately
        finally:
            self._resume_output()

    def request_redraw(self, delay_seconds: float = 0) -> None:
        """Schedule a frame after `delay_seconds`, within the frame rate limit, unless an earlier one is scheduled."""
        frame_at = self._last_frame_at + _MIN_FRAME_INTERVAL_SECONDS
        if delay_seconds:
            frame_at = max(frame_at, time.monotonic() + delay_seconds)
        if self._redraw_timer is None or frame_at < self._next_frame_at:
            self._cancel_redraw_timer()
            self._next_frame_at = frame_at
            loop = asyncio.get_running_loop()
            self._redraw_timer = loop.call_later(frame_at - time.monotonic(), self._app.invalidate)

    def restore_drafts(self, drafts: list[InputDraft]) -> None:
        self.editor.prepend_drafts(drafts)

    def ring_bell(self) -> None:
        self._renderer.ring_bell()

    async def show_dialog[T](self, dialog: BaseDialog[T]) -> T | None:
        """Show `dialog` and return its answer, or None if the user cancels it."""
        self._dialog = dialog
        if is_searching():
            accept_search()
        self.editor.buffer.complete_state = None
        self._app.layout.focus(dialog.focus_window or self.editor.window)
        self.request_redraw()
        try:
            return await dialog.answer_future
        finally:
            self._dialog = None
            self._app.layout.focus(self.editor.window)
            self.request_redraw()

    async def wait_for_typing_pause(self) -> None:
        while (remaining_seconds := self.editor.last_typed_at + TYPING_PAUSE_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(remaining_seconds)

    def _print_immediately(self, text: str) -> None:
        self._renderer.pending_output.append(text)
        self.request_redraw()

    def _resume_output(self) -> None:
        """Stop deferring output, and print the text that was deferred."""
        deferred_output = self._deferred_output
        self._deferred_output = None
        if deferred_output:
            self._print_immediately("".join(deferred_output))

    def _create_application(self) -> Application[None]:
        live_region = LiveRegion(
            [
                _create_ansi_window(lambda: self._activity_rows),
                self._input_container,
                _create_ansi_window(lambda: self._status_rows),
            ],
            self._should_hide_cursor,
        )
        # The focused control's bindings override the application's, so the dialog's bindings are added to both.
        dialog_bindings = DynamicKeyBindings(lambda: self._dialog.key_bindings if self._dialog else None)
        self.editor.buffer_control.key_bindings = merge_key_bindings([self.editor.key_bindings, dialog_bindings])
        search_bindings = KeyBindings()
        search_bindings.add(LONE_ESCAPE, filter=is_searching)(lambda _: stop_search())
        app = _FailFastApplication(
            Layout(live_region, self.editor.window),
            Style.from_dict(_STYLES),
            include_default_pygments_style=False,
            key_bindings=merge_key_bindings([search_bindings, dialog_bindings]),
            erase_when_done=True,
            max_render_postpone_time=None,
            terminal_size_polling_interval=None,
            before_render=self._begin_frame,
            after_render=self._end_frame,
            input=self._keyboard,
            output=self._renderer.output,
        )
        app.ttimeoutlen = ESCAPE_TIMEOUT_SECONDS
        app.key_processor.after_key_press += self._record_key_press
        return app

    def _has_modal_dialog(self) -> bool:
        return bool(self._dialog and self._dialog.focus_window)

    def _should_hide_cursor(self) -> bool:
        """Return whether LiveRegion should simulate the cursor.

        An input method positions its candidate window at the real cursor, so that stays while one may be in use.
        """
        is_typing = time.monotonic() - self.editor.last_typed_at < _INPUT_METHOD_TIMEOUT_SECONDS
        if is_typing and not self.editor.buffer.text.isascii():
            return False
        return self.is_busy and self._renderer.supports_redraw and not self._has_modal_dialog()

    def _record_key_press(self, _: object) -> None:
        if self._dialog and self._dialog.consume_key_press():
            return
        self.editor.last_typed_at = time.monotonic()

    def _handle_sigcont(self) -> None:
        """Re-enter raw mode and redraw, since the shell used the terminal while the process was suspended."""
        if not self.editor.is_external_editor_open:
            self._keyboard.raw_mode().__enter__()
            self._app.renderer.erase()
            self._app.invalidate()

    def _begin_frame(self, app: Application[None]) -> None:
        if not app.is_done:  # The last frame only erases, and must succeed even after rendering has failed.
            self._update_live_rows()
        self._renderer.begin_frame(app)

    def _update_live_rows(self) -> None:
        """Render the activity and status rows, and trim them to the height that the editor and dialog leave free."""
        activity_rows = self.render_activity()
        status_rows = [] if self._has_modal_dialog() else self.render_status()
        size = self.size
        if size != self._last_size:
            self._last_size = size
            self._resized_at = time.monotonic()
        if not self._renderer.supports_redraw:
            activity_rows = []
            if self.is_busy:
                status_rows = []
        elif self._is_resizing():  # Each row that the terminal rewraps pushes live rows toward the scrollback.
            activity_rows = [""]
            status_rows = []
        if hint := self.editor.hint_text:
            status_rows = [f"  {hint}"]
        max_rows = max(size[1] - self._input_container.preferred_height(*size).preferred - 1, 0)
        if len(activity_rows) + len(status_rows) > max_rows:
            status_rows = status_rows[: max_rows // 3]
        excess_row_count = max(len(activity_rows) + len(status_rows) - max_rows, 0)
        self._status_rows = status_rows
        self._activity_rows = activity_rows[excess_row_count:]

    def _is_resizing(self) -> bool:
        return time.monotonic() - self._resized_at < _RESIZE_DEBOUNCE_SECONDS

    def _end_frame(self, app: Application[None]) -> None:
        self._renderer.end_frame(app)
        self._last_frame_at = time.monotonic()
        self._first_frame_drawn.set()
        self._cancel_redraw_timer()
        if self.is_busy or self._dialog or self._is_resizing():  # The spinner and the timers change without an event.
            self.request_redraw(_ANIMATION_INTERVAL_SECONDS)

    def _cancel_redraw_timer(self) -> None:
        if self._redraw_timer:
            self._redraw_timer.cancel()
        self._redraw_timer = None


def _create_ansi_window(get_rows: Callable[[], list[str]]) -> Window:
    return Window(FormattedTextControl(lambda: ANSI("\n".join(get_rows()))), height=lambda: len(get_rows()))
