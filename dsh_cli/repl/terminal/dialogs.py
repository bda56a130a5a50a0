"""Dialogs that read an answer: a numbered choice, a text input, and a searchable list."""

import asyncio
import functools
import textwrap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from prompt_toolkit.application import get_app
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, to_filter
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import BufferControl, Container, Dimension, FormattedTextControl, HSplit, Window
from prompt_toolkit.layout.processors import PasswordProcessor

from dsh_cli.repl.terminal.editor import InputEditor, get_prompt_prefix
from dsh_cli.repl.terminal.keyboard import LONE_ESCAPE, SHIFT_ENTER
from dsh_cli.util.text import escape_control_chars

INPUT_DELAY_SECONDS = 0.4  # The time that the user needs to notice a new question.
TYPING_PAUSE_SECONDS = 0.8
_MID_SENTENCE_PAUSE_SECONDS = 2.0  # The pause before a number, if the user seems to be in the middle of a draft.
_EMPTY_DRAFT_PAUSE_SECONDS = 0.4  # The pause after a number that was typed into an empty draft.
_MAX_NUMBERED_OPTIONS = 9
_OPTION_INDENT = "     "
_PICKER_PAGE_SIZE = 8


class BaseDialog[T]:
    """A layout container and key bindings that resolve `answer_future` with an answer, or with None if cancelled."""

    container: Container
    focus_window: Window | None = None  # If set, the dialog is modal: it takes the focus and hides the editor.

    def __init__(self) -> None:
        self.answer_future: asyncio.Future[T | None] = asyncio.get_running_loop().create_future()
        self.key_bindings = KeyBindings()  # These take precedence over the editor's bindings.

    def consume_key_press(self) -> bool:
        """Run after each key press. Return True if the key only operated the dialog, and does not count as typing."""
        return False

    def _set_answer(self, answer: T | None) -> None:
        if not self.answer_future.done():
            self.answer_future.set_result(answer)


