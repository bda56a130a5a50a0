"""Decides which tasks run in their own worktree, and which must run sequentially in a shared workspace."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from dsh_cli.batch.runner import TaskValidationResult
from dsh_cli.batch.tasks import BatchTask
from dsh_cli.util.paths import find_workspace_root


@dataclass(frozen=True)
class SerialQueue:
    """Tasks that run one after another. Different queues run concurrently."""

    tasks: list[BatchTask]
    uses_worktree: bool = False
    worktree_blocker: str = ""  # The reason why the tasks cannot have worktrees, if there is one.


def plan_queues(
    all_tasks: list[BatchTask],
    pending_tasks: list[BatchTask],
    validations_by_cwd: dict[str, TaskValidationResult],
    *,
    in_place: bool,
    read_only: bool,
    is_remote: bool,
) -> list[SerialQueue]:
    """Distribute `pending_tasks` over queues so that no two concurrent tasks write to the same directory.

    Whether a workspace is shared depends on `all_tasks`, so that a resumed batch treats a task as the first run did.
    """
    if read_only:
        return [SerialQueue([task]) for task in pending_tasks]
    task_counts_by_workspace = Counter(str(find_workspace_root(Path(task.cwd))) for task in all_tasks)
    worktree_queues: list[SerialQueue] = []
    in_place_tasks: list[BatchTask] = []
    for task in pending_tasks:
        validation = validations_by_cwd[task.cwd]
        # A cluster task always needs a worktree, since only a worktree's changes are returned as a patch.
        needs_isolation = is_remote or task_counts_by_workspace[validation.workspace] != 1
        if needs_isolation and not in_place and not validation.worktree_blocker:
            worktree_queues.append(SerialQueue([task], uses_worktree=True))
        else:
            in_place_tasks.append(task)
    return _group_by_workspace(in_place_tasks, validations_by_cwd) + worktree_queues


def _group_by_workspace(
    tasks: list[BatchTask], validations_by_cwd: dict[str, TaskValidationResult]
) -> list[SerialQueue]:
    """Return one queue per workspace. Nested workspaces share the queue of the outermost one."""
    workspaces = {Path(validations_by_cwd[task.cwd].workspace) for task in tasks}
    tasks_by_workspace: dict[Path, list[BatchTask]] = defaultdict(list)
    for task in tasks:
        workspace = Path(validations_by_cwd[task.cwd].workspace)
        outermost_workspace = next(
            (parent for parent in reversed(workspace.parents) if parent in workspaces), workspace
        )
        tasks_by_workspace[outermost_workspace].append(task)
    return [
        SerialQueue(group, worktree_blocker=validations_by_cwd[group[0].cwd].worktree_blocker)
        for group in tasks_by_workspace.values()
    ]
