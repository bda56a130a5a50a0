"""The exceptions whose messages are shown to the user or the model. Each message names the cause and the fix."""

import difflib
import traceback
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

# How a turn ended. "misconfigured" follows a UsageError, "model_failed" a ModelError, and "limit" a LimitError.
TurnStatus = Literal["done", "failed", "misconfigured", "model_failed", "limit", "interrupted"]
ErrorKind = Literal["interrupted", "declined", "plan_required", "timeout"]

_PACKAGE_DIRECTORY = str(Path(__file__).parent.parent)
_STANDARD_LIBRARY_DIRECTORY = str(Path(difflib.__file__).parent)
_NON_PLUGIN_PATH_PREFIXES = ("<", _PACKAGE_DIRECTORY, _STANDARD_LIBRARY_DIRECTORY)  # "<" starts generated code.

PLUGIN_EXCEPTIONS = (Exception, SystemExit)  # Plugin code can raise these without terminating dsh.


class DshError(Exception):
    """An error whose message is shown as it is, with no traceback.

    `advice` is the closing sentence that says what to do. Keep it separate where a caller shows the same problem to
    another reader, such as the user instead of the model.
    """

    status: TurnStatus = "failed"
    advice = ""

    def __init__(self, *args: object, advice: str = "") -> None:
        super().__init__(*args)
        self.advice = advice

    def __str__(self) -> str:
        return f"{self.describe_problem()} {self.advice}" if self.advice else self.describe_problem()

    def describe_problem(self) -> str:
        """Return the message without `advice`."""
        return super().__str__()


class UsageError(DshError):
    """A flag, an option or a session id is invalid."""

    status = "misconfigured"


class MissingKeyError(UsageError):
    """The DeepSeek API key is not set."""


class BusyError(DshError):
    """The operation cannot run now, but may succeed later."""


class StorageError(DshError):
    """A session log cannot be read or written."""


class LimitError(DshError):
    """A limit or a guard has ended the turn. The session can continue with another turn."""

    status = "limit"


class TokenLimitError(LimitError):
    """The token budget of the turn, which includes its subagents, is exhausted."""


class ToolError(DshError):
    """A tool call failed. The model reads the message, so it should say what to do next."""

    error_kind: ErrorKind | None = None


class CallDeclinedError(ToolError):
    """The user, or the program's approval callback, rejected the call."""

    error_kind = "declined"


class PlanRequiredError(ToolError):
    """The strategy blocks calls that write until the model has written a plan."""

    error_kind = "plan_required"


def suggest_name(unknown_name: str, valid_names: Iterable[str], fallback: str | None = None) -> str:
    """Return a sentence that suggests the valid name closest to `unknown_name`.

    If no name is close, return `fallback`, or a sentence that lists `valid_names` if `fallback` is None.
    """
    sorted_names = sorted(valid_names)
    if close_matches := difflib.get_close_matches(unknown_name, sorted_names, n=1):
        return f"Did you mean {close_matches[0]}?"
    if fallback is not None:
        return fallback
    return f"Valid names: {', '.join(sorted_names) or 'none'}."


def describe_unknown_key(keys: Iterable[str], valid_keys: Collection[str]) -> str:
    """Return the first of `keys` that is not in `valid_keys`, followed by a suggestion, or "" if all are valid.

    The result, such as "modle. Did you mean model?", completes a sentence that the caller starts.
    """
    for key in keys:
        if key not in valid_keys:
            return f"{key}. {suggest_name(key, valid_keys)}"
    return ""


def format_exception(error: BaseException) -> str:
    """Return a one-sentence description of `error`. Unless it is a DshError, include its source location."""
    if isinstance(error, DshError):
        return str(error)
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}."
    return f"{_format_location(error)}{type(error).__name__}: {str(error).rstrip('.')}."


def _format_location(error: BaseException) -> str:
    """Return "FILE:LINE: " for the innermost frame in plugin code, or else the innermost frame, or "" if none."""
    frames = [(frame.f_code.co_filename, line_number) for frame, line_number in traceback.walk_tb(error.__traceback__)]
    if not frames:
        return ""
    plugin_frames = [frame for frame in frames if not frame[0].startswith(_NON_PLUGIN_PATH_PREFIXES)]
    file_name, line_number = (plugin_frames or frames)[-1]
    return f"{file_name}:{line_number}: "
