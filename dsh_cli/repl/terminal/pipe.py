"""The chat surface for a stdin that is not a terminal."""

import asyncio
import contextlib
import sys

from dsh_cli.repl.terminal.surface import ChatSurface, InputAction, InputDraft
from dsh_cli.util.threads import run_in_thread


class PipeSurface(ChatSurface):
    """Submits each non-blank line of stdin as a draft, after the previous turn or command has finished."""

    def __init__(self) -> None:
        super().__init__()
        self._state_changed = asyncio.Event()

    async def read_action(self) -> InputDraft | InputAction:
        while self.is_busy:
            self._state_changed.clear()
            await self._state_changed.wait()
        while data := await run_in_thread(sys.stdin.buffer.readline):
            line = data.decode("utf-8-sig", "replace").rstrip("\r\n")
            if line.strip():
                return InputDraft.from_text(line)
        return InputAction.QUIT

    def print_text(self, text: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(text, end="", flush=True)

    def request_redraw(self) -> None:
        self._state_changed.set()

    def ring_bell(self) -> None:
        """Do nothing, since no user is present."""

    def restore_drafts(self, drafts: list[InputDraft]) -> None:
        """Discard `drafts`. There is no editor, and the error that prevented sending them has been printed."""
