"""The react, plan-solve, fusion and orchestrator strategies, reflection, and plan mode."""

import asyncio
import itertools
import time

import pytest

from dsh_cli.api import DshError, Question
from dsh_cli.plugins.delegation.subagent.service import SUBAGENT_ROLE_PROMPT
from dsh_cli.plugins.planning.plan_review import parse_plan_steps
from dsh_cli.plugins.planning.reflection import INLINE_REFLECTION_PROMPT
from tests.support.fake_model_server import ScriptedReply
from tests.support.harness import (
    DONE_REPLY,
    call_bash,
    call_tool,
    call_workflow,
    combine_calls,
    get_tool_names,
    run_interrupted_turn,
)
from tests.support.terminal import ENTER, encode_ctrl_key

PROJECT_MEMORY_PATH = ".agents/MEMORY.md"
LESSONS_REPLY = ScriptedReply('{"lessons": ["Run make gen before the tests."]}')
HTTP_ERROR_REPLY = ScriptedReply("Bad request.", status_code=400)
SHIFT_TAB = "\x1b[Z"
REPLAN_NOTE_KEY = "replan"
STRATEGY_NOTE_KEY = "strategy"
USE_GRAPH_TEXT = "can start subagents only with graph()"


def call_todo_write(*steps, status="pending"):
    return call_tool("todo_write", todos=[{"content": step, "status": status} for step in steps])


def call_graph(*nodes):
    return call_workflow(f"await graph({list(nodes)!r})")


def build_node(node_id, *dependency_ids, task=None):
    return {"id": node_id, "task": task or f"do {node_id}", "needs": list(dependency_ids)}


def is_subagent_request(request):
    return SUBAGENT_ROLE_PROMPT in request.text


def list_visible_files(harness):
    return sorted(path.name for path in harness.cwd.glob("[!.]*"))


def read_notes(harness, key):
    """Return the text of each note that has `key` in the most recently written session log."""
    return [note["text"] for note in harness.read_records("note") if note["key"] == key]


def read_result_records(harness):
    """Return the log record of each tool result in the last request, in call order."""
    records_by_call_id = {record["call_id"]: record for record in harness.read_records("result")}
    messages = harness.requests[-1].messages
    return [records_by_call_id[message["tool_call_id"]] for message in messages if message["role"] == "tool"]


def assert_prefix_is_stable(requests):
    for earlier_request, later_request in itertools.pairwise(requests):
        assert later_request.has_prefix(earlier_request)


def run_strategy(harness, strategy, *replies, flags=(), expected_exit_code=0):
    """Run `dsh run` with `strategy`, and check its exit code and the top-level agent's prompt prefix."""
    if replies:
        harness.server.set_replies(*replies)
    result = harness.run_cli("run", "--strategy", strategy, *flags, "Do it.")
    assert result.returncode == expected_exit_code, result.stderr
    assert harness.server.validation_errors == []
    assert_prefix_is_stable(itertools.filterfalse(is_subagent_request, harness.requests))
    return result


def test_react_adds_no_notes_and_has_no_default_step_limit(harness):
    run_strategy(harness, "react", *(call_bash(f"echo {index}") for index in range(20)), DONE_REPLY)
    assert len(harness.requests) == 21
    assert harness.read_records("note") == []
    assert [message["content"] for message in harness.requests[-1].messages if message["role"] == "user"] == ["Do it."]

    outcome = harness.run_turn(call_bash("echo 1"), call_bash("echo 2"), DONE_REPLY, strategy="react maxIterations=2")
    assert outcome.status == "limit"


