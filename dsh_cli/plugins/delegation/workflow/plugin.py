"""Provides the workflow service, which the workflow tool and the orchestrator strategy use."""

from dsh_cli.host.context import Context
from dsh_cli.plugins.delegation.workflow.limits import Config, WorkflowService


def inject(config: Config) -> tuple[str, ...]:
    """Return the names of the services that this plugin requires."""
    return "subagents", f"subagent:{config.provider}"


def apply(ctx: Context, config: Config) -> None:
    """Plugin entry point: register the workflow service and its hooks."""
    workflows = WorkflowService(ctx, config)
    ctx.provide("dsh:workflows", workflows)
    ctx.add_hooks(workflows)
