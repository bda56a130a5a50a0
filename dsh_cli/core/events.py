"""The events that listeners receive: every logged record, and the classes below, which are not logged."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from dsh_cli.core.records import Record

type QuestionSyntax = Literal["text", "bash", "diff"]


@dataclass(frozen=True)
class TextDelta:
    """The next chunk of the text of a streamed reply."""

    text: str


@dataclass(frozen=True)
class ReasoningDelta:
    """The next chunk of the reasoning of a streamed reply."""

    text: str


@dataclass(frozen=True)
class CallDelta:
    """The model has streamed another chunk of a tool call."""

    name: str  # The tool name.
    chars: int  # The length of the chunk.


@dataclass(frozen=True)
class Retrying:
    """The model request will be retried. Listeners must discard the deltas that they received since the last reply."""

    reason: str  # Why the request failed.
    attempt: int  # The number of attempts that have failed so far.
    seconds: float  # The delay before the next attempt.


@dataclass(frozen=True)
class Notice:
    """A message for the user, which the model does not see."""

    text: str
    is_progress: bool = False  # True for a progress message, and False for a warning.


@dataclass(frozen=True)
class Progress:
    """A shell command has started."""

    call_id: str | None  # None for a command that the user ran.
    tail: Callable[[], str]  # Returns the end of the output so far. It can be called repeatedly.


@dataclass(frozen=True)
class Changed:
    """The file changes of a shell command, emitted just before its result. The model and the log do not get them."""

    call_id: str
    diff: str


@dataclass(frozen=True)
class Question:
    """A question for the user. A listener resolves `answer` with one of `options`, or with None to decline."""

    text: str  # The last line is the question. Any lines before it give the details.
    options: tuple[str, ...]
    answer: asyncio.Future[str | None]
    comment: str = ""  # If set, the label of an extra option that lets the user answer with free text.
    syntax: QuestionSyntax = "text"  # The syntax of the lines of `text` before the last.
    draft: str = ""  # If set, the user edits this text, and the edited text is the answer.
    reject_option: str = ""  # The one of `options` that declines, for front ends that mark it.
    always_option: str = ""  # The one of `options` that also approves later requests.


Event = Record | TextDelta | ReasoningDelta | CallDelta | Retrying | Notice | Progress | Changed | Question
