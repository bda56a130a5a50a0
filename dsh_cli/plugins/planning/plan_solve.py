"""A strategy that requires a plan before any write, tracks it as a checklist, and replans after failures."""

from dataclasses import dataclass

from pydantic import Field, NonNegativeInt, PositiveInt

from dsh_cli.core.agent import Agent
from dsh_cli.core.agent_state import TurnState
from dsh_cli.core.errors import PlanRequiredError, ToolError
from dsh_cli.core.events import Notice
from dsh_cli.core.records import Call, ToolResult
from dsh_cli.host.context import Context
from dsh_cli.plugins.planning import strategy
from dsh_cli.plugins.planning.plan_mode import is_plan_mode_enabled
from dsh_cli.plugins.planning.plan_review import (
    accept_plan,
    clear_accepted_plan,
    get_accepted_steps,
    has_planned_this_turn,
)
from dsh_cli.plugins.safety.write_gate import WriteGate
from dsh_cli.plugins.tools.todo import TodoItem, get_incomplete_steps
from dsh_cli.util.text import format_count

MAX_REFUSED_STEPS = 2  # After this many steps with a blocked call, the model may write without a plan.

_BLOCK_REASON = "A plan is required first. Write it with todo_write, then repeat the call."


class Config(strategy.Config):
    max_plan_steps: PositiveInt = Field(
        12, description="The maximum number of incomplete steps in a plan. The model must shorten a longer plan."
    )
    replan_threshold: NonNegativeInt = Field(
        2,
        description="The number of consecutive steps with a failed call or a non-zero exit code that forces a new "
        "plan. 0 disables replanning.",
    )


@dataclass
class PlanTurnState:
    """The planning progress of one turn. The counts are of agent steps (a reply and its calls), not plan steps."""

    is_resumed: bool  # Whether the checklist had incomplete steps when the turn started.
    consecutive_failure_count: int = 0  # The number of consecutive steps with an unsuccessful tool call.
    must_replan: bool = False  # Whether repeated failures require a new plan before the next write.
    refused_step_count: int = 0  # The number of steps since the last plan in which a call was blocked.
    has_failed: bool = False  # Whether any step of the turn had an unsuccessful tool call.
    was_reminded: bool = False  # Whether the model was told that it answered with incomplete steps.


