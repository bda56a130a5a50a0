"""The list of files that a session has changed.

It is stored in session facts (key-value records in the session log), so it survives compaction.
"""

from pathlib import Path

from dsh_cli.core.agent import Agent
from dsh_cli.core.hooks import Hooks
from dsh_cli.core.session import Session
from dsh_cli.util.text import replace_lone_surrogates

CHANGED_FILE_KEY_PREFIX = "changed:"
_MAX_LISTED_FILES = 50
_MAX_RECORDED_FILES = 5_000


def record_changed_files(agent: Agent, paths: list[Path]) -> None:
    """Record `paths` in the session of `agent` and of each parent agent that uses the same worktree.

    The first _MAX_LISTED_FILES paths get one fact each. The others share a fact whose key has their count, and the
    model is told only that count.
    """
    names = [_format_path(path, agent.cwd) for path in paths]
    overflow_names = names[_MAX_LISTED_FILES:_MAX_RECORDED_FILES]
    for ancestor in agent.iter_lineage():
        if ancestor.workspace.worktree != agent.workspace.worktree:
            continue
        session = ancestor.session
        for name in names[:_MAX_LISTED_FILES]:
            session.set_fact(f"{CHANGED_FILE_KEY_PREFIX}{name}", True)
        if overflow_names:
            key = f"{CHANGED_FILE_KEY_PREFIX}and {len(names) - _MAX_LISTED_FILES:,} more in one command"
            previous_value = session.facts.get(key)
            previous_names = previous_value if isinstance(previous_value, list) else []
            session.set_fact(key, sorted({*overflow_names, *previous_names}))
        if session.header.branch:
            # This session is a branch in the session tree. Its changes are not recorded for its parent, even while
            # the parent waits for its first turn.
            break


def get_changed_files(session: Session) -> list[str]:
    """Return every recorded path, including those that the model is told only the count of."""
    names: list[str] = []
    for key, value in session.facts.items():
        if not key.startswith(CHANGED_FILE_KEY_PREFIX):
            continue
        if isinstance(value, list):
            names += value
        else:
            names.append(key.removeprefix(CHANGED_FILE_KEY_PREFIX))
    return names


def _format_path(path: Path, cwd: Path) -> str:
    if path.is_relative_to(cwd):
        path = path.relative_to(cwd)
    return replace_lone_surrogates(str(path))


class ChangedFilesHooks(Hooks):
    """Gives the model the list of changed files after compaction."""

    async def carry_over(self, agent: Agent) -> str:
        """Return the list of changed files to append to a compaction summary."""
        names = [
            key.removeprefix(CHANGED_FILE_KEY_PREFIX)
            for key in agent.session.facts
            if key.startswith(CHANGED_FILE_KEY_PREFIX)
        ]
        return "\n".join(["Files that you have changed:", *names]) if names else ""
