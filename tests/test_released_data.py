"""Data that dsh 0.1.0 wrote, in a workspace named /garden, must work in every later release. Never edit the samples."""

import hashlib
import json
import os

import pytest

from dsh_cli.api import ToolResult, UsageError
from dsh_cli.core.storage.codec import decode_record
from tests.support.harness import DONE_REPLY, call_bash
from tests.support.paths import DATA_DIRECTORY

SESSION_ID = "0123456789ab"


def read_sample(harness, name):
    return (DATA_DIRECTORY / "release-0.1.0" / name).read_text().replace("/garden", str(harness.cwd))


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def write_state_file(harness, name, content):
    """Write a file in the user's state directory. `{workspace}` in `name` is the workspace's hash."""
    workspace_hash = hashlib.sha256(os.fsencode(harness.cwd)).hexdigest()[:16]
    return harness.write_file(harness.home / ".local/state/dsh-cli" / name.format(workspace=workspace_hash), content)


@pytest.fixture
def session_log(harness):
    return harness.write_file(f".sessions/{SESSION_ID}.jsonl", read_sample(harness, "session.jsonl"))


def test_tool_results_get_typed_fields_from_their_text(session_log):
    records = [decode_record(line, None) for line in session_log.read_bytes().splitlines()]
    field_names = ("summary", "file_change", "exit_code", "error_kind", "partial_output")
    typed_fields = [
        {name: getattr(record, name) for name in field_names if getattr(record, name)}
        for record in records
        if isinstance(record, ToolResult)
    ]
    assert typed_fields == [
        {"summary": "1 of 1 completed"},
        {},
        {"file_change": "modified"},
        {"file_change": "created"},
        {"exit_code": 3},
        {"error_kind": "timeout"},
        {},
        {"error_kind": "declined"},
        {"error_kind": "interrupted", "partial_output": "bed 1"},
    ]


def test_text_of_a_current_tool_result_is_not_parsed():
    line = {"type": "result", "call_id": "a", "text": "[exit code: 3]", "exit_code": None}
    assert decode_record(json.dumps(line).encode(), None).exit_code is None


@pytest.mark.usefixtures("session_log")
def test_repl_shows_diffs_and_failures_of_a_resumed_session(terminal):
    repl = terminal("resume", SESSION_ID)
    for expected_text in ("1 of 1 completed", "+ peas", "· exit code 3", "· timed out", "· declined", "│ bed 1"):
        repl.wait_for_text(expected_text)
    assert "✗ bash echo dry; exit 3" in repl.text


def test_resumed_session_sends_its_stored_results_and_keeps_its_log(harness, session_log):
    stored_text = session_log.read_text()
    expected_results = [record["text"] for record in parse_json_lines(stored_text) if record["type"] == "result"]
    harness.run_successful_turn(resume=True, session_id=SESSION_ID)
    messages = harness.requests[-1].messages
    assert [message["content"] for message in messages if message["role"] == "tool"] == expected_results
    assert session_log.read_text().startswith(stored_text)


@pytest.mark.usefixtures("session_log")
def test_session_metadata_is_readable(harness):
    metadata_text = read_sample(harness, "session-metadata.json")
    harness.write_file(f".sessions/{SESSION_ID}.files/card.json", metadata_text)
    shown = json.loads(harness.run_cli("sessions", "show", SESSION_ID, "--json").stdout)
    stored = json.loads(metadata_text)
    assert (shown["status"], shown["memory"], shown["changed"]) == ("archived", stored["memory"], stored["changed"])
    assert shown["insight"] == stored["letters"]["insight"]["text"]


@pytest.mark.usefixtures("session_log")
def test_checkpoints_can_be_undone(harness):
    journal_text = read_sample(harness, "checkpoint-journal.json")
    journal_path = write_state_file(harness, f"checkpoints/{{workspace}}/turns/{SESSION_ID}.json", journal_text)
    store_directory = journal_path.parents[1]
    harness.run_git("init", "--quiet", "--bare", store_directory)
    for name, content in (("beds.txt", "beans\n"), ("beds.txt", "peas\n"), ("tools.txt", "hoe\n")):
        harness.run_git("--git-dir", store_directory, "hash-object", "-w", harness.write_file(name, content))
    assert harness.run_cli("undo", "--yes").returncode == 0
    assert (harness.cwd / "beds.txt").read_text() == "beans\n"
    assert not (harness.cwd / "tools.txt").exists()


def test_saved_approval_still_allows_its_command(harness):
    harness.commit_all()
    harness.run_git("branch", "weeds")
    write_state_file(harness, "approvals/{workspace}.json", read_sample(harness, "approvals.json"))
    harness.run_successful_turn(call_bash("git branch -D weeds"))
    assert harness.run_git("branch", "--list", "weeds") == ""


def test_trust_record_still_trusts_its_configuration(harness):
    del harness.env["DEEPSEEK_BASE_URL"]
    harness.write_file(".env", "DEEPSEEK_BASE_URL=http://127.0.0.1:9/v1\n")
    harness.write_file("cordis.yml", "- id: tool-web\n")
    with pytest.raises(UsageError, match="--trust"):
        harness.create_dsh()
    # A trust record is an empty file whose name is the SHA-256 digest of this text.
    subject = read_sample(harness, "trust-subject.txt").removesuffix("\n")
    write_state_file(harness, f"trusted/{hashlib.sha256(subject.encode()).hexdigest()}", "")
    assert harness.create_dsh().untrusted == ""


def test_json_events_keep_their_fields_and_types(harness):
    harness.server.set_replies(call_bash("echo sown"), DONE_REPLY)
    events = parse_json_lines(harness.run_cli("run", "--json", "Sow.").stdout)
    for event, stored_event in zip(events, parse_json_lines(read_sample(harness, "run-events.jsonl")), strict=True):
        assert (event["version"], event["type"]) == (stored_event["version"], stored_event["type"])
        assert {name: type(event[name]) for name in stored_event} == {
            name: type(value) for name, value in stored_event.items()
        }


def test_batch_skips_a_task_that_has_a_stored_result(harness):
    stored_text = read_sample(harness, "batch-results.jsonl")
    results_path = harness.write_file("out.jsonl", stored_text)
    harness.write_file("tasks.jsonl", '{"id": "sow", "task": "Sow."}\n{"id": "reap", "task": "Reap."}\n')
    harness.server.set_replies(DONE_REPLY)
    assert harness.run_cli("batch", "tasks.jsonl", "--output", "out.jsonl").returncode == 0
    stored_result, new_result = parse_json_lines(results_path.read_text())
    assert stored_result == json.loads(stored_text)
    assert (len(harness.requests), new_result["id"]) == (1, "reap")
    assert new_result.keys() >= stored_result.keys()
