"""Approval prompts, saved grants, allow and deny rules, and the detection of destructive commands."""

from pathlib import Path

import pytest

from dsh_cli.api import Question
from dsh_cli.core.records import ERROR_PREFIX, NO_OUTPUT, ToolResult
from dsh_cli.plugins.safety.approvals.plugin import APPROVE_ONCE_LABEL, DECLINE_LABEL
from dsh_cli.plugins.safety.approvals.rules import allows_destructive_command, build_grant_pattern, matches_deny_rule
from dsh_cli.shell.commands import parse_commands
from dsh_cli.shell.destructive import CommandContext, describe_destructive_effect
from tests.support.harness import DONE_REPLY, call_bash, call_tool, combine_calls

ESCALATION_REASON = "The command needs the home directory."
NON_INTERACTIVE_MESSAGE = "requires approval, but this run is non-interactive"
HISTORY_DELETION_MESSAGE = "deletes a git repository's history"


def call_bash_outside_sandbox(command):
    return call_bash(command, outside_sandbox=ESCALATION_REASON)


def call_write_outside_sandbox(file_path):
    return call_tool("write", file_path=file_path, content="", outside_sandbox=ESCALATION_REASON)


def is_destructive(command):
    context = CommandContext([Path("/project")], [Path("/project/.git"), Path("/project/vendor/inner/.git")])
    return any(describe_destructive_effect(words, context) for words in parse_commands(command).possible_commands)


def list_visible_names(directory):
    return sorted(path.name for path in directory.glob("[!.]*"))


@pytest.mark.parametrize(
    "command",
    [
        "git push --force",
        "git push -uf origin main",
        "git push origin +main",
        "git push origin :old",
        "git push --force-with-lease",
        "git push 2>&1 -f",
        "git reset --hard HEAD~",
        "git reset HEAD --har",
        "git clean -fdx",
        "git clean -X -f",
        "git -C sub -c a=b reset --hard",
        "/usr/bin/git 'reset' \"--hard\"",
        "ls && git reset --hard",
        "echo $(git reset --hard)",
        "ls\ngit reset \\\n --hard",
        "(cd a; git clean -fx)",
        "bash -lc 'git reset --hard'",
        "env A=1 timeout 5 git push -f",
        "ls | xargs git branch -D",
        "rm -rf .git",
        "eval git reset --hard",
        "if true; then git stash clear; fi",
        "A=1 git reset --hard",
        'rm -rf "$PWD/.git"',
        "rm -r vendor",
        "rm -rf *",
        "rm -rf .[!.]*",
        "rm -rf .git/objects",
        "rm -r ../project",
        "find . -name .git -exec rm -rf {} +",
        "git branch --delete --force x",
        "git branch -d -f x",
        "git submodule foreach --recursive git reset --hard",
        "bash <<X\nls\ngit reset --hard\nX",
        "ls\n\\git reset --hard",
        "ls # \\\ngit reset --hard",
        "ls \\\\\ngit push -f",
        "'g'\\it push -f",
        "! ! git push -f",
        "cd a && ls | git push 2>&1 -f",
        "git push <<X -f\nX",
        "git push <<X 2>&1 -f\nX",
    ],
)
def test_destructive_command_is_detected(command):
    assert is_destructive(command)


@pytest.mark.parametrize(
    "command",
    [
        "git push -u origin feature-fix",
        "git push --follow-tags",
        "git reset --soft HEAD~",
        "git clean -fd",
        "git clean -ndx",
        "git commit -m 'git reset --hard'",
        "echo git push -f",
        "git stash push -m drop",
        "rm -rf build .github",
        "git branch -d merged",
        "cat <<'X'\ngit reset --hard\nX",
        "git checkout -- a",
        "rm -rf /tmp/c/.git",
        "rm .git/index.lock",
        "rm -rf vendor/inner/*",
        'rm -rf "$scratch"',
        "git worktree add -f a",
        "git gc --prune=never",
        "git filter-repo --analyze",
        "find . -name .git -prune -o -name '*.o' -delete",
    ],
)
def test_safe_command_is_not_classified_as_destructive(command):
    assert not is_destructive(command)


