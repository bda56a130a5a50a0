"""The input editor, and the key bindings that edit and submit the draft."""

import asyncio
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
lazy import tempfile

from prompt_toolkit.application import get_app, in_terminal
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, DynamicCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_completions
from prompt_toolkit.formatted_text import AnyFormattedText
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import BufferControl, CompletionsMenu, Dimension, HSplit, Window
from prompt_toolkit.layout.processors import (
    HighlightIncrementalSearchProcessor,
    HighlightSelectionProcessor,
    TabsProcessor,
)
from prompt_toolkit.widgets import SearchToolbar

from dsh_cli.repl.terminal.history import InputHistory
from dsh_cli.repl.terminal.keyboard import LONE_ESCAPE, SHIFT_ENTER
from dsh_cli.repl.terminal.pastes import PasteStore
from dsh_cli.repl.terminal.surface import ChatSurface, InputAction, InputDraft
from dsh_cli.util.text import escape_control_chars, replace_lone_surrogates

_MAX_MENU_ROWS = 8
_HINT_DURATION_SECONDS = 2.0


class InputEditor:
    """The multiline editor at the prompt. It passes submitted drafts and other actions to `post_action`."""

    def __init__(
        self,
        surface: ChatSurface,
        post_action: Callable[[InputDraft | InputAction], None],
        complete_while_typing: bool,
    ) -> None:
        self._surface = surface
        self._post_action = post_action
        self.paste_store = PasteStore()
        self.history = InputHistory(self.paste_store)
        self.completer: Completer | None = None
        self.last_typed_at = float("-inf")
        self._hint = ""
        self._hint_expires_at = float("-inf")
        self._exit_confirmation_deadline = float("-inf")  # Until this time, another Ctrl-C exits.
        self.is_external_editor_open = False
        self._external_editor_process: asyncio.subprocess.Process | None = None
        self.buffer = Buffer(
            history=self.history,
            completer=DynamicCompleter(lambda: self.completer),
            complete_while_typing=complete_while_typing,
        )
        search_toolbar = SearchToolbar(
            backward_search_prompt="Search: ", forward_search_prompt="Search: ", ignore_case=True
        )
        highlighters = [HighlightIncrementalSearchProcessor(), HighlightSelectionProcessor()]
        self.key_bindings = self._create_key_bindings()
        self.buffer_control = BufferControl(
            self.buffer,
            [*highlighters, self.paste_store, TabsProcessor(char1=" ", char2=" ")],
            include_default_input_processors=False,
            search_buffer_control=search_toolbar.control,
            preview_search=True,
        )
        self.window = Window(
            self.buffer_control,
            height=lambda: Dimension(min=1, max=max(surface.size[1] // 3, 1)),
            dont_extend_height=True,
            wrap_lines=True,
            get_line_prefix=functools.partial(get_prompt_prefix, "› "),
        )
        self.container = HSplit([self.window, search_toolbar, CompletionsMenu(_MAX_MENU_ROWS, scroll_offset=1)])

    @property
    def hint_text(self) -> str:
        """The hint that temporarily replaces the status line, or ""."""
        return self._hint if time.monotonic() < self._hint_expires_at else ""

    def close(self) -> None:
        """Terminate the external editor, if it is running."""
        if self._external_editor_process and self._external_editor_process.returncode is None:
            self._external_editor_process.terminate()
        self._external_editor_process = None

    def prepend_drafts(self, drafts: list[InputDraft]) -> None:
        if not drafts:
            return
        texts = [*(draft.collapsed_text or draft.display_text for draft in drafts), self.buffer.text]
        self.buffer.document = Document("\n".join(filter(None, texts)))

    def _create_key_bindings(self) -> KeyBindings:
        bindings = KeyBindings()
        buffer = self.buffer
        is_empty = Condition(lambda: not buffer.text)
        is_busy = Condition(lambda: self._surface.is_busy)
        bindings.add("enter")(self._handle_enter)
        bindings.add("escape", "enter")(lambda _: buffer.insert_text("\n"))
        bindings.add(SHIFT_ENTER)(lambda _: buffer.insert_text("\n"))
        bindings.add("tab")(self._handle_tab)
        bindings.add(Keys.BracketedPaste)(self._handle_paste)
        bindings.add("backspace", filter=has_completions, save_before=lambda event: not event.is_repeat)(
            self._handle_backspace_in_menu
        )
        bindings.add(LONE_ESCAPE)(lambda _: self._post_action(InputAction.INTERRUPT))
        bindings.add(LONE_ESCAPE, filter=has_completions)(lambda _: buffer.cancel_completion())
        bindings.add("c-c")(self._handle_ctrl_c)
        bindings.add("c-d", filter=is_empty)(lambda _: self._post_action(InputAction.QUIT))
        bindings.add("s-tab", filter=~has_completions)(lambda _: self._post_action(InputAction.TOGGLE_PLAN_MODE))
        bindings.add("c-o")(self._expand_pastes_or_output)
        bindings.add("up", filter=is_empty & is_busy)(lambda _: self._post_action(InputAction.RECALL))
        bindings.add("c-g")(self._open_external_editor)
        bindings.add("c-x", "c-e")(self._open_external_editor)
        bindings.add("c-z")(lambda event: event.app.suspend_to_background())
        return bindings

    def _handle_enter(self, _: KeyPressEvent) -> None:
        text_before_cursor = self.buffer.document.text_before_cursor
        if completion := self._get_path_completion_for_enter():
            self.buffer.apply_completion(completion)
        elif text_before_cursor.endswith("\\"):
            if not text_before_cursor.startswith("!"):  # A shell command needs the backslash to continue the line.
                self.buffer.delete_before_cursor()
            self.buffer.insert_text("\n")
        else:
            self._submit_draft(is_deferred=False)

    def _get_path_completion_for_enter(self) -> Completion | None:
        """Return the selected `@path` completion. With no selection, return the first unless the typed path exists."""
        menu = self.buffer.complete_state
        if not menu or not menu.completions:
            return None
        completion = menu.current_completion or menu.completions[0]
        if not completion.text.startswith("@"):
            return None
        typed_path = self.buffer.document.text_before_cursor[completion.start_position :].lstrip('@"')
        if not menu.current_completion and os.path.lexists(typed_path):
            return None
        return completion

    def _handle_tab(self, _: KeyPressEvent) -> None:
        menu = self.buffer.complete_state
        if menu and menu.completions:
            self.buffer.apply_completion(menu.current_completion or menu.completions[0])
        elif self._surface.is_busy and not menu:
            self._submit_draft(is_deferred=True)
        else:  # The menu is closed, or its completions are still being computed.
            get_app().create_background_task(self._apply_first_completion())

    async def _apply_first_completion(self) -> None:
        if not self.completer:
            return
        document = self.buffer.document
        event = CompleteEvent(completion_requested=True)
        async for completion in self.completer.get_completions_async(document, event):
            if self.buffer.document == document:
                self.buffer.apply_completion(completion)
            break

    def _submit_draft(self, is_deferred: bool) -> None:
        collapsed_text = replace_lone_surrogates(self.buffer.text)
        text = replace_lone_surrogates(self.paste_store.expand_placeholders(collapsed_text))
        if text.strip():
            self.buffer.reset(append_to_history=True)
            display_text = self.paste_store.label_placeholders(collapsed_text)
            self._post_action(InputDraft(text, collapsed_text, display_text, is_deferred))

    def _handle_paste(self, event: KeyPressEvent) -> None:
        self.buffer.insert_text(self.paste_store.collapse_paste(normalize_newlines(event.data)))

    def _handle_backspace_in_menu(self, _: KeyPressEvent) -> None:
        self.buffer.delete_before_cursor()
        self.buffer.start_completion()

    def _handle_ctrl_c(self, _: KeyPressEvent) -> None:
        if self._surface.is_busy:
            self._post_action(InputAction.INTERRUPT)
        elif self.buffer.text:
            self.buffer.reset(append_to_history=True)
            self._show_hint("Press ↑ to restore the draft.")
            self._exit_confirmation_deadline = float("-inf")
        elif time.monotonic() < self._exit_confirmation_deadline:
            self._post_action(InputAction.QUIT)
        else:
            self._show_hint("Press Ctrl-C again to exit.")
            self._exit_confirmation_deadline = self._hint_expires_at

    def _show_hint(self, hint: str) -> None:
        self._hint = hint
        self._hint_expires_at = time.monotonic() + _HINT_DURATION_SECONDS
        asyncio.get_running_loop().call_later(_HINT_DURATION_SECONDS, self._surface.request_redraw)

    def _expand_pastes_or_output(self, _: KeyPressEvent) -> None:
        """Expand the collapsed pastes in the draft. If it has none, expand collapsed output in the transcript."""
        document = self.buffer.document
        expanded_text = self.paste_store.expand_placeholders(document.text)
        if expanded_text == document.text:
            self._post_action(InputAction.EXPAND)
            return
        cursor_position = len(self.paste_store.expand_placeholders(document.text_before_cursor))
        self.buffer.document = Document(expanded_text, cursor_position)

    async def _open_external_editor(self, _: KeyPressEvent) -> None:
        command = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
        self.is_external_editor_open = True
        try:
            with tempfile.TemporaryDirectory(prefix="dsh-") as directory:
                path = Path(directory, "message.md")
                path.write_text(self.paste_store.expand_placeholders(self.buffer.text), "utf-8", "replace")
                async with in_terminal():
                    self._external_editor_process = await asyncio.create_subprocess_exec(
                        "/bin/sh", "-c", f'exec env {command} "$0"', path
                    )
                    exit_code = await self._external_editor_process.wait()
                if exit_code and self._external_editor_process:  # The process is None if `close` terminated it.
                    raise OSError(f"exit code {exit_code}")
                self.buffer.document = Document(path.read_text("utf-8-sig", "replace").rstrip("\n"))
        except OSError as error:
            message = f"Editor `{command}` failed: {error}. The draft is unchanged. Check $VISUAL and $EDITOR.\n"
            self._surface.print_text(escape_control_chars(message))
        finally:
            self.is_external_editor_open = False


def get_prompt_prefix(prompt: str, line_number: int, wrap_count: int) -> AnyFormattedText:
    """Return the prefix of an input row: `prompt` for the first row, and an indent for the others."""
    if line_number or wrap_count:
        return "  "
    return [("class:prompt", prompt)]


def normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
