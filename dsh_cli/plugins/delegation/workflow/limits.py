"""The workflow plugin's options, and the service that enforces its per-turn limits on subagents."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt

from dsh_cli.config.options import Options
from dsh_cli.core.agent import Agent
from dsh_cli.core.agent_state import TurnState
from dsh_cli.core.errors import ToolError
from dsh_cli.core.hooks import Hooks
from dsh_cli.core.model import ModelError
from dsh_cli.core.records import Call, ToolResult
from dsh_cli.host.context import Context
from dsh_cli.plugins.delegation.subagent.service import SubagentProvider, SubagentService
from dsh_cli.plugins.usage.budget import BudgetEnforcer
from dsh_cli.plugins.workspace.worktrees import WorktreeManager
from dsh_cli.util.text import format_count

type ScriptFunctions = dict[str, Callable[..., Awaitable[Any]]]


class Config(Options):
    provider: str = Field("spawn", description="The subagent provider, such as `spawn` or `fork`.")
    max_concurrency: PositiveInt = Field(
        16, description="Maximum number of concurrent subagents at each nesting depth."
    )
    max_agents: PositiveInt = Field(
        1_000, description="Maximum number of subagents that all workflows in one turn may start."
    )
    max_seconds: PositiveFloat = Field(
        30,
        description="Limit in seconds on a script's execution time, and separately on its total sleep time. "
        "Time spent waiting for subagents is not counted.",
    )
    max_memory_mb: PositiveInt = Field(256, description="Maximum RAM in MB for a script's values.")


class WorkflowService(Hooks):
    """Holds the limits, services and per-turn state that all workflows and orchestrator graphs share."""

    def __init__(self, ctx: Context, config: Config) -> None:
        self.config = config
        self.subagents = ctx.service("subagents", SubagentService)
        self.provider = ctx.service(f"subagent:{config.provider}", SubagentProvider)
        # Each extension receives the WorkflowScheduler of a workflow call, and returns extra functions for its script.
        self.extensions: list[Callable[[Any], ScriptFunctions]] = []
        self._registry = ctx.registry
        # The following mappings are keyed by top-level agent.
        self._semaphores_by_depth = TurnState[dict[int, asyncio.Semaphore]](dict)
        self._started_counts = TurnState(int)
        self._auth_errors = TurnState[str]()
        self._stale_admin_directories = TurnState[list[Path | None]](list)

    @property
    def worktrees(self) -> WorktreeManager:
        manager = self._registry.find_service("dsh:worktrees", WorktreeManager)
        if manager is None:
            raise ToolError("Worktrees are disabled in the configuration. Continue without a worktree.")
        return manager

    def get_semaphore(self, parent: Agent) -> asyncio.Semaphore:
        """Return the semaphore that limits concurrent subagents at the nesting depth of `parent`.

        With a single semaphore, subagents that hold every slot would deadlock waiting for their own subagents.
        """
        semaphores = self._semaphores_by_depth[parent.root]
        return semaphores.setdefault(parent.subagent_depth, asyncio.Semaphore(self.config.max_concurrency))

    def reserve_subagent(self, parent: Agent) -> None:
        """Count one subagent against this turn's `max_agents`. Raise ToolError if a limit would be exceeded."""
        self.subagents.check_depth_limit(parent)
        if self._started_counts[parent.root] >= self.config.max_agents:
            limit = format_count(self.config.max_agents, "subagent")
            raise ToolError(f"Workflows may start at most {limit} per turn. Use fewer subagents.")
        self._started_counts[parent.root] += 1

    def check_budget_and_auth(self, parent: Agent) -> None:
        """Raise if the budget is exhausted or the model server denied a request, since every subagent would fail."""
        if budget := self._registry.find_service("dsh:budget", BudgetEnforcer):
            budget.raise_if_exhausted(parent)
        if auth_error := self._auth_errors.get(parent.root):
            raise ToolError(auth_error)

    def defer_worktree_cleanup(self, parent: Agent, admin_directory: Path | None) -> None:
        """Delete git's administrative directory of a removed worktree when the top-level turn ends."""
        self._stale_admin_directories[parent.root].append(admin_directory)

    async def recover(self, agent: Agent, error: ModelError) -> bool:
        """Record a denied model request for `check_budget_and_auth`. Return False, so that it is not resent."""
        if error.kind == "denied":
            self._auth_errors[agent.root] = str(error)
        return False

    async def after_step(self, agent: Agent, calls: list[tuple[Call, ToolResult]]) -> None:
        # The error may have been specific to a model that the next workflow does not use.
        self._auth_errors.pop(agent, None)

    async def after_turn(self, agent: Agent) -> None:
        for admin_directory in self._stale_admin_directories.get(agent, ()):
            self.worktrees.remove_admin_directory(admin_directory)
