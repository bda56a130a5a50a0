"""Exit codes, and the functions that write to stdout and stderr."""

import contextlib
import os
import sys

from dsh_cli.api import DshError
from dsh_cli.api.internal import TurnStatus
from dsh_cli.util.text import escape_control_chars

EXIT_CODES: dict[TurnStatus, int] = {
    "done": 0,
    "failed": 1,
    "misconfigured": 2,
    "model_failed": 3,
    "limit": 4,
    "interrupted": 130,
}


def print_stderr(text: str) -> None:
    """Print progress or an error message. Write errors are ignored, so that a closed stderr does not stop the task."""
    with contextlib.suppress(OSError):
        if sys.stderr:
            print(escape_control_chars(text), file=sys.stderr, flush=True)


def print_stdout(text: str) -> bool:
    """Print `text` to the process's original stdout. Return False if the reader has closed the pipe."""
    try:
        print(text, file=sys.__stdout__, flush=True)
    except BrokenPipeError:
        return False
    except OSError as error:
        raise DshError(f"Cannot write to stdout: {error.strerror}.") from None
    return True


def classify_error(error: BaseException) -> tuple[TurnStatus, str]:
    """Return the turn status and the message for `error`. If DSH_DEBUG is set, re-raise an unexpected error."""
    if isinstance(error, DshError):
        return error.status, str(error)
    if os.environ.get("DSH_DEBUG"):
        raise error
    return "failed", f"{type(error).__name__}: {error}. Saved sessions are intact. Set DSH_DEBUG=1 for a traceback."
