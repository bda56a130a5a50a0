"""Incremental syntax highlighting. Only styles are added, so code that the user copies is unchanged."""

import functools

from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, _TokenType
from rich.text import Span, Text
lazy from pygments.lexer import Lexer
lazy from pygments.lexers import get_lexer_by_name
lazy from pygments.util import ClassNotFound

# The first matching entry applies. Blue and yellow are not used, since each is unreadable on some backgrounds.
_TOKEN_STYLES = (
    (Comment.Preproc, "magenta"),
    (Comment, "dim"),
    (String, "green"),
    (Keyword.Type, "cyan"),
    (Keyword, "magenta"),
    (Operator.Word, "magenta"),
    (Number, "cyan"),
    (Name.Builtin, "cyan"),
    (Name.Tag, "cyan"),
    (Name.Decorator, "cyan"),
    (Name.Function, "bold"),
    (Name.Class, "bold"),
    (Generic.Inserted, "green"),
    (Generic.Deleted, "red"),
    (Generic.Heading, "bold"),
    (Generic.Subheading, "cyan"),
)
_MAX_CONTEXT_LINES = 60
_MAX_LINE_CHARS = 1_000  # Longer lines are not highlighted, since some lexers take quadratic time.


class SyntaxHighlighter:
    """Highlights consecutive batches of lines from one code block.

    A lexer cannot be resumed. Each batch is therefore lexed together with its context: the preceding lines, back to
    the last one that started outside a string or multiline comment.
    """

    def __init__(self, language: str) -> None:
        self._lexer = find_lexer(language.lower())
        self._context_lines: list[str] = []

    def highlight_lines(self, lines: list[str]) -> list[Text]:
        if not self._lexer or not lines:
            return [Text(line) for line in lines]
        source_lines = [*self._context_lines, *(line if len(line) <= _MAX_LINE_CHARS else "" for line in lines)]
        spans_by_line, context_start = _lex_lines(self._lexer, source_lines)
        new_spans = spans_by_line[len(self._context_lines) :]
        self._context_lines = source_lines[context_start:]
        if len(self._context_lines) > _MAX_CONTEXT_LINES:  # The line that opened the string sets the lexer's state.
            self._context_lines = [self._context_lines[0], self._context_lines[-1]]
        return [Text(line, spans=spans) for line, spans in zip(lines, new_spans, strict=False)]


@functools.lru_cache(maxsize=256)
def find_lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language)
    except ClassNotFound:
        return None


def _lex_lines(lexer: Lexer, lines: list[str]) -> tuple[list[list[Span]], int]:
    """Return the style spans of each line, and the index of the last line that starts outside a string or comment."""
    spans_by_line: list[list[Span]] = [[]]
    column = 0
    context_start = 0
    for _, token_type, value in lexer.get_tokens_unprocessed("\n".join([*lines, ""])):
        style = _get_token_style(token_type)
        for index, fragment in enumerate(value.split("\n")):
            if index > 0:
                spans_by_line.append([])
                column = 0
                if not _is_token_subtype(token_type, String) and not _is_token_subtype(token_type, Comment.Multiline):
                    context_start = len(spans_by_line) - 1
            if style and fragment:
                spans_by_line[-1].append(Span(column, column + len(fragment), style))
            column += len(fragment)
    spans_by_line += [[]] * (len(lines) - len(spans_by_line))
    return spans_by_line, context_start


@functools.cache
def _get_token_style(token_type: _TokenType) -> str:
    return next((style for parent_type, style in _TOKEN_STYLES if _is_token_subtype(token_type, parent_type)), "")


def _is_token_subtype(token_type: _TokenType, parent_type: _TokenType) -> bool:
    return token_type[: len(parent_type)] == parent_type
