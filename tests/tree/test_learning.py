"""Consolidation, integration and insight delivery in the session tree."""

import asyncio
import json
import logging

import pytest

from dsh_cli.api import DshError
from tests.support.fake_model_server import ScriptedReply
from tests.support.harness import DONE_REPLY, wait_until, wait_until_async
from tests.support.tree_helpers import (
    create_root_with_branches,
    is_consolidation,
    is_integration,
    parse_branch_digests,
    respond_to_tree_request,
    run_tree_scenario,
)

CONSOLIDATION_TRIGGERS = ["everyNTurns", "onSwitch", "onLeave", "onArchive", "manual"]
HTTP_ERROR_REPLY = ScriptedReply("Bad request.", status_code=400)


def count_requests(harness, predicate):
    return sum(map(predicate, harness.requests))


def get_metadata_path(harness, session_id):
    return harness.cwd / f".sessions/{session_id}.files/card.json"


async def find_triggering_event(harness, tree, predicate):
    """Cause each event in order, and return the name of the first that leads to a request matching `predicate`."""
    root_id, branch_id = await create_root_with_branches(tree, "branch")
    actions_by_event = {
        "first turn": lambda: tree.turn(branch_id, "One."),
        "everyNTurns": lambda: tree.turn(branch_id, "Two."),
        "onLeave": lambda: tree.leave(branch_id),
        "onSwitch": lambda: tree.switch(branch_id, root_id),
        "onArchive": lambda: tree.archive(branch_id),
        "afterConsolidate": lambda: tree.consolidate(branch_id),
        "manual": lambda: tree.integrate(root_id),
    }
    for event_name, action in actions_by_event.items():
        await action()
        await tree.settle()
        if count_requests(harness, predicate):
            return event_name
    return None


@pytest.mark.parametrize("trigger", CONSOLIDATION_TRIGGERS)
def test_consolidation_runs_on_the_configured_trigger(harness, trigger):
    harness.configure_entry("tree", consolidation={"trigger": trigger, "everyNTurns": 2})
    event_name = run_tree_scenario(harness, lambda tree: find_triggering_event(harness, tree, is_consolidation))
    # The action for "afterConsolidate" is the manual call of `tree.consolidate`.
    expected_event_name = "afterConsolidate" if trigger == "manual" else trigger
    assert event_name == expected_event_name
    assert len(harness.requests) == 3
    assert harness.requests[-1].has_prefix(harness.requests[-2])


@pytest.mark.parametrize("trigger", [*CONSOLIDATION_TRIGGERS, "afterConsolidate"])
def test_integration_runs_on_the_configured_trigger(harness, trigger):
    harness.configure_entry("tree", integration={"trigger": trigger, "everyNTurns": 2})
    event_name = run_tree_scenario(harness, lambda tree: find_triggering_event(harness, tree, is_integration))
    assert event_name == trigger
    assert len(harness.requests) == 4
    assert parse_branch_digests(harness.requests[-1])["branch"]["memory"] == "MEMORY of Two."


def test_session_memory_comes_from_a_prompt_or_callback_and_is_never_sent_to_its_session(harness):
    model_memory = '{"dates": "MEMORY"}'

    def respond(request):
        if is_consolidation(request):
            return ScriptedReply("{}")  # This reply fails schema validation, which causes a repair prompt.
        if "failed validation" in request.last_content:
            return ScriptedReply(model_memory)
        return DONE_REPLY

    def consolidate(previous_memory, messages):
        return {"dates": [previous_memory, len(messages)]}

    async def scenario(tree):
        schema = {"type": "object", "required": ["dates"]}
        tree.update_config(consolidation={"prompt": "List the dates.", "schema": schema})
        root_id, prompt_branch_id = await create_root_with_branches(tree, "a", prompt="Go.")
        callback_branch = await tree.fork(root_id, "b", prompt="Go.", consolidate=consolidate)
        await tree.put_memory(callback_branch.id, "Mine.")

        long_insight = "é" * 50_000
        await tree.put_insight(root_id, long_insight)
        assert (await tree.metadata(root_id)).insight == long_insight

        assert await tree.consolidate(prompt_branch_id) == model_memory
        assert await tree.consolidate(prompt_branch_id) == model_memory
        assert await tree.consolidate(callback_branch.id) == "Mine."
        await tree.turn(callback_branch.id, "More.")
        await tree.turn(prompt_branch_id, "More.")
        assert await tree.consolidate(callback_branch.id) == '{"dates": ["Mine.", 4]}'

    harness.configure_entry("tree", consolidation={"schema": {"minProperties": 9}})
    run_tree_scenario(harness, scenario, respond)
    (consolidation_request,) = filter(is_consolidation, harness.requests)
    assert "List the dates." in consolidation_request.last_content
    for request in harness.requests:
        assert "MEMORY" not in request.text
        assert "Mine." not in request.text


