"""Provides a tool that delegates a task to a subagent."""

import asyncio

from pydantic import Field

from dsh_cli.config.options import Options
from dsh_cli.config.personas import load_named_persona
from dsh_cli.core.agent import Agent
from dsh_cli.core.errors import ToolError
from dsh_cli.core.persona import Persona
from dsh_cli.core.records import Reply
from dsh_cli.core.tools import TOOL_NAME_PATTERN, Invocation
from dsh_cli.host.context import Context
from dsh_cli.plugins.context import spill
from dsh_cli.plugins.delegation.subagent.service import SubagentProvider, SubagentService
from dsh_cli.plugins.tools.jobs import BackgroundJob, JobManager

MAX_ANSWER_CHARS = 30_000
_MAX_PROGRESS_CHARS = 2_000
_CONCURRENCY_HINT = "Calls in one reply run concurrently, so assign them different files."


class AgentOptions(Options):
    model: str | None = Field(None, description="The subagent's model. Defaults to the parent agent's model.")


class Config(Options):
    provider: str = Field(description="The subagent provider, such as `spawn` or `fork`.")
    tool_name: str = Field(
        "subagent", pattern=f"^{TOOL_NAME_PATTERN.pattern}$", description="The tool name that the model sees."
    )
    agent_options: AgentOptions | None = Field(None, description="Options for the subagent.")


class SubagentTool:
    """Runs a task in a subagent from `provider`, either in the foreground or as a background job."""

    def __init__(
        self, subagents: SubagentService, provider: SubagentProvider, jobs: JobManager, model: str | None
    ) -> None:
        self._subagents = subagents
        self._provider = provider
        self._jobs = jobs
        self._model = model

    async def delegate_task(
        self,
        invocation: Invocation,
        prompt: str,
        description: str = "",
        persona: str = "",
        run_in_background: bool = False,
    ) -> str:
        parent = invocation.agent
        if not prompt.strip():
            raise ToolError("The prompt is empty. Describe the subagent's task.")
        if run_in_background:
            self._jobs.raise_if_at_capacity(parent)
        persona_override = Persona(model=self._model)
        if persona:
            persona_override = persona_override.merge_with(load_named_persona(persona, parent.cwd, parent.registry))
        self._subagents.reserve_subagent(parent)
        title = description or prompt
        child = self._subagents.create_subagent(parent, self._provider, persona_override, title)
        if run_in_background:
            job_id = self._start_background_job(parent, child, prompt, title)
            return f"Started job {job_id}. Its answer will arrive in a note."
        return await _run_subagent(child, prompt, self._jobs, invocation)

    def _start_background_job(self, parent: Agent, child: Agent, prompt: str, title: str) -> str:
        """Run `child` as a background job of `parent`, and return the job id."""
        unread_answers: list[str] = []

        async def run_job() -> str:
            unread_answers.append(await _run_subagent(child, prompt, self._jobs, None))
            return "done"

        def read_output() -> str:
            if not unread_answers:
                return ""
            return unread_answers.pop()

        job = BackgroundJob(title, asyncio.create_task(run_job()), read_output, blocks_turn_end=True)
        return self._jobs.add_job(parent, job)


async def _run_subagent(child: Agent, prompt: str, jobs: JobManager, invocation: Invocation | None) -> str:
    """Run `prompt` in `child`, close `child`, and return its answer. Raise ToolError if the turn does not complete."""
    # Holding a reference to each message keeps Python from reusing its `id()` after a compaction drops the message.
    inherited_messages = {id(message): message for message in child.session.messages}

    def get_latest_reply_text() -> str:
        """Return the end of the latest non-empty reply that `child` did not inherit."""
        for message in reversed(child.session.messages):
            if isinstance(message, Reply) and message.text and id(message) not in inherited_messages:
                return message.text[-_MAX_PROGRESS_CHARS:]
        return ""

    if invocation:
        invocation.progress = get_latest_reply_text
    try:
        outcome = await child.run(prompt)
        stopped_jobs = "; ".join(jobs.list_jobs_stopped_on_close(child))
    finally:
        await child.close()
    if outcome.status != "done":
        error_message = (
            f"The subagent did not finish. {outcome.text} Check its changes, then continue the task yourself."
        )
        if reply_text := get_latest_reply_text():
            error_message += f" Its last reply was:\n{reply_text}"
        raise ToolError(error_message)
    answer = spill.truncate_and_spill(child.session, outcome.text, MAX_ANSWER_CHARS)
    if stopped_jobs:
        answer += f"\n[The subagent's background jobs were stopped. Restart any that you need: {stopped_jobs}]"
    return answer


def inject(config: Config) -> tuple[str, ...]:
    """Return the names of the services that this plugin requires."""
    return "subagents", "jobs", f"subagent:{config.provider}"


def apply(ctx: Context, config: Config) -> None:
    """Plugin entry point: register the tool under the name `config.tool_name`."""
    subagents = ctx.service("subagents", SubagentService)
    provider = ctx.service(f"subagent:{config.provider}", SubagentProvider)
    model = config.agent_options.model if config.agent_options else None
    tool = SubagentTool(subagents, provider, ctx.service("jobs", JobManager), model)
    description = f"{provider.description} {_CONCURRENCY_HINT}"
    ctx.add_tool(tool.delegate_task, name=config.tool_name, description=description, access="delegate", kind="subagent")
