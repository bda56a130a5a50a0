"""Splitting a shell command into its simple commands.

A simple command is one program with its arguments. A wrapper is a program that runs another, such as `sudo` or `env`.
"""

import functools
import itertools
import re
import shlex
from dataclasses import dataclass
from pathlib import PurePath

from tree_sitter import Node

from dsh_cli.shell.syntax import (
    QUOTED_TEXT_PATTERN,
    READ_ONLY_REDIRECT_PATTERN,
    collect_nodes,
    get_node_text,
    group_nodes_into_words,
    is_literal,
    is_misparsed,
    normalize_line_continuations,
    parse_syntax_tree,
)

type CommandWords = tuple[str, ...]

UNRESOLVED_EXPANSION = "\0"  # Placeholder for the part of a word whose value is known only when the shell runs.
MAX_NESTING_DEPTH = 4

_EXPANSION_NODE_TYPES = {
    *("simple_expansion", "expansion", "command_substitution", "process_substitution", "arithmetic_expansion"),
    *("ansi_c_string", "translated_string", "brace_expression", "``"),
}
_WRAPPER_PROGRAMS = {
    *("builtin", "busybox", "chrt", "command", "doas", "env", "exec", "flock", "ionice", "nice", "nohup", "setsid"),
    *("stdbuf", "sudo", "time", "timeout", "watch", "xargs", "find", "uv", "poetry", "npx"),
    # After `!` or `time`, the parser treats these keywords as command names.
    *("!", "{", "coproc", "do", "elif", "else", "if", "then", "until", "while"),
}
_COMMAND_CHAIN_NODE_TYPES = {"list", "pipeline", "negated_command"}
_SHELL_PROGRAMS = {"bash", "sh", "dash", "zsh", "ksh"}
_COMMAND_RUNNING_PROGRAMS = {"eval", *_SHELL_PROGRAMS, *_WRAPPER_PROGRAMS}
_GIT_OPTIONS_WITH_VALUE = {"-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env"}
_MAX_WRAPPER_WORDS = 12


@dataclass(frozen=True)
class ParsedCommands:
    """The simple commands of one shell command."""

    # The commands as written. Allow rules must match these.
    explicit_commands: tuple[CommandWords, ...]
    # True if `explicit_commands` is the whole effect: there is no substitution, assignment or redirect that writes.
    is_literal: bool
    # Every command that may run, including through a wrapper or a nested shell. Deny rules are checked against these.
    possible_commands: tuple[CommandWords, ...]


@functools.lru_cache(maxsize=64)
def parse_commands(command: str, nesting_depth: int = 0) -> ParsedCommands:
    """Split `command` into simple commands. `nesting_depth` counts the enclosing scripts, such as `bash -c`."""
    normalized_command = normalize_line_continuations(command)
    root = parse_syntax_tree(normalized_command)
    nodes = collect_nodes(root)
    nodes_in_source_order = sorted(nodes, key=lambda node: node.start_byte)
    explicit_commands = [_extract_words(node) for node in nodes_in_source_order if node.type == "command"]

    possible_commands: list[CommandWords] = []
    for words in explicit_commands:
        possible_commands += _unwrap_command(words, nesting_depth)
    if nesting_depth < MAX_NESTING_DEPTH and not _SHELL_PROGRAMS.isdisjoint(words[0] for words in possible_commands):
        for node in filter(_is_heredoc_script, nodes):
            possible_commands += parse_commands(get_node_text(node), nesting_depth + 1).possible_commands
    if is_misparsed(normalized_command, root) or any(map(_may_contain_unparsed_commands, nodes)):
        possible_commands.append((UNRESOLVED_EXPANSION,))

    redirects = (get_node_text(node) for node in nodes if node.type == "file_redirect")
    is_fully_literal = (
        is_literal(command, nodes)
        and all(map(READ_ONLY_REDIRECT_PATTERN.fullmatch, redirects))
        and UNRESOLVED_EXPANSION not in "".join(map("".join, explicit_commands))
    )
    return ParsedCommands(tuple(explicit_commands), is_fully_literal, tuple(possible_commands))


def _extract_words(command_node: Node) -> CommandWords:
    """Return the program and arguments of `command_node`, including arguments that follow a redirect."""
    nodes = [*command_node.children_by_field_name("name"), *command_node.children_by_field_name("argument")]
    # In `ls && git push 2>&1 -f`, -f is an argument of git, but the parser attaches the redirect to the whole list.
    statement = command_node
    while statement.parent and statement.parent.type in _COMMAND_CHAIN_NODE_TYPES and not statement.next_named_sibling:
        statement = statement.parent
    if statement.parent and statement.parent.type == "redirected_statement":
        redirects = statement.parent.children_by_field_name("redirect")
        for redirect in redirects:
            nodes += redirect.children_by_field_name("argument")  # These follow a heredoc's opening delimiter.
            nodes += redirect.children_by_field_name("destination")[1:]
            redirects += redirect.children_by_field_name("redirect")
    return tuple(map(_evaluate_word, group_nodes_into_words(nodes)))


