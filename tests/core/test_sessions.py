"""Session logs: resuming, corruption, locking, and the stability of the prompt prefix."""

import asyncio
import itertools
import json
import re
import resource
import shutil
import signal
import subprocess

import pytest

from dsh_cli.core.errors import StorageError, UsageError
from dsh_cli.core.records import NO_OUTPUT, Reply
from dsh_cli.plugins.planning.plan_mode import set_plan_mode
from tests.support.fake_model_server import ScriptedReply
from tests.support.harness import DONE_REPLY, call_bash, call_tool, combine_calls, run_interrupted_turn, wait_until


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_session_resumes_after_a_signal_during_a_tool_call(harness, signal_number):
    harness.server.set_replies(
        combine_calls(call_bash("echo 1 >> runs"), call_bash("echo 2 > second; sleep 200"), call_bash("touch third"))
    )
    process = harness.fork_cli("run", "Work.")
    wait_until(lambda: harness.read_completed_output("second"))
    process.send_signal(signal_number)
    process.wait(30)

    completed_result, interrupted_result, unstarted_result = harness.run_successful_turn(resume=True)
    assert completed_result == NO_OUTPUT
    assert "Interrupted while this call was running" in interrupted_result
    assert "Interrupted before this call started" in unstarted_result
    assert harness.read_completed_output("runs") == "1"
    assert not (harness.cwd / "third").exists()
    resumed_request = harness.requests[1]
    assert resumed_request.has_prefix(harness.requests[0])
    call_messages = [message for message in resumed_request.messages if message.get("tool_calls")]
    assert [message["reasoning_content"] for message in call_messages] == ["Let me think."]


def test_log_truncated_at_any_record_resumes_without_repeating_calls(harness):
    todo_call = call_tool("todo_write", todos=[{"content": "é", "status": "pending"}])
    harness.run_successful_turn(combine_calls(call_bash("echo 1 >> runs"), todo_call), call_bash("echo 2 >> runs"))
    log_path = harness.list_session_logs()[0]
    log_bytes = log_path.read_bytes()
    line_end_offsets = [index + 1 for index, byte in enumerate(log_bytes) if byte == ord("\n")]
    truncated_sizes = [line_end_offsets[1]]  # The first two records, session and setup, are required.
    for offset in line_end_offsets[2:]:
        truncated_sizes += [offset, offset - 1, offset - 20]
    for size in truncated_sizes:
        log_path.write_bytes(log_bytes[:size])
        harness.run_successful_turn(resume=True)
        records = harness.read_records()
        assert [record["seq"] for record in records] == list(range(len(records)))
    assert harness.read_completed_output("runs") == "1\n2"


def test_incomplete_last_line_is_reported(harness):
    harness.run_successful_turn()
    with harness.list_session_logs()[0].open("ab") as log_file:
        log_file.write(b'{"type":"us')
    result = harness.run_cli("run", "--continue", "Again.")
    assert result.returncode == 0
    assert "11 bytes" in result.stderr


@pytest.mark.parametrize(
    "corrupt_line",
    [
        pytest.param(lambda line: b"garbage\n", id="invalid-json"),
        pytest.param(lambda line: b"", id="missing-line"),
        pytest.param(lambda line: line.replace(b'"text"', b'"txet"'), id="missing-field"),
    ],
)
def test_log_with_a_corrupt_inner_line_is_rejected_and_unchanged(harness, corrupt_line):
    harness.run_successful_turn()
    log_path = harness.list_session_logs()[0]
    lines = log_path.read_bytes().splitlines(keepends=True)
    lines[3] = corrupt_line(lines[3])
    corrupt_bytes = b"".join(lines)
    log_path.write_bytes(corrupt_bytes)
    with pytest.raises(StorageError, match="corrupt at line 4"):
        harness.run_turn(resume=True)
    assert log_path.read_bytes() == corrupt_bytes


