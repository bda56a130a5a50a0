"""The typed fields of tool results, which hooks and front ends read instead of the text."""

from dataclasses import replace

from dsh_cli.api import Hooks, Progress, ToolResult
from tests.support.harness import call_bash, call_tool, run_interrupted_turn


def interrupt_command_after_output(harness, *extra_hooks):
    """Interrupt a command once it has printed "secret", and return its result."""

    def has_printed():
        return any("secret" in progress.tail() for progress in harness.get_events(Progress))

    async def scenario(agent):
        agent.registry.hooks.extend(extra_hooks)
        await run_interrupted_turn(agent, has_printed)

    harness.run_scenario(scenario, call_bash("echo sec''ret; sleep 60"))
    return harness.get_events(ToolResult)[-1]


def test_shell_result_has_the_exit_code_or_a_timeout(harness):
    harness.run_successful_turn(
        call_bash("echo '[exit code: 7]'"),
        call_bash("exit 3"),
        call_bash("kill -TERM $$"),
        call_bash("sleep 60", timeoutMs=50),
    )
    fields = [
        (result.exit_code, result.error_kind, result.is_unsuccessful) for result in harness.get_events(ToolResult)
    ]
    assert fields == [(0, None, False), (3, None, True), (143, None, True), (None, "timeout", True)]


def test_file_result_says_whether_the_file_was_created_or_modified(harness):
    harness.run_successful_turn(
        call_tool("write", file_path="beds.txt", content="beans\n"),
        call_tool("edit", file_path="beds.txt", old_string="beans", new_string="peas"),
        call_tool("read", file_path="beds.txt"),
    )
    fields = [(result.file_change, result.summary) for result in harness.get_events(ToolResult)]
    assert fields == [("created", ""), ("modified", ""), (None, "1 line")]


def test_declined_call_has_the_error_kind_declined(harness):
    harness.user_answers = [None]
    harness.run_successful_turn(call_bash("git reset --hard"))
    assert [(result.failed, result.error_kind) for result in harness.get_events(ToolResult)] == [(True, "declined")]


def test_interrupted_call_has_its_partial_output(harness):
    result = interrupt_command_after_output(harness)
    assert (result.error_kind, result.partial_output) == ("interrupted", "secret")
    assert result.text.endswith("secret")


def test_partial_output_that_a_hook_redacts_is_not_logged(harness):
    class RedactingHooks(Hooks):
        async def after_call(self, agent, call, result):
            return replace(result, text=result.text.replace("secret", "[redacted]"))

    result = interrupt_command_after_output(harness, RedactingHooks())
    assert result.text.endswith("[redacted]")
    assert result.partial_output == ""
