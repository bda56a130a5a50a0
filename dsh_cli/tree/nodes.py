"""Builds the forest of sessions from the header of each log and from the session metadata.

A branch is a session that was forked from another. Integration compares a session's branches, and an insight is the
advice that it sends to one of them.
"""

import contextlib
import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from dsh_cli.core.records import Header, Outcome
from dsh_cli.core.storage.file_store import DAMAGED_TITLE, StoredSession
from dsh_cli.tree.metadata import CorruptMetadataError, TreeMetadata, TreeMetadataStore

type NodeStatus = Literal["active", "archived"]

_EMPTY_METADATA = TreeMetadata()
_PLACEHOLDER_HEADER = Header("", "", 0, DAMAGED_TITLE)  # For a log whose header cannot be read.


@dataclass(slots=True, eq=False)
class Node:
    """One session in the forest."""

    id: str
    label: str  # The session's title.
    parent: str | None  # The id of the parent session, or None for a root.
    source: str | None  # The id of the session from which this one took its history and settings.
    depth: int
    status: NodeStatus
    is_subagent: bool
    created: float  # A Unix timestamp.
    updated: float  # A Unix timestamp.
    worktree: str | None  # The name of the session's worktree, whose git branch is `dsh/NAME`.
    refs: list[str]  # The ids of cross-referenced sessions.
    changed: list[str]  # The files that the session has changed. They are recorded only for branches.
    has_insight: bool  # Whether an insight is waiting to be delivered.
    children: list[Node] = field(default_factory=list, repr=False)  # Oldest first.
    outcome: Outcome | None = None  # The outcome of the first turn, if `fork` was given a prompt.

    def walk(self) -> Iterator[Node]:
        """Yield this node and its descendants in depth-first pre-order."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += reversed(node.children)


@dataclass(frozen=True)
class Digest:
    """A short description of one session, as integration reads it."""

    id: str
    label: str
    status: NodeStatus
    memory: str | None  # The session memory: a summary of the session, or None if it has none yet.
    insight: str | None  # The insight that has not been delivered yet.
    changed: list[str]  # The files that the session has changed.


def build_node(stored_session: StoredSession, metadata: TreeMetadata) -> Node:
    """Return a node without children."""
    header = stored_session.header or _PLACEHOLDER_HEADER
    # Positional arguments are faster than keywords, and a listing builds a node for every stored session.
    return Node(
        stored_session.id,
        header.title,
        header.parent,
        header.source,
        header.depth,
        "archived" if metadata.archived else "active",
        header.is_subagent,
        header.created,
        stored_session.updated_at,
        header.worktree,
        [*metadata.refs],
        [*metadata.changed],
        bool(metadata.letters and metadata.get_undelivered_text("insight")),
    )


def build_digest(node: Node, metadata: TreeMetadata) -> Digest:
    insight = metadata.get_undelivered_text("insight")
    return Digest(node.id, node.label, node.status, metadata.memory, insight, metadata.changed)


@contextlib.contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Disable cycle collection. Its heap scans would take longer than the listing, which creates no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_pause_garbage_collector()
def build_forest(metadata_store: TreeMetadataStore, include_subagents: bool) -> dict[str, Node]:
    """Return all nodes by id, newest first. A node whose parent is no longer stored becomes a root."""
    nodes_by_id = _read_nodes(metadata_store, include_subagents)
    for node in sorted(nodes_by_id.values(), key=lambda node: (node.depth, node.created)):
        parent = nodes_by_id.get(node.parent or "")
        if parent and parent.depth < node.depth:  # Comparing the depths also rules out a cycle.
            parent.children.append(node)
        else:
            node.parent = None
        if node.refs:
            node.refs = [linked_id for linked_id in node.refs if linked_id in nodes_by_id]
    for node in nodes_by_id.values():
        if node.depth and not node.parent:
            _reset_depths(node)
    return nodes_by_id


def overlaps(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    """Map each file that two or more active `nodes` have changed to those nodes."""
    nodes_by_path: dict[str, list[Node]] = {}
    for node in nodes:
        if node.status == "active":
            for path in node.changed:
                nodes_by_path.setdefault(path, []).append(node)
    return {path: path_nodes for path, path_nodes in nodes_by_path.items() if len(path_nodes) > 1}


def _read_nodes(metadata_store: TreeMetadataStore, include_subagents: bool) -> dict[str, Node]:
    ids_with_metadata = set(metadata_store.session_store.list_ids_with_metadata())
    nodes_by_id: dict[str, Node] = {}
    for stored_session in metadata_store.session_store.list_sessions():
        if not include_subagents and stored_session.is_subagent:
            continue
        metadata = _EMPTY_METADATA
        if stored_session.id in ids_with_metadata:
            # The listing ignores corrupt metadata. The error is reported when that one session is shown.
            with contextlib.suppress(CorruptMetadataError):
                metadata = metadata_store.read_metadata(stored_session.id)
        nodes_by_id[stored_session.id] = build_node(stored_session, metadata)
    return nodes_by_id


def _reset_depths(root: Node) -> None:
    """Shift the depths in the subtree of `root`, so that `root` has depth 0."""
    depth_offset = root.depth
    for node in root.walk():
        node.depth -= depth_offset