class PlanningStrategy[ConfigT: Config](strategy.BaseStrategy[ConfigT]):
    """The base of strategies that block writes until the model has written a plan with `todo_write`."""

    required_tool = "todo_write"

    def __init__(self, ctx: Context, config: ConfigT) -> None:
        super().__init__(ctx, config)
        self.turn_states = TurnState[PlanTurnState]()
        ctx.add_hooks(WriteGate(self._get_block_reason, PlanRequiredError), first=True)

    def get_instructions(self, options: ConfigT) -> str:
        return self.format_planning_instructions(options, applies_to="each task")

    def format_planning_instructions(self, options: ConfigT, applies_to: str) -> str:
        step_limit = format_count(options.max_plan_steps, "step")
        return (
            f"For {applies_to}, investigate as needed, then write a plan of at most {step_limit} "
            "with todo_write before you change anything. Follow the plan, and keep it up to date."
        )

    def needs_plan(self, agent: Agent) -> bool:
        """Return whether writes are blocked until the model writes a plan. MAX_REFUSED_STEPS limits the blocking."""
        state = self.turn_states[agent]
        is_plan_missing = state.must_replan or not (state.is_resumed or has_planned_this_turn(agent))
        return is_plan_missing and state.refused_step_count < MAX_REFUSED_STEPS

    def has_plan(self, agent: Agent) -> bool:
        """Return whether there is an unfinished plan that repeated failures could invalidate."""
        return bool(get_incomplete_steps(agent))

    def validate_plan(self, agent: Agent, steps: list[str]) -> None:
        """Raise ToolError if the model must revise the plan. `steps` are the plan's incomplete steps."""
        max_steps = self.active_options[agent].max_plan_steps
        if len(steps) > max_steps and not set(steps).issubset(get_accepted_steps(agent)):
            raise ToolError(
                f"The plan has {len(steps)} incomplete steps; the limit is {max_steps}. Merge steps and send it again."
            )

    async def handle_written_plan(self, agent: Agent, result: ToolResult) -> ToolResult:
        """Accept the plan that a successful `todo_write` call saved, and return the tool result for the model."""
        accept_plan(agent, get_incomplete_steps(agent))
        return result

    async def before_turn(self, agent: Agent) -> None:
        await super().before_turn(agent)
        if agent in self.active_options:
            self.turn_states[agent] = PlanTurnState(is_resumed=bool(get_incomplete_steps(agent)))

    async def before_call(self, agent: Agent, call: Call) -> None:
        if call.name != self.required_tool or agent not in self.active_options:
            return
        todos: list[TodoItem] = agent.registry.tools[self.required_tool].parse_arguments(call.arguments)["todos"]
        if not todos and self.needs_plan(agent):
            raise ToolError("The plan is empty. Send it again with at least one step.")
        self.validate_plan(agent, [todo.content for todo in todos if todo.status != "completed"])

    async def after_call(self, agent: Agent, call: Call, result: ToolResult) -> ToolResult:
        if call.name != self.required_tool or agent not in self.active_options:
            return result
        if result.failed or is_plan_mode_enabled(agent):
            return result
        state = self.turn_states[agent]
        if state.must_replan:
            state.must_replan = False
            state.consecutive_failure_count = 0
        state.refused_step_count = 0
        return await self.handle_written_plan(agent, result)

    async def after_step(self, agent: Agent, calls: list[tuple[Call, ToolResult]]) -> None:
        if agent not in self.active_options or is_plan_mode_enabled(agent):
            return
        if any(result.error_kind == "plan_required" for _, result in calls):
            self._record_refused_step(agent)
            return
        work_results = [result for call, result in calls if call.name != self.required_tool]
        if any(result.is_unsuccessful for result in work_results):
            self._record_failed_step(agent)
        elif work_results:
            self.turn_states[agent].consecutive_failure_count = 0

    async def before_answer(self, agent: Agent) -> None:
        state = self.turn_states.get(agent)
        if not state or state.was_reminded or agent.session.has_urgent_note:
            return
        if has_planned_this_turn(agent) and get_incomplete_steps(agent):
            state.was_reminded = True
            agent.note(
                "Your plan has incomplete steps. Complete them or explain why not, then give your full answer again.",
                urgent=True,
            )

    async def after_turn(self, agent: Agent) -> None:
        # Remove the state now, so that the write gate does not block subagents that later `after_turn` hooks start.
        state = self.turn_states.pop(agent, None)
        if state and strategy.has_answered(agent):
            clear_accepted_plan(agent)

    def _get_block_reason(self, agent: Agent) -> str:
        return _BLOCK_REASON if agent in self.turn_states and self.needs_plan(agent) else ""

    def _record_refused_step(self, agent: Agent) -> None:
        state = self.turn_states[agent]
        state.refused_step_count += 1
        if state.refused_step_count == MAX_REFUSED_STEPS and not self.needs_plan(agent):
            agent.emit(Notice("The model did not write a plan. Continuing without one."))

    def _record_failed_step(self, agent: Agent) -> None:
        """Count the failure, and require a new plan once `replan_threshold` consecutive steps have failed."""
        state = self.turn_states[agent]
        state.has_failed = True
        state.consecutive_failure_count += 1
        failure_count = state.consecutive_failure_count
        threshold = self.active_options[agent].replan_threshold
        if not threshold or failure_count < threshold or state.must_replan or not self.has_plan(agent):
            return
        state.must_replan = True
        state.refused_step_count = 0
        agent.emit(
            Notice(f"Asking the model for a new plan after {format_count(failure_count, 'failed step')} in a row.")
        )
        agent.note(
            f"Your last {format_count(failure_count, 'step')} had failures. Find the cause, and rewrite the rest of "
            "the plan with todo_write before you change anything else.",
            key="replan",
        )


class PlanSolveStrategy(PlanningStrategy[Config]):
    """Requires a plan for every task, and accepts it without asking the user."""

    name = "plan-solve"


def apply(ctx: Context, config: Config) -> None:
    """Plugin entry point: construct the strategy, which registers itself."""
    PlanSolveStrategy(ctx, config)
