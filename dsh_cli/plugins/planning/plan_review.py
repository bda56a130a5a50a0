"""Parses plans, requests their approval, and records the accepted plan in the session."""

import re
from dataclasses import dataclass
from typing import Literal

from dsh_cli.core.agent import Agent
from dsh_cli.core.confirmation import request_confirmation
from dsh_cli.host.context import LaunchContext

# This fact (a key-value record in the session's log) is set until a plan is accepted. Its value is APPROVAL_REQUESTED
# if the user was asked about a plan, or True if a plan failed validation.
PLAN_PENDING_KEY = "plan-awaited"
APPROVAL_REQUESTED = "asked"

_ACCEPTED_PLAN_KEY = "plan"
_APPROVE_OPTION = "Approve"
_EDIT_OPTION = "Edit, then approve"
_REJECT_OPTION = "Reject"
_MAX_APPROVAL_PROMPTS = 10  # The prompt is repeated each time the user cancels an edit.
# A numbered item starts with, for example, "1. " or "Step 1: ". A bulleted item has an empty `number` group.
_NUMBERED_ITEM_PATTERN = re.compile(
    r"(?P<indent> *)(?:#+ )?(?:[^\W\d]{2,8} ?)?(?P<number>\d{1,3})(?:[.):] | ?[、．）：:])\s*(?P<text>\S.*)"
)
_BULLETED_ITEM_PATTERN = re.compile(r"(?P<indent> *)[-*+•](?P<number>) +(?P<text>\S.*)")
_CODE_BLOCK_PATTERN = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class PlanDecision:
    """The response to an approval request. "no_user" means that the run is not interactive."""

    kind: Literal["approved", "edited", "revise", "rejected", "no_user"]
    text: str = ""  # The edited plan for "edited", or the user's feedback for "revise".


async def request_plan_approval(
    agent: Agent, launch_context: LaunchContext, plan: str, reason: str, is_plan_displayed: bool = False
) -> PlanDecision:
    """Ask the `on_plan_confirm` callback, or else the user, about `plan`. The question starts with `reason`."""
    question = f"{reason} Approve the plan?"
    if not is_plan_displayed:
        question += f"\n{plan}"
    for _ in range(_MAX_APPROVAL_PROMPTS):
        confirmation = await request_confirmation(
            agent,
            question,
            (_APPROVE_OPTION, _EDIT_OPTION, _REJECT_OPTION),
            callback=launch_context.callbacks.get("on_plan_confirm"),
            callback_arguments=(parse_plan_steps(plan), reason),
            free_text_label="Request changes",
        )
        if confirmation.decision != "other":  # "other" covers the edit option and a free-text answer.
            return PlanDecision(confirmation.decision)
        if confirmation.answer != _EDIT_OPTION:
            return PlanDecision("revise", confirmation.answer)
        edited_plan = (await agent.ask_user("Edit the plan.", draft=plan) or "").strip()
        if not edited_plan:
            continue
        if edited_plan == plan.strip():
            return PlanDecision("approved")
        return PlanDecision("edited", edited_plan)
    return PlanDecision("rejected")


def parse_plan_steps(plan: str) -> list[str]:
    """Return the outermost items of the last numbered list in `plan`, or else of its last bulleted list.

    Code blocks, and lists that consist only of questions, are ignored.
    """
    lines = _CODE_BLOCK_PATTERN.sub("", plan).replace("**", "").splitlines()
    for item_pattern in (_NUMBERED_ITEM_PATTERN, _BULLETED_ITEM_PATTERN):
        for items in reversed(_extract_lists(lines, item_pattern)):
            if any(not item.endswith(("?", "？")) for item in items):
                return items
    return []


def _extract_lists(lines: list[str], item_pattern: re.Pattern[str]) -> list[list[str]]:
    """Group the least indented items that match `item_pattern` into lists, some of which may be empty.

    A numbered list of two or more items ends when the numbering restarts at 1. A bulleted list ends at any other
    unindented line.
    """
    matches = [item_pattern.match(line) for line in lines]
    min_indent = min((len(match["indent"]) for match in matches if match), default=0)
    item_lists: list[list[str]] = [[]]
    for line, match in zip(lines, matches, strict=True):
        if match and len(match["indent"]) == min_indent:
            if match["number"] == "1" and len(item_lists[-1]) > 1:
                item_lists.append([])
            item_lists[-1].append(match["text"].strip())
        elif item_pattern is _BULLETED_ITEM_PATTERN and line[:1].strip():
            item_lists.append([])
    return item_lists


def format_numbered_steps(steps: list[str]) -> str:
    return "\n".join(f"{number}. {' '.join(step.split())}" for number, step in enumerate(steps, 1))


def accept_plan(agent: Agent, steps: list[str]) -> None:
    """Record `steps` as the plan of the current turn. These steps need no further approval."""
    accepted_plan = {"steps": steps, "turn": agent.session.turns[-1].number, "session": agent.id}
    agent.session.set_fact(_ACCEPTED_PLAN_KEY, accepted_plan)
    agent.session.set_fact(PLAN_PENDING_KEY, None)


def clear_accepted_plan(agent: Agent) -> None:
    """Remove the accepted plan when its task is done, because an approval applies to only one task."""
    agent.session.set_fact(_ACCEPTED_PLAN_KEY, None)


def get_accepted_steps(agent: Agent) -> list[str]:
    """Return the steps of the accepted plan. A plan that was inherited from another session does not count."""
    accepted_plan = agent.session.facts.get(_ACCEPTED_PLAN_KEY, {})
    if accepted_plan.get("session") != agent.id:
        return []
    return list(accepted_plan["steps"])


def has_planned_this_turn(agent: Agent) -> bool:
    accepted_plan = agent.session.facts.get(_ACCEPTED_PLAN_KEY, {})
    turns = agent.session.turns
    return bool(turns) and accepted_plan.get("session") == agent.id and accepted_plan.get("turn") == turns[-1].number
