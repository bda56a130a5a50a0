"""Results and errors that a plugin builds itself must not end the turn, lose typed fields or corrupt the log."""

import asyncio
from dataclasses import dataclass, replace

import pytest

from dsh_cli.api import Hooks, Invocation, Result, Tool, ToolError, ToolResult
from dsh_cli.core.session import Session
from tests.support.harness import DONE_REPLY, call_bash, call_tool, run_interrupted_turn


@dataclass(frozen=True)
class ResultWithExtraField(Result):
    row_count: int = 0


class ResultWithConstructor(Result):
    def __init__(self, rows):
        super().__init__(", ".join(rows))


class ServiceError(ToolError):
    def __init__(self, status):
        super().__init__(f"HTTP {status}")
        self.status = status
        self.error_kind = "quota"


class ToolResultSubclass(ToolResult):
    pass


def run_plugin_turn(harness, *replies, hooks=None, tool_function=None, run_turn=lambda agent: agent.run("Go.")):
    """Run a turn, assert that its log replays, and return the outcome and the tool results."""
    outcomes = []

    async def scenario(agent):
        if hooks:
            agent.registry.hooks.append(hooks)
        if tool_function:
            agent.registry.tools["read"] = Tool(tool_function, name="read", access="read")
        outcomes.append(await run_turn(agent))
        agent.session.sync()
        assert Session.load_read_only(agent.session.store, agent.id).messages == agent.session.messages

    harness.run_scenario(scenario, *replies, DONE_REPLY)
    return outcomes[0], harness.get_events(ToolResult)


def build_after_call_hooks(transform):
    class TransformingHooks(Hooks):
        async def after_call(self, agent, call, result):
            return transform(result)

    return TransformingHooks()


@pytest.mark.parametrize(
    "value",
    [ResultWithExtraField("a, b", row_count=2), ResultWithConstructor(["a", "b"]), Result("a, b", exit_code="ok")],
)
def test_tool_may_return_its_own_result_type(harness, value):
    outcome, [result] = run_plugin_turn(harness, call_tool("read"), tool_function=lambda: value)
    assert (outcome.status, result.text, result.failed) == ("done", "a, b", False)


def test_unknown_error_kind_of_a_tool_error_is_not_logged(harness):
    def raise_error():
        raise ServiceError(429)

    _, [result] = run_plugin_turn(harness, call_tool("read"), tool_function=raise_error)
    assert (result.text, result.error_kind) == ("Error: HTTP 429", None)


def test_unknown_status_of_a_hook_error_becomes_failed(harness):
    class FailingHooks(Hooks):
        async def before_request(self, agent):
            raise ServiceError(429)

    outcome, _ = run_plugin_turn(harness, hooks=FailingHooks())
    assert (outcome.status, outcome.text) == ("failed", "HTTP 429")


@pytest.mark.parametrize(
    "transform",
    [
        lambda result: ToolResultSubclass(result.call_id, "new"),
        lambda result: ToolResult(result.call_id, "new", failed=None, images=None, display=None),
        lambda result: replace(result, text="new", exit_code="ok", error_kind="quota", file_change=True, summary=3),
    ],
)
def test_after_call_result_is_coerced_to_the_stored_types(harness, transform):
    outcome, [result] = run_plugin_turn(harness, call_bash("true"), hooks=build_after_call_hooks(transform))
    assert (outcome.status, result.text, result.display) == ("done", "new", "")


def test_new_result_from_after_call_keeps_the_fields_that_describe_the_call(harness):
    hooks = build_after_call_hooks(
        lambda result: ToolResult(result.call_id, result.text.upper(), result.failed, result.images, result.display)
    )
    _, results = run_plugin_turn(
        harness,
        call_bash("exit 3"),
        call_bash("sleep 60", timeoutMs=50),
        call_tool("write", file_path="beds.txt", content="beans\n"),
        hooks=hooks,
    )
    fields = [(result.exit_code, result.error_kind, result.file_change) for result in results]
    assert fields == [(3, None, None), (None, "timeout", None), (None, None, "created")]


def test_progress_that_is_not_a_string_is_logged_as_text(harness):
    invocations = []

    async def count_rows(invocation: Invocation):
        invocation.progress = lambda: 42
        invocations.append(invocation)
        await asyncio.Event().wait()

    _, [result] = run_plugin_turn(
        harness,
        call_tool("read"),
        tool_function=count_rows,
        run_turn=lambda agent: run_interrupted_turn(agent, lambda: invocations),
    )
    assert result.partial_output == "42"
