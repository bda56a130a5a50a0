"""The slash commands that manage the session tree. The docstring of each command is its text in /help.

A "branch" is a session that was forked from another session, not a git branch. A "session memory" is a model-written
summary of one session. "Integration" compares a session's branches: the session receives a summary of them (the
"synthesis"), and each branch may receive advice (an "insight").
"""

import asyncio
import re
from collections.abc import Coroutine
from typing import Any

from dsh_cli.api import Agent, Context, Dsh, Node, Notice, UsageError
from dsh_cli.api.internal import suggest_name
from dsh_cli.frontend.tree import find_roots_containing, format_session_memory, format_tree, parse_profile_vars
from dsh_cli.repl.commands import ChatCommands, SessionSwitch
from dsh_cli.util.text import format_count, truncate_line

_FLAGS_WITH_VALUE = ("context", "profile", "var", "model", "effort", "strategy")
# The groups are the name of a flag that takes a value, that value, and the name of any other flag.
_FLAG_PATTERN = re.compile(rf"""(?:^|\s)--(?:({"|".join(_FLAGS_WITH_VALUE)})[ =]+((?:"[^"]*"|\S)+)|([\w-]+))""")
_FORK_USAGE = (
    "/fork LABEL [--context none|inherit|summary] [--profile NAME] [--var KEY=VALUE] [--model NAME] [--effort LEVEL] "
    "[--strategy NAME] [--worktree] [-- PROMPT]"
)
_MAX_BRANCH_OPTIONS = 8


