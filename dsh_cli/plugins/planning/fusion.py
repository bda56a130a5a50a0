"""A strategy that plans only complex or risky tasks, requests approval of risky plans, and supports reflection."""

import re
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from dsh_cli.core.agent import Agent
from dsh_cli.core.agent_state import TurnState
from dsh_cli.core.errors import DshError, ToolError
from dsh_cli.core.records import Call, ToolResult
from dsh_cli.host.context import Context
from dsh_cli.plugins.context.project_memory import ProjectMemory
from dsh_cli.plugins.planning import plan_solve
from dsh_cli.plugins.planning.plan_review import (
    APPROVAL_REQUESTED,
    PLAN_PENDING_KEY,
    accept_plan,
    format_numbered_steps,
    get_accepted_steps,
    has_planned_this_turn,
    parse_plan_steps,
    request_plan_approval,
)
from dsh_cli.plugins.planning.reflection import INLINE_REFLECTION_PROMPT, ReflectionHooks
from dsh_cli.plugins.tools.todo import get_incomplete_steps, save_plan_steps

inject = ("dsh:project-memory",)  # The services that this plugin requires.

_EFFECT_TAG_PATTERN = re.compile(r"\[(read|edit|risky)\]", re.IGNORECASE)
_EFFECT_TAG_INSTRUCTIONS = (
    "Start each step with what it would do: [read] if it changes nothing; [edit] if it only changes files of this "
    "project; [risky] if it destroys data, cannot be undone, or acts on anything else, such as a server, a database, "
    "a remote or a registry."
)
_ReflectionMode = Annotated[
    Literal["off", "inline", "post-hoc", "both"],
    BeforeValidator(lambda value: "off" if value in (False, "False") else value),  # YAML parses a bare `off` as false.
]


class Config(plan_solve.Config):
    routing: Literal["auto", "force-plan", "force-react"] = Field(
        "auto",
        description="When to plan: always (`force-plan`), never (`force-react`), or as the model decides (`auto`).",
    )
    plan_confirmation: Literal["never", "always", "auto"] = Field(
        "auto", description="When a plan needs your approval. With `auto`, only if a step is tagged `[risky]`."
    )
    reflection: _ReflectionMode = Field(
        "off", description="`inline` prompts self-checks during a turn. `post-hoc` saves lessons to the project memory."
    )
    inline_reflection_interval: PositiveInt = Field(
        5, description="The number of model replies between inline self-checks."
    )


