"""Parsing of fenced code blocks in Markdown."""

import re

from dsh_cli.repl.view.code import SyntaxHighlighter
from dsh_cli.repl.view.diffs import measure_common_prefix

FENCE_PATTERN = re.compile(
    r"(?P<prefix>[ \t]*+(?:> )?(?P<list_marker>(?:[-*+]|\d+[.)]) +)?)"
    r"(?P<fence>`{3,}+(?!.*`)|~{3,}+)\s*(?P<info>(?P<language>[\w+#-]*).*)"
)


class FencedCodeBlock:
    """An open code block. It collects lines in `pending_lines`, without the margin of its opening fence."""

    def __init__(self, opening_match: re.Match[str]) -> None:
        self._margin = opening_match["prefix"]
        if opening_match["list_marker"]:
            self._margin = " " * len(self._margin)
        self._fence = opening_match["fence"]
        language = opening_match["language"]
        # Models nest code blocks in a Markdown block without making the outer fence longer.
        self._allows_nesting = language in ("md", "markdown")
        self._nesting_depth = 0
        self.highlighter = SyntaxHighlighter(language)
        self.pending_lines: list[str] = []

    def feed_line(self, source: str) -> bool:
        """Add the line `source` to the block and return True, or return False if it is the closing fence."""
        line = source[measure_common_prefix(source, self._margin) :]
        match = FENCE_PATTERN.match(line)
        if match and match["fence"].startswith(self._fence):
            if match["info"]:
                if self._allows_nesting:
                    self._nesting_depth += 1
            elif self._nesting_depth:
                self._nesting_depth -= 1
            elif match["prefix"] in ("", " ", "  ", "   "):
                return False
        self.pending_lines.append(line)
        return True