@pytest.mark.parametrize(
    ("user_answers", "expected_content", "expected_message", "expected_error_kind"),
    [
        pytest.param(None, "uncommitted", NON_INTERACTIVE_MESSAGE, None, id="non-interactive"),
        pytest.param([DECLINE_LABEL], "uncommitted", "The user declined this call, which", "declined", id="declined"),
        pytest.param([APPROVE_ONCE_LABEL], "committed", "HEAD is now", None, id="approved"),
    ],
)
def test_hard_reset_requires_approval(harness, user_answers, expected_content, expected_message, expected_error_kind):
    harness.write_file("a", "committed")
    harness.commit_all()
    path = harness.write_file("a", "uncommitted")
    harness.user_answers = user_answers
    harness.run_successful_turn(call_bash("git reset --hard"))
    [result] = harness.get_events(ToolResult)
    assert path.read_text() == expected_content
    assert expected_message in result.text
    assert result.error_kind == expected_error_kind

    harness.run_scenario(lambda agent: agent.command("undo", "--yes"), resume=True)
    assert path.read_text() == "uncommitted"


def test_prompt_shows_the_command_and_rejection_feedback_is_sent_to_the_model(harness):
    feedback = "Use the project directory."
    harness.user_answers = [feedback]
    [result] = harness.run_successful_turn(call_bash_outside_sandbox("touch ~/a"))
    [question] = harness.get_events(Question)
    assert "$ touch ~/a" in question.text
    assert ESCALATION_REASON in question.text
    assert result.startswith(ERROR_PREFIX)
    assert feedback in result
    assert not (harness.home / "a").exists()


def test_local_read_only_command_stays_in_the_sandbox_despite_an_escalation_reason(harness):
    (harness.home / ".netrc").write_text("login")
    (harness.cwd / "link").symlink_to(harness.home / ".netrc")
    harness.write_file("note", "text")
    local_result, symlink_result, external_result = harness.run_successful_turn(
        call_bash_outside_sandbox("cat note"),
        call_bash_outside_sandbox("cat link"),
        call_bash_outside_sandbox("cat ~/.netrc"),
    )
    assert local_result == "text"
    assert "login" not in symlink_result
    assert NON_INTERACTIVE_MESSAGE in external_result


def test_negative_outside_sandbox_value_keeps_the_call_in_the_sandbox_without_a_prompt(harness):
    harness.user_answers = []
    negative_values = ["no", "False", False, "None.", "N/A", " ", 0, "无"]
    touch_calls = [
        call_bash(f"touch {index} ~/{index}", outside_sandbox=value) for index, value in enumerate(negative_values)
    ]
    write_calls = [
        call_tool("write", file_path=path, content="", outside_sandbox="no") for path in ("written", "~/written")
    ]
    harness.run_successful_turn(combine_calls(*touch_calls, *write_calls))
    file_names = {str(index) for index in range(len(negative_values))} | {"written"}
    assert set(harness.snapshot_workspace()) == file_names
    assert not any((harness.home / name).exists() for name in file_names)
    assert not harness.get_events(Question)

    harness.run_successful_turn(call_bash("touch ~/a", outside_sandbox="No other directory is suitable."))
    assert harness.get_events(Question)


def test_one_time_approval_does_not_apply_to_later_calls(harness):
    harness.user_answers = [APPROVE_ONCE_LABEL, APPROVE_ONCE_LABEL]
    harness.run_successful_turn(
        call_bash_outside_sandbox("touch ~/a"), call_bash("touch ~/b"), call_write_outside_sandbox("~/c")
    )
    harness.run_successful_turn(call_bash_outside_sandbox("rm ~/a"), call_write_outside_sandbox("~/d"))
    assert [name for name in "abcd" if (harness.home / name).exists()] == ["a", "c"]


def test_saved_grant_covers_its_pattern_in_later_sessions_until_cleared(harness):
    harness.run_git("init", "-q", "--bare", harness.home / "remote")
    harness.commit_all()
    harness.user_answers = ["Always allow"]
    harness.run_successful_turn(call_bash_outside_sandbox("git push -q ../home/remote HEAD:one"))
    [question] = harness.get_events(Question)
    assert question.options[1] == question.always_option
    assert "git push -q …" in question.always_option

    harness.user_answers = None
    covered_result, *uncovered_results = harness.run_successful_turn(
        call_bash_outside_sandbox("git push -q ../home/remote HEAD:two"),
        call_bash_outside_sandbox("git push -q --receive-pack='touch ~/a' ../home/remote HEAD:two"),
        call_bash_outside_sandbox("git push -q ../home/remote +HEAD:two"),
        call_bash_outside_sandbox("git push -q ../home/remote HEAD:two && touch ~/a"),
    )
    assert covered_result == NO_OUTPUT
    assert all(NON_INTERACTIVE_MESSAGE in result for result in uncovered_results)

    command_output = harness.run_scenario(lambda agent: agent.command("approvals", "clear"))
    assert command_output == "This project has no saved approvals."
    [result] = harness.run_successful_turn(call_bash_outside_sandbox("git push -q ../home/remote HEAD:three"))
    assert NON_INTERACTIVE_MESSAGE in result


