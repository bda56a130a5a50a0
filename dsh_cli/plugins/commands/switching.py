"""Adds /model, /effort, /persona and /strategy, which change a session's setup between turns."""

from collections.abc import Sequence

from dsh_cli.config.options import EFFORT_LEVELS
from dsh_cli.config.personas import list_persona_names
from dsh_cli.config.strategies import get_strategy_name
from dsh_cli.core.agent import Agent
from dsh_cli.core.errors import suggest_name
from dsh_cli.core.persona import DEFAULT_STRATEGY
from dsh_cli.core.records import Setup
from dsh_cli.host.context import Context
from dsh_cli.plugins.application import ApplicationService, build_persona_override

inject = ("application",)  # The services that this plugin requires.


class SetupCommands:
    """The slash commands that change a session's setup: its model, effort, persona and strategy.

    Each handler's docstring is the command's help text.
    """

    def __init__(self, application: ApplicationService) -> None:
        self._application = application

    async def handle_model_command(self, agent: Agent, name: str) -> str:
        """Set the model."""
        known_models = _list_models(agent)
        name = await _select_value(agent, "model", name, agent.session.setup.model, known_models)
        message = self._switch_setup(agent, model=name)
        if not name or len(known_models) < 2:  # With only the current model known, there is no list to check against.
            return message
        if name in agent.registry.get_model(name).names or agent.model_info.priced:
            return message
        suggestion = suggest_name(name, known_models)
        return f"{message}\ndsh does not recognize this model name, but the server may accept it. {suggestion}"

    async def handle_effort_command(self, agent: Agent, level: str) -> str:
        """Set the reasoning effort."""
        level = await _select_value(agent, "effort", level, agent.session.setup.effort, EFFORT_LEVELS)
        return self._switch_setup(agent, effort=level)

    async def handle_persona_command(self, agent: Agent, name: str) -> str:
        """Set the persona."""
        name = await _select_value(agent, "persona", name, agent.session.setup.persona.name, _list_personas(agent))
        return self._switch_setup(agent, persona=name)

    async def handle_strategy_command(self, agent: Agent, specification: str) -> str:
        """Set the agent strategy: react, plan-solve, fusion or orchestrator."""
        current_name = get_strategy_name(agent.session.setup)
        specification = await _select_value(agent, "strategy", specification, current_name, _list_strategies(agent))
        self._switch_setup(agent, strategy=specification)
        return f"Strategy {agent.session.setup.persona.strategy or DEFAULT_STRATEGY}."

    def _switch_setup(self, agent: Agent, persona: str = "", **overrides: str) -> str:
        """Apply the non-empty arguments to the session's setup, and return a message that describes the result."""
        session = agent.session
        old_setup = session.setup
        persona_name = persona or None
        if persona == self._application.config.default_persona:
            persona_name = ""  # Selects the default persona, including the prompt from the `persona` option.
        override = build_persona_override(**overrides)
        setup = self._application.update_setup(old_setup, persona_name, override, old_setup.server, agent.cwd)
        message = _describe_setup(setup)
        if setup is old_setup:
            return message
        agent.registry.get_model(setup.model).prepare_requests(setup)
        session.append(setup)
        if session.messages:
            message += " The next request will miss the prompt cache."
        return message


async def _select_value(
    agent: Agent, setting_name: str, argument: str, current_value: str | None, choices: Sequence[str]
) -> str:
    """Return `argument`, or ask the user to pick from `choices` if it is blank. "" means to keep the current value."""
    if argument.strip() or len(choices) < 2:
        return argument.strip()
    question = f"Select the {setting_name} (current: {current_value or 'default'})."
    return await agent.ask_user(question, *choices) or ""


def _describe_setup(setup: Setup) -> str:
    effort = f", effort {setup.effort}" if setup.effort else ""
    return f"Model {setup.model}{effort}, persona {setup.persona.name}."


def _list_models(agent: Agent) -> list[str]:
    setup = agent.session.setup
    if setup.server:  # The models of a server given by --base-url are not known.
        return [setup.model]
    return sorted({setup.model, *agent.registry.get_model(setup.model).names})


def _list_personas(agent: Agent) -> list[str]:
    return list_persona_names(agent.cwd, agent.registry)


def _list_strategies(agent: Agent) -> list[str]:
    return list(agent.registry.strategies)


def _format_model_status(agent: Agent) -> str:
    setup = agent.session.setup
    return f"{setup.model} {setup.effort or ''}".strip()


def _omit_default(name: str, default_name: str) -> str:
    return "" if name == default_name else name


def apply(ctx: Context) -> None:
    """Plugin entry point: register the slash commands and their status line items."""
    application = ctx.service("application", ApplicationService)
    commands = SetupCommands(application)
    default_persona = application.config.default_persona
    ctx.add_command("model", commands.handle_model_command, usage="[name]", choices=_list_models)
    ctx.add_command("effort", commands.handle_effort_command, usage="[level]", choices=lambda _: EFFORT_LEVELS)
    ctx.add_command("persona", commands.handle_persona_command, usage="[name]", choices=_list_personas)
    ctx.add_command("strategy", commands.handle_strategy_command, usage="[name]", choices=_list_strategies)
    ctx.add_status(_format_model_status)
    ctx.add_status(lambda agent: _omit_default(agent.session.setup.persona.name, default_persona))
    ctx.add_status(lambda agent: _omit_default(get_strategy_name(agent.session.setup), DEFAULT_STRATEGY))
