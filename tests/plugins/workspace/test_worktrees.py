"""Helpers of the worktree manager. The tree, workflow and batch tests cover worktrees end to end."""

import pytest

from dsh_cli.plugins.workspace.worktrees import format_unsaved_paths


@pytest.mark.parametrize(
    ("script_output", "expected"), [("", ""), (".env\nvendor\n.env\n", ".env, vendor"), (" \n", "' '")]
)
def test_list_of_unsaved_paths_is_empty_only_if_there_are_none(script_output, expected):
    assert format_unsaved_paths(script_output) == expected
