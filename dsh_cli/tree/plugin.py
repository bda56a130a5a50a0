"""The session tree: forks sessions into branches, summarizes them, and shares insights between them."""

from dsh_cli.config.personas import load_named_persona
from dsh_cli.core.agent import Agent
from dsh_cli.core.errors import UsageError
from dsh_cli.core.output_schema import OutputSchema
from dsh_cli.core.records import Setup
from dsh_cli.core.registry import Finding
from dsh_cli.host.context import Context
from dsh_cli.tree.background import TreeJobRunner
from dsh_cli.tree.context import Config, TreeContext
from dsh_cli.tree.forking import SessionForker
from dsh_cli.tree.lifecycle import TreeLifecycleHooks
from dsh_cli.tree.tool import CreateSessionTool
from dsh_cli.util.text import truncate_line

inject = ("application",)  # The services that this plugin requires.


class TreeService:
    """The components of the tree plugin, which `Tree` accesses as the service "dsh:tree"."""

    def __init__(self, ctx: Context, config: Config) -> None:
        self.context = TreeContext(ctx, config)
        self.forker = SessionForker(self.context)
        self.job_runner = TreeJobRunner(self.context)
        self.lifecycle_hooks = TreeLifecycleHooks(self.context, self.job_runner)

    async def check_config(self, setup: Setup) -> list[Finding]:
        """Validate the consolidation schema and `branchPersona`, which would otherwise fail only on first use."""
        config = self.context.get_config(setup)
        try:
            if config.consolidation.json_schema is not None:
                OutputSchema(config.consolidation.json_schema)
            if config.branch_persona and config.branch_persona not in self.context.launch_context.profiles:
                load_named_persona(config.branch_persona, self.context.launch_context.cwd, self.context.registry)
        except UsageError as error:
            return [Finding("tree", ok=False, text=str(error))]
        return []


def _format_branch_status(agent: Agent) -> str:
    header = agent.session.header
    return f"⑂ {truncate_line(header.title, 30)}" if header.branch else ""


def apply(ctx: Context, config: Config) -> None:
    """Plugin entry point: register the tree service, its hooks and the `create_session` tool."""
    service = TreeService(ctx, config)
    ctx.provide("dsh:tree", service)
    ctx.add_hooks(service.lifecycle_hooks)
    ctx.add_check(service.check_config)
    ctx.add_status(_format_branch_status)
    ctx.on_unload(service.job_runner.cancel_jobs)
    tool = CreateSessionTool(service.context, service.forker)
    ctx.add_overridable_tool(tool.create_session, access="delegate", on_request=True)
