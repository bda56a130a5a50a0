"""Runs sessions in git worktrees leased from a pool, and commits their changes to git branches."""

from collections.abc import Callable

from dsh_cli.core.agent import Agent
from dsh_cli.core.errors import UsageError
from dsh_cli.core.registry import PluginRegistry
from dsh_cli.plugins.workspace.worktree_pool import ProjectBaseline, WorktreePool, WorktreeResult
from dsh_cli.util.text import truncate_line

__all__ = ["IsolatedSessions", "ProjectBaseline"]

_WORKTREES_DISABLED_MESSAGE = "The `worktrees` or `worktree-pool` entry is disabled in cordis.yml."
_MAX_COMMIT_SUBJECT_CHARS = 72


class IsolatedSessions:
    """The object behind `dsh.apart`. Its sessions can run concurrently, and do not change the user's checkout."""

    def __init__(self, registry: PluginRegistry, start_session: Callable[..., Agent]) -> None:
        self._registry = registry
        self._start_session = start_session

    def why_not(self) -> str:
        """Return the reason why no worktree can be created in this project, or "" if one can."""
        pool = self._find_pool()
        return pool.get_unavailable_reason() if pool else _WORKTREES_DISABLED_MESSAGE

    async def start(self, baseline: ProjectBaseline | None = None, **session_options: str | None) -> Agent:
        """Start a session in a worktree, with the keyword arguments of `Dsh.start`. Finish it with `hand_in`.

        Sessions that share a `baseline` start from the same commit.
        """
        worktree = await self._require_pool().acquire_worktree(baseline)
        try:
            return self._start_session(worktree, **session_options)
        except BaseException:
            await self._require_pool().release_worktree(worktree.root, "unused", "")
            raise

    async def hand_in(self, agent: Agent, message: str) -> WorktreeResult:
        """Close `agent`, commit its changes with the start of `message` as the subject, and release its worktree."""
        assert agent.workspace.worktree
        try:
            if agent.session.is_saved:
                agent.note(f"Your worktree was removed. Any changes are on the git branch dsh/{agent.id}.")
        finally:
            await agent.close()
            subject = truncate_line(self._registry.mask_secrets(message), _MAX_COMMIT_SUBJECT_CHARS)
            result = await self._require_pool().release_worktree(agent.workspace.worktree, agent.id, subject)
        return result

    def _find_pool(self) -> WorktreePool | None:
        return self._registry.find_service("dsh:worktree-pool", WorktreePool)

    def _require_pool(self) -> WorktreePool:
        pool = self._find_pool()
        if not pool:
            raise UsageError(_WORKTREES_DISABLED_MESSAGE)
        return pool
