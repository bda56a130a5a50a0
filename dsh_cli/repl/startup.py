"""The steps before a chat starts: the trust prompt, the session picker and the API key prompt."""

from dataclasses import replace

from dsh_cli.api import Agent, Dsh
from dsh_cli.api.internal import MissingKeyError, UntrustedError, save_api_key
from dsh_cli.frontend.options import CliOptions
from dsh_cli.repl.chat import ChatController
from dsh_cli.repl.picker import pick_session
from dsh_cli.repl.terminal.dialogs import TextInputDialog
from dsh_cli.repl.terminal.screen import TerminalScreen
from dsh_cli.repl.terminal.surface import ChatSurface
from dsh_cli.repl.view.printer import ScrollbackPrinter
from dsh_cli.util.threads import run_in_thread


async def open_chat(surface: ChatSurface, options: CliOptions, prompt: str, show_picker: bool) -> None:
    """Open the session that `options` or the picker selects, and run the chat until the user exits."""
    printer = ScrollbackPrinter(surface)
    while True:
        async with await _create_dsh(options, surface, printer) as dsh:
            if show_picker:
                show_picker = False
                options = replace(options, session_id=await pick_session(dsh, surface))
                if options.session_id is None:
                    return
            if agent := await _open_session(dsh, options, surface, printer):
                await ChatController(dsh, surface, printer).run(agent, prompt)
                return


async def _create_dsh(options: CliOptions, surface: ChatSurface, printer: ScrollbackPrinter) -> Dsh:
    """Create a Dsh from `options`. In a terminal, ask the user whether to trust new or changed configuration."""
    if not isinstance(surface, TerminalScreen):
        return options.create_dsh()
    try:
        dsh = await run_in_thread(lambda: options.create_dsh(attended=True))
        if not dsh.untrusted or not await _ask_for_trust(dsh.untrusted, surface, printer):
            return dsh
    except UntrustedError as error:
        if not await _ask_for_trust(error.description, surface, printer):
            raise
    return replace(options, trust=True).create_dsh(attended=True)


async def _ask_for_trust(description: str, screen: TerminalScreen, printer: ScrollbackPrinter) -> bool:
    await screen.wait_for_typing_pause()
    printer.print_notice(
        f"This project has new or changed configuration: {description}. "
        "This configuration can run code on your machine and send your source code and API key to another server."
    )
    answer = await screen.show_dialog(TextInputDialog("Trust this configuration? [y/N] ")) or ""
    return answer.lower() in ("y", "yes")


async def _open_session(
    dsh: Dsh, options: CliOptions, surface: ChatSurface, printer: ScrollbackPrinter
) -> Agent | None:
    """Return the session's agent, or None if the user has just saved an API key, which only a new Dsh will read."""
    try:
        return await run_in_thread(lambda: options.open_session(dsh))
    except MissingKeyError:
        if isinstance(surface, TerminalScreen) and await _ask_for_api_key(surface, printer):
            return None
        raise


async def _ask_for_api_key(screen: TerminalScreen, printer: ScrollbackPrinter) -> bool:
    """Prompt for an API key and save it. Return False if the user enters none."""
    await screen.wait_for_typing_pause()
    printer.print_block(
        "dsh needs a DeepSeek API key. Create one at https://platform.deepseek.com.\n"
        "Paste the key, or press Enter to exit and list alternatives, such as the `--persona echo` demo."
    )
    while api_key := await screen.show_dialog(TextInputDialog("API key: ", is_secret=True)):
        if api_key.isascii() and api_key.isprintable() and " " not in api_key:
            printer.print_block(f"Saved the API key in {save_api_key(api_key)}, which only you can read.", "dim")
            return True
        printer.print_notice(
            "Invalid API key: only printable ASCII characters without spaces are allowed. Paste it again."
        )
    return False