def test_plan_solve_rejects_invalid_plans_and_requires_a_new_plan_after_failures(harness):
    harness.configure_entry("plan-solve", maxPlanSteps=2)
    replies = [
        combine_calls(call_bash("ls"), call_bash("touch early")),
        combine_calls(call_todo_write("a", "b", "c"), call_tool("todo_write", todos="a, b"), call_todo_write()),
        call_todo_write("a", "b"),
        call_bash("exit 3"),
        call_tool("read", file_path="missing"),
        call_bash("touch unplanned"),
        combine_calls(call_todo_write("c"), call_bash("touch planned")),
        ScriptedReply("Premature answer."),
        call_todo_write("c", status="completed"),
        DONE_REPLY,
    ]
    assert run_strategy(harness, "plan-solve", *replies).stdout == "Done.\n"

    _, early_write_error, long_plan_error, malformed_plan_error, empty_plan_error, *_ = harness.tool_results
    assert read_result_records(harness)[1]["error_kind"] == "plan_required"
    assert "A plan is required first" in early_write_error
    assert "has 3 incomplete steps; the limit is 2" in long_plan_error
    assert "Invalid arguments" in malformed_plan_error
    assert "The plan is empty" in empty_plan_error

    (replan_note,) = read_notes(harness, REPLAN_NOTE_KEY)
    assert "rewrite the rest" in replan_note
    assert [request.last_content for request in harness.requests].index(replan_note) == 5
    assert list_visible_files(harness) == ["planned"]
    assert "Your plan has incomplete steps" in harness.requests[-2].last_content


def test_plan_solve_allows_writes_after_two_blocked_steps_and_keeps_the_plan_on_resume(harness):
    harness.run_successful_turn(*(call_bash(f"touch {index}") for index in range(3)), strategy="plan-solve")
    assert list_visible_files(harness) == ["2"]

    harness.run_turn(call_todo_write("a"), strategy="plan-solve maxIterations=1")
    tool_results = harness.run_successful_turn(
        call_bash("exit 1"), call_bash("exit 2"), resume=True, strategy="plan-solve replanThreshold=0"
    )
    assert tool_results[1:] == ["[exit code: 1]", "[exit code: 2]"]
    assert read_notes(harness, REPLAN_NOTE_KEY) == []
    assert harness.requests[-1].text.count("write a plan of at most 12 steps with todo_write") == 1


def test_fusion_stops_at_a_risky_plan_in_any_language_and_continues_after_approval(harness):
    safe_plan = call_todo_write("[edit] Reformat the information page")
    risky_plan = call_todo_write("[risky] 删除生产数据库")
    replies = [
        call_todo_write("untagged step"),
        call_bash("touch a"),
        safe_plan,
        call_bash("touch b"),
        combine_calls(risky_plan, call_bash("touch c")),
    ]
    result = run_strategy(harness, "fusion", *replies, expected_exit_code=1)
    assert result.stdout == ""
    assert "删除生产数据库" in result.stderr
    assert "planConfirmation=never" in result.stderr
    assert "'untagged step' has no effect tag" in harness.tool_results[0]

    harness.user_answers = ["Approve"]
    completed_plan = call_todo_write("x", status="completed")
    harness.run_successful_turn(
        call_bash("touch d"), risky_plan, risky_plan, call_bash("touch e"), completed_plan, resume=True
    )
    assert list_visible_files(harness) == ["b", "e"]
    assert len(harness.get_events(Question)) == 1


@pytest.mark.parametrize(
    ("routing", "has_instructions", "is_write_allowed"),
    [("auto", True, True), ("force-plan", True, False), ("force-react", False, True)],
)
def test_fusion_routing_needs_no_additional_model_request(harness, routing, has_instructions, is_write_allowed):
    replies = [call_bash(f"touch a # {index}") for index in range(3)]
    harness.run_successful_turn(*replies, strategy=f"fusion routing={routing}")
    assert ("todo_write" in harness.requests[0].text) == has_instructions
    assert (harness.cwd / "a").exists() == is_write_allowed
    assert len(harness.requests) == 4