def test_insight_replaces_a_pending_one_and_is_delivered_once_despite_failures_and_crashes(harness):
    def respond(request):
        return HTTP_ERROR_REPLY if request.last_content == "fail" else DONE_REPLY

    async def scenario(tree):
        _, branch_id = await create_root_with_branches(tree, "branch")
        await tree.put_insight(branch_id, "Cleared.")
        await tree.clear_insight(branch_id)
        await tree.turn(branch_id, "Go.")
        for insight in ("Replaced.", "Kept."):
            await tree.put_insight(branch_id, insight)
        metadata_path = get_metadata_path(harness, branch_id)
        undelivered_metadata = metadata_path.read_bytes()
        assert (await tree.turn(branch_id, "fail")).status == "model_failed"
        assert (await tree.metadata(branch_id)).insight is None
        await tree.leave(branch_id)

        log_path = metadata_path.parent.with_suffix(".jsonl")
        log_lines = log_path.read_bytes().splitlines(keepends=True)
        insight_index = next(index for index, line in enumerate(log_lines) if b"Kept." in line)
        delivery_counts = []
        # Simulate a crash after each record, before the session metadata marks the insight as delivered.
        for line_count in range(insight_index, len(log_lines) + 1):
            log_path.write_bytes(b"".join(log_lines[:line_count]))
            metadata_path.write_bytes(undelivered_metadata)
            await tree.turn(branch_id, "Go.")
            await tree.turn(branch_id, "Go.")
            await tree.leave(branch_id)
            delivery_counts.append(harness.requests[-1].text.count("Kept."))
        return delivery_counts

    assert set(run_tree_scenario(harness, scenario, respond)) == {1}
    for request in harness.requests:
        assert "Cleared." not in request.text
        assert "Replaced." not in request.text


def test_file_changed_by_two_branches_is_reported_without_a_model_request(harness):
    async def scenario(tree):
        root_id, a_id, c_id = await create_root_with_branches(tree, "a", "c")
        b_id = (await tree.fork(c_id, "b")).id
        await tree.turn(a_id, "$for n in $(seq 60); do echo a > f$n; done")
        await tree.turn(b_id, "$echo b > f9")
        await tree.turn(c_id, "$echo c > other")
        request_count = len(harness.requests)
        integration = await tree.integrate(root_id, files_only=True)
        assert integration.overlaps == {"f9": [a_id, b_id]}
        assert len(harness.requests) == request_count

        harness.server.set_replies(HTTP_ERROR_REPLY)
        with pytest.raises(DshError, match="f9: a, b"):
            await tree.integrate(root_id)
        harness.server.respond = respond_to_tree_request
        for branch_id in (a_id, c_id):
            await tree.turn(branch_id, "Go.")

    run_tree_scenario(harness, scenario)
    a_request, c_request = harness.requests[-2:]
    assert a_request.text.count('f9: "b"') == 1
    assert "f9" not in c_request.text


def test_overlap_message_marks_a_truncated_list_of_branches(harness):
    async def scenario(tree):
        root_id, first_id, *_ = await create_root_with_branches(tree, *"abcdefghijkl", prompt="$echo $RANDOM >> shared")
        await tree.integrate(root_id, files_only=True)
        await tree.turn(first_id, "Go.")

    run_tree_scenario(harness, scenario)
    assert '"k" and more' in harness.requests[-1].text


def test_integrate_callback_replaces_the_model_and_an_unchanged_insight_is_not_resent(harness):
    async def integrate(digests, previous_synthesis):
        insights = {digests[0].id: f"About {digests[1].memory}", "unknown-session": "Discarded."}
        return f"{len(digests)} after {previous_synthesis}", insights

    async def scenario(tree):
        root_id, a_id, _ = await create_root_with_branches(tree, "a", "b", prompt="Go.")
        first_integration = await tree.integrate(root_id)
        assert first_integration.insights == {a_id: "About MEMORY of Go."}
        await tree.turn(a_id, "Go.")
        second_integration = await tree.integrate(root_id)
        assert second_integration.synthesis == "2 after 2 after None"
        assert (await tree.metadata(a_id)).insight is None

    run_tree_scenario(harness, scenario, integrate=integrate)
    assert count_requests(harness, is_integration) == 0


