"""The status line, which is assembled from the plugins' status providers."""

import contextlib

from rich.cells import cell_len
from rich.text import Text

from dsh_cli.api import Agent
from dsh_cli.repl.view.printer import ScrollbackPrinter


def collect_status_parts(agent: Agent) -> list[str]:
    """Return the non-empty text of each status provider, with its whitespace normalized."""
    parts = []
    for provider in agent.registry.status_providers:
        with contextlib.suppress(Exception):  # An exception in a plugin's provider must not end the chat.
            if part := " ".join(provider(agent).split()):
                parts.append(part)
    return parts


def render_status_rows(printer: ScrollbackPrinter, parts: list[str]) -> list[str]:
    """Join `parts` into as many rows as the terminal's width requires, so that no part is dropped."""
    rows: list[str] = []
    for part in map(printer.sanitize_text, parts):
        if rows and cell_len(f"{rows[-1]} · {part}") <= printer.width:
            rows[-1] += f" · {part}"
        else:
            rows.append(f"  {part}")
    return printer.format_live_rows(Text(row, "dim") for row in rows)