def test_fusion_auto_routing_exempts_simple_tasks_from_the_plan_solve_instructions(harness):
    def get_instructions(strategy):
        harness.run_successful_turn(strategy=strategy)
        (instructions,) = read_notes(harness, STRATEGY_NOTE_KEY)
        assert instructions in harness.requests[-1].text
        return instructions

    plan_solve_instructions = get_instructions("plan-solve")
    # planConfirmation=never omits the instructions on effect tags, so that the scope is the only difference.
    fusion_instructions = get_instructions("fusion routing=auto planConfirmation=never")
    plan_solve_scope = "For each task,"
    fusion_scope = "Do a simple task without a plan, unless it is risky. For any other task,"
    assert plan_solve_scope in plan_solve_instructions
    assert fusion_instructions == plan_solve_instructions.replace(plan_solve_scope, fusion_scope)


def test_plan_can_be_revised_edited_rejected_or_approved_by_a_callback(harness):
    strategy = "fusion planConfirmation=always"
    completed_plan = call_todo_write("z", status="completed")
    harness.user_answers = ["Shorter, please", "Edit, then", "1. Mine\n2. And this"]
    revision_result, edit_result, _ = harness.run_successful_turn(
        call_todo_write("a", "b"), call_todo_write("a"), completed_plan, strategy=strategy
    )
    assert "Shorter, please" in revision_result
    assert edit_result.endswith("1. Mine\n2. And this")

    harness.user_answers = ["Reject"]
    outcome = harness.run_turn(combine_calls(call_todo_write("a"), call_bash("touch a")), strategy=strategy)
    assert outcome.status == "failed"
    assert "rejected" in outcome.text
    assert not (harness.cwd / "a").exists()

    reviewed_plans = []

    def approve_plan(steps, reason):
        reviewed_plans.append(steps)
        return True

    harness.dsh_options["on_plan_confirm"] = approve_plan
    harness.run_successful_turn(call_todo_write("a", "b"), call_bash("touch a"), completed_plan, strategy=strategy)
    assert reviewed_plans == [["a", "b"]]
    assert (harness.cwd / "a").exists()


def test_retagging_a_step_does_not_bypass_approval_and_approval_applies_to_one_task(harness):
    risky_plan = call_todo_write("[risky] Deploy")
    harness.user_answers = ["Not that", "Approve", "Reject"]
    harness.run_successful_turn(risky_plan, call_todo_write("[edit] Deploy"), DONE_REPLY, strategy="fusion")
    assert "replaces one that you did not approve" in harness.get_events(Question)[1].text

    harness.user_answers = ["Approve", "Reject"]
    harness.run_successful_turn(risky_plan, DONE_REPLY, strategy="fusion")
    assert harness.run_turn(call_bash("touch a"), risky_plan, resume=True).status == "failed"
    assert not (harness.cwd / "a").exists()


@pytest.mark.parametrize(
    "plan_text",
    [
        "### Step 1: Add a\nWhy.\n### Step 2: Test it",
        "**Step 1:** Add a\n**Step 2:** Test it",
        "  1. Add a\r\n     1. within\r\n  1. Test it",
        "Found:\n1. x\n2. y\nPlan:\n**1. Add a**\n```\n1. code\n```\n2) Test it\nQuestions:\n1. Drop it?",
        "Found:\n- x\nPlan:\n- Add a\n  - within\n- Test it",
        "步骤1：Add a\n步骤2：Test it",
    ],
)
def test_plan_steps_are_parsed_from_common_list_formats(plan_text):
    assert parse_plan_steps(plan_text) == ["Add a", "Test it"]


