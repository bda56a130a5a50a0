"""The subagent and subagent_fork tools, and their limits."""

import json
import re
import threading

from tests.support.fake_model_server import ScriptedReply
from tests.support.harness import (
    DONE_REPLY,
    call_bash,
    call_tool,
    combine_calls,
    is_process_alive,
    run_interrupted_turn,
    wait_until,
)


def get_latest_prompt(request):
    """Return the last user message of `request` that is not a note."""
    contents = [message["content"] for message in request.messages if message["role"] == "user"]
    return next(content for content in reversed(contents) if not content.startswith("<note>"))


def set_replies_by_prompt(harness, replies_by_prompt):
    """Answer each prompt with its replies in order, then with DONE_REPLY. A reply may be a function of the request."""
    queues = {prompt: iter(replies) for prompt, replies in replies_by_prompt.items()}

    def respond(request):
        reply = next(queues[get_latest_prompt(request)], DONE_REPLY)
        return reply(request) if callable(reply) else reply

    harness.server.respond = respond


def test_spawned_subagent_has_its_own_history_and_log_and_is_billed_to_its_parent(harness):
    results = harness.run_successful_turn(
        call_tool("subagent", prompt="Count.", description="counting"), ScriptedReply("Seven."), task="Secret."
    )
    assert results == ["Seven."]
    assert "Secret." not in harness.requests[1].text
    header = json.loads(harness.list_session_logs()[0].read_text().splitlines()[0])
    assert (header["parent"], header["title"], header["depth"]) == (harness.agent.id, "counting", 1)
    assert harness.agent.session.totals.input_tokens == sum(len(request.token_ids) for request in harness.requests)


def test_fork_in_the_first_turn_extends_the_parent_request(harness):
    path = harness.write_file("a", "one\n")
    fork_reply = combine_calls(
        call_bash("echo earlier"), call_tool("subagent_fork", prompt="Edit a."), call_bash("echo later")
    )
    edit_reply = call_tool("edit", file_path="a", old_string="one", new_string="two")
    harness.run_successful_turn(call_tool("read", file_path="a"), fork_reply, edit_reply, ScriptedReply("Edited."))
    parent_request, fork_request = harness.requests[1:3]
    assert fork_request.has_prefix(parent_request)
    assert fork_request.cache_hit_tokens > len(parent_request.token_ids) - 131
    assert fork_request.tool_results[1] == "earlier"
    assert fork_request.last_content == "Edit a."
    assert path.read_text() == "two\n"
    assert harness.tool_results[1:] == ["earlier", "Edited.", "later"]


def test_fork_with_a_read_only_persona_preserves_the_request_prefix_and_cannot_write(harness):
    fork_reply = call_tool("subagent_fork", prompt="Review.", persona="reviewer")
    harness.run_successful_turn(fork_reply, call_bash("touch created"), ScriptedReply("Looks fine."))
    parent_request, fork_request = harness.requests[:2]
    assert fork_request.has_prefix(parent_request)
    assert "You review code" in fork_request.text
    assert not (harness.cwd / "created").exists()


def test_subagents_of_one_reply_run_concurrently(harness):
    barrier = threading.Barrier(3, timeout=30)

    def respond_after_barrier(request):
        barrier.wait()
        return ScriptedReply(f"From {get_latest_prompt(request)}")

    parent_reply = combine_calls(
        call_tool("subagent", prompt="a"), call_tool("subagent_fork", prompt="b"), call_tool("subagent", prompt="c")
    )
    subagent_replies = {prompt: [respond_after_barrier] for prompt in "abc"}
    set_replies_by_prompt(harness, {"Go.": [parent_reply], **subagent_replies})
    harness.run_turn(task="Go.")
    assert harness.tool_results == ["From a", "From b", "From c"]
    assert not harness.server.validation_errors


def test_turn_waits_for_a_background_subagent(harness):
    def respond_after_parent(_request):
        wait_until(lambda: any(getattr(event, "text", "") == "Waiting." for event in harness.events))
        return ScriptedReply("Found it.")

    parent_replies = [call_tool("subagent", prompt="a", run_in_background=True), ScriptedReply("Waiting.")]
    set_replies_by_prompt(harness, {"Go.": parent_replies, "a": [respond_after_parent]})
    assert harness.run_turn(task="Go.").text == "Done."
    assert "Found it." in harness.requests[-1].last_content


def test_subagent_errors_include_the_last_reply_or_a_persona_suggestion(harness):
    failed_result, unknown_persona_result = harness.run_successful_turn(
        call_tool("subagent", prompt="a"),
        ScriptedReply("Halfway.", call_bash("true").calls),
        ScriptedReply("Bad request", status_code=400),
        call_tool("subagent", prompt="b", persona="reviwer"),
    )
    assert failed_result.startswith("Error:")
    assert "Halfway." in failed_result
    assert "Did you mean reviewer?" in unknown_persona_result


def test_interrupt_stops_foreground_and_background_subagents(harness):
    parent_reply = combine_calls(
        call_tool("subagent", prompt="a", run_in_background=True), call_tool("subagent", prompt="b")
    )
    subagent_replies = {prompt: [call_bash(f"echo $$ > {prompt}.pid; sleep 200")] for prompt in "ab"}
    set_replies_by_prompt(harness, {"Go.": [parent_reply], **subagent_replies})

    def read_pids():
        return [harness.read_completed_output(f"{prompt}.pid") for prompt in "ab"]

    async def scenario(agent):
        outcome = await run_interrupted_turn(agent, lambda: all(read_pids()))
        assert outcome.status == "interrupted"
        background_pid, foreground_pid = read_pids()
        assert not is_process_alive(background_pid)
        assert not is_process_alive(foreground_pid)
        next_outcome = await agent.run("Go.")
        assert next_outcome.status == "done"

    harness.run_scenario(scenario)


def test_unbounded_delegation_stops_at_the_nesting_limit(harness):
    assert harness.run_turn(call_tool("subagent", prompt="Delegate.")).status == "limit"
    assert any("nesting limit of 3 was reached" in request.text for request in harness.requests)
    assert len(harness.requests) < 100


def test_subagent_rejected_by_max_depth_does_not_count_toward_max_agents(harness):
    harness.configure_entry("subagent", maxAgents=2, maxDepth=1)
    results = harness.run_successful_turn(
        call_tool("subagent", prompt="First."),
        call_tool("subagent", prompt="Nested."),
        ScriptedReply("One."),
        call_tool("subagent", prompt="Second."),
        ScriptedReply("Two."),
    )
    assert results == ["One.", "Two."]


def test_subagent_limit_tool_name_and_model_are_configurable(harness):
    harness.configure_entry("subagent", maxAgents=1)
    harness.configure_entry("tool-subagent", toolName="delegate", agentOptions={"model": "deepseek-v4-pro"})
    first_result, second_result = harness.run_successful_turn(
        call_tool("delegate", prompt="a"), ScriptedReply("Yes."), call_tool("delegate", prompt="b")
    )
    assert first_result == "Yes."
    assert re.search("The limit of 1 subagents? per turn was reached", second_result)
    assert harness.requests[1].body["model"] == "deepseek-v4-pro"


def test_subagent_result_lists_the_background_jobs_that_were_stopped(harness):
    (result,) = harness.run_successful_turn(
        call_tool("subagent", prompt="Serve."),
        call_bash("sleep 200", run_in_background=True),
        ScriptedReply("Started."),
    )
    assert result.startswith("Started.")
    assert "background jobs were stopped" in result
    assert "sleep 200" in result