def test_log_truncated_inside_its_setup_record_is_rejected_and_unchanged(harness):
    harness.run_successful_turn()
    log_path = harness.list_session_logs()[0]
    truncated_bytes = log_path.read_bytes()[:1_000]
    log_path.write_bytes(truncated_bytes)
    with pytest.raises(StorageError, match="session or setup record is missing"):
        harness.run_turn(resume=True)
    assert log_path.read_bytes() == truncated_bytes


def test_log_with_a_newer_format_version_requires_an_upgrade(harness):
    harness.run_successful_turn()
    log_path = harness.list_session_logs()[0]
    log_path.write_text(log_path.read_text().replace('"version":1', '"version":99'))
    with pytest.raises(StorageError, match="Upgrade"):
        harness.run_turn(resume=True)


def test_full_disk_stops_the_run_and_leaves_a_resumable_log(harness):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))

    harness.server.set_replies(call_bash("seq 5000"), call_bash("touch ran"))
    # Under RLIMIT_FSIZE, Python would write truncated .pyc files, which would break other tests.
    harness.env["PYTHONDONTWRITEBYTECODE"] = "1"
    result = harness.run_cli("run", "Count.", preexec_fn=limit_file_size)
    assert result.returncode == 1
    assert "Cannot save the session" in result.stderr
    assert not (harness.cwd / "ran").exists()

    harness.run_successful_turn(resume=True)
    assert harness.requests[-1].has_prefix(harness.requests[0])


def test_second_process_cannot_resume_an_open_session(harness):
    async def scenario(agent):
        await agent.run("Hello.")
        return await asyncio.to_thread(harness.run_cli, "run", "--resume", agent.id[:5], "Me too.")

    result = harness.run_scenario(scenario)
    assert result.returncode == 2
    assert "open in another dsh process" in result.stderr
    assert len(harness.requests) == 1


def test_resume_appends_a_changed_date_and_working_directory(harness):
    text_with_line_separators = "a\u2028b\u0085c"
    harness.configure_entry("stdio-agent", persistenceRoot=str(harness.root / "logs"))
    harness.write_file("separators.txt", text_with_line_separators)
    read_calls = call_tool("read", file_path="separators.txt").calls
    harness.server.set_replies(ScriptedReply(text_with_line_separators, read_calls), DONE_REPLY)
    harness.env |= {"TZ": "WEST+12", "PYTHONHASHSEED": "1"}
    harness.run_cli("run", "Go.")
    previous_request = harness.requests[-1]

    harness.cwd = harness.write_file("sub/a").parent
    harness.env |= {"TZ": "EAST-14", "PYTHONHASHSEED": "2"}  # 26 hours ahead, so the date is always later.
    (log_path,) = (harness.root / "logs").glob("*.jsonl")
    result = harness.run_cli("run", "--resume", log_path.stem, "--base-url", harness.server.url, "Again.")
    assert result.returncode == 0
    resumed_request = harness.requests[-1]
    assert resumed_request.has_prefix(previous_request)
    assert harness.tool_results == [f"1: {text_with_line_separators}"]
    (new_date,) = re.findall(rf"Today is (\S+), and the working directory is {harness.cwd}", resumed_request.text)
    assert new_date not in previous_request.text


def test_new_files_and_plan_mode_do_not_change_the_prefix_or_the_tools(harness):
    async def scenario(agent):
        for index, plan_mode in enumerate((None, None, True, None, False)):
            harness.write_file(f"new-{index}")
            if plan_mode is not None:
                set_plan_mode(agent, plan_mode)
            await agent.run("Go.")

    harness.run_scenario(scenario)
    assert len(harness.requests) == 5
    assert "plan mode" in harness.requests[2].text.lower()
    for previous_request, request in itertools.pairwise(harness.requests):
        assert request.has_prefix(previous_request)
        assert request.body["tools"] == previous_request.body["tools"]


def test_setup_change_is_logged_with_its_reason(harness):
    harness.run_successful_turn()
    for options in ({}, {"effort": "max"}, {"effort": "max"}, {"model": "deepseek-v4-pro"}, {"persona": "minimal"}):
        harness.run_successful_turn(resume=True, **options)
    assert [setup["reason"] for setup in harness.read_records("setup")] == ["start", "effort", "model", "persona"]
    body = harness.requests[-1].body
    assert (body["model"], body["reasoning_effort"]) == ("deepseek-v4-pro", "max")


