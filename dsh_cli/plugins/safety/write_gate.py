"""Blocking the write calls of an agent and its subagents until a plan exists or the user approves it."""

from collections.abc import Callable

from dsh_cli.core.agent import Agent
from dsh_cli.core.calls import get_call_access
from dsh_cli.core.errors import ToolError
from dsh_cli.core.hooks import Hooks
from dsh_cli.core.records import Call


class WriteGate(Hooks):
    """Blocks each call that may write while `get_block_reason` gives a reason for the agent or one of its ancestors.

    `get_block_reason` returns one or more complete sentences, or "" to allow writes. Register the gate with
    `first=True`, so that the user is not asked to approve a call that the gate would block.
    """

    def __init__(self, get_block_reason: Callable[[Agent], str], error_type: type[ToolError] = ToolError) -> None:
        self.get_block_reason = get_block_reason
        self._error_type = error_type  # Raised for the gated agent itself. Its subagents get a plain ToolError.

    async def before_turn(self, agent: Agent) -> None:
        if agent.parent and any(map(self.get_block_reason, agent.parent.iter_lineage())):
            agent.note("A parent agent is still planning, so calls that may write are blocked. Only read.", key="gate")

    async def before_call(self, agent: Agent, call: Call) -> None:
        if get_call_access(agent, call) != "write":
            return
        for gated_agent in agent.iter_lineage():
            reason = self.get_block_reason(gated_agent)
            if not reason:
                continue
            if gated_agent is agent:
                raise self._error_type(_format_block_message(reason))
            raise ToolError(_format_block_message("A parent agent is still planning. Use only read-only calls."))


def get_write_block_reason(agent: Agent) -> str:
    """Return complete sentences that state why `agent` must not write now, or "" if it may write."""
    if agent.session.setup.persona.read_only:
        return "This session is read-only. Continue without writing."
    gates = [hooks for hooks in agent.hooks if isinstance(hooks, WriteGate)]
    for gate in gates:
        for gated_agent in agent.iter_lineage():
            if reason := gate.get_block_reason(gated_agent):
                return reason
    return ""


def _format_block_message(reason: str) -> str:
    return f"Blocked because the call may write. {reason}"
