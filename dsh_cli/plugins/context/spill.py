"""Truncates text that is too long for the model, and saves the full text in a spill file that it can search."""

import hashlib
import io
import shutil
from dataclasses import replace
from pathlib import Path
from typing import IO

from pydantic import Field, PositiveInt

from dsh_cli.config.options import Options
from dsh_cli.core.agent import Agent
from dsh_cli.core.hooks import HookPriority, Hooks
from dsh_cli.core.records import Call, ToolResult
from dsh_cli.core.session import Session
from dsh_cli.host.context import Context
from dsh_cli.util.text import truncate_middle

_MIN_REMOVED_CHARS = 300  # Removing less saves nothing, because the spill file's path is added.


def save_spill_file(session: Session, content: IO[bytes]) -> Path:
    """Copy `content` into the session's files directory, and return the path. Raise OSError on failure.

    The file name is a content hash, so that identical output produces an identical tool result.
    """
    content.seek(0)
    content_hash = hashlib.sha256()
    while block := content.read(1 << 20):
        content_hash.update(block)
    path = session.ensure_files_directory() / f"{content_hash.hexdigest()[:12]}.txt"
    content.seek(0)
    try:
        with path.open("wb") as file:
            shutil.copyfileobj(content, file)
    except OSError:
        path.unlink(missing_ok=True)  # If the disk is full, the session log needs the space.
        raise
    return path


def truncate_and_spill(session: Session, text: str, chars: int) -> str:
    """Mask `text`, and keep `chars` characters from its two ends, with the path of a file that has the full text."""
    # Mask first, because truncation could leave part of a secret that the masker no longer recognizes.
    text = session.mask_secrets(text)
    if len(text) <= chars + _MIN_REMOVED_CHARS:
        return text
    try:
        hint = f"; the full text is in {save_spill_file(session, io.BytesIO(text.encode(errors='replace')))}"
    except OSError:
        hint = ""
    return truncate_middle(text, chars, hint)


class Config(Options):
    max_chars: PositiveInt = Field(
        100_000, description="The maximum length of any tool result. A longer one is truncated in the middle."
    )


class ResultSpillHooks(Hooks):
    """Applies `max_chars` to the result of every tool."""

    def __init__(self, config: Config) -> None:
        self._max_chars = config.max_chars

    async def after_call(self, agent: Agent, call: Call, result: ToolResult) -> ToolResult:
        if len(result.text) <= self._max_chars:
            return result
        return replace(result, text=truncate_and_spill(agent.session, result.text, self._max_chars))


def apply(ctx: Context, config: Config) -> None:
    """Plugin entry point: register the hook that truncates long tool results."""
    ctx.add_hooks(ResultSpillHooks(config), priority=HookPriority.CONVERSATION)
