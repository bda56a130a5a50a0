"""Warns the model, and then stops the turn, when tool calls keep repeating with the same results."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field, PositiveInt

from dsh_cli.config.options import Options
from dsh_cli.core.agent import Agent
from dsh_cli.core.agent_state import TurnState
from dsh_cli.core.errors import LimitError
from dsh_cli.core.events import Notice
from dsh_cli.core.hooks import HookPriority, Hooks
from dsh_cli.core.records import Call, ToolResult
from dsh_cli.host.context import Context

_REPEAT_WARNING = (
    "You are repeating calls, and their results have not changed. Try another approach, or stop and report what "
    "blocks you. To wait for something, use one command that blocks until it happens. More repeats end this turn."
)
# Text that differs between otherwise identical results: job and process group ids, and the duration of a test run.
_VOLATILE_TEXT_PATTERN = re.compile(r"\b(?:job|process group) \d+|\b(?:in|took) \d+\.\d+ ?m?s")


class Config(Options):
    warn_after: PositiveInt = Field(2, description="Consecutive repeated steps after which the model is warned.")
    stop_after: PositiveInt = Field(6, description="Consecutive repeated steps after which the turn is stopped.")


@dataclass
class _RepeatState:
    fingerprints: set[int] = field(default_factory=set)  # One for each distinct call and result in the turn.
    repeated_step_count: int = 0  # The number of consecutive steps with no new fingerprint.
    stopped_descendant_count: int = 0  # How often the guard stopped this agent or a subagent at any depth.


class RepeatGuard(Hooks):
    """Counts the consecutive steps of a turn in which every call and its result repeat an earlier pair."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._states = TurnState(_RepeatState)

    async def after_step(self, agent: Agent, calls: list[tuple[Call, ToolResult]]) -> None:
        state = self._states[agent]
        step_fingerprints = {_hash_call(call, result) for call, result in calls}
        if step_fingerprints <= state.fingerprints:
            state.repeated_step_count += 1
        else:
            state.repeated_step_count = 0
        state.fingerprints |= step_fingerprints

        max_repeated_steps = self._config.stop_after
        if state.stopped_descendant_count > 1:
            # With the full limit, each level of subagents would multiply the repeats of the level below it.
            max_repeated_steps = 1
        if state.repeated_step_count >= max_repeated_steps:
            for ancestor in agent.iter_lineage():
                self._states[ancestor].stopped_descendant_count += 1
            raise LimitError(
                "Stopped: the model kept repeating tool calls with the same results. Suggest another approach."
            )
        if state.repeated_step_count == self._config.warn_after:
            agent.note(_REPEAT_WARNING, key="repeat")
            agent.emit(Notice("The model is repeating tool calls with the same results, and has been warned."))


def _hash_call(call: Call, result: ToolResult) -> int:
    """Hash `call` and `result`, ignoring differences that are not progress.

    All arguments of a failed call are ignored, as are the `description` and `timeoutMs` arguments of any call.
    """
    arguments: dict[str, Any] = {}
    if not result.failed:
        arguments = call.parsed | {"description": None, "timeoutMs": None}
    stable_text = _VOLATILE_TEXT_PATTERN.sub("", result.text)
    return hash((call.name, json.dumps(arguments, sort_keys=True), stable_text, result.images))


def apply(ctx: Context, config: Config) -> None:
    """Plugin entry point: register the repeat guard's hooks."""
    ctx.add_hooks(RepeatGuard(config), priority=HookPriority.CONVERSATION)