def test_reflection_prompts_inline_checks_and_saves_lessons_for_later_sessions(harness):
    harness.write_file(
        "personas/careful.yml", "strategy: {name: fusion, reflection: both, inlineReflectionInterval: 3}"
    )
    tool_replies = [call_bash("exit 1"), call_bash("echo 1"), call_bash("echo 2")]
    harness.server.set_replies(*tool_replies, DONE_REPLY, ScriptedReply("Not JSON."), LESSONS_REPLY)
    result = harness.run_cli("run", "--persona", "careful", "Do it.")
    assert (result.returncode, result.stdout) == (0, "Done.\n")
    assert harness.requests[4].has_prefix(harness.requests[3])
    has_reflection_prompt = [INLINE_REFLECTION_PROMPT in request.last_content for request in harness.requests[:4]]
    assert has_reflection_prompt == [False, True, False, True]
    assert harness.read_completed_output(PROJECT_MEMORY_PATH) == "## Lessons\n\n- Run make gen before the tests."
    assert "reflection made 2" in harness.run_scenario(lambda agent: agent.command("cost"), resume=True)

    harness.run_successful_turn()
    assert "Run make gen" in harness.requests[-1].messages[1]["content"]

    # A failed request for lessons does not affect the answer.
    outcome = harness.run_turn(call_bash("ls"), DONE_REPLY, HTTP_ERROR_REPLY, strategy="fusion reflection=post-hoc")
    assert outcome.text == "Done."


def test_project_memory_has_a_size_limit_and_preserves_user_content_byte_for_byte(harness):
    harness.configure_entry("project-memory", maxChars=110, confirm=True)
    prefix = "\ufeffMy café notes\r\n- mine\r\n\r\n## Lessons\r\n\r\n"
    suffix = "\r\n## Mine too\r\n- kept"
    path = harness.write_file(PROJECT_MEMORY_PATH, f"{prefix}- the oldest\r\n  lesson\r\n- b\r\n{suffix}")
    append_call = call_bash(f"echo x >> {PROJECT_MEMORY_PATH}")
    for user_answer, expected_lessons in (
        ("Discard", "- the oldest\r\n  lesson\r\n- b"),
        ("Save", "- b\r\n- Run make gen before the tests."),
    ):
        harness.user_answers = [user_answer]
        harness.run_turn(append_call, DONE_REPLY, LESSONS_REPLY, strategy="fusion reflection=post-hoc")
        assert path.read_bytes().decode().rstrip() == f"{prefix}{expected_lessons}\r\n{suffix}"

    # A symlink to a file outside the workspace is not followed.
    path.unlink()
    path.symlink_to(harness.home / ".gitconfig")
    harness.run_successful_turn()
    assert "example.invalid" not in harness.requests[-1].text


def test_orchestrator_validates_graphs_runs_them_in_dependency_order_and_enforces_limits(harness):
    def respond_to_subagent(request):
        if request.last_content == "do slow":
            # Block until node c has started, which shows that c does not wait for a node that it does not depend on.
            deadline = time.monotonic() + 10
            while not any(str(other_request.last_content).startswith("use") for other_request in harness.requests):
                assert time.monotonic() < deadline
                time.sleep(0.01)
        if request.last_content == "do bad":
            return HTTP_ERROR_REPLY
        return ScriptedReply(f"<{request.last_content[:12]}>")

    invalid_graphs_by_error = {
        "cycle: ": call_graph(build_node("a", "b"), build_node("b", "a")),
        "unknown node 'nowhere'": call_graph(build_node("a", task="{{nowhere.output}}")),
        "Two nodes have the id a": call_graph(build_node("a"), build_node("a")),
        "0.task: Field required": call_graph({"id": "a"}),
        "9 nodes, but only 8 more can run": call_graph(*(build_node(f"n{index}") for index in range(9))),
    }
    first_graph = call_graph(
        build_node("c", task="use {{a.output}}"),
        build_node("a"),
        build_node("slow"),
        build_node("bad"),
        build_node("after", "bad"),
    )
    harness.set_agent_replies(
        *invalid_graphs_by_error.values(),
        first_graph,
        call_graph(build_node("x", "after")),
        call_graph(build_node("gap", "c")),
        call_graph(build_node("more")),
        call_workflow("await agent('a')"),
        DONE_REPLY,
        respond_to_subagent=respond_to_subagent,
    )
    assert run_strategy(harness, "orchestrator maxRounds=2 maxTotalNodes=8").stdout == "Done.\n"

    *graph_errors, first_report, dependency_error, second_report, limit_error, agent_call_error = harness.tool_results
    for expected_text, graph_error in zip(invalid_graphs_by_error, graph_errors, strict=True):
        assert expected_text in graph_error
    assert "[c: done]\n<use <do a>>" in first_report
    assert "[bad: failed]" in first_report
    assert "[after: skipped]" in first_report
    assert "depends on after, which has no result" in dependency_error
    assert "No more graphs" in second_report
    assert "Reached the limit of 2 graphs" in limit_error
    assert USE_GRAPH_TEXT in agent_call_error

    subagent_requests = list(filter(is_subagent_request, harness.requests))
    assert len(subagent_requests) == 5
    assert subagent_requests[-1].last_content == "do gap\n\n<result of='c'>\n<use <do a>>\n</result>"
    orchestrator_text = "an orchestrator"
    assert orchestrator_text in harness.requests[0].text
    assert not any(orchestrator_text in request.text for request in subagent_requests)


