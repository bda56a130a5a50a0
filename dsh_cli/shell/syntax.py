"""Parsing shell commands with tree-sitter, and detecting input that tree-sitter and bash parse differently."""

import functools
import re
from collections.abc import Iterable

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

READ_ONLY_REDIRECT_PATTERN = re.compile(r"(?:\d?>>?|&>) */dev/null|\d?>&[12]|< *(?!/dev/)[\w./-]+")
QUOTED_TEXT_PATTERN = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.""")
_ESCAPE_SEQUENCE_PATTERN = re.compile(rb"\\.", re.DOTALL)
# The parser skips these characters as whitespace, but bash treats them as part of a word.
_PARSER_ONLY_WHITESPACE_PATTERN = re.compile(rb"\\[ \t]|[\r\v\f]")
_BACKSLASH_AT_NEWLINE_PATTERN = re.compile(r"\\\n|\n\\")
_VERBATIM_NODE_TYPES = {"comment", "raw_string", "ansi_c_string", "heredoc_body"}

# Expansions, substitutions, assignments and heredocs are excluded, because each can run or hide a command.
_LITERAL_NODE_TYPES = {
    *("program", "list", "pipeline", "redirected_statement", "command", "command_name", "file_redirect", "comment"),
    *("word", "number", "string", "string_content", "raw_string", "concatenation", "file_descriptor"),
    *(";", "&&", "||", "|", '"', ">", ">>", ">&", "&>", "<"),
}


def parse_syntax_tree(command: str) -> Node:
    return _get_parser().parse(command.encode()).root_node


def collect_nodes(root: Node) -> list[Node]:
    """Return `root` and all of its descendants, in breadth-first order."""
    nodes = [root]
    for node in nodes:
        nodes += node.children
    return nodes


def get_node_text(node: Node) -> str:
    return (node.text or b"").decode()


def group_nodes_into_words(nodes: Iterable[Node]) -> list[list[Node]]:
    r"""Group adjacent nodes, which the shell treats as one word. For example, the parser splits `'a'\b` in two."""
    words: list[list[Node]] = []
    for node in nodes:
        if words and words[-1][-1].end_byte == node.start_byte:
            words[-1].append(node)
        else:
            words.append([node])
    return words


def normalize_line_continuations(command: str) -> str:
    """Return an equivalent command with no line continuation, and no backslash at the start of a line.

    The parser would split a word at a continuation, and join a line that starts with a backslash to the previous line.
    """
    if "\\\n" in command:
        root = parse_syntax_tree(command)

        def remove_continuation(match: re.Match[bytes]) -> bytes:
            if match[0] == b"\\\n" and _get_node_type_at(root, match.start()) not in _VERBATIM_NODE_TYPES:
                return b""
            return match[0]

        command = _ESCAPE_SEQUENCE_PATTERN.sub(remove_continuation, command.encode()).decode()
    return command.replace("\n\\", "\n \\")


def is_misparsed(command: str, root: Node) -> bool:
    """Return whether the syntax tree `root` has an error, or a comment that bash would not treat as one.

    The parser skips an escaped space or a carriage return, and therefore parses a `#` after it as a comment.
    """
    matches = _PARSER_ONLY_WHITESPACE_PATTERN.finditer(command.encode())
    return root.has_error or any(
        _get_node_type_at(root, match.start()) != "comment" and _get_node_type_at(root, match.end()) == "comment"
        for match in matches
    )


def _get_node_type_at(root: Node, byte_offset: int) -> str:
    return (root.descendant_for_byte_range(byte_offset, byte_offset + 1) or root).type


def is_literal(command: str, nodes: list[Node]) -> bool:
    """Return whether the shell will run exactly the parsed words. `nodes` is the result of `collect_nodes`."""
    if not command.replace("\n", "").replace("\t", "").isprintable() or _BACKSLASH_AT_NEWLINE_PATTERN.search(command):
        return False
    if is_misparsed(command, nodes[0]):
        return False
    return all(node.type in _LITERAL_NODE_TYPES or _is_literal_dollar_sign(node) for node in nodes)


def _is_literal_dollar_sign(node: Node) -> bool:
    """Return whether `node` is a `$` at the end of a double-quoted string, as in `grep "x$"`."""
    if node.type != "$":
        return False
    parent = node.parent
    return parent is not None and parent.type == "string" and node.end_byte == parent.end_byte - 1


@functools.cache
def _get_parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))
