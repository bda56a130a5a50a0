"""The model's checklist, which is stored as a session fact.

A fact is a key-value record in the session log. A "step" here is the text of one checklist item.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, StringConstraints

from dsh_cli.core.agent import Agent
from dsh_cli.core.hooks import HookPriority, Hooks
from dsh_cli.core.tools import Invocation, Result, Tool
from dsh_cli.host.context import Context

_TODOS_KEY = "todos"
_STATUS_CHECKBOXES = {"pending": "[ ]", "in_progress": "[>]", "completed": "[x]"}


class TodoItem(BaseModel):
    content: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    status: Literal["pending", "in_progress", "completed"]


def save_plan_steps(agent: Agent, steps: list[str]) -> None:
    """Replace the checklist with `steps`, all pending."""
    _save_todos(agent, [TodoItem(content=step, status="pending") for step in steps])


def get_incomplete_steps(agent: Agent) -> list[str]:
    return [todo["content"] for todo in _get_todos(agent) if todo["status"] != "completed"]


def _get_todos(agent: Agent) -> list[dict[str, str]]:
    return list(agent.session.facts.get(_TODOS_KEY, ()))


def _save_todos(agent: Agent, todos: list[TodoItem]) -> None:
    """Store `todos`, and notify the observers if the steps, not only their statuses, have changed."""
    previous_steps = [todo["content"] for todo in _get_todos(agent)]
    had_incomplete_steps = bool(get_incomplete_steps(agent))
    agent.session.set_fact(_TODOS_KEY, [todo.model_dump() for todo in todos] or None)
    steps = [todo.content for todo in todos]
    if steps == previous_steps:
        return
    if had_incomplete_steps:
        agent.notify_observers("on_plan_revised", steps)
    elif steps:
        agent.notify_observers("on_plan_created", steps)


async def todo_write(invocation: Invocation, todos: list[TodoItem]) -> Result:
    """Replace your checklist. Use it for multi-step tasks."""
    _save_todos(invocation.agent, todos)
    completed_count = sum(todo.status == "completed" for todo in todos)
    summary = f"{completed_count} of {len(todos)} completed"
    return Result(f"Saved: {summary}.", display=_format_checklist(invocation.agent), summary=summary)


async def handle_todos_command(agent: Agent, _: str) -> str:
    """Show the model's checklist."""
    return _format_checklist(agent) or "No todos."


class TodoHooks(Hooks):
    """Preserves the checklist across compaction."""

    async def carry_over(self, agent: Agent) -> str:
        """Return the checklist to append to a compaction summary."""
        lines = [f"- {todo['status']}: {todo['content']}" for todo in _get_todos(agent)]
        return "\n".join(["Your checklist:", *lines]) if lines else ""


def _format_checklist(agent: Agent) -> str:
    return "\n".join(f"{_STATUS_CHECKBOXES[todo['status']]} {todo['content']}" for todo in _get_todos(agent))


def apply(ctx: Context) -> None:
    """Plugin entry point: register the todo_write tool, /todos and TodoHooks."""
    ctx.add_tool(Tool(todo_write, access="read"))
    ctx.add_command("todos", handle_todos_command, anytime=True)
    ctx.add_hooks(TodoHooks(), priority=HookPriority.CONVERSATION)