def test_orchestrator_blocks_a_renamed_subagent_tool(harness):
    harness.configure_entry("tool-subagent", toolName="helper")
    (tool_result,) = harness.run_successful_turn(call_tool("helper", prompt="Search."), strategy="orchestrator")
    assert "helper" in get_tool_names(harness.requests[0])
    assert USE_GRAPH_TEXT in tool_result
    assert len(harness.requests) == 2
    assert len(harness.list_session_logs()) == 1


def test_graph_respects_max_parallel_nodes_and_continues_on_resume(harness):
    def respond_to_subagent(request):
        if request.last_content == "do bad":
            return HTTP_ERROR_REPLY
        return ScriptedReply("A", stalls=request.last_content == "do b")

    def interrupt_during_node_b(agent):
        return run_interrupted_turn(agent, lambda: len(harness.requests) == 4)

    graph_call = call_graph(
        build_node("a"), build_node("bad"), build_node("b"), build_node("c", "a", "b"), build_node("d", "bad", "b")
    )
    harness.set_agent_replies(graph_call, respond_to_subagent=respond_to_subagent)
    harness.run_scenario(interrupt_during_node_b, strategy="orchestrator maxParallelNodes=1")

    harness.requests.clear()
    harness.set_agent_replies(call_graph(), DONE_REPLY, respond_to_subagent=lambda request: ScriptedReply("B"))
    assert harness.run_turn(resume=True).status == "done"
    assert "a done, bad failed, b pending, c pending" in harness.requests[0].text
    assert [request.last_content[:4] for request in harness.requests[1:-1]] == ["do b", "do c"]
    assert "[a: done]\nA" in harness.tool_results[-1]
    assert "[d: skipped]" in harness.tool_results[-1]


def test_changing_the_strategy_keeps_the_prompt_prefix_and_rejects_invalid_values(harness):
    async def scenario(agent):
        for strategy in ("orchestrator", "fusion reflection=off", "react"):
            await agent.command("strategy", strategy)
            await agent.run("Go.")
        for invalid_strategy, expected_error in (
            ("fusoin", "mean fusion?"),
            ("fusion routin=auto", "mean routing?"),
            ("react 5", "no value"),
        ):
            with pytest.raises(DshError, match=expected_error):
                await agent.command("strategy", invalid_strategy)

    harness.run_scenario(scenario, DONE_REPLY)
    assert_prefix_is_stable(harness.requests)
    assert "no longer applies" in harness.requests[-1].messages[-2]["content"]
    with pytest.raises(DshError, match="requires the todo_write tool"):
        harness.run_turn(persona="minimal", strategy="plan-solve")


