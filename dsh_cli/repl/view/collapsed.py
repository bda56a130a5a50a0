"""Output that was displayed in shortened form. The scrollback is immutable, so expanding prints it again in full."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rich.text import Text

from dsh_cli.repl.view.printer import ScrollbackPrinter
from dsh_cli.util.text import format_count

EXPAND_KEY = "Ctrl-O"
_MAX_BLOCKS = 200
_EXPANSION_BATCH_ROWS = 300


@dataclass(frozen=True)
class _CollapsedBlock:
    """The full form of one piece of output, which is rendered only when it is expanded."""

    turn_number: int
    title: str
    render_rows: Callable[[], Iterable[Text]]


class CollapsedBlocks:
    """A bounded stack of the blocks that the user can expand."""

    def __init__(self, printer: ScrollbackPrinter) -> None:
        self._printer = printer
        self._blocks: deque[_CollapsedBlock] = deque(maxlen=_MAX_BLOCKS)
        self._turn_number = 0

    def start_turn(self) -> None:
        self._turn_number += 1

    def add_block(self, title: str, render_rows: Callable[[], Iterable[Text]]) -> None:
        self._blocks.append(_CollapsedBlock(self._turn_number, title, render_rows))

    def add_text_block(self, title: str, text: str, style: str = "") -> None:
        def render_rows() -> Iterable[Text]:
            return (Text(line, style) for line in self._printer.sanitize_text(text).strip("\n").split("\n"))

        self.add_block(title, render_rows)

    def expand_latest(self) -> None:
        """Print and remove the newest batch of blocks, so that the next call expands earlier ones."""
        printer = self._printer
        if not self._blocks:
            printer.print_block("No collapsed output to expand.", "dim")
            return
        for title, rows in self._pop_latest_batch():
            printer.print_block(title, "bold", "▾ ")
            printer.needs_blank_line = False
            printer.print_rows(rows)
        if self._blocks:
            remaining_blocks = format_count(len(self._blocks), "earlier block")
            printer.print_block(f"Press {EXPAND_KEY} again to expand {remaining_blocks}.", "dim")
        printer.request_blank_line()

    def _pop_latest_batch(self) -> list[tuple[str, list[Text]]]:
        """Pop the newest turn's blocks until they fill a batch. Return their titles and rows, oldest first."""
        turn_number = self._blocks[-1].turn_number
        batch = []
        row_count = 0
        while self._blocks and self._blocks[-1].turn_number == turn_number and row_count < _EXPANSION_BATCH_ROWS:
            block = self._blocks.pop()
            rows = list(block.render_rows())
            batch.append((block.title, rows))
            row_count += len(rows)
        return batch[::-1]
