"""The directories in which an agent works."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workspace:
    """The root that an agent's tools may write, and the agent's working directory."""

    root: Path  # The project root, or the root of the git worktree.
    cwd: Path  # `root` or a directory below it.
    is_worktree: bool = False
    # True if the worktree is leased from the worktree pool by `dsh.apart.start`, as for a task of `dsh batch`, or is a
    # subagent's worktree under such a session. `dsh.apart.hand_in` commits the changes to a git branch and releases
    # the worktree for reuse, so its files do not outlive the session.
    is_leased: bool = False

    @property
    def worktree(self) -> Path | None:
        """The root of the git worktree, or None in the user's own checkout."""
        return self.root if self.is_worktree else None
