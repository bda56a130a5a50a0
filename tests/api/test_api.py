"""The Python API: streaming, tools, hooks, notes, and the examples in docs/api.md."""

import asyncio
import re

import pytest

from dsh_cli.api import Hooks, Outcome, Tool
from dsh_cli.core.errors import ToolError, UsageError
from dsh_cli.core.events import Question, TextDelta
from dsh_cli.core.records import NO_OUTPUT
from tests.support.fake_model_server import ScriptedReply
from tests.support.harness import DONE_REPLY, call_bash, call_tool, wait_until_async
from tests.support.paths import REPOSITORY_ROOT


def run_with_plugin(harness, apply, scenario):
    """Load the plugin function `apply`, and return the result of `await scenario(ctx, agent)`."""

    async def main():
        async with harness.create_dsh() as dsh:
            ctx = await dsh.use(apply)
            return await scenario(ctx, dsh.start())

    return asyncio.run(main())


def test_stream_yields_text_deltas_and_ends_with_the_outcome(harness):
    async def scenario(agent):
        return [event async for event in agent.stream("Hello.")]

    events = harness.run_scenario(scenario, ScriptedReply("Hello to you.", chunk_chars=3))
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == "Hello to you."
    assert events[-1] == Outcome("done", "Hello to you.")


def test_unloaded_tool_stays_in_the_request_and_returns_an_error(harness):
    async def divide(a: int, b: int = 1) -> str:
        """Divide `a` by `b`."""
        return str(a // b)

    async def scenario(ctx, agent):
        await agent.run("Divide.")
        await ctx.unload()
        await agent.run("Again.")

    harness.server.set_replies(
        call_tool("divide", a=6, b=2), call_tool("divide", a=1, b=0), DONE_REPLY, call_tool("divide", a=1), DONE_REPLY
    )
    run_with_plugin(harness, lambda ctx: ctx.add_tool(Tool(divide)), scenario)
    successful_result, exception_result, unloaded_result = harness.tool_results
    assert successful_result == "3"
    assert exception_result.startswith("Error: ZeroDivisionError")
    assert "The tool divide is not available" in unloaded_result
    assert harness.requests[-1].has_prefix(harness.requests[0])


@pytest.mark.parametrize(("attended", "expected_result"), [(True, "ran"), (False, "Error: declined")])
def test_hook_can_ask_the_user_and_block_a_call(harness, attended, expected_result):
    class ApprovalHooks(Hooks):
        async def before_call(self, agent, call):
            if await agent.ask_user("Run it?", "yes") != "yes":
                raise ToolError("declined")

    def approve_question(source, event):
        if isinstance(event, Question):
            event.answer.set_result("yes")

    async def scenario(ctx, agent):
        agent.attended = attended
        agent.listen(approve_question)
        await agent.run("Go.")

    harness.server.set_replies(call_bash("echo ran"), DONE_REPLY)
    run_with_plugin(harness, lambda ctx: ctx.add_hooks(ApprovalHooks()), scenario)
    assert harness.tool_results == [expected_result]


def test_notes_are_delivered_between_steps_and_replace_queued_notes_with_the_same_key(harness):
    async def scenario(agent):
        turn = asyncio.create_task(agent.run("Go."))
        await wait_until_async(lambda: agent.session.started_call_ids)
        agent.note("old", key="shared")
        agent.note("new", key="shared")
        agent.steer("Use tabs.")
        with pytest.raises(UsageError, match="busy"):
            await agent.run("Meanwhile.")
        harness.write_file("ready")
        await turn

    harness.run_scenario(scenario, call_bash("until [ -e ready ]; do sleep 0.02; done"), DONE_REPLY)
    last_contents = [message["content"] for message in harness.requests[1].messages[-3:]]
    assert last_contents == [NO_OUTPUT, "<note>\nnew\n</note>", "Use tabs."]


def test_call_record_is_written_before_the_tool_runs(harness):
    (last_log_line,) = harness.run_successful_turn(call_bash("tail -n 1 .sessions/*.jsonl"))
    assert '"type":"call"' in last_log_line


def test_documented_examples_run(harness):
    examples = re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/api.md").read_text(), re.DOTALL)
    assert examples
    for index, example in enumerate(examples):
        result = harness.run_python(harness.write_file(f"example_{index}.py", example))
        assert result.returncode == 0, result.stderr
        assert "Done." in result.stdout, result.stderr