def test_integration_deletes_its_own_stale_insight_but_keeps_one_from_the_caller(harness):
    async def scenario(tree):
        root_id, a_id, b_id = await create_root_with_branches(tree, "a", "b", prompt="Go.")
        await tree.integrate(root_id)
        generated_insight = (await tree.metadata(a_id)).insight
        assert generated_insight
        await tree.put_insight(b_id, "Mine.")
        harness.server.set_replies(ScriptedReply('{"synthesis": "No conflicts remain."}'))
        await tree.integrate(root_id)
        assert parse_branch_digests(harness.requests[-1])["a"]["waitingInsight"] == generated_insight == "Mind a."
        assert (await tree.metadata(a_id)).insight is None
        assert (await tree.metadata(b_id)).insight == "Mine."

    run_tree_scenario(harness, scenario)


def test_on_leave_consolidation_runs_in_a_later_process_after_the_repl_is_killed(harness, terminal):
    harness.configure_entry("tree", consolidation={"trigger": "onLeave"})
    root_id, branch_id = run_tree_scenario(harness, lambda tree: create_root_with_branches(tree, "branch"))
    repl = terminal("resume", branch_id)
    for prompt in ("One.", "Two."):
        repl.submit_line(prompt)
        repl.wait_until(lambda prompt=prompt: harness.requests and harness.requests[-1].last_content == prompt)
    repl.wait_for_prompt()
    repl.process.kill()
    repl.wait_for_exit()
    assert count_requests(harness, is_consolidation) == 0

    run_tree_scenario(harness, lambda tree: tree.enter(root_id))
    assert run_tree_scenario(harness, lambda tree: tree.metadata(branch_id)).memory == "MEMORY of Two."


def test_background_jobs_do_not_block_turns_and_their_failures_are_only_logged(harness, caplog):
    harness.configure_entry("tree", consolidation={"trigger": "everyNTurns", "everyNTurns": 1}, exitWaitMs=0)

    def respond(request):
        if not is_consolidation(request):
            return respond_to_tree_request(request)
        if "broken" in request.text:
            return HTTP_ERROR_REPLY
        return ScriptedReply("Incomplete", stalls=True)

    async def scenario(tree):
        _, slow_id, broken_id = await create_root_with_branches(tree, "slow", "broken")
        await tree.turn(broken_id, "Go.")
        await tree.settle()
        await tree.turn(slow_id, "One.")
        await wait_until_async(lambda: count_requests(harness, is_consolidation) == 2)
        metadata_path = get_metadata_path(harness, broken_id)
        metadata_path.parent.mkdir(exist_ok=True)
        metadata_path.write_text("{")
        for branch_id in (slow_id, broken_id):
            result = await asyncio.wait_for(tree.turn(branch_id, "Two."), 10)
            assert result.status == "done"
        return broken_id

    with caplog.at_level(logging.WARNING, "dsh_cli"):
        broken_id = run_tree_scenario(harness, scenario, respond)
    assert f"Consolidation for session {broken_id} failed" in caplog.text
    assert f"{broken_id}.files/card.json is corrupt" in caplog.text


def test_jobs_of_a_killed_process_resume_when_any_session_of_the_tree_is_entered(harness):
    harness.configure_entry("tree", consolidation={"trigger": "onLeave"}, integration={"trigger": "afterConsolidate"})
    root_id, branch_id = run_tree_scenario(harness, lambda tree: create_root_with_branches(tree, "branch"))
    harness.server.respond = lambda request: ScriptedReply("Done.", stalls=is_consolidation(request))
    process = harness.spawn_cli("run", "--resume", branch_id, "Go.")
    assert process.stdout.readline() == "Done.\n"
    wait_until(lambda: count_requests(harness, is_consolidation))
    process.kill()
    process.wait()

    run_tree_scenario(harness, lambda tree: tree.enter(root_id))  # Closing the Dsh instance waits for the jobs.
    metadata = run_tree_scenario(harness, lambda tree: tree.metadata(branch_id))
    assert metadata.memory == "MEMORY of Go."
    assert metadata.insight == "Mind branch."
    assert metadata.totals.requests == 2

    request_count = len(harness.requests)
    run_tree_scenario(harness, lambda tree: tree.enter(root_id))
    assert len(harness.requests) == request_count


def test_background_usage_moves_from_the_session_metadata_to_the_log_and_counts_once(harness):
    async def scenario(tree):
        (root_id,) = await create_root_with_branches(tree)
        metadata_path = get_metadata_path(harness, root_id)
        for _ in range(2):
            await tree.turn(root_id, "Go.")
            await tree.leave(root_id)
            await tree.consolidate(root_id)
            metadata_with_usage = metadata_path.read_bytes()
            assert len(json.loads(metadata_with_usage)["spends"]) == 1
            await tree.turn(root_id, "More.")
            assert json.loads(metadata_path.read_bytes())["spends"] == []
            # Simulate a crash after the log is written and before the session metadata is updated.
            metadata_path.write_bytes(metadata_with_usage)
            assert (await tree.metadata(root_id)).totals.requests == len(harness.requests)

    run_tree_scenario(harness, scenario)
