"""Rendering of Markdown tables. No cell is truncated: if the columns do not fit, each row becomes a list of fields."""

import re
from collections.abc import Iterator

from rich import box
from rich.console import JustifyMethod
from rich.table import Table
from rich.text import Text

from dsh_cli.repl.view.inline import render_inline_markdown
from dsh_cli.repl.view.printer import ScrollbackPrinter, wrap_text

_DELIMITER_CELL_PATTERN = re.compile(r":?-+:?")
_CELL_PATTERN = re.compile(r"((?:`[^`]*`|\\.|[^|])*+)(?:\||$)")
_MIN_COLUMN_WIDTH = 11
_COLUMN_GAP_WIDTH = 3


def is_delimiter_row(line: str) -> bool:
    """Return whether `line` is the row of dashes that follows a table's header."""
    return "|" in line and all(_DELIMITER_CELL_PATTERN.fullmatch(cell) for cell in _split_cells(line))


def render_table(printer: ScrollbackPrinter, lines: list[str]) -> Iterator[Text]:
    """Render `lines`, which are a table's header, its delimiter row and its body."""
    delimiters = _split_cells(lines[1])
    source_rows = [_split_cells(lines[0]), *(_split_cells(line, len(delimiters)) for line in lines[2:])]
    column_count = max(map(len, source_rows))
    header, *body = (_render_cells(cells, column_count) for cells in source_rows)
    column_widths = [max(cell.cell_len for cell in column) for column in zip(header, *body, strict=True)]
    min_table_width = sum(min(width, _MIN_COLUMN_WIDTH) + _COLUMN_GAP_WIDTH for width in column_widths)
    if body and min_table_width > printer.width:
        return _render_as_records(header, body, printer.width)
    has_wrapped_cells = sum(column_widths) + _COLUMN_GAP_WIDTH * (column_count - 1) > printer.width
    return _render_as_grid(printer, header, delimiters, body, show_row_separators=has_wrapped_cells)


def _render_cells(cells: list[str], column_count: int) -> list[Text]:
    padded_cells = cells + [""] * (column_count - len(cells))
    return [render_inline_markdown(cell.replace("<br>", "\n")) for cell in padded_cells]


def _render_as_records(header: list[Text], body: list[list[Text]], width: int) -> Iterator[Text]:
    """Render each cell as a "heading: value" field, with a blank row between table rows."""
    for row_index, row in enumerate(body):
        if row_index > 0:
            yield Text()
        for heading, cell in zip(header, row, strict=True):
            first_prefix = Text()
            for line in Text.assemble((f"{heading.plain}: ", "bold"), cell).split():
                yield from wrap_text(line, width, first_prefix, Text("  "))
                first_prefix = Text("  ")


def _render_as_grid(
    printer: ScrollbackPrinter,
    header: list[Text],
    delimiters: list[str],
    body: list[list[Text]],
    show_row_separators: bool,
) -> Iterator[Text]:
    border = box.HORIZONTALS if show_row_separators else box.SIMPLE_HEAD
    table = Table(box=border, show_lines=show_row_separators, show_edge=False, pad_edge=False, border_style="dim")
    padded_delimiters = delimiters + [""] * (len(header) - len(delimiters))
    for heading, delimiter in zip(header, padded_delimiters, strict=False):
        table.add_column(heading, justify=_parse_alignment(delimiter), overflow="fold")
    for row in body:
        table.add_row(*row)
    console = printer.console
    for segments in console.render_lines(table, console.options.update_width(printer.width), pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        text.rstrip()
        yield text


def _parse_alignment(delimiter: str) -> JustifyMethod:
    if not delimiter.endswith(":"):
        return "left"
    if delimiter.startswith(":"):
        return "center"
    return "right"


def _split_cells(line: str, expected_count: int = 0) -> list[str]:
    """Split `line` at each unescaped "|". Unless that gives `expected_count` cells, ignore those in code spans."""
    content = re.sub(r"(?<!\\)\|$", "", line.strip().removeprefix("|"))
    cells = re.split(r"(?<!\\)\|", content)
    if len(cells) != expected_count:
        cells = _CELL_PATTERN.findall(content)
        if len(cells) > 1 and not content.endswith("|"):
            cells.pop()  # The pattern also matches the empty string at the end of `content`.
    return [cell.strip().replace("\\|", "|") for cell in cells]
