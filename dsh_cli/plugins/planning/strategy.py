"""The base class of strategies, which handles their options, the step limit, and the instructions for the model."""

from typing import Any, ClassVar

from pydantic import Field, PositiveInt

from dsh_cli.config.options import Options
from dsh_cli.config.strategies import get_strategy_name, parse_strategy_options
from dsh_cli.core.agent import Agent
from dsh_cli.core.agent_state import TurnState
from dsh_cli.core.calls import is_current_task_cancelling
from dsh_cli.core.errors import LimitError, UsageError
from dsh_cli.core.hooks import HookPriority, Hooks
from dsh_cli.core.records import Reply, Setup
from dsh_cli.host.context import Context

_INSTRUCTIONS_KEY = "strategy"
_INSTRUCTIONS_REMOVED_NOTE = "The earlier note on how to plan no longer applies. Choose your own approach."


class Config(Options):
    max_iterations: PositiveInt | None = Field(
        None, description="The maximum number of steps per turn. By default, only budgets limit them."
    )


class BaseStrategy[ConfigT: Config](Hooks):
    """A strategy that registers itself and its hooks with `ctx` when it is constructed.

    The hooks run for every agent, so an override must check that the agent is in `active_options`.
    """

    name: ClassVar[str]
    required_tool: ClassVar[str] = ""  # A session must offer this tool to use the strategy.

    def __init__(self, ctx: Context, config: ConfigT) -> None:
        self._config = config
        self.active_options = TurnState[ConfigT]()  # The options of each agent whose current turn uses this strategy.
        self.step_counts = TurnState[int]()
        ctx.register_by_key(ctx.registry.strategies, self.name, self._resolve_options, "strategy")
        ctx.add_context_provider(
            _INSTRUCTIONS_KEY,
            self._render_instructions,
            priority=HookPriority.STRATEGY,
            describe_removal=lambda _: _INSTRUCTIONS_REMOVED_NOTE,
            replacement_prefix="This replaces the earlier note on how to plan. ",
        )
        ctx.add_hooks(self, priority=HookPriority.STRATEGY)

    def get_instructions(self, options: ConfigT) -> str:
        """Return the instructions that the model receives once, and again after compaction or when they change."""
        return ""

    async def before_turn(self, agent: Agent) -> None:
        setup = agent.session.setup
        if get_strategy_name(setup) != self.name:
            return
        options: Any = parse_strategy_options(agent.registry, setup)
        self.active_options[agent] = options
        self.step_counts[agent] = 0

    async def before_request(self, agent: Agent) -> None:
        if options := self.active_options.get(agent):
            if self.step_counts[agent] == options.max_iterations:
                raise LimitError(
                    f"Stopped: the {self.name} strategy reached its maxIterations limit of {options.max_iterations}. "
                    "Resume the session to continue."
                )
            self.step_counts[agent] += 1

    def _render_instructions(self, agent: Agent) -> str | None:
        if get_strategy_name(agent.session.setup) != self.name:
            return None
        options: Any = parse_strategy_options(agent.registry, agent.session.setup)
        return self.get_instructions(options)

    def _resolve_options(self, setup: Setup, overrides: dict[str, str]) -> ConfigT:
        """Apply `overrides` to the options from cordis.yml. Raise UsageError if `setup` lacks `required_tool`."""
        if self.required_tool and not setup.offers_tool(self.required_tool):
            raise UsageError(
                f"The {self.name} strategy requires the {self.required_tool} tool, which the persona "
                f"{setup.persona.name} or the configuration disables. Choose another persona or strategy."
            )
        if not overrides:
            return self._config
        return self._config.parse(self._config.model_dump(by_alias=True) | overrides, f"The {self.name} strategy")


def has_answered(agent: Agent) -> bool:
    """Return whether the turn ended with a complete answer and was not interrupted. Call this from `after_turn`."""
    messages = agent.session.messages
    if not messages or is_current_task_cancelling():
        return False
    last_message = messages[-1]
    return isinstance(last_message, Reply) and not last_message.calls and not last_message.cut_off