def _evaluate_word(word_nodes: list[Node]) -> str:
    """Return the word with its quotes removed and each expansion replaced by `UNRESOLVED_EXPANSION`."""
    text = "".join(map(get_node_text, word_nodes))
    for node in itertools.chain(*map(collect_nodes, word_nodes)):  # Outer expansions precede nested ones.
        if node.type in _EXPANSION_NODE_TYPES:
            text = text.replace(get_node_text(node).strip(), UNRESOLVED_EXPANSION, 1)
    if re.search(r"\{.*,.*\}", QUOTED_TEXT_PATTERN.sub("", text)):
        text = re.sub(r"(?s)\{.*\}", UNRESOLVED_EXPANSION, text)
    try:
        return " ".join(shlex.split(text))
    except ValueError:
        return UNRESOLVED_EXPANSION


def _is_heredoc_script(node: Node) -> bool:
    """Return whether `node` is the body of a heredoc whose statement names a shell on its first line."""
    if node.type != "heredoc_body":
        return False
    statement = node
    if node.parent and node.parent.parent:
        statement = node.parent.parent
    first_line = get_node_text(statement).partition("\n")[0]
    return not _SHELL_PROGRAMS.isdisjoint(first_line.split())


def _may_contain_unparsed_commands(node: Node) -> bool:
    """Return whether `node` may contain a command that the parser missed.

    The parser misses backticks in parameter expansions and heredocs. In a heredoc it can also miss an indented `$(`
    or the closing delimiter.
    """
    if node.type == "expansion":
        return "`" in get_node_text(node)
    if node.type != "heredoc_redirect":
        return False
    opening_delimiter = _get_child_text(node, "heredoc_start")
    if _get_child_text(node, "heredoc_end").strip() != opening_delimiter.strip("'\"\\"):
        return True
    if QUOTED_TEXT_PATTERN.search(opening_delimiter):  # A quoted delimiter disables expansion in the body.
        return False
    text = get_node_text(node)
    parsed_substitution_count = sum(
        descendant.type in ("command_substitution", "arithmetic_expansion") for descendant in collect_nodes(node)
    )
    return "`" in text or len(re.findall(r"(?<!\\)\$\(", text)) > parsed_substitution_count


def _get_child_text(node: Node, child_type: str) -> str:
    return next((get_node_text(child) for child in node.children if child.type == child_type), "")


def _unwrap_command(words: CommandWords, nesting_depth: int) -> list[CommandWords]:
    """Return the command `words`, and the commands that it may run as a wrapper or as a shell.

    The end of a wrapper's own options is unknown, so each of its words is considered as the wrapped program.
    """
    if not words:
        return []
    candidate_count = 1
    if PurePath(words[0]).name in _WRAPPER_PROGRAMS:
        candidate_count = min(len(words), _MAX_WRAPPER_WORDS)
    commands: list[CommandWords] = []
    for index in range(candidate_count):
        program = PurePath(words[index]).name
        if index > 0 and UNRESOLVED_EXPANSION in program and not _may_be_wrapped_program(words, index):
            continue
        arguments = words[index + 1 :]
        if program == "git":
            arguments = _strip_git_global_options(arguments)
        commands.append((program, *arguments))
        script = _extract_inline_script(program, arguments)
        if script is None:
            continue
        if UNRESOLVED_EXPANSION in script or nesting_depth == MAX_NESTING_DEPTH:
            commands.append((UNRESOLVED_EXPANSION,))
        else:
            commands += parse_commands(script, nesting_depth + 1).possible_commands
    return commands


def _strip_git_global_options(arguments: CommandWords) -> CommandWords:
    while arguments and arguments[0].startswith("-"):
        option_word_count = 2 if arguments[0] in _GIT_OPTIONS_WITH_VALUE else 1
        arguments = arguments[option_word_count:]
    return arguments


def _may_be_wrapped_program(wrapper_words: CommandWords, index: int) -> bool:
    """Return whether the word at `index` is in a position where the wrapper expects a program."""
    if "=" in wrapper_words[index]:
        return False  # The word is a variable assignment for `env`.
    if PurePath(wrapper_words[0]).name == "find":
        return wrapper_words[index - 1].startswith(("-exec", "-ok"))
    return all(re.match(r"-|\d|\w+=|run$", word) for word in wrapper_words[1:index])


def _extract_inline_script(program: str, arguments: CommandWords) -> str | None:
    """Return the shell code that `program` runs, `UNRESOLVED_EXPANSION` if that is unknown, or None if it runs none."""
    if UNRESOLVED_EXPANSION in program and program.replace(UNRESOLVED_EXPANSION, "") in _COMMAND_RUNNING_PROGRAMS:
        return UNRESOLVED_EXPANSION
    if program == "eval":
        return " ".join(arguments)
    if program == "git" and arguments[:1] == ("submodule",) and "foreach" in arguments:
        foreach_arguments = arguments[arguments.index("foreach") + 1 :]
        return " ".join(itertools.dropwhile(lambda word: word.startswith("-"), foreach_arguments))
    if program in _SHELL_PROGRAMS:
        return _extract_shell_script(arguments)
    return None


def _extract_shell_script(arguments: CommandWords) -> str | None:
    """Return the result of `_extract_inline_script` for a shell that is started with `arguments`."""
    if arguments in (("--version",), ("--help",)):
        return None
    if all(word.startswith("-") or word == UNRESOLVED_EXPANSION for word in arguments):
        return UNRESOLVED_EXPANSION  # The shell may read its commands from a pipe.
    for index, argument in enumerate(arguments):
        if re.fullmatch(r"-\w*c\w*", argument):
            return next((word for word in arguments[index + 1 :] if not word.startswith("-")), None)
    return None