class BranchCommands:
    """A plugin that provides /fork, /tree, /switch, /memory, /integrate and /archive."""

    def __init__(self, dsh: Dsh, chat_commands: ChatCommands) -> None:
        self._dsh = dsh
        self._tree = dsh.tree
        self._chat_commands = chat_commands
        self._background_tasks: set[asyncio.Task[object]] = set()

    def apply(self, ctx: Context) -> None:
        """Plugin entry point: register each slash command, unless a user's plugin has already registered its name."""
        definitions: list[tuple[str, Any, dict[str, Any]]] = [
            ("fork", self.fork_session, {"usage": "LABEL"}),
            ("tree", self.show_tree, {"usage": "[all]", "choices": lambda _: ["all"], "anytime": True}),
            ("switch", self.switch_branch, {"usage": "[branch]"}),
            (
                "memory",
                self.show_or_update_memory,
                {"usage": "[target]", "choices": lambda _: ["update", "project"], "anytime": True},
            ),
            ("integrate", self.integrate_branches, {"usage": "[branch]", "anytime": True}),
            ("archive", self.archive_branch, {"usage": "[branch]"}),
        ]
        # A user's prompt template (`gives == "prompt"`) does not override a built-in one.
        registered_names = {name for name, command in ctx.registry.commands.items() if command.gives != "prompt"}
        for name, handler, attributes in definitions:
            if name not in registered_names:
                ctx.add_command(name, handler, **attributes)

    async def fork_session(self, agent: Agent, argument: str) -> str:
        """Create a branch with this session's history and switch to it. See /fork --help for flags."""
        label_and_flags, *prompt_parts = re.split(r"(?:^|\s)--\s", argument, maxsplit=1)
        prompt = "".join(prompt_parts)
        flags = _parse_fork_flags(label_and_flags)
        label = _FLAG_PATTERN.sub("", label_and_flags).strip().strip('"')
        profile_options: Any = {name: value for name, value in flags if name not in ("var", "worktree")}
        node = await self._tree.fork(
            agent.id,
            label or truncate_line(prompt, 40) or "branch",
            usual_context="inherit",  # Applies if neither --context nor the profile sets the context.
            profile_vars=parse_profile_vars(value for name, value in flags if name == "var"),
            worktree="worktree" in dict(flags),
            **profile_options,
        )
        next_agent = await self._tree.enter(node.id)
        location = f" in worktree {next_agent.cwd}" if next_agent.workspace.worktree else ""
        announcement = f'Created branch "{node.label}" ({node.id}){location}.'
        self._chat_commands.pending_switch = SessionSwitch(next_agent, announcement, prompt.strip(), show_history=False)
        return ""

    async def show_tree(self, agent: Agent, argument: str) -> str:
        """Show the current session tree, or every session tree with `all`."""
        scope = argument.strip()
        if scope not in ("", "all"):
            raise UsageError(f"Unknown argument {scope!r}. Usage: /tree [all]")
        roots = await self._tree.topology()
        if scope != "all":
            roots = find_roots_containing(roots, agent.id)
        return format_tree(roots, agent.id) or "This session is not saved yet. Send a message or run /fork first."

    async def switch_branch(self, agent: Agent, name: str) -> str:
        """Switch to a branch by label or id, or to the parent with `..`."""
        if not name.strip():
            name = await self._ask_for_branch(agent)
            if not name:
                return ""
        node = await self._resolve_branch(await self._load_nodes(), agent, name)
        if node.id == agent.id:
            return f'Already in "{node.label}" ({node.id}).'
        next_agent = await self._tree.enter(node.id)
        self._chat_commands.pending_switch = SessionSwitch(next_agent, f'Switched to "{node.label}" ({node.id}).')
        return ""

    async def show_or_update_memory(self, agent: Agent, argument: str) -> str:
        """Show this or a branch's session memory. `update` regenerates it; `project` shows the project memory."""
        target = argument.strip()
        if target == "project":
            project_memory = self._tree.memory
            content = project_memory.read() or "The project memory is empty. Edit this file to add to it."
            return f"{project_memory.path}\n\n{content}"
        if target == "update":
            self._start_background_task(self._update_session_memory(agent))
            return "Updating the session memory in the background."
        session_id = agent.id
        if target:
            session_id = (await self._resolve_branch(await self._load_nodes(), agent, target)).id
        metadata = await self._tree.metadata(session_id)
        return format_session_memory(metadata) or "No session memory yet. Run /memory update to generate it."

    async def integrate_branches(self, agent: Agent, name: str) -> str:
        """Compare a session's branches, or its siblings if it has none, and send each the relevant insights."""
        nodes = await self._load_nodes()
        node = await self._resolve_branch(nodes, agent, name)
        if not node.children and node.parent in nodes:  # Compare a leaf with its siblings.
            node = nodes[node.parent]
        if not node.children:
            raise UsageError("There are no branches to integrate. Run /fork to create one.")
        self._start_background_task(self._tree.integrate(node.id))
        return f'Integrating {format_count(len(node.children), "branch")} of "{node.label}" in the background.'

    async def archive_branch(self, agent: Agent, name: str) -> str:
        """Archive a branch. Archiving the current branch switches to its parent."""
        nodes = await self._load_nodes()
        node = await self._resolve_branch(nodes, agent, name)
        message = f'Archived "{node.label}".'
        if node.id != agent.id:
            await self._tree.archive(node.id)
            return message
        parent = nodes.get(node.parent or "")
        if parent and parent.status == "active":
            next_agent = await self._tree.enter(parent.id)
            message += f' Switched to "{parent.label}".'
        else:
            next_agent = self._dsh.start_like(agent)
            message += " Started a new session."
        self._chat_commands.pending_switch = SessionSwitch(next_agent, message, archive_previous=True)
        return ""

    async def _ask_for_branch(self, agent: Agent) -> str:
        """Offer the most recently updated branches. Return the selected id, the typed label, or "" for no answer."""
        tree_nodes = _list_nodes_in_same_tree(await self._load_nodes(), agent)
        candidates = [node for node in tree_nodes if node.id != agent.id and node.status == "active"]
        if not candidates:
            raise UsageError("No other active branches. Run /fork to create one, or /resume to open another session.")
        recent_nodes = sorted(candidates, key=lambda node: -node.updated)[:_MAX_BRANCH_OPTIONS]
        ids_by_option = {f"{truncate_line(node.label, 60)} ({node.id})": node.id for node in recent_nodes}
        answer = (
            await agent.ask_user("Switch to which branch?", *ids_by_option, free_text_label="Enter a label or id") or ""
        )
        return ids_by_option.get(answer, answer)

    async def _update_session_memory(self, agent: Agent) -> None:
        if session_memory := await self._tree.consolidate(agent.id):
            agent.emit(Notice(f"Session memory:\n{session_memory}"))
        else:
            agent.emit(Notice("Cannot generate session memory: this session has no turns yet."))

    def _start_background_task(self, coroutine: Coroutine[Any, Any, object]) -> None:
        """Run `coroutine` and ignore its result or exception, since the tree reports the outcome in a notice."""
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._discard_background_task)

    def _discard_background_task(self, task: asyncio.Task[object]) -> None:
        self._background_tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Retrieving the exception prevents asyncio from logging it.

    async def _load_nodes(self) -> dict[str, Node]:
        return {node.id: node for node in await self._tree.sessions()}

    async def _resolve_branch(self, nodes: dict[str, Node], agent: Agent, name: str) -> Node:
        """Return the node that `name` identifies: a label in `agent`'s tree, or a session id in any tree.

        An empty `name` means the current session, and ".." means its parent.
        """
        name = name.strip().strip('"')
        current_node = nodes.get(agent.id)
        if not name:
            if not current_node:
                raise UsageError("This session is not saved yet. Send a message or run /fork first.")
            return current_node
        if name == "..":
            if not current_node or not current_node.parent:
                raise UsageError("This session has no parent.")
            return nodes[current_node.parent]
        tree_nodes = _list_nodes_in_same_tree(nodes, agent)
        if match := _find_unique_node(tree_nodes, name) or nodes.get(name) or await self._tree.node(name):
            return match
        suggestion = suggest_name(name, (node.label for node in tree_nodes), "Run /tree to list the branches.")
        raise UsageError(f"Branch {name!r} not found. {suggestion}")


def _parse_fork_flags(text: str) -> list[tuple[str, str]]:
    """Return the name and value of each flag in `text`. Raise UsageError for an unknown flag or a missing value."""
    flags = []
    for match in _FLAG_PATTERN.finditer(text):
        name = match[1] or match[3]
        value = (match[2] or "").replace('"', "")
        if name != "worktree" and not value:  # The pattern captures no value for an unknown flag.
            raise UsageError(f"Usage: {_FORK_USAGE}")
        flags.append((name, value))
    return flags


def _find_unique_node(nodes: list[Node], name: str) -> Node | None:
    """Return the node whose id or label equals `name`, or else starts with it. Raise UsageError if several match."""
    label = truncate_line(name, 100).casefold()
    matches = [node for node in nodes if node.id == name or node.label.casefold() == label]
    if not matches:
        matches = [node for node in nodes if node.id.startswith(name) or node.label.casefold().startswith(label)]
    if len(matches) > 1:
        candidates = ", ".join(f"{node.label} ({node.id})" for node in matches[:5])
        raise UsageError(f"{name!r} matches several branches: {candidates}. Specify the branch by id.")
    return matches[0] if matches else None


def _list_nodes_in_same_tree(nodes: dict[str, Node], agent: Agent) -> list[Node]:
    roots = (node for node in nodes.values() if not node.parent)
    return [node for root in find_roots_containing(roots, agent.id) for node in root.walk()]
