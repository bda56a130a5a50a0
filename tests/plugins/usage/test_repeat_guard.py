"""Detection of tool calls that repeat with the same results."""

import itertools

import pytest

from dsh_cli.api import Note
from tests.support.harness import DONE_REPLY, call_bash, call_tool


def get_repeat_warnings(harness):
    """Return the text of each note from the repeat guard, including those for subagents."""
    return [note.text for note in harness.get_events(Note) if note.key == "repeat"]


def assert_model_was_warned(harness, request):
    (warning,) = get_repeat_warnings(harness)
    assert "You are repeating" in warning
    assert warning in request.text


@pytest.mark.parametrize(
    "build_reply",
    [
        pytest.param(lambda step: call_bash("echo same", description=f"try {step}"), id="different-description"),
        pytest.param(lambda step: call_bash(f"echo {step % 2}"), id="alternating-calls"),
        pytest.param(lambda step: call_bash("echo 1 failed in 0.${RANDOM}s"), id="different-duration"),
        pytest.param(lambda step: call_bash("true", run_in_background=True), id="different-job-id"),
        pytest.param(lambda step: call_tool("absent", attempt=step), id="same-error"),
    ],
)
def test_repeated_calls_cause_a_warning_and_then_stop_the_turn(harness, build_reply):
    step_numbers = itertools.count()
    outcome = harness.run_turn(lambda request: build_reply(next(step_numbers)))
    assert outcome.status == "limit"
    assert len(harness.requests) <= 8
    assert_model_was_warned(harness, harness.requests[-1])
    harness.run_successful_turn(build_reply(0), resume=True)


def test_identical_calls_with_different_results_cause_no_warning(harness):
    replies = [call_bash("echo x >> counter; wc -l < counter")] * 12
    harness.run_successful_turn(*replies)
    assert get_repeat_warnings(harness) == []


def test_subagent_that_repeats_calls_is_warned_and_stopped(harness):
    harness.set_agent_replies(
        call_tool("subagent", prompt="Search."),
        DONE_REPLY,
        respond_to_subagent=lambda request: call_bash("grep -r absent ."),
    )
    assert harness.run_turn().status == "done"
    (subagent_result,) = harness.read_records("result")
    assert subagent_result["failed"]
    assert harness.tool_results[0].startswith("Error:")
    assert len(harness.requests) <= 10
    assert_model_was_warned(harness, harness.requests[-2])
