"""The step, token and cost limits of a task."""

import itertools

import pytest

from dsh_cli.api import Question
from tests.support.harness import DONE_REPLY, call_tool

BUDGET_WARNING_TEXT = "budget is nearly exhausted"
HIGH_PRICES = {"deepseek-flash": {"miss": 0, "output": 100_000}}


def set_endless_tool_calls(harness):
    """Reply to every request with a tool call. The calls differ, so that the repeat guard does not stop the turn."""
    step_numbers = itertools.count()

    def respond(request):
        return call_tool("todo_write", todos=[{"content": str(next(step_numbers)), "status": "pending"}])

    harness.server.respond = respond


def count_billed_tokens(harness):
    return sum(spend["input_tokens"] + spend["output_tokens"] for spend in harness.read_records("spend"))


@pytest.mark.parametrize(
    ("flag", "limit"), [("--max-steps", "6"), ("--token-budget", "15000"), ("--max-cost", "0.001")]
)
def test_limit_warns_once_then_stops_the_turn_and_resets_on_resume(harness, flag, limit):
    set_endless_tool_calls(harness)
    result = harness.run_cli("run", flag, limit, "Go.")
    assert (result.returncode, result.stdout) == (4, "")
    assert flag in result.stderr

    last_request = harness.requests[-1]
    assert BUDGET_WARNING_TEXT not in harness.requests[1].text
    assert last_request.text.count(BUDGET_WARNING_TEXT) == 1
    if flag == "--max-steps":
        assert len(harness.requests) == 6
    if flag == "--token-budget":
        assert 12_000 < count_billed_tokens(harness) <= 15_000

    harness.run_successful_turn(resume=True)
    assert harness.requests[-1].has_prefix(last_request)
    assert "budget has been renewed" in harness.requests[-1].text


def test_subagent_steps_count_against_the_parent_budget(harness):
    step_numbers = itertools.count()

    def respond(request):
        if request.last_content == "Do the task.":
            return call_tool("subagent", prompt="Child.")
        return call_tool("read", file_path=str(next(step_numbers)))

    harness.configure_entry("budget", maxSteps=4)
    harness.server.respond = respond
    assert harness.run_turn().status == "limit"
    assert len(harness.requests) == 4


def test_budget_resets_for_each_task(harness):
    harness.configure_entry("budget", maxSteps=1)

    async def scenario(agent):
        return [(await agent.run(task)).status for task in ("One.", "Two.")]

    assert harness.run_scenario(scenario, DONE_REPLY, DONE_REPLY) == ["done", "done"]


@pytest.mark.parametrize(("user_answers", "min_cost_usd"), [(None, 10), (["Stop"], 10), (["Continue", "Stop"], 20)])
def test_default_cost_limit_is_ten_dollars_and_an_interactive_user_can_raise_it(harness, user_answers, min_cost_usd):
    harness.configure_entry("llm-deepseek", prices=HIGH_PRICES)
    if user_answers:
        harness.user_answers = list(user_answers)
    set_endless_tool_calls(harness)
    assert harness.run_turn().status == "limit"
    assert len(harness.get_events(Question)) == len(user_answers or ())
    assert min_cost_usd <= harness.agent.session.totals.usd < min_cost_usd + 8
    assert harness.requests[-1].text.count(BUDGET_WARNING_TEXT) == min_cost_usd // 10


def test_cost_limit_requires_a_model_price(harness):
    result = harness.run_cli("run", "--max-cost", "1", "--model", "local", "--base-url", harness.server.url, "Go.")
    assert result.returncode == 2
    assert "--max-cost requires a price for the model local" in result.stderr
    assert not harness.requests


@pytest.mark.parametrize(("flag", "limit"), [("--max-cost", "0"), ("--max-cost", "nan"), ("--max-steps", "-1")])
def test_invalid_limit_is_a_usage_error(harness, flag, limit):
    result = harness.run_cli("run", flag, limit, "Go.")
    assert result.returncode == 2
    assert flag in result.stderr
