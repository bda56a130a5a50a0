"""Parses a strategy specification, such as `fusion routing=force-plan`.

A strategy is a plugin that controls how the agent plans a turn. A persona selects one in its `strategy` field.
"""

from dsh_cli.core.errors import UsageError, suggest_name
from dsh_cli.core.persona import DEFAULT_STRATEGY
from dsh_cli.core.records import Setup
from dsh_cli.core.registry import PluginRegistry


def get_strategy_name(setup: Setup) -> str:
    return next(iter((setup.persona.strategy or "").split()), DEFAULT_STRATEGY)


def parse_strategy_options(registry: PluginRegistry, setup: Setup) -> object:
    """Return the validated options of the strategy in `setup`. Raise UsageError if it is unknown or misconfigured."""
    name = get_strategy_name(setup)
    if name not in registry.strategies:
        raise UsageError(f"Unknown strategy {name!r}. {suggest_name(name, registry.strategies)}")
    assignments = [word.partition("=") for word in (setup.persona.strategy or "").split()[1:]]
    if key_without_value := next((key for key, _, value in assignments if not value), None):
        raise UsageError(
            f"The option {key_without_value} of the {name} strategy has no value. "
            f"Use key=value, for example: {name} maxIterations=50"
        )
    return registry.strategies[name](setup, {key: value for key, _, value in assignments})