class FusionStrategy(plan_solve.PlanningStrategy[Config]):
    """Extends plan-solve with optional planning, plan approval and inline reflection (periodic self-check prompts).

    An effect tag is the `[read]`, `[edit]` or `[risky]` prefix of a plan step. It determines whether to ask the user.
    """

    name = "fusion"

    def __init__(self, ctx: Context, config: Config) -> None:
        super().__init__(ctx, config)
        self._launch_context = ctx.launch_context
        self._stop_messages = TurnState[str]()  # The error message with which the turn ends after the current step.

    def get_instructions(self, options: Config) -> str:
        if options.routing == "force-react":
            return ""
        if options.routing == "auto":
            planning_instructions = self.format_planning_instructions(options, applies_to="any other task")
            instructions = f"Do a simple task without a plan, unless it is risky. {planning_instructions}"
        else:
            instructions = super().get_instructions(options)
        if options.plan_confirmation == "auto":
            instructions += f" {_EFFECT_TAG_INSTRUCTIONS}"
        return instructions

    def needs_plan(self, agent: Agent) -> bool:
        options = self.active_options[agent]
        if options.routing == "force-react":
            return False
        is_plan_forced = options.routing == "force-plan"
        if options.plan_confirmation != "never":
            if agent.session.facts.get(PLAN_PENDING_KEY) or _has_unaccepted_risky_step(agent):
                return True
            # Plan-solve lifts its write block after a few blocked calls. This block stays, because otherwise the model
            # could avoid approval by never writing a plan.
            if is_plan_forced and not has_planned_this_turn(agent):
                return True
        return super().needs_plan(agent) and (is_plan_forced or self.turn_states[agent].must_replan)

    def has_plan(self, agent: Agent) -> bool:
        return self.active_options[agent].routing != "force-react" and super().has_plan(agent)

    def validate_plan(self, agent: Agent, steps: list[str]) -> None:
        options = self.active_options[agent]
        if options.routing == "force-react":
            return
        super().validate_plan(agent, steps)
        if options.plan_confirmation != "auto":
            return
        accepted_steps = get_accepted_steps(agent)
        for step in steps:
            if not _EFFECT_TAG_PATTERN.match(step) and step not in accepted_steps:
                # An untagged step may be risky, so writes stay blocked until a plan is accepted.
                # Keep the value APPROVAL_REQUESTED if it is set, since the next plan must then go to the user too.
                agent.session.set_fact(PLAN_PENDING_KEY, agent.session.facts.get(PLAN_PENDING_KEY, True))
                raise ToolError(
                    f"The step {step[:80]!r} has no effect tag. {_EFFECT_TAG_INSTRUCTIONS} Send the plan again."
                )

    async def handle_written_plan(self, agent: Agent, result: ToolResult) -> ToolResult:
        if self.active_options[agent].routing == "force-react":
            return result
        steps = get_incomplete_steps(agent)
        if not steps and self.needs_plan(agent):
            return result  # A checklist without incomplete steps does not count as a plan.
        approval_reason = self._get_approval_reason(agent)
        if not approval_reason:
            return await super().handle_written_plan(agent, result)
        result_text = await self._review_plan(agent, steps, approval_reason)
        return replace(result, text=result_text, display="", summary="")

    async def after_step(self, agent: Agent, calls: list[tuple[Call, ToolResult]]) -> None:
        if stop_message := self._stop_messages.get(agent):
            raise DshError(stop_message)
        options = self.active_options.get(agent)
        if not options:
            return
        state = self.turn_states[agent]
        had_failed = state.has_failed
        await super().after_step(agent, calls)
        is_first_failure = state.has_failed and not had_failed
        is_interval_reached = self.step_counts[agent] % options.inline_reflection_interval == 0
        if options.reflection in ("inline", "both") and (is_interval_reached or is_first_failure):
            agent.note(INLINE_REFLECTION_PROMPT, key="reflection")

    def _get_approval_reason(self, agent: Agent) -> str:
        """Return a sentence that says why the current plan needs the user's approval, or "" if it does not."""
        confirmation_mode = self.active_options[agent].plan_confirmation
        if confirmation_mode == "never" or not get_incomplete_steps(agent):
            return ""
        if _has_unaccepted_risky_step(agent):
            return "This plan has a risky step."
        if agent.session.facts.get(PLAN_PENDING_KEY) == APPROVAL_REQUESTED:
            return "This plan replaces one that you did not approve."
        if confirmation_mode == "always" and _get_unaccepted_steps(agent):
            return "This plan needs your approval."
        return ""

    async def _review_plan(self, agent: Agent, steps: list[str], approval_reason: str) -> str:
        """Request approval of `steps`, apply the decision, and return the tool result text for the model."""
        agent.session.set_fact(PLAN_PENDING_KEY, APPROVAL_REQUESTED)
        plan = format_numbered_steps(steps)
        decision = await request_plan_approval(agent, self._launch_context, plan, approval_reason)
        match decision.kind:
            case "approved":
                accept_plan(agent, steps)
                return "The user approved the plan."
            case "edited":
                edited_steps = parse_plan_steps(decision.text)
                if not edited_steps:
                    edited_steps = [line.strip() for line in decision.text.splitlines() if line.strip()]
                save_plan_steps(agent, edited_steps)
                accept_plan(agent, edited_steps)
                return f"The user edited the plan. This is your checklist now:\n{format_numbered_steps(edited_steps)}"
            case "revise":
                return f"Revise the plan according to this feedback from the user: {decision.text}"
            case "rejected":
                save_plan_steps(agent, [])
                self._stop_messages[agent] = "The plan was rejected and was not executed."
                return self._stop_messages[agent]
            case "no_user":
                self._stop_messages[agent] = (
                    f"{approval_reason} It was not executed because this run is not interactive:\n{plan}\n"
                    "Resume the session to approve it, or use --strategy 'fusion planConfirmation=never'."
                )
                return "The plan needs approval, and this run is not interactive. Send it again in the next turn."


def _get_unaccepted_steps(agent: Agent) -> set[str]:
    """Return the incomplete steps of the checklist that are not in the accepted plan."""
    return set(get_incomplete_steps(agent)) - set(get_accepted_steps(agent))


def _has_unaccepted_risky_step(agent: Agent) -> bool:
    return any("[risky]" in step.lower() for step in _get_unaccepted_steps(agent))


def apply(ctx: Context, config: Config) -> None:
    """Plugin entry point: register the fusion strategy and its post-hoc reflection hooks."""
    strategy = FusionStrategy(ctx, config)

    def get_project_memory(agent: Agent) -> ProjectMemory | None:
        options = strategy.active_options.get(agent)
        if options and options.reflection in ("post-hoc", "both"):
            return ctx.service("dsh:project-memory", ProjectMemory)
        return None

    # Reflection runs first, while the turn's budget and write gate still apply.
    ctx.add_hooks(ReflectionHooks(get_project_memory), first=True)
