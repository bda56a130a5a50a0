"""The entry point of the REPL. The prompt is drawn first, and accepts input while the rest of dsh is imported.

Every eager import of this module, direct or indirect, delays the first frame.
"""

import asyncio
import signal
import sys

from dsh_cli.frontend.options import CliOptions
from dsh_cli.frontend.signals import ShutdownSignalHandler
from dsh_cli.repl.terminal.pipe import PipeSurface
from dsh_cli.repl.terminal.screen import TerminalScreen
from dsh_cli.repl.terminal.surface import ChatSurface
from dsh_cli.util.text import escape_control_chars
from dsh_cli.util.threads import preload_module
lazy from dsh_cli.repl.startup import open_chat

_SHUTDOWN_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


async def run_repl(options: CliOptions, prompt: str = "", show_picker: bool = False) -> int:
    """Run the REPL and return its exit code.

    `prompt` is submitted as the first message. With `show_picker`, the user first selects a session to resume.
    """
    surface = TerminalScreen() if sys.stdin and sys.stdin.isatty() else PipeSurface()
    chat_task = asyncio.create_task(_run_chat(surface, options, prompt, show_picker))
    signal_handler = ShutdownSignalHandler(chat_task.cancel, *_SHUTDOWN_SIGNALS)
    if isinstance(surface, TerminalScreen):
        signal_handler.on_forced_exit = surface.restore_terminal
        signal_handler.should_ignore = lambda signal_number: (
            surface.editor.is_external_editor_open and signal_number in (signal.SIGINT, signal.SIGQUIT)
        )
    await asyncio.wait([chat_task])
    if not chat_task.cancelled():
        chat_task.result()
    return signal_handler.exit_code or 0


async def _run_chat(surface: ChatSurface, options: CliOptions, prompt: str, show_picker: bool) -> None:
    if not isinstance(surface, TerminalScreen):
        await _import_and_open_chat(surface, options, prompt, show_picker)
        return
    print("dsh · Type /help for commands and keyboard shortcuts", flush=True)
    async with surface.run_application():
        try:
            await _import_and_open_chat(surface, options, prompt, show_picker)
        finally:
            for text in surface.drain_unsent_texts():
                surface.print_text(f"Not sent: {escape_control_chars(text)}\n")


async def _import_and_open_chat(surface: ChatSurface, options: CliOptions, prompt: str, show_picker: bool) -> None:
    await preload_module("dsh_cli.repl.startup")
    await open_chat(surface, options, prompt, show_picker)