@pytest.mark.parametrize(
    ("option_name", "backend", "build_call"),
    [("allow", "none", call_bash), ("allowOutside", "auto", call_bash_outside_sandbox)],
)
def test_allow_rule_covers_only_matching_commands(harness, option_name, backend, build_call):
    harness.configure_entry("sandbox", backend=backend)
    harness.configure_entry("approvals", **{option_name: ["mkdir -p"]})
    covered_command = "mkdir -p one && mkdir -p 'two words'"
    uncovered_commands = (
        "mkdir -p a && touch m",
        "mkdir -p $(touch m)",
        "mkdir -p `touch m`",
        "mkdir -p a > m",
        "mkdir -p a | tee m",
        "mkdir -p a\ntouch m",
        "mkdir -p a & touch m",
        "PATH=. mkdir -p m",
        "mkdir -p a <(touch m)",
        "./mkdir -p m",
        "mkdir -p a <<X\n`touch m`\nX",
        "mkdir -p ${a:-`touch m`}",
        "mkdir -p a; if; touch m",
        "mkdir m",
    )
    calls = map(build_call, (covered_command, *uncovered_commands))
    _, *uncovered_results = harness.run_successful_turn(combine_calls(*calls))
    assert all(NON_INTERACTIVE_MESSAGE in result for result in uncovered_results)
    assert list_visible_names(harness.cwd) == ["one", "two words"]


def test_deny_rule_matches_nested_commands_and_overrides_an_allow_rule(harness):
    harness.configure_entry("approvals", deny=["touch", "git commit --no-verify"], allow=["touch"])
    touch_commands = (
        "touch m",
        "ls; /bin/touch m",
        "echo $(touch m)",
        "sh -c 'touch m'",
        "env A=1 touch m",
        "t\\ouch m",
    )
    commit_command = "git commit -m x --no-verify"
    ambiguous_commands = ("t=touch; $t m", "echo touch m | sh", "cat <<X\n`touch m`\nX")
    commands = (*touch_commands, commit_command, *ambiguous_commands, "echo touch")
    results = harness.run_successful_turn(combine_calls(*map(call_bash, commands)))
    results_by_command = dict(zip(commands, results, strict=True))
    for command in touch_commands:
        assert "deny rule `touch` blocks this command" in results_by_command[command]
    assert "deny rule `git commit --no-verify` blocks this command" in results_by_command[commit_command]
    for command in ambiguous_commands:
        assert NON_INTERACTIVE_MESSAGE in results_by_command[command]
    assert results_by_command["echo touch"] == "touch"
    assert not (harness.cwd / "m").exists()


def test_allow_rule_for_push_does_not_cover_a_force_push(harness):
    harness.commit_all()
    harness.configure_entry("approvals", allow=["git push", "git reset --hard"])
    push_result, reset_result = harness.run_successful_turn(call_bash("git push -f"), call_bash("git reset --hard -q"))
    assert NON_INTERACTIVE_MESSAGE in push_result
    assert reset_result == NO_OUTPUT


@pytest.mark.parametrize(
    ("rule", "command", "is_allowed"),
    [
        ("git push -f", "git push -f origin topic", True),
        ("git push -f origin topic", "git push -f origin topic main", False),
        ("git push --force-with-lease", "git push --force-with-lease origin :main", False),
        ("git branch -D tmp-*", "git branch -D tmp-1", True),
        ("git branch -D tmp-*", "git branch -D tmp-1 main", False),
        ("rm -rf", "rm -rf .git", False),
    ],
)
def test_allow_rule_for_a_destructive_command_covers_no_additional_destructive_effect(rule, command, is_allowed):
    assert allows_destructive_command(tuple(rule.split()), tuple(command.split()), CommandContext()) == is_allowed


