"""Mappings from agent to plugin state, whose entries the core removes when their lifetime ends."""

from collections import UserDict
from collections.abc import Callable

from dsh_cli.core.agent import Agent


class AgentState[T](UserDict[Agent, T]):
    """State that is removed after the agent's `on_close` hooks have run.

    With a `factory`, `state[agent]` creates a missing entry, as in a defaultdict. `get` and `in` never do. Unlike in a
    defaultdict, `pop` and `setdefault` also return the factory's value for a missing entry, and ignore their default.
    """

    def __init__(self, factory: Callable[[], T] | None = None) -> None:
        super().__init__()
        self._factory = factory

    def __missing__(self, agent: Agent) -> T:
        if self._factory is None:
            raise KeyError(agent)
        self[agent] = value = self._factory()
        return value

    def __setitem__(self, agent: Agent, value: T) -> None:
        self.data[agent] = value
        self._get_tracked_states(agent)[id(self)] = self.data

    def _get_tracked_states(self, agent: Agent) -> dict[int, dict[Agent, T]]:
        return agent.agent_states


class TurnState[T](AgentState[T]):
    """State that is removed after the agent's `after_turn` hooks have run, however the turn ended."""

    def _get_tracked_states(self, agent: Agent) -> dict[int, dict[Agent, T]]:
        return agent.turn_states
