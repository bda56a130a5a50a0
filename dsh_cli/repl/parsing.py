"""Parsing of slash commands, `!command` input and `@path` mentions in a draft."""

import os
import re
from collections.abc import Container

from dsh_cli.repl.terminal.surface import InputDraft

_COMMAND_PATTERN = re.compile(r"/([\w-]+)(?:\s|\Z)")  # A path such as /etc/hosts does not match.
_SHELL_PATTERN = re.compile(r"!(?!\[\S)")  # A Markdown image does not match.
# Chinese text has no spaces around a mention, so one may follow a Chinese character or end at Chinese punctuation.
# The groups are a quoted path and an unquoted path.
_MENTION_PATTERN = re.compile(
    r"""(?<![A-Za-z0-9_@`./\\-])@(?:"([^"\n]+)"|([^\s"`，。；：！？、\U00100000-\U0010ffff]+))"""
)
PARTIAL_MENTION_PATTERN = re.compile(r"""(?<![A-Za-z0-9_@`./\\-])@("[^"\n]*|[^\s"`]*)\Z""")
# Matches a possessive, sentence punctuation or a line number after a path.
_MENTION_SUFFIX_PATTERN = re.compile(r"(?:'s)?[.,;:!?)\]']*$|:\d[\d:-]*$")


def parse_command(draft: InputDraft, known_commands: Container[str]) -> tuple[str, str] | None:
    """Return the name and argument of the command in `draft`, or None if `draft` is a message."""
    text = draft.text.strip()
    if match := _COMMAND_PATTERN.match(draft.collapsed_text.lstrip()):
        name = match[1]
        if name not in known_commands and text != match[0] and os.path.isdir(f"/{name}"):  # noqa: PTH112
            return None  # The message starts with a directory, as in "/tmp is full".
        argument = text[len(name) + 1 :].strip()
        if name == "exit":
            name = "quit"
        return name, argument
    if _SHELL_PATTERN.match(draft.collapsed_text) and not draft.is_literal:
        return "shell", text[1:].strip()
    return None


def parse_mentions(draft: InputDraft) -> list[list[str]]:
    """Return the candidate paths of each mention in `draft`: as typed, and then without trailing punctuation."""
    paths = dict.fromkeys(quoted or unquoted for quoted, unquoted in _MENTION_PATTERN.findall(draft.collapsed_text))
    mentions = []
    for path in paths:
        candidates = [path]
        trimmed_path = _MENTION_SUFFIX_PATTERN.sub("", path)
        if trimmed_path and trimmed_path != path:
            candidates.append(trimmed_path)
        mentions.append(candidates)
    return mentions


def format_mention(path: str) -> str:
    """Return the mention of `path`, with quotes if it would not parse without them."""
    match = _MENTION_PATTERN.fullmatch(f"@{path}")
    if match and match[2]:
        return f"@{path}"
    return f'@"{path}"'
