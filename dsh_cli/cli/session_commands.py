"""Declares `dsh sessions` and its subcommands. The implementations are in `dsh_cli.cli.sessions`."""

from typing import Annotated, Literal

import typer

from dsh_cli.cli.flags import CONFIG_FLAGS, add_shared_flags, replace_invalid_utf8, run_and_exit
from dsh_cli.frontend.options import CliOptions
lazy from dsh_cli.cli import sessions

app = typer.Typer(rich_markup_mode=None)

# Typer inspects these aliases at run time, so they cannot be `type` statements.
SessionIdArgument = Annotated[
    str, typer.Argument(metavar="ID", help="Session id or a unique prefix.", show_default=False)
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the output as JSON.")]


def _merge_config_flags(options: CliOptions, context: typer.Context) -> CliOptions:
    """Return the values of --config and --trust, which may appear before or after the subcommand."""
    group_options: CliOptions = context.obj
    return CliOptions(config=options.config or group_options.config, trust=options.trust or group_options.trust)


@app.callback(invoke_without_command=True)
@add_shared_flags(*CONFIG_FLAGS)
def list_sessions(options: CliOptions, context: typer.Context, as_json: JsonOption = False) -> None:
    """List saved sessions or manage the session tree.

    Without a subcommand, list the sessions, newest first. A branch is a session that was forked from another session,
    not a git branch.
    """
    context.obj = options
    if context.invoked_subcommand is None:
        run_and_exit(sessions.list_sessions(options, as_json))


@app.command("tree")
@add_shared_flags(*CONFIG_FLAGS)
def show_tree(
    options: CliOptions,
    context: typer.Context,
    session_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Show only the tree that contains this session.")
    ] = None,
    include_subagents: Annotated[bool, typer.Option("--subagents", help="Include subagent sessions.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show sessions and their branches as a tree.

    Files that more than one session branch has changed are listed below each tree.
    """
    run_and_exit(sessions.show_tree(_merge_config_flags(options, context), session_id, include_subagents, as_json))


@app.command("show")
@add_shared_flags(*CONFIG_FLAGS)
def show_session(
    options: CliOptions, context: typer.Context, session_id: SessionIdArgument, as_json: JsonOption = False
) -> None:
    """Show the details of a session.

    They include its parent and branches, its cost, its session memory (a summary of the session) and any pending
    insight (advice from `dsh sessions integrate` that the model has not received yet).
    """
    run_and_exit(sessions.show_session(_merge_config_flags(options, context), session_id, as_json))


@app.command("export")
@add_shared_flags(*CONFIG_FLAGS)
def export_session(options: CliOptions, context: typer.Context, session_id: SessionIdArgument) -> None:
    """Print a session as Markdown."""
    run_and_exit(sessions.export_session(_merge_config_flags(options, context), session_id))


@app.command("fork")
@add_shared_flags("model", "effort", "strategy", *CONFIG_FLAGS)
def fork_session(
    options: CliOptions,
    context: typer.Context,
    session_id: SessionIdArgument,
    label: Annotated[str, typer.Option(metavar="TEXT", help="Name of the new branch.", show_default=False)] = "",
    context_mode: Annotated[
        Literal["none", "inherit", "summary"] | None,
        typer.Option("--context", help="History that the branch starts with. Default: set by the profile, or inherit."),
    ] = None,
    profile: Annotated[str | None, typer.Option(metavar="NAME", help="Persona to apply to the branch.")] = None,
    var_assignments: Annotated[
        list[str] | None, typer.Option("--var", metavar="KEY=VALUE", help="Set a profile variable. Can be repeated.")
    ] = None,
    system_prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Text to combine with the profile's system prompt.")
    ] = None,
    worktree: Annotated[bool, typer.Option("--worktree", help="Create a git worktree for the branch.")] = False,
    prompt: Annotated[
        str, typer.Option(metavar="TEXT", help="Prompt to run in the new branch. The answer is printed to stderr.")
    ] = "",
) -> None:
    """Fork a session and print the new branch's id."""
    run_and_exit(
        sessions.fork_session(
            _merge_config_flags(options, context),
            session_id,
            replace_invalid_utf8(label),
            var_assignments or [],
            replace_invalid_utf8(prompt),
            worktree=worktree,
            context=context_mode,
            profile=profile,
            system_prompt=system_prompt,
            model=options.model,
            effort=options.effort,
            strategy=options.strategy,
        )
    )


@app.command("integrate")
@add_shared_flags(*CONFIG_FLAGS)
def integrate_branches(
    options: CliOptions,
    context: typer.Context,
    session_id: SessionIdArgument,
    files_only: Annotated[
        bool,
        typer.Option("--files-only", help="Only report files changed in several branches. Makes no model request."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Compare a session's branches and send them insights.

    The session receives a synthesis, which summarizes all of its branches. Each branch that should do something
    differently receives an insight, which says what to change and why.
    """
    run_and_exit(sessions.integrate_branches(_merge_config_flags(options, context), session_id, files_only, as_json))


@app.command("archive")
@add_shared_flags(*CONFIG_FLAGS)
def archive_session(
    options: CliOptions,
    context: typer.Context,
    session_id: SessionIdArgument,
    restore: Annotated[bool, typer.Option("--restore", help="Make an archived session active again.")] = False,
) -> None:
    """Archive a finished session."""
    run_and_exit(sessions.archive_session(_merge_config_flags(options, context), session_id, restore))


@app.command("link")
@add_shared_flags(*CONFIG_FLAGS)
def link_sessions(
    options: CliOptions,
    context: typer.Context,
    session_id: SessionIdArgument,
    target_id: Annotated[
        str,
        typer.Argument(
            metavar="TO", help="Id of a session that is neither an ancestor nor a descendant.", show_default=False
        ),
    ],
    remove: Annotated[bool, typer.Option("--remove", help="Remove the link instead of adding it.")] = False,
) -> None:
    """Add a cross-reference from one session to another."""
    run_and_exit(sessions.link_sessions(_merge_config_flags(options, context), session_id, target_id, remove))


@app.command("rm")
@add_shared_flags(*CONFIG_FLAGS)
def remove_session(
    options: CliOptions,
    context: typer.Context,
    session_id: SessionIdArgument,
    recursive: Annotated[bool, typer.Option("--recursive", "-r", help="Also delete the session's branches.")] = False,
) -> None:
    """Permanently delete a session and its subagents' logs."""
    run_and_exit(sessions.remove_session(_merge_config_flags(options, context), session_id, recursive))
