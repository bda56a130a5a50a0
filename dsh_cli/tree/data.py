"""The methods of `dsh.tree` that read and write stored data, and so do not need the session to be open.

A branch is a session that was forked from another. Integration compares a session's branches, and produces a synthesis
(an overall summary for that session) and insights (advice for individual branches).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from dsh_cli.core.errors import UsageError
from dsh_cli.core.records import Message, Setup
from dsh_cli.core.session import UsageTotals
from dsh_cli.plugins.commands.export import format_records_as_markdown
from dsh_cli.plugins.workspace.worktrees import WorktreeManager
from dsh_cli.tree.context import TreeContext, compute_usage_totals, count_own_turns
from dsh_cli.tree.metadata import TreeMetadata
from dsh_cli.tree.nodes import Digest, Node, NodeStatus, build_digest, build_forest
from dsh_cli.util.text import format_count
from dsh_cli.util.threads import run_in_thread


@dataclass(frozen=True)
class Metadata:
    """The description of one session that `tree.metadata` returns."""

    memory: str | None  # The session memory: a summary of the session, or None if it has none yet.
    insight: str | None  # The insight that has not been delivered yet.
    synthesis: str | None  # The latest synthesis of the session's branches.
    turns: int  # The number of turns, excluding inherited ones.
    totals: UsageTotals
    setup: Setup  # The current model, persona, system prompt and tools.
    cwd: str


class TreeData:
    """The data methods of `Tree`.

    A session id may be a unique prefix. Listings include subagents only with `subagents=True`.
    """

    def __init__(self, get_context: Callable[[], TreeContext]) -> None:
        self._get_context = get_context

    async def sessions(self, status: NodeStatus | None = None, *, subagents: bool = False) -> list[Node]:
        """Return a node for each session, or for each session that has `status`, newest first."""
        nodes_by_id = await self._load_nodes(include_subagents=subagents)
        return [node for node in nodes_by_id.values() if status in (None, node.status)]

    async def roots(self) -> list[Node]:
        """Return the root nodes, as `topology()` does."""
        return await self.topology()

    async def topology(self, *, subagents: bool = False) -> list[Node]:
        """Return the root nodes, newest first, with their descendants in `children`."""
        nodes_by_id = await self._load_nodes(include_subagents=subagents)
        return [node for node in nodes_by_id.values() if node.parent is None]

    async def node(self, session_id: str) -> Node | None:
        """Return the node of `session_id`, or None if there is no such session."""
        try:
            session_id = self._resolve_id(session_id)
        except UsageError:
            return None
        stored_session = self._context.session_store.find_session(session_id)
        is_subagent = bool(stored_session and stored_session.is_subagent)
        nodes_by_id = await self._load_nodes(include_subagents=is_subagent)
        return nodes_by_id.get(session_id)

    async def metadata(self, session_id: str) -> Metadata:
        """Return the session memory, insight, synthesis, usage and setup of `session_id`."""
        session = await self._context.load_session(self._resolve_id(session_id))
        stored_metadata = self._context.metadata_store.read_metadata(session.id)
        return Metadata(
            memory=stored_metadata.memory,
            insight=stored_metadata.get_undelivered_text("insight"),
            synthesis=stored_metadata.get_latest_text("synthesis"),
            turns=count_own_turns(session),
            totals=compute_usage_totals(session, stored_metadata),
            setup=session.setup,
            cwd=session.header.cwd,
        )

    async def digests(self, status: NodeStatus | None = None) -> list[Digest]:
        """Return a short description of each session, or of each session that has `status`, newest first."""
        nodes = await self.sessions(status)
        read_metadata = self._context.metadata_store.read_metadata
        return await run_in_thread(lambda: [build_digest(node, read_metadata(node.id)) for node in nodes])

    async def messages(self, session_id: str, limit: int | None = None) -> list[Message]:
        """Return the messages that the model sees, or the last `limit` of them."""
        session = await self._context.load_session(self._resolve_id(session_id))
        start_index = 0 if limit is None else max(len(session.messages) - limit, 0)
        return session.messages[start_index:]

    async def export(self, session_id: str) -> str:
        """Return the session's whole log as Markdown."""
        tree_context = self._context
        session_id = self._resolve_stored_id(session_id)

        def format_log() -> str:
            records = tree_context.session_store.read_records(session_id)
            return "".join(format_records_as_markdown(records, tree_context.registry.mask_secrets))

        return await run_in_thread(format_log)

    async def put_memory(self, session_id: str, content: str) -> None:
        """Set the session memory to `content`. A consolidation replaces it only after the session has continued."""
        session_memory = self._context.metadata_store.sanitize_text(content, "The session memory")
        session = await self._context.load_session(self._resolve_stored_id(session_id))

        def store_memory(metadata: TreeMetadata) -> None:
            metadata.memory = session_memory
            metadata.memory_revision = session.revision

        self._context.metadata_store.update_metadata(session.id, store_memory)

    async def put_insight(self, session_id: str, content: str) -> None:
        """Set the insight that the session receives before its next model request."""
        self._context.metadata_store.post_message(self._resolve_stored_id(session_id), "insight", content)

    async def clear_insight(self, session_id: str) -> None:
        """Remove the insight from the session's inbox."""
        self._context.metadata_store.delete_message(self._resolve_stored_id(session_id), "insight")

    async def link(self, session_id: str, to: str) -> None:
        """Add a cross-reference from `session_id` to the session `to`. It does not change what the model sees."""
        metadata_store = self._context.metadata_store
        source_id = self._resolve_stored_id(session_id)
        target_id = self._resolve_stored_id(to)
        if target_id in metadata_store.get_ancestry(source_id) or source_id in metadata_store.get_ancestry(target_id):
            raise UsageError(
                f"Cannot link session {source_id} to {target_id}, which is the same session, an ancestor or a "
                "descendant. Choose a session that is none of these."
            )

        def add_reference(metadata: TreeMetadata) -> None:
            metadata.refs = list(dict.fromkeys([*metadata.refs, target_id]))

        metadata_store.update_metadata(source_id, add_reference)

    async def unlink(self, session_id: str, to: str) -> None:
        """Remove the cross-reference from `session_id` to the session `to`."""
        target_id = self._resolve_stored_id(to)

        def remove_reference(metadata: TreeMetadata) -> None:
            metadata.refs = [linked_id for linked_id in metadata.refs if linked_id != target_id]

        self._context.metadata_store.update_metadata(self._resolve_stored_id(session_id), remove_reference)

    async def restore(self, session_id: str) -> None:
        """Make an archived session active again."""
        self._context.metadata_store.set_archived(self._resolve_stored_id(session_id), is_archived=False)

    async def remove(self, session_id: str, *, recursive: bool = False) -> list[str]:
        """Permanently delete a session and its subagents, and with `recursive` also its branches.

        Return the git branches that hold the changes from the worktrees that were removed with the sessions.
        """
        tree_context = self._context
        session_id = self._resolve_stored_id(session_id)
        nodes_by_id = await self._load_nodes(include_subagents=True)
        subtree = {node.id: node for node in nodes_by_id[session_id].walk()}
        branch_count = sum(node.id != session_id and not node.is_subagent for node in subtree.values())
        if branch_count and not recursive:
            raise UsageError(
                f"Session {session_id} has {format_count(branch_count, 'branch')}. "
                "Pass --recursive to remove the session with its branches."
            )
        for node_id in subtree:
            if tree_context.session_store.is_open(node_id):
                raise UsageError(f"Session {node_id} is open in a dsh process, so nothing was removed. Close it first.")
        subtree_worktrees = {node.worktree for node in subtree.values() if node.worktree}
        other_worktrees = {node.worktree for node in nodes_by_id.values() if node.id not in subtree}
        git_branches = await _remove_worktrees(tree_context, sorted(subtree_worktrees - other_worktrees))
        for node_id in reversed(subtree):
            tree_context.session_store.remove_session(node_id)
        return git_branches

    @property
    def _context(self) -> TreeContext:
        return self._get_context()

    def _resolve_id(self, id_prefix: str) -> str:
        if self._context.get_live_agent(id_prefix):
            return id_prefix
        return self._context.session_store.resolve_id_prefix(id_prefix)

    def _resolve_stored_id(self, id_prefix: str) -> str:
        """Resolve `id_prefix`, and save the session if it is not stored yet because it has had no turn."""
        agent = self._context.get_live_agent(id_prefix)
        if agent and not agent.session.is_saved:
            session = agent.session
            session.header = replace(session.header, title=session.header.title or "main")
            session.sync()
        return self._resolve_id(id_prefix)

    async def _load_nodes(self, include_subagents: bool) -> dict[str, Node]:
        metadata_store = self._context.metadata_store
        return await run_in_thread(lambda: build_forest(metadata_store, include_subagents))


async def _remove_worktrees(tree_context: TreeContext, worktree_names: list[str]) -> list[str]:
    """Commit the changes in each named worktree and remove it. Return the git branches that hold those commits."""
    worktree_manager = tree_context.registry.find_service("dsh:worktrees", WorktreeManager)
    if not worktree_manager:
        return []
    git_branches = []
    for worktree_name in worktree_names:
        if worktree := worktree_manager.find_worktree(worktree_name):
            await worktree_manager.commit_changes(worktree, f"Save changes from removed session {worktree_name}")
            worktree_manager.remove_admin_directory(await worktree_manager.remove_files(worktree))
            git_branches.append(worktree.git_branch)
    return git_branches
