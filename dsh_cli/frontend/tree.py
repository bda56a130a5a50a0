"""Formats session trees and session details as plain text.

A "branch" is a session that was forked from another session, not a git branch. A "session memory" is a model-written
summary of one session. "Integration" compares a session's branches: the session receives a summary of them (the
"synthesis"), and each branch may receive advice (an "insight").
"""

import time
from collections.abc import Iterable, Iterator, Sequence

from dsh_cli.api import Metadata, Node, UsageError, overlaps
from dsh_cli.util.text import escape_control_chars, format_count, format_duration, truncate_line

_MAX_INDENT_CHARS = 40
_MAX_LISTED_LINKS = 5
_MAX_LISTED_OVERLAPS = 5
_OVERLAP_INDENT = " " * 16


def format_tree(roots: Sequence[Node], current_session_id: str = "") -> str:
    """Return one row per session. Each tree is followed by warnings about files that several sessions changed."""
    rows: list[str] = []
    for root in roots:
        rows += _iter_tree_rows(root, current_session_id)
        rows += _iter_overlap_warnings(root)
    return escape_control_chars("\n".join(rows))


def find_roots_containing(roots: Iterable[Node], session_id: str) -> list[Node]:
    """Return the members of `roots` whose tree contains `session_id`. There is at most one."""
    return [root for root in roots if any(node.id == session_id for node in root.walk())]


def format_session_details(node: Node, metadata: Metadata) -> str:
    """Return the output of `dsh sessions show`. Fields that have no value are omitted."""
    setup = metadata.setup
    directory = metadata.cwd
    if node.worktree:
        directory += f", on the git branch dsh/{node.worktree}"
    fields = {
        "id": node.id,
        "label": node.label,
        "status": node.status,
        "parent": f"{node.parent} (depth {node.depth})" if node.parent else None,
        "forked from": node.source if node.source != node.parent else None,
        "branches": ", ".join(f"{child.label} ({child.id})" for child in node.children if not child.is_subagent),
        "links": ", ".join(node.refs),
        "persona": f"{setup.persona.name}, on {setup.model}",
        "directory": directory,
        "turns": f"{metadata.turns}; {metadata.totals}",
        "changed": ", ".join(node.changed),
    }
    details = "\n".join(f"{name:<12} {value}" for name, value in fields.items() if value)
    if memory_sections := format_session_memory(metadata):
        details += f"\n\n{memory_sections}"
    return escape_control_chars(details)


def format_session_memory(metadata: Metadata) -> str:
    """Return the session memory, pending insight and synthesis under headings, omitting those that are empty."""
    sections = {"Session memory": metadata.memory, "Pending insight": metadata.insight, "Synthesis": metadata.synthesis}
    return "\n\n".join(f"{heading}:\n{text}" for heading, text in sections.items() if text)


def parse_profile_vars(assignments: Iterable[str]) -> dict[str, str]:
    """Parse the `KEY=VALUE` arguments of --var."""
    variables = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if key and not separator:
            raise UsageError(f"--var {key} has no value. Use the form KEY=VALUE.")
        variables[key] = value
    return variables


def _iter_tree_rows(root: Node, current_session_id: str) -> Iterator[str]:
    """Yield the rows in depth-first order. An explicit stack keeps deep trees within the recursion limit."""
    now = time.time()
    stack = [(root, "", "")]
    while stack:
        node, row_prefix, child_indent = stack.pop()
        tags = _get_node_tags(node)
        if node.id == current_session_id:
            tags.append("◀ here")
        else:
            tags.append(f"{format_duration(max(now - node.updated, 0))} ago")
        yield f"{node.id:12}  {row_prefix}{truncate_line(node.label, 60) or '(no label)'} · {' · '.join(tags)}"
        if not node.children:
            continue
        if len(child_indent) >= _MAX_INDENT_CHARS:
            child_indent = f"…{child_indent[3:]}"
        stack.append((node.children[-1], f"{child_indent}└ ", f"{child_indent}  "))
        stack += [(child, f"{child_indent}├ ", f"{child_indent}│ ") for child in reversed(node.children[:-1])]


def _get_node_tags(node: Node) -> list[str]:
    tags = []
    if node.status == "archived":
        tags.append("archived")
    if node.is_subagent:
        tags.append("subagent")
    if node.worktree:
        tags.append("worktree")
    if node.has_insight:
        tags.append("insight pending")
    if node.changed:
        tags.append(format_count(len(node.changed), "file"))
    if node.source and node.source != node.parent:
        tags.append(f"from {node.source[:6]}")
    tags += [f"→ {linked_id[:6]}" for linked_id in node.refs[:_MAX_LISTED_LINKS]]
    return tags


def _iter_overlap_warnings(root: Node) -> Iterator[str]:
    overlapping_files = list(overlaps(root.walk()).items())
    for path, nodes in overlapping_files[:_MAX_LISTED_OVERLAPS]:
        labels = ", ".join(truncate_line(node.label, 30) for node in nodes[:20])
        yield _OVERLAP_INDENT + truncate_line(f"! {path} was changed in {labels}", 200)
    omitted_count = len(overlapping_files) - _MAX_LISTED_OVERLAPS
    if omitted_count > 0:
        yield f"{_OVERLAP_INDENT}! and {format_count(omitted_count, 'more file')}"