class ChoiceDialog(BaseDialog[int | str]):
    """Numbered options above the editor. The answer is an option's index or, with `accepts_text`, the typed text.

    The dialog can appear while the user is typing. To prevent an accidental answer, no option is preselected, and a
    number selects an option only if the user pauses before and after it.
    """

    def __init__(self, options: Sequence[str], editor: InputEditor, accepts_text: bool = False) -> None:
        super().__init__()
        self._options = options
        self._editor = editor
        self._accepts_text = accepts_text
        self._noticed_at = time.monotonic() + INPUT_DELAY_SECONDS
        self._selected_index: int | None = None
        # The option index of a number that may still turn out to be part of the draft, and the draft before it.
        self._pending_choice: tuple[int, Document] | None = None
        self._handled_key_kind: Literal["arrow", "number"] | None = None  # Set if the dialog handled the current key.
        self._has_draft = bool(editor.buffer.text)
        self._is_draft_an_answer = False
        self.container = Window(
            FormattedTextControl(self._render_rows),
            dont_extend_height=True,
            wrap_lines=True,
            get_line_prefix=_get_hanging_indent,
        )
        is_enabled = Condition(self._is_selection_enabled)
        is_draft_empty = Condition(lambda: not editor.buffer.text)
        has_enter_answer = Condition(lambda: self._get_answer_for_enter() is not None)
        for index in range(min(len(options), _MAX_NUMBERED_OPTIONS)):
            self.key_bindings.add(str(index + 1), filter=is_enabled)(self._handle_number)
        self.key_bindings.add("down", filter=is_enabled & is_draft_empty)(lambda _: self._move_selection(1))
        self.key_bindings.add("up", filter=is_enabled & is_draft_empty)(lambda _: self._move_selection(-1))
        self.key_bindings.add("enter", filter=has_enter_answer)(self._handle_enter)

    def consume_key_press(self) -> bool:
        key_kind = self._handled_key_kind
        self._handled_key_kind = None
        if key_kind != "arrow":
            self._selected_index = None
        if key_kind != "number":
            self._pending_choice = None
        if not self._has_draft:  # A draft is an answer only if the user starts it after noticing the question.
            self._is_draft_an_answer = time.monotonic() > self._noticed_at
        self._has_draft = bool(self._editor.buffer.text)
        return key_kind == "arrow"

    def _is_selection_enabled(self) -> bool:
        """Return whether the user has had time to notice the question, and has paused typing for long enough."""
        draft_text = self._editor.buffer.text
        last_typed_at = self._editor.last_typed_at
        is_mid_sentence = bool(draft_text) and (draft_text[-1].isspace() or last_typed_at > self._noticed_at)
        pause_seconds = _MID_SENTENCE_PAUSE_SECONDS if is_mid_sentence else TYPING_PAUSE_SECONDS
        return time.monotonic() > max(self._noticed_at, last_typed_at + pause_seconds)

    def _handle_number(self, event: KeyPressEvent) -> None:
        """Insert the number into the draft, and select its option later unless another key follows."""
        buffer = self._editor.buffer
        self._pending_choice = (int(event.data) - 1, buffer.document)
        self._handled_key_kind = "number"
        buffer.insert_text(event.data, fire_event=False)
        pause_seconds = TYPING_PAUSE_SECONDS if len(buffer.text) > 1 else _EMPTY_DRAFT_PAUSE_SECONDS
        asyncio.get_running_loop().call_later(pause_seconds, self._confirm_pending_choice)

    def _confirm_pending_choice(self) -> None:
        if self._pending_choice and not self.answer_future.done():
            index, previous_document = self._pending_choice
            self._editor.buffer.document = previous_document
            self._set_answer(index)

    def _get_answer_for_enter(self) -> int | str | None:
        """Return the answer that Enter would give, or None if the editor should handle Enter."""
        if self._selected_index is not None:
            return self._selected_index
        text = self._editor.paste_store.expand_placeholders(self._editor.buffer.text).strip()
        if not text or not self._is_draft_an_answer:
            return None
        if text in [str(number) for number in range(1, len(self._options) + 1)]:
            return int(text) - 1
        if self._accepts_text and not text.startswith(("/", "!")):
            return text
        return None

    def _handle_enter(self, _: KeyPressEvent) -> None:
        self._set_answer(self._get_answer_for_enter())
        self._editor.buffer.reset()

    def _move_selection(self, step: int) -> None:
        # With no selection, Down selects the first option and Up selects the last.
        index = min(step, 0) if self._selected_index is None else self._selected_index + step
        self._selected_index = index % len(self._options)
        self._handled_key_kind = "arrow"

    def _render_rows(self) -> StyleAndTextTuples:
        if self._is_selection_enabled() or self._pending_choice:
            number_style, text_style = "class:key", ""
        else:
            number_style = text_style = "dim"
        width = max(get_app().output.get_size().columns - 6, 10)
        fragments: StyleAndTextTuples = []
        for index, option in enumerate(self._options):
            number = str(index + 1) if index < _MAX_NUMBERED_OPTIONS else " "
            text = textwrap.fill(option, width, break_on_hyphens=False).replace("\n", f"\n{_OPTION_INDENT}")
            if index == self._selected_index:
                fragments += [(number_style, f"❯ {number}  "), ("bold", f"{text}\n"), ("[SetCursorPosition]", "")]
            else:
                fragments += [(number_style, f"  {number}  "), (text_style, f"{text}\n")]
        instruction = "Press a number, or type an answer" if self._accepts_text else "Press a number"
        return [*fragments, ("dim", f"  {instruction}. Esc interrupts.\n")]


