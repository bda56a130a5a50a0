"""Provides subagents that start with no history."""

from dataclasses import replace

from pydantic import Field

from dsh_cli.config.options import Options
from dsh_cli.core.agent import Agent
from dsh_cli.core.persona import Persona
from dsh_cli.core.setup import build_initial_setup
from dsh_cli.host.context import Context
from dsh_cli.plugins.delegation.subagent.service import SUBAGENT_ROLE_PROMPT, SubagentProvider


class Config(Options):
    provider_name: str = Field(
        "spawn", description="The name by which the `provider` option of other entries selects this provider."
    )


class SpawnProvider(SubagentProvider):
    """Starts a subagent with an empty history."""

    description = "Give a task to a fresh agent, which sees only your prompt."

    def prepare_child(self, parent: Agent, child: Agent, persona: Persona) -> None:
        # Reuse the parent's setup if possible, because its system prompt and tools are already in the prompt cache.
        setup = parent.session.setup
        merged_persona = setup.persona.merge_with(persona)
        if replace(persona, strategy=None) != Persona() or child.cwd != parent.cwd:
            setup = build_initial_setup(parent.registry, merged_persona, child.cwd, setup.server)
        child.session.append(replace(setup, persona=merged_persona))
        child.note(SUBAGENT_ROLE_PROMPT)


def apply(ctx: Context, config: Config) -> None:
    """Plugin entry point: register the provider as the service `subagent:NAME`."""
    ctx.provide(f"subagent:{config.provider_name}", SpawnProvider())