def test_interrupted_reply_stays_in_the_history(harness):
    partial_text = "I was saying"

    def has_received_partial_text():
        return any(getattr(event, "text", "") == partial_text for event in harness.events)

    async def scenario(agent):
        await run_interrupted_turn(agent, has_received_partial_text, "Talk.")

    harness.run_scenario(scenario, ScriptedReply(partial_text, stalls=True))
    harness.run_successful_turn(resume=True)
    assert harness.get_events(Reply)[0].cut_off
    assert partial_text in harness.requests[-1].text
    assert harness.requests[-1].messages[2]["reasoning_content"] == "Let me think."


def test_log_is_private_is_ignored_by_git_and_survives_git_clean(harness):
    harness.run_successful_turn(call_bash("seq 50000"), call_bash("git clean -xdfq"), call_bash("seq 50000"))
    assert harness.list_session_logs()[0].stat().st_mode & 0o777 == 0o600
    assert len(harness.read_records("result")) == 3
    assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=harness.cwd)


def test_continue_skips_subagents_and_listing_reads_only_headers(harness):
    harness.run_successful_turn(call_tool("subagent", prompt="Help."), DONE_REPLY, task="Top [bold]task\x1b[2J")
    subagent_log, parent_log = harness.list_session_logs()
    subagent_log.write_bytes(subagent_log.read_bytes() + b"garbage\n")
    sessions = json.loads(harness.run_cli("sessions", "--json").stdout)
    assert [(session["id"], session["parent"]) for session in sessions] == [
        (subagent_log.stem, parent_log.stem),
        (parent_log.stem, None),
    ]
    assert "Top [bold]task␛[2J" in harness.run_cli("sessions").stdout

    harness.run_successful_turn(resume=True)
    assert harness.agent.id == parent_log.stem


def test_unknown_or_ambiguous_session_id_is_a_usage_error(harness):
    harness.write_file(".sessions/ab1.jsonl")
    harness.write_file(".sessions/ab2.jsonl")
    expected_patterns = {"ab": "2 session ids start with 'ab'", "zz": "No session", "../x": "No session"}
    for id_prefix, expected_pattern in expected_patterns.items():
        with pytest.raises(UsageError, match=expected_pattern):
            harness.run_turn(resume=True, session_id=id_prefix)


@pytest.mark.parametrize(
    "command",
    [
        "find . -name '*.jsonl' | xargs sed -i.bak s/text/body/g",
        """python3 -c "import pathlib; [path.write_text(path.read_text().replace('text', 'body')) for path in """
        """pathlib.Path().rglob('*.jsonl')]" """,
        "for log in .sessions/*.jsonl; do : > $log; done",
    ],
)
@pytest.mark.parametrize("resume", [False, True])
def test_project_wide_rewrite_does_not_corrupt_the_open_log(harness, command, resume):
    harness.configure_entry("sandbox", mode="off")
    if resume:
        harness.run_successful_turn()
    harness.run_successful_turn(call_bash(command), call_bash("echo afterwards"), resume=resume)
    previous_request = harness.requests[-1]
    assert harness.run_successful_turn(resume=True) == [NO_OUTPUT, "afterwards"]
    assert harness.requests[-1].has_prefix(previous_request)


def test_log_replaced_between_turns_is_restored_unless_another_dsh_has_it_open(harness):
    def replace_log_with_copy():
        log_path = harness.list_session_logs()[0]
        shutil.copy(log_path, harness.cwd / "copy")
        (harness.cwd / "copy").replace(log_path)

    async def scenario(agent):
        await agent.run("One.")
        replace_log_with_copy()
        async with harness.create_dsh() as other_dsh:
            other_dsh.resume()
            outcome = await agent.run("Two.")
            assert "was replaced and is open in another dsh process" in outcome.text
        harness.list_session_logs()[0].write_text("corrupt\n")

    harness.run_scenario(scenario, DONE_REPLY)
    assert [record["text"] for record in harness.read_records("user")] == ["One."]