class TextInputDialog(BaseDialog[str]):
    """A modal single-line input. Its text is not saved in the input history."""

    def __init__(self, prompt: str, is_secret: bool = False) -> None:
        super().__init__()
        self._buffer = Buffer(multiline=False)
        self.container = self.focus_window = Window(
            BufferControl(self._buffer, [PasswordProcessor()] if is_secret else []),
            height=Dimension(min=1),
            dont_extend_height=True,
            wrap_lines=True,
            get_line_prefix=functools.partial(get_prompt_prefix, prompt),
        )
        self.key_bindings.add("enter")(self._handle_enter)
        for key in (LONE_ESCAPE, Keys.ControlC):
            self.key_bindings.add(key)(self._handle_cancel)
        self.key_bindings.add("c-d", filter=Condition(lambda: not self._buffer.text))(self._handle_cancel)

    def _handle_enter(self, _: KeyPressEvent) -> None:
        self._set_answer(self._buffer.text.strip())

    def _handle_cancel(self, _: KeyPressEvent) -> None:
        self._set_answer(None)


class MultilineEditDialog(TextInputDialog):
    """A modal multiline editor that initially contains `text`."""

    def __init__(self, text: str) -> None:
        super().__init__("")
        self._buffer.multiline = to_filter(True)
        self._buffer.document = Document(escape_control_chars(text), 0)
        assert self.focus_window
        self.focus_window.get_line_prefix = lambda line_number, wrap_count: [("class:prompt", "┃ ")]
        hint = FormattedTextControl([("dim", "  Enter approves · Alt-Enter inserts a newline · Esc cancels\n")])
        self.container = HSplit([self.focus_window, Window(hint, dont_extend_height=True)])
        for keys in (("escape", "enter"), (SHIFT_ENTER,)):
            self.key_bindings.add(*keys)(lambda _: self._buffer.insert_text("\n"))


@dataclass(frozen=True)
class PickerItem:
    """One row of a PickerDialog."""

    value: str  # The dialog's answer if this item is selected.
    prefix_text: str
    title: str
    search_text: str  # The text that the query is matched against.
    get_preview: Callable[[], list[str]]


class PickerDialog(TextInputDialog):
    """A searchable list, filtered to the items whose `search_text` contains every word of the query."""

    def __init__(self, prompt: str, items: Sequence[PickerItem]) -> None:
        super().__init__(prompt)
        self._search_entries = [(item.search_text.casefold(), item) for item in items]
        self._matches = list(items)
        self._selected_index = 0
        self._buffer.on_text_changed += self._filter_items
        list_window = Window(FormattedTextControl(self._render_rows), dont_extend_height=True)
        self.container = HSplit([self.container, list_window])
        for key in ("down", "c-n", "tab"):
            self.key_bindings.add(key)(lambda _: self._move_selection(1))
        for key in ("up", "c-p"):
            self.key_bindings.add(key)(lambda _: self._move_selection(-1))

    def _filter_items(self, buffer: Buffer) -> None:
        words = buffer.text.casefold().split()
        self._matches = [item for text, item in self._search_entries if all(word in text for word in words)]
        self._selected_index = 0

    def _move_selection(self, step: int) -> None:
        self._selected_index = (self._selected_index + step) % max(len(self._matches), 1)

    def _handle_enter(self, _: KeyPressEvent) -> None:
        if self._matches:
            self._set_answer(self._matches[self._selected_index].value)

    def _render_rows(self) -> StyleAndTextTuples:
        if not self._matches:
            return [("dim", "  No matches.")]
        page_start = self._selected_index - self._selected_index % _PICKER_PAGE_SIZE
        fragments: StyleAndTextTuples = []
        for index, item in enumerate(self._matches[page_start : page_start + _PICKER_PAGE_SIZE], page_start):
            marker, title_style = ("❯ ", "bold") if index == self._selected_index else ("  ", "")
            fragments.append(("class:key", marker))
            fragments.append(("dim", f"{item.prefix_text}  "))
            fragments.append((title_style, f"{escape_control_chars(item.title)}\n"))
        position = f"{self._selected_index + 1} of {len(self._matches):,}"
        fragments.append(("dim", f"  {position} · ↑↓ move · Enter opens · Esc cancels\n"))
        for row in self._matches[self._selected_index].get_preview():
            fragments.append(("dim", f"\n  │ {escape_control_chars(row)}"))
        return fragments


def _get_hanging_indent(line_number: int, wrap_count: int) -> str:
    return _OPTION_INDENT if wrap_count else ""
