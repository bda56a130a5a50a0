"""The default strategy: the plain agent loop, with no additional notes or model requests."""

from dsh_cli.config.strategies import get_strategy_name, parse_strategy_options
from dsh_cli.core.agent import Agent
from dsh_cli.core.persona import DEFAULT_STRATEGY
from dsh_cli.host.context import Context
from dsh_cli.plugins.planning.strategy import BaseStrategy, Config


class ReactStrategy(BaseStrategy[Config]):
    """The default strategy. It also rejects a turn whose setup names an unknown strategy."""

    name = DEFAULT_STRATEGY

    async def before_turn(self, agent: Agent) -> None:
        # A subagent's persona may name a strategy that is not registered. Parsing its options raises the UsageError.
        if get_strategy_name(agent.session.setup) not in agent.registry.strategies:
            parse_strategy_options(agent.registry, agent.session.setup)
        await super().before_turn(agent)


def apply(ctx: Context, config: Config) -> None:
    """Plugin entry point: construct the strategy, which registers itself."""
    ReactStrategy(ctx, config)
