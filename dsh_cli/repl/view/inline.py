"""Rendering of inline Markdown: emphasis, code spans and links.

The grammar is stricter than CommonMark, which would remove meaningful characters from `2*3*4`, `src/*.py`, `C:\\.venv`
and `calls[i](x)`. It is more lenient for Chinese text, which has no space after closing punctuation.
"""

import re

from rich.text import Text

from dsh_cli.repl.view.printer import ACCENT_COLOR

_MARKUP_PATTERN = re.compile(
    r"""(?=[`\[!*~_])(?:
      (?<![`\\]) (?P<backticks>`++) (?P<code>.{1,1000}?) (?<!`)(?P=backticks)(?!`)
    | (?<![A-Za-z0-9_\]\\]) !?\[ (?P<label>[^\[\]]{1,300}+) \]\( (?P<url>(?:[^\s()]|\([^\s()]*+\)){1,2000}+) \)
    | (?: (?<![A-Za-z0-9*/\\)\]]) | (?<!\*)(?=\*\*[^\x00-\x7f]) )
      (?P<delimiter> (?P<strong>\*\*\*?+)(?![\s*]) | ~~(?![\s~]) | \*(?![\s*.,/)]) | (?<!\w)_(?![\s_]) )
      (?P<content>(?>`[^`]{1,200}+`|.){1,400}?)
      (?<![\s\\])(?P=delimiter) (?!\*) (?<!__) (?(strong)|(?![A-Za-z0-9_]))
    )""",
    re.VERBOSE,
)
_STYLES_BY_DELIMITER = {"***": "bold italic", "**": "bold", "*": "italic", "_": "italic", "~~": "strike"}


def render_inline_markdown(source: str, style: str = "") -> Text:
    text = Text()
    _append_markdown(text, source, style)
    return text


def _append_markdown(text: Text, source: str, style: str) -> None:
    position = 0
    for match in _MARKUP_PATTERN.finditer(source):
        text.append(source[position : match.start()], style)
        position = match.end()
        if code := match["code"]:
            if code[0] == code[-1] == " ":
                code = code[1:-1]
            text.append(code, f"{style} {ACCENT_COLOR}")
        elif url := match["url"]:
            _append_markdown(text, match["label"], f"{style} underline")
            if url != match["label"]:
                text.append(f" ({url})", "dim")
        else:
            _append_markdown(text, match["content"], f"{style} {_STYLES_BY_DELIMITER[match['delimiter']]}")
    text.append(source[position:], style)
