"""The interface between the chat and its input and output, which are a terminal or pipes."""

import enum
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class InputDraft:
    """A message or command that the user has submitted."""

    text: str
    # `text` with a placeholder for each long paste. Commands and mentions are parsed only from this visible text.
    collapsed_text: str
    display_text: str  # `collapsed_text` with a label in place of each placeholder.
    is_deferred: bool = False  # The draft waits until the current turn ends, instead of steering it.
    is_literal: bool = False  # The draft was not typed at the prompt, so a leading "!" is plain text.

    @classmethod
    def from_text(cls, text: str) -> InputDraft:
        """Create a draft for `text` that did not come from the editor."""
        return cls(text, text, text, is_literal=True)


class InputAction(enum.Enum):
    """A user action other than submitting a draft."""

    INTERRUPT = enum.auto()
    EXPAND = enum.auto()  # Print collapsed output in full.
    RECALL = enum.auto()  # Move the pending inputs back to the editor.
    TOGGLE_PLAN_MODE = enum.auto()
    QUIT = enum.auto()


class ChatSurface(ABC):
    """The source of the user's actions and the destination of the chat's output."""

    def __init__(self) -> None:
        self.is_busy = False  # True while a turn or command runs.
        # Both callbacks return rows with ANSI styles. `render_activity` is called before every frame, and may print.
        self.render_activity: Callable[[], list[str]] = list
        self.render_status: Callable[[], list[str]] = list

    @property
    def size(self) -> tuple[int, int]:
        """The terminal's size as (columns, rows)."""
        columns, rows = shutil.get_terminal_size()
        return columns, rows

    @abstractmethod
    async def read_action(self) -> InputDraft | InputAction: ...

    @abstractmethod
    def print_text(self, text: str) -> None:
        """Append `text` to the scrollback. Each of its rows must end in a newline."""

    @abstractmethod
    def request_redraw(self) -> None:
        """Schedule a frame."""

    @abstractmethod
    def ring_bell(self) -> None: ...

    @abstractmethod
    def restore_drafts(self, drafts: list[InputDraft]) -> None:
        """Return `drafts`, which were not sent, to the editor."""
