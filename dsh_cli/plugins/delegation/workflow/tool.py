"""Provides the workflow tool. The script API documentation is sent only on request or after a script fails."""

from dsh_cli.core.tools import Invocation
from dsh_cli.host.context import Context
from dsh_cli.plugins.delegation.workflow.limits import WorkflowService
from dsh_cli.util.threads import preload_module
lazy from dsh_cli.plugins.delegation.workflow.script import ScriptRunner

inject = ("dsh:workflows",)  # The services that this plugin requires.


class WorkflowTool:
    """Implements the `workflow` tool. The script interpreter is imported at the first call."""

    def __init__(self, workflows: WorkflowService) -> None:
        self._workflows = workflows

    async def workflow(self, invocation: Invocation, script: str) -> str:
        """Run a Python script that fans work out to many subagents with `await agent(prompt)`. For its API, send
        the script `help`."""
        await preload_module("dsh_cli.plugins.delegation.workflow.script")
        return await ScriptRunner(invocation, self._workflows).run(script)


def apply(ctx: Context) -> None:
    """Plugin entry point: register the `workflow` tool."""
    tool = WorkflowTool(ctx.service("dsh:workflows", WorkflowService))
    ctx.add_overridable_tool(tool.workflow, access="delegate")
