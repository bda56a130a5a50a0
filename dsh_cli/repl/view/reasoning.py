"""Rendering of the model's reasoning."""

import time

from rich.text import Text

from dsh_cli.repl.view.collapsed import EXPAND_KEY, CollapsedBlocks
from dsh_cli.repl.view.printer import ScrollbackPrinter, split_into_rows, truncate_row
from dsh_cli.util.text import format_duration, truncate_line

_REASONING_STYLE = "dim italic"
_MAX_LIVE_ROWS = 2
_WINDOW_STEP_CHUNKS = 500


class ReasoningView:
    """Shows the last rows of the reasoning while it streams, and then collapses it to one dim row."""

    def __init__(self, printer: ScrollbackPrinter, collapsed_blocks: CollapsedBlocks) -> None:
        self._printer = printer
        self._collapsed_blocks = collapsed_blocks
        self._chunks: list[str] = []
        self._started_at = 0.0

    def append_text(self, text: str) -> None:
        if not self._chunks:
            self._started_at = time.monotonic()
            self._printer.request_blank_line()
        self._chunks.append(text)

    def render_rows(self) -> list[Text]:
        # The window's start advances in large steps. Otherwise every new chunk would move the line breaks.
        window_start = max(len(self._chunks) // _WINDOW_STEP_CHUNKS - 1, 0) * _WINDOW_STEP_CHUNKS
        last_line = "".join(self._chunks[window_start:]).rstrip().rpartition("\n")[2][-10_000:]
        if not last_line:
            return []
        rows = split_into_rows(Text(self._printer.sanitize_text(last_line)), self._printer.width - 2)
        first_row, *other_rows = rows[-_MAX_LIVE_ROWS:]
        lines = [f"∴ {first_row.plain}", *(f"  {row.plain}" for row in other_rows)]
        return [Text(line, _REASONING_STYLE) for line in lines]

    def collapse_partial_text(self) -> None:
        """Store the reasoning that has streamed so far as a collapsed block, so that the user can expand it."""
        if self._chunks:
            self._collapsed_blocks.add_text_block("Reasoning so far", "".join(self._chunks), "dim")

    def finish_block(self) -> None:
        """Print the reasoning as one row. If it does not fit, store the full text as a collapsed block."""
        reasoning = "".join(self._chunks)
        self._chunks = []
        if not reasoning.strip():
            return
        elapsed_seconds = time.monotonic() - self._started_at
        prefix = "∴ "
        if elapsed_seconds >= 1:
            prefix += f"Thought for {format_duration(elapsed_seconds)}: "
        row = Text(prefix + truncate_line(self._printer.sanitize_text(reasoning[:10_000]), 1_000), _REASONING_STYLE)
        width = self._printer.width
        if row.cell_len > width:
            self._collapsed_blocks.add_text_block("Reasoning", reasoning, "dim")
            key_hint = f" ({EXPAND_KEY})"
            row = truncate_row(row, width - len(key_hint)).append(key_hint)
        self._printer.print_rows([row])