def test_plan_mode_blocks_subagent_writes_and_persists_across_resume_and_rewind(harness):
    def respond_to_subagent(request):
        return DONE_REPLY if request.tool_results else call_bash("touch b")

    harness.commit_all()
    plan_reply = ScriptedReply("So:\n1. Make a\n2. Check it")
    attempted_calls = combine_calls(
        call_bash("ls"),
        call_bash("touch a"),
        call_tool("subagent", prompt="b"),
        call_workflow("await agent('c', worktree=True)"),
    )
    harness.set_agent_replies(attempted_calls, plan_reply, respond_to_subagent=respond_to_subagent)
    assert run_strategy(harness, "react", flags=["--plan"]).stdout == f"{plan_reply.text}\n"
    assert [record["failed"] for record in read_result_records(harness)] == [False, True, False, True]

    async def scenario(agent):
        await agent.command("rewind", "1 --yes")
        await agent.run("Plan it.")
        assert list_visible_files(harness) == []
        assert "Also test it" in harness.requests[-1].last_content
        await agent.run("Once more.")
        return await agent.command("todos")

    harness.user_answers = ["Also test it", "Reject", "Approve"]
    replies = [call_bash("touch a"), plan_reply, plan_reply, plan_reply, call_bash("touch a"), DONE_REPLY]
    assert harness.run_scenario(scenario, *replies, resume=True) == "[ ] Make a\n[ ] Check it"
    assert (harness.cwd / "a").exists()
    assert harness.requests[-1].has_prefix(harness.requests[-6])


def test_repl_edits_and_approves_a_plan_and_shows_workflow_progress(harness, terminal):
    harness.set_agent_replies(
        ScriptedReply("1. First step\n2. Second step"),
        call_workflow("phase('Checking')\nawait agent('review', label='the reviewer')"),
        DONE_REPLY,
        respond_to_subagent=lambda request: ScriptedReply("word " * 8, seconds_per_chunk=0.1),
    )
    plan_mode_status = "plan mode"
    repl = terminal("chat")
    repl.wait_for_prompt()
    repl.press_keys(SHIFT_TAB)
    repl.wait_for_text(plan_mode_status)
    repl.submit_line("Plan it.")
    repl.select_option("Edit, then approve")
    repl.wait_for_text("Enter approves")
    repl.press_keys(encode_ctrl_key("e"), " with care")
    repl.wait_for_text("with care")
    repl.press_keys(ENTER)
    repl.wait_for_text("Checking · 0 of 1 subagent finished")
    repl.wait_for_text("✓ the reviewer", "Done.", "☐ First step with care")
    rows_from_cursor = repl.screen.display[repl.screen.cursor.y :]
    assert plan_mode_status not in "".join(rows_from_cursor)


def test_api_can_serialize_tool_calls_and_answer_approvals_with_a_callback(harness):
    running_count = 0
    approval_requests = []

    async def count_running_calls() -> int:
        """Return the number of concurrent calls of this tool."""
        nonlocal running_count
        running_count += 1
        await asyncio.sleep(0.01)
        observed_count = running_count
        running_count -= 1
        return observed_count

    async def approve_call(tool_name, arguments):
        approval_requests.append((tool_name, arguments["command"]))
        return "yes" in arguments["command"]

    async def main():
        async with harness.create_dsh(allow_parallel_tool_calls=False, on_tool_approval=approve_call) as dsh:
            await dsh.use(lambda ctx: ctx.add_tool(count_running_calls, access="read"))
            await dsh.start().run("Go.")

    counting_calls = [call_tool("count_running_calls")] * 2
    unsandboxed_calls = [call_bash(f"touch ~/{name}", outside_sandbox="Writes to HOME.") for name in ("yes", "no")]
    harness.server.set_replies(
        combine_calls(*counting_calls, *unsandboxed_calls, call_bash("touch inside")), DONE_REPLY
    )
    asyncio.run(main())
    assert harness.tool_results[:2] == ["1", "1"]
    assert approval_requests == [("bash", "touch ~/yes"), ("bash", "touch ~/no")]
    assert (harness.home / "yes").exists()
    assert not (harness.home / "no").exists()
