"""Classifying shell commands as read-only. A command that cannot be proved read-only counts as writing."""

import functools
import re
import shlex
from collections.abc import Callable

from tree_sitter import Node

from dsh_cli.shell.syntax import (
    QUOTED_TEXT_PATTERN,
    READ_ONLY_REDIRECT_PATTERN,
    collect_nodes,
    get_node_text,
    group_nodes_into_words,
    is_literal,
    parse_syntax_tree,
)

type _ArgumentPredicate = Callable[[list[str]], bool]

MAX_COMMAND_CHARS = 10_000

# Group 1 is the text before `--`. Only paths follow `--`, unless `--` is itself the value of the preceding option.
_END_OF_OPTIONS_PATTERN = re.compile(r"""^([^'"\\]*? (?:\w\S*|--stat|--oneline|--cached|-\d+)) -- .*""")
_READ_ONLY_PROGRAMS = {
    *("basename", "cat", "cd", "cmp", "comm", "cut", "df", "diff", "dirname", "du", "echo", "egrep", "false", "fgrep"),
    *("grep", "head", "id", "jq", "ls", "md5sum", "nl", "od", "paste", "pwd", "readlink", "realpath", "rev", "seq"),
    *("sha1sum", "sha256sum", "sleep", "stat", "tac", "tail", "tr", "true", "uname", "wc", "which", "whoami"),
}
_READ_ONLY_GIT_SUBCOMMANDS = {
    *("blame", "cat-file", "diff", "grep", "log", "ls-files", "ls-tree", "merge-base", "rev-list", "rev-parse"),
    *("shortlog", "show", "status"),
}
_GIT_LIST_OPTIONS = {"-a", "-r", "-v", "-vv", "--all", "--list", "--show-current"}
_UNSAFE_GIT_OPTION_PATTERN = r"--(?:ou|op|ext-|textc|fil|h$|he$|help)|-\w*O"


def _has_argument_matching(pattern: str, arguments: list[str]) -> bool:
    return any(re.match(pattern, argument) for argument in arguments)


def _forbid_arguments(pattern: str) -> _ArgumentPredicate:
    """Return a predicate that is true if no argument starts with a match of `pattern`."""
    return lambda arguments: not _has_argument_matching(pattern, arguments)


def _is_read_only_git(arguments: list[str]) -> bool:
    while arguments[:1] in (["--no-pager"], ["-C"]):
        option_word_count = 2 if arguments[0] == "-C" else 1
        arguments = arguments[option_word_count:]
    if not arguments:
        return False
    subcommand, *subcommand_arguments = arguments
    if subcommand in ("branch", "remote", "tag"):
        return set(subcommand_arguments) <= _GIT_LIST_OPTIONS
    if subcommand not in _READ_ONLY_GIT_SUBCOMMANDS:
        return False
    return not _has_argument_matching(_UNSAFE_GIT_OPTION_PATTERN, subcommand_arguments)


def _is_read_only_printf(arguments: list[str]) -> bool:
    """Reject options and the `%n` conversion, because both `-v` and `%n` assign to a shell variable."""
    if _has_argument_matching("-", arguments[:1]):
        return False
    return "n" not in re.findall(r"%\W*\d*(\w)", str(arguments))


def _is_read_only_sed(arguments: list[str]) -> bool:
    """Accept only `sed -n SCRIPT FILE...`, where SCRIPT prints line ranges."""
    if len(arguments) < 2 or arguments[0] != "-n":
        return False
    if not re.fullmatch(r"(?:[\d$]+(?:,\+?[\d$]+)?p;?)+", arguments[1]):
        return False
    return not _has_argument_matching("-", arguments[2:])


# These programs write files or run commands only with certain arguments.
_READ_ONLY_PREDICATES: dict[str, _ArgumentPredicate] = {
    "file": _forbid_arguments(r"-\w*C|--co"),
    "find": _forbid_arguments(r"-(?:delete|exec|ok|fprint|fls)"),
    "git": _is_read_only_git,
    "printf": _is_read_only_printf,
    "rg": _forbid_arguments(r"--(?:pre(?:$|=)|hostname-bin)"),
    "sed": _is_read_only_sed,
    "sort": _forbid_arguments(r"-\w*o|--(?:o|co)"),
    "tree": _forbid_arguments(r"-\w*[oR]"),
    "uniq": lambda arguments: all(re.fullmatch(r"-[cdiu]+", argument) for argument in arguments),
}


@functools.lru_cache(maxsize=256)
def is_read_only(command: str) -> bool:
    """Return whether `command` has no expansion or assignment, and its programs and redirects are all read-only."""
    if len(command) > MAX_COMMAND_CHARS:
        return False
    nodes = collect_nodes(parse_syntax_tree(command))
    return is_literal(command, nodes) and all(map(_is_read_only_node, nodes))


def _is_read_only_node(node: Node) -> bool:
    if node.type == "file_redirect":
        return bool(READ_ONLY_REDIRECT_PATTERN.fullmatch(get_node_text(node)))
    if node.type != "command":
        return True
    words = group_nodes_into_words(child for child in node.children if child.type != "file_redirect")
    source_text = " ".join("".join(map(get_node_text, word)) for word in words)
    try:
        program, *arguments = shlex.split(source_text)
    except ValueError:
        return False
    if program in _READ_ONLY_PROGRAMS:
        return True
    if program not in _READ_ONLY_PREDICATES or _may_expand_to_option(program, source_text):
        return False
    return _READ_ONLY_PREDICATES[program](arguments)


def _may_expand_to_option(program: str, source_text: str) -> bool:
    """Return whether a glob or a brace expansion in `source_text` could produce an option.

    A word that starts with an unquoted literal character other than `-` cannot expand to an option.
    """
    if program in ("git", "rg"):
        source_text = _END_OF_OPTIONS_PATTERN.sub(r"\1", source_text)
    return bool(re.search(r"(?:^| )(?:-\S*)?[*?\[{]", QUOTED_TEXT_PATTERN.sub("-", source_text)))
