"""Plan mode, which blocks writes by the agent and its subagents until the user approves a plan."""

from dsh_cli.core.agent import Agent
from dsh_cli.core.events import Notice
from dsh_cli.core.hooks import HookPriority, Hooks
from dsh_cli.core.records import PERSISTENT_FACT_PREFIX
from dsh_cli.host.context import Context, LaunchContext
from dsh_cli.plugins.planning.plan_review import (
    accept_plan,
    clear_accepted_plan,
    parse_plan_steps,
    request_plan_approval,
)
from dsh_cli.plugins.planning.strategy import has_answered
from dsh_cli.plugins.safety.write_gate import WriteGate
from dsh_cli.plugins.tools.todo import save_plan_steps

PLAN_MODE_KEY = f"{PERSISTENT_FACT_PREFIX}plan-mode"

_NOTE_KEY = "plan-mode"  # Also the key of the fact that is set while the model has been told that plan mode is on.
_ENABLED_NOTE = (
    "Plan mode is on: tool calls that may write are blocked, including those of subagents. Investigate as needed, "
    "then answer, ending with your plan as one numbered list. The user will approve, edit or reject it."
)
_DISABLED_NOTE = "Plan mode is off, and you may make changes again."
_BLOCK_REASON = "Plan mode does not allow edits. Continue reading, then answer with your plan as a numbered list."


def is_plan_mode_enabled(agent: Agent) -> bool:
    """Return whether the top-level agent of `agent` is in plan mode."""
    return bool(agent.root.session.facts.get(PLAN_MODE_KEY))


def set_plan_mode(agent: Agent, is_enabled: bool) -> None:
    agent.session.set_fact(PLAN_MODE_KEY, is_enabled or None)


class PlanMode(Hooks):
    """Implements /plan, and requests approval of the plan in each answer that the model gives in plan mode."""

    scope = "top"

    def __init__(self, launch_context: LaunchContext) -> None:
        self._launch_context = launch_context

    async def handle_plan_command(self, agent: Agent, argument: str) -> str:
        """Toggle plan mode (Shift-Tab). With a task, turn plan mode on and plan that task."""
        keyword = argument.strip().lower()
        if keyword:
            set_plan_mode(agent, keyword != "off")
        else:
            set_plan_mode(agent, not is_plan_mode_enabled(agent))
        if is_plan_mode_enabled(agent):
            agent.emit(Notice("Plan mode is on. Edits are blocked until you approve a plan."))
        else:
            agent.emit(Notice("Plan mode is off."))
        return "" if keyword in ("on", "off") else argument.strip()

    async def before_answer(self, agent: Agent) -> None:
        session = agent.session
        # The answer is not a plan if the model has not been told about plan mode, or if the turn will continue.
        if not is_plan_mode_enabled(agent) or not session.facts.get(_NOTE_KEY) or session.has_urgent_note:
            return
        plan = session.answer
        if not parse_plan_steps(plan):
            agent.emit(Notice("The answer contains no list of steps to approve, so plan mode stays on."))
            return
        decision = await request_plan_approval(
            agent, self._launch_context, plan, "The plan is ready.", is_plan_displayed=True
        )
        match decision.kind:
            case "approved":
                _start_approved_plan(agent, plan, is_edited=False)
            case "edited":
                _start_approved_plan(agent, decision.text, is_edited=True)
            case "revise":
                agent.steer(decision.text)
            case "rejected":
                agent.note("The user rejected that plan. Plan mode is still on.")
                agent.emit(Notice("Plan rejected. Plan mode is still on."))
            case "no_user":
                agent.emit(Notice("Nothing was changed. To execute the plan, resume the session with --no-plan."))

    async def after_turn(self, agent: Agent) -> None:
        if has_answered(agent):
            clear_accepted_plan(agent)


def _start_approved_plan(agent: Agent, plan: str, is_edited: bool) -> None:
    """Leave plan mode, and continue the turn with an instruction to execute `plan`."""
    steps = parse_plan_steps(plan)
    set_plan_mode(agent, is_enabled=False)
    agent.session.set_fact(_NOTE_KEY, None)
    accept_plan(agent, steps)
    note = f"The user approved the plan. {_DISABLED_NOTE} Execute the plan."
    if steps and agent.session.setup.offers_tool("todo_write"):
        save_plan_steps(agent, steps)
        note += " Its steps are your checklist now."
    if is_edited:
        agent.steer(f"I have edited the plan. Follow this one:\n{plan}")
    agent.note(note, key=_NOTE_KEY, urgent=True)


def _get_block_reason(agent: Agent) -> str:
    """Return why `agent` may not write, or "". The write gate applies a parent's block to its subagents."""
    return _BLOCK_REASON if is_plan_mode_enabled(agent) and not agent.parent else ""


def _render_note(agent: Agent) -> str | None:
    """Return the note for the model, "" to withdraw an earlier note, or None to send nothing."""
    if agent.parent:
        return None  # The write gate informs subagents.
    return _ENABLED_NOTE if is_plan_mode_enabled(agent) else ""


def apply(ctx: Context) -> None:
    """Plugin entry point: register /plan, the hooks that block writes and review the plan, and the note."""
    plan_mode = PlanMode(ctx.launch_context)
    ctx.provide("dsh:plan-mode", plan_mode)
    ctx.add_hooks(WriteGate(_get_block_reason), first=True)
    ctx.add_context_provider(
        _NOTE_KEY,
        _render_note,
        priority=HookPriority.PLAN_MODE,
        describe_removal=lambda _: _DISABLED_NOTE,
        refresh="request",
    )
    ctx.add_hooks(plan_mode, priority=HookPriority.PLAN_MODE)
    ctx.add_command("plan", plan_mode.handle_plan_command, usage="[task]", anytime=True, gives="prompt")
    ctx.add_status(lambda agent: "plan mode" if is_plan_mode_enabled(agent) else "")