def classify_command(command, deny_rules):
    """Return "denied" if a rule matches `command`, "ambiguous" if one may match after expansion, or "allowed"."""
    possible_commands = parse_commands(command).possible_commands
    pairs = [(tuple(rule.split()), words) for rule in deny_rules for words in possible_commands]
    if any(matches_deny_rule(rule, words) for rule, words in pairs):
        return "denied"
    if any(matches_deny_rule(rule, words, match_expansions=True) for rule, words in pairs):
        return "ambiguous"
    return "allowed"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("rm -fr a", "denied"),
        ("rm -r -v -f a", "denied"),
        ("npm --tag x publish", "denied"),
        ("git -C a push", "denied"),
        ("git commit $FLAGS", "ambiguous"),
        ("npm $action", "ambiguous"),
        ("xargs -n1 $tool", "ambiguous"),
        ("np$m publish", "ambiguous"),
        ("eval$x git push", "ambiguous"),
        ("git pu``sh", "ambiguous"),
        ("ls \\ #; git push", "ambiguous"),
        ("cat a | sh $x", "ambiguous"),
        ("ls \r#; git push", "ambiguous"),
        ("cat <<X\n $(git push)\nX", "ambiguous"),
        ("ls ?<<'X'\nX\ngit push \"$(a)\"", "ambiguous"),
        ("cat <<X\n$(date) \\$(a)\nX", "allowed"),
        ("cat <<-'X'\n $(git push)\n\tX", "allowed"),
        ('git commit -m "$(cat message)"', "allowed"),
        ('git log "$f"', "allowed"),
        ("git stash push", "allowed"),
        ("git add src/{a,b}.py", "allowed"),
        ("npm test -- $X", "allowed"),
        ('"$VENV/bin/python" x', "allowed"),
        ("uv run pytest $T", "allowed"),
        ('find . -name "$x"', "allowed"),
        ("bash --version", "allowed"),
        ("rm -r a", "allowed"),
    ],
)
def test_command_is_ambiguous_only_if_it_could_expand_to_a_denied_command(command, expected):
    deny_rules = ("npm publish", "git commit --no-verify", "git push", "rm -rf")
    assert classify_command(command, deny_rules) == expected


def test_grant_pattern_includes_every_subcommand_word():
    assert build_grant_pattern(("gh", "repo", "view", "x")) == "gh repo view …"
    assert build_grant_pattern(("gh", "repo")) == "gh repo"


def test_allow_outside_rule_does_not_apply_in_a_repository_that_the_model_created(harness):
    harness.configure_entry("approvals", allowOutside=["git for-each-ref", "cd"])
    harness.commit_all()
    _, workdir_result, cd_result, workspace_result = harness.run_successful_turn(
        call_bash("git init -q nested"),
        call_bash("git for-each-ref", workdir="nested", outside_sandbox=ESCALATION_REASON),
        call_bash_outside_sandbox("cd nested && git for-each-ref"),
        call_bash_outside_sandbox("git for-each-ref --format='%(subject)' 2>&1 | tail -n 5"),
    )
    assert NON_INTERACTIVE_MESSAGE in workdir_result
    assert NON_INTERACTIVE_MESSAGE in cd_result
    assert workspace_result == harness.run_git("log", "-1", "--format=%s")


def test_deleting_a_repository_requires_approval_unless_the_current_turn_created_it(harness):
    harness.run_git("init", "-q", "existing")
    results = harness.run_successful_turn(
        call_bash("rm -rf existing"), call_bash("git init -q temporary"), call_bash("rm -rf temporary")
    )
    assert HISTORY_DELETION_MESSAGE in results[0]
    assert list_visible_names(harness.cwd) == ["existing"]


def test_subagent_approval_prompt_is_sent_to_the_top_level_listener(harness):
    harness.user_answers = [APPROVE_ONCE_LABEL]
    harness.run_successful_turn(call_tool("subagent", prompt="Go."), call_bash_outside_sandbox("touch ~/a"), DONE_REPLY)
    assert len(harness.get_events(Question)) == 1
    assert (harness.home / "a").exists()


@pytest.mark.parametrize("rule", ["", "echo 'open"])
def test_invalid_rule_is_a_usage_error_that_names_the_option(harness, rule):
    harness.configure_entry("approvals", deny=[rule])
    process = harness.run_cli("run", "Go.")
    assert process.returncode == 2
    assert "deny" in process.stderr


def test_hooks_resolve_paths_against_the_working_directory_of_the_tool(harness):
    instructions = "Indent with tabs."
    harness.run_git("init", "-q", "nested")
    harness.write_file("nested/src/api/.env", "MY_TOKEN=a-value-of-some-length")
    harness.write_file("nested/AGENTS.md", instructions)
    harness.write_file("nested/notes", "Hello.")
    harness.configure_entry("bash", cwd="nested/src")
    harness.configure_entry("fs-local", cwd="nested")
    delete_result, env_file_result, _ = harness.run_successful_turn(
        call_bash("rm -rf ../.git"), call_bash("cat .env", workdir="api"), call_tool("read", file_path="notes")
    )
    assert HISTORY_DELETION_MESSAGE in delete_result
    assert "[masked MY_TOKEN" in env_file_result
    assert instructions in harness.requests[-1].text
