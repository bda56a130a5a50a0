"""Every release must open the stored logs of format 1. Add lines or files to the samples, but never change a line."""

import dataclasses
import json
import shutil
import typing

from dsh_cli.core.errors import TurnStatus
from dsh_cli.core.records import RECORD_TYPES, Outcome, Record
from dsh_cli.core.storage import codec
from tests.support.paths import DATA_DIRECTORY

SAMPLE_PATHS = sorted(DATA_DIRECTORY.glob("format-1*.jsonl"))
SAMPLE_LINES = [line for path in SAMPLE_PATHS for line in path.read_bytes().splitlines()]
SAMPLE_RECORDS = [json.loads(line) for line in SAMPLE_LINES]


def iter_declared_fields(annotation):
    """Yield `(dataclass, field_name)` for every field that is reachable from the type `annotation`."""
    for type_argument in typing.get_args(annotation):
        yield from iter_declared_fields(type_argument)
    if dataclasses.is_dataclass(annotation):
        for field in dataclasses.fields(annotation):
            yield annotation, field.name
            yield from iter_declared_fields(field.type)


def iter_populated_fields(value):
    """Yield `(dataclass, field_name)` for every field within `value` that is neither empty nor at its default."""
    if isinstance(value, tuple):
        for item in value:
            yield from iter_populated_fields(item)
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            field_value = getattr(value, field.name)
            # `version` equals its default in every log of the current format.
            if field_value and (field_value != field.default or field.name == "version"):
                yield type(value), field.name
            yield from iter_populated_fields(field_value)


def contains_json(actual, expected):
    """Return whether `actual` equals `expected`, ignoring keys at any depth that only `actual` has."""
    if isinstance(expected, dict):
        return all(key in actual and contains_json(actual[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(contains_json, actual, expected, strict=True))
    return actual == expected


def resume_sample_log(harness, file_name):
    """Resume the sample log `file_name`, and return the messages of the request without dsh's notes."""
    shutil.copy(DATA_DIRECTORY / file_name, harness.write_file(".sessions/old.jsonl"))
    harness.run_successful_turn(resume=True, session_id="old", task="Go on.")
    return [message for message in harness.requests[-1].messages if not str(message["content"]).startswith("<note>")]


def test_samples_cover_every_record_type_and_field_and_round_trip_without_loss():
    records = tuple(codec.decode_record(line, None) for line in SAMPLE_LINES)
    assert {type(record) for record in records} == set(RECORD_TYPES.values()) == set(typing.get_args(Record))
    assert set(iter_declared_fields(Record)) - set(iter_populated_fields(records)) == set()
    assert {record.status for record in records if isinstance(record, Outcome)} == set(typing.get_args(TurnStatus))
    for stored_record, record in zip(SAMPLE_RECORDS, records, strict=True):
        encoded_line = codec.encode_record(record, stored_record["seq"])[1]
        expected_fields = {name: value for name, value in stored_record.items() if name != "at"}
        assert contains_json(json.loads(encoded_line), expected_fields)


def test_stored_session_resumes_after_its_compaction_and_rewind(harness):
    summary = next(record["summary"] for record in SAMPLE_RECORDS if record.get("reason") == "asked")
    contents = [message["content"] for message in resume_sample_log(harness, "format-1.jsonl")]
    assert len(contents) == 6
    assert contents[:2] == ["You garden.", summary]
    assert contents[3].split() == [str(number) for number in range(1, 301)]
    assert contents[-2:] == ["Sown.", "Go on."]
    assert harness.agent.session.totals.requests == 5
    todos_output = harness.run_scenario(lambda agent: agent.command("todos"), resume=True, session_id="old")
    assert todos_output == "[ ] water the plants"


def test_stored_branch_resumes_in_its_worktree_with_the_same_request(harness):
    def build_read_message(text, reasoning, **arguments_by_call_id):
        tool_calls = [
            {"id": call_id, "type": "function", "function": {"name": "read", "arguments": json.dumps(arguments)}}
            for call_id, arguments in arguments_by_call_id.items()
        ]
        return {"role": "assistant", "content": text, "reasoning_content": reasoning, "tool_calls": tool_calls}

    def build_image_content(text):
        url = next(record["images"][0] for record in SAMPLE_RECORDS if record.get("images"))
        return [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]

    harness.commit_all()
    worktree = harness.run_scenario(lambda agent: agent.registry.services["dsh:worktrees"].create_worktree("bed", None))
    *stored_messages, interrupted_result, prompt = resume_sample_log(harness, "format-1-branch.jsonl")
    replay_fields = {"reasoning": "Two files.", "reasoning_details": [{"type": "reasoning.text", "text": "Two files."}]}
    assert stored_messages == [
        {"role": "system", "content": "You garden."},
        {"role": "user", "content": "The bed is dug."},
        {"role": "user", "content": "Look at the beans."},
        build_read_message("Looking.", "Two files.", a={"file_path": "beans.png"}, b={}) | replay_fields,
        {"role": "tool", "tool_call_id": "a", "content": build_image_content("An image.")},
        {"role": "tool", "tool_call_id": "b", "content": "Error: withheld."},
        {"role": "user", "content": "Mind the snails: é中\u2028."},
        {"role": "user", "content": build_image_content("A sketch.")},
        {"role": "user", "content": "Water them."},
        build_read_message("", "One file.", c={"file_path": "can"}),
    ]
    assert "Interrupted while this call was running" in interrupted_result["content"]
    assert prompt["content"] == "Go on."
    body = harness.requests[-1].body
    assert body["reasoning_effort"] == "high"
    assert body["tools"][0]["function"]["description"] == "Read a file."
    assert harness.agent.cwd == worktree.cwd
    assert "season" not in harness.agent.session.facts
