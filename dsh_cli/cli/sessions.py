"""Implements `dsh sessions` and its subcommands. Each public function returns the exit code.

A "branch" is a session that was forked from another session, not a git branch.
"""

import contextlib
import dataclasses
import json
import logging
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

from dsh_cli.api import Metadata, Node, Tree, UsageError
from dsh_cli.api.internal import StoredSession
from dsh_cli.frontend.exit_codes import EXIT_CODES, print_stderr, print_stdout
from dsh_cli.frontend.listing import format_session_line
from dsh_cli.frontend.options import CliOptions
from dsh_cli.frontend.tree import find_roots_containing, format_session_details, format_tree, parse_profile_vars
from dsh_cli.util.text import escape_control_chars
lazy from dsh_cli.cli.run import RunCommand, RunCommandOptions


class _StderrLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(record.getMessage())


async def list_sessions(options: CliOptions, as_json: bool) -> int:
    async with options.create_dsh().for_listing() as dsh:
        stored_sessions = dsh.sessions()
        if as_json:
            print_stdout(json.dumps([_serialize_stored_session(session) for session in stored_sessions]))
        elif stored_sessions:
            print_stdout("\n".join(map(format_session_line, stored_sessions)))
        else:
            print_stderr(f"No sessions in {dsh.application.store.root}.")
    return 0


async def show_tree(options: CliOptions, session_id: str | None, include_subagents: bool, as_json: bool) -> int:
    """Print the tree that contains `session_id`, or all trees if it is None."""
    async with options.create_dsh().for_listing() as dsh:
        tree = dsh.tree
        roots = await tree.topology(subagents=include_subagents)
        if session_id is not None:
            selected_node = await _get_node(tree, session_id)
            roots = find_roots_containing(roots, selected_node.id)
        if as_json:
            print_stdout(json.dumps([_serialize_node(node) for root in roots for node in root.walk()]))
        elif roots:
            print_stdout(format_tree(roots))
        else:
            print_stderr("No sessions.")
    return 0


async def show_session(options: CliOptions, session_id: str, as_json: bool) -> int:
    async with _open_tree(options) as tree:
        metadata = await tree.metadata(session_id)
        node = await _get_node(tree, session_id)
        if as_json:
            print_stdout(json.dumps(_serialize_node(node) | _serialize_metadata(metadata)))
        else:
            print_stdout(format_session_details(node, metadata))
    return 0


async def export_session(options: CliOptions, session_id: str) -> int:
    async with _open_tree(options) as tree:
        markdown = await tree.export(session_id)
        print_stdout(markdown.rstrip("\n"))
    return 0


async def fork_session(
    options: CliOptions, session_id: str, label: str, var_assignments: list[str], prompt: str, **fork_options: Any
) -> int:
    """Create a branch and print its id. Then run `prompt` in it, if given, and print the answer to stderr."""
    async with _open_tree(options) as tree:
        if not label:
            source_node = await _get_node(tree, session_id)
            label = f"fork of {source_node.label}"
        # `usual_context` is the default for --context: a user's fork keeps the history unless the profile overrides it.
        branch = await tree.fork(
            session_id, label, profile_vars=parse_profile_vars(var_assignments), usual_context="inherit", **fork_options
        )
        print_stdout(branch.id)
    if not prompt.strip():
        return 0
    branch_options = dataclasses.replace(options, session_id=branch.id)
    command = RunCommand(branch_options, RunCommandOptions(prompt, read_stdin=False), print_answer=print_stderr)
    return await command.execute()


async def integrate_branches(options: CliOptions, session_id: str, files_only: bool, as_json: bool) -> int:
    async with _open_tree(options) as tree:
        integration = await tree.integrate(session_id, files_only=files_only)
        if as_json:
            print_stdout(json.dumps(vars(integration)))
        else:
            print_stdout(
                escape_control_chars(str(integration)) or "No file was changed in more than one session branch."
            )
    # With a synthesis (the model's summary of the branches), `problems` means that it is based on an outdated or
    # missing session memory. Without one, there was nothing to compare, and `problems` only explains why.
    if integration.problems and integration.synthesis:
        return EXIT_CODES["failed"]
    return EXIT_CODES["done"]


async def archive_session(options: CliOptions, session_id: str, restore: bool) -> int:
    # Archiving triggers background jobs, which report their failures through this logger.
    logging.getLogger("dsh_cli.tree").addHandler(_StderrLogHandler(logging.WARNING))
    async with _open_tree(options) as tree:
        if restore:
            await tree.restore(session_id)
        else:
            await tree.archive(session_id)
    return 0


async def link_sessions(options: CliOptions, session_id: str, target_id: str, remove: bool) -> int:
    async with _open_tree(options) as tree:
        if remove:
            await tree.unlink(session_id, target_id)
        else:
            await tree.link(session_id, target_id)
    return 0


async def remove_session(options: CliOptions, session_id: str, recursive: bool) -> int:
    async with _open_tree(options) as tree:
        for git_branch in await tree.remove(session_id, recursive=recursive):
            print_stderr(f"Removed the session's worktree. Its changes are on the git branch {git_branch}.")
    return 0


@contextlib.asynccontextmanager
async def _open_tree(options: CliOptions) -> AsyncIterator[Tree]:
    async with options.create_dsh() as dsh:
        yield dsh.tree


async def _get_node(tree: Tree, session_id: str) -> Node:
    """Return the node of `session_id`, or raise an error that says why there is none."""
    if node := await tree.node(session_id):
        return node
    await tree.metadata(session_id)  # This normally raises an error with the specific reason.
    raise UsageError(f"Session {session_id} was deleted while this command was running.")


def _serialize_stored_session(stored_session: StoredSession) -> dict[str, object]:
    header_fields = {name: getattr(stored_session.header, name, None) for name in ("title", "parent", "cwd")}
    return {
        "id": stored_session.id,
        **header_fields,
        "updated": _format_timestamp(stored_session.updated_at),
        "path": str(stored_session.path),
        "damaged": stored_session.header is None,
    }


def _serialize_node(node: Node) -> dict[str, object]:
    fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node) if field.name != "outcome"}
    return fields | {
        "created": _format_timestamp(node.created),
        "updated": _format_timestamp(node.updated),
        "children": [child.id for child in node.children],
    }


def _serialize_metadata(metadata: Metadata) -> dict[str, object]:
    fields = {name: getattr(metadata, name) for name in ("memory", "insight", "synthesis", "turns", "cwd")}
    return fields | {"model": metadata.setup.model, "persona": metadata.setup.persona.name, **vars(metadata.totals)}


def _format_timestamp(epoch_seconds: float) -> str:
    return datetime.fromtimestamp(epoch_seconds, UTC).isoformat(timespec="seconds")
