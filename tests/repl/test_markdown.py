"""The streaming Markdown renderer, tested without a terminal."""

import re
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from dsh_cli.repl.terminal.pipe import PipeSurface
from dsh_cli.repl.view.code import SyntaxHighlighter
from dsh_cli.repl.view.markdown import MarkdownStream
from dsh_cli.repl.view.printer import ScrollbackPrinter

SURFACE_COLUMNS = 60
MARKUP_FRAGMENTS = [
    "\n",
    "\n\n",
    " ",
    "    ",
    "```",
    "`",
    "*",
    "**",
    "|",
    "|-|\n",
    "- ",
    "# ",
    "> ",
    "[",
    "](",
    ")",
    "\\",
    "\r\n",
]
TEXT_FRAGMENTS = ["Q", "QQ ", "宽", "\x1b[2J", "Q " * 60]


class RecordingSurface(PipeSurface):
    """Accumulates the printed output in `text`, without its style escape sequences."""

    size = (SURFACE_COLUMNS, 24)
    text = ""

    def print_text(self, rows):
        self.text += re.sub(r"\x1b\[[\d;]*m", "", rows)


@dataclass
class RenderResult:
    text: str
    max_pending_rows: int


def render_markdown(source, chunk_chars=10**9):
    """Feed `source` to a MarkdownStream in chunks of `chunk_chars` characters."""
    surface = RecordingSurface()
    stream = MarkdownStream(ScrollbackPrinter(surface))
    max_pending_rows = 0
    for offset in range(0, len(source), chunk_chars):
        stream.feed(source[offset : offset + chunk_chars])
        max_pending_rows = max(max_pending_rows, len(stream.render_pending_rows()))
    stream.finish()
    return RenderResult(surface.text, max_pending_rows)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("# Title\r\n\r\n\r\nSome **bold**, `code` and __init__.py", "Title\n\nSome bold, code and __init__.py"),
        (
            "list[str], [/tmp/x], <T>, a_b_c, 2 * 3 * 4 &amp; &#27;",
            "list[str], [/tmp/x], <T>, a_b_c, 2 * 3 * 4 &amp; &#27;",
        ),
        ("[guide](https://example.invalid/a) and [1]: x", "guide (https://example.invalid/a) and [1]: x"),
        ("**注意 `a.py`：**中文，Python**很好**", "注意 a.py：中文，Python很好"),
        ("***a*** **b *c*** (*d*) _e_ ~~f~~ **`g*`** `` `h` ``", "a b c (d) e f g* `h`"),
        ("```md\n```sh\nls\n```\n```\n**after**", "╭─ md\n```sh\nls\n```\n╰─\nafter"),
        ("> ```\n> *a*\n> ```\n2. ```\n   b\n   ```", "╭─\n*a*\n╰─\n2. ╭─\nb\n╰─"),
        ("1. one\n   - [x] two\n> three", "1. one\n   ☑ two\n│ three"),
        ("1. Run:\n   ```make\n   all:\n   \tcc  *.c *.h\n   ```", "1. Run:\n╭─ make\nall:\n\tcc  *.c *.h\n╰─"),
        ("````\n```\ninner\n```\n````\nafter", "╭─\n```\ninner\n```\n╰─\nafter"),
        ("a | b\nnot a table", "a | b\nnot a table"),
    ],
)
def test_markup_renders_identically_whole_and_streamed(source, expected):
    assert render_markdown(source).text.strip("\n") == expected
    assert render_markdown(source, chunk_chars=1).text.strip("\n") == expected


@pytest.mark.parametrize(
    "source",
    [
        "2*3*4, 2**8 vs 2**16, (a)*b*(c), COUNT(*) and COUNT(*)",
        "src/*.py, *.md, tests/**/*.py, **/*.js, *args, **kwargs",
        r"C:\Users\.venv\_x, \\server, \d+\.\d+, \(x^2\), calls[i](x)",
        ">=3.11",
        ">>> print(_a, b_c, __d__)",
    ],
)
def test_text_that_resembles_markup_is_unchanged(source):
    assert render_markdown(source).text.strip() == source


def test_code_lines_and_urls_are_not_wrapped():
    code_line = f"x = '{'y' * 300}'  # {'z ' * 50}"
    url = f"https://example.invalid/{'p' * 100}"
    lines = render_markdown(f"```python\n{code_line}\n```\nSee {url} now.", chunk_chars=7).text.split("\n")
    assert code_line in lines
    assert url in lines


@pytest.mark.parametrize("column_count", [2, 12])
def test_table_fits_the_width_and_keeps_every_cell(column_count):
    header_row = "|".join(["h"] * column_count)
    delimiter_row = "|".join(["---"] * column_count)
    body_row = "|".join(["`Q|Q`" + "Q" * 40] * column_count)
    row_with_extra_cell = body_row + "|Q"
    source = "\n".join([header_row, delimiter_row, body_row, row_with_extra_cell])
    text = render_markdown(source, chunk_chars=9).text
    assert text.count("Q") == column_count * 84 + 1
    assert max(cell_len(line) for line in text.split("\n")) < SURFACE_COLUMNS


@pytest.mark.parametrize("fragment", ["word ", "**two words** ", "中文，", "a * b "])
def test_pending_row_count_is_bounded_for_a_long_line(fragment):
    source = fragment * 2_000
    result = render_markdown(source, chunk_chars=13)
    assert result.max_pending_rows < 25
    assert result.text == render_markdown(source).text


def test_multiline_string_keeps_its_style_across_lines():
    highlighter = SyntaxHighlighter("python")
    source_lines = ['x = """', *["if a"] * 100, '"""', "if a"]
    rows = [highlighter.highlight_lines([line])[0] for line in source_lines]
    assert {span.style for row in rows[1:-1] for span in row.spans} == {"green"}
    assert rows[-1].spans[0].style == "magenta"


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*MARKUP_FRAGMENTS, *TEXT_FRAGMENTS]), max_size=60), st.integers(1, 40))
def test_rendering_preserves_text_and_emits_no_control_characters(fragments, chunk_chars):
    source = "".join(fragments)
    text = render_markdown(source, chunk_chars).text
    assert text.count("Q") == source.count("Q")
    assert "\x1b" not in text
    assert "\r" not in text
