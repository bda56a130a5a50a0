"""Property-based tests of dsh's parsers. `DSH_FUZZ=300` runs 300 times as many examples, with a random seed."""

import collections
import contextlib
import itertools
import json
import os
import random
import re
import shutil
import subprocess
import tempfile
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import yaml
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

from dsh_cli.api import Dsh
from dsh_cli.config.builtins import BUILTIN_PLUGINS
from dsh_cli.config.entries import ConfigEntry
from dsh_cli.config.markdown_files import MarkdownFile
from dsh_cli.config.personas import PersonaFile, resolve_persona
from dsh_cli.core.calls import fail_unanswered_calls
from dsh_cli.core.errors import StorageError, ToolError, UsageError
from dsh_cli.core.events import TextDelta
from dsh_cli.core.model import ModelError, Request
from dsh_cli.core.persona import Persona
from dsh_cli.core.records import Setup, ToolResult, UserMessage
from dsh_cli.core.session import Session
from dsh_cli.core.storage import codec
from dsh_cli.core.storage.file_store import SessionStore
from dsh_cli.host.loading import LoadedPlugin
from dsh_cli.plugins.llm.endpoint import ModelEndpoint
from dsh_cli.plugins.llm.options import Config
from dsh_cli.plugins.llm.reply_accumulator import ReplyAccumulator
from dsh_cli.plugins.llm.request_body import build_request_body
from dsh_cli.plugins.safety.approvals.rules import allows_destructive_command, build_grant_pattern, matches_deny_rule
from dsh_cli.shell.commands import UNRESOLVED_EXPANSION, parse_commands
from dsh_cli.shell.destructive import CommandContext, describe_destructive_effect
from dsh_cli.shell.read_only import is_read_only
from dsh_cli.textfile.document import TextDocument, escape_raw_bytes
from dsh_cli.textfile.replace import replace_content, replace_text
from dsh_cli.util.text import replace_lone_surrogates
from tests.support.fake_model_server import RecordedRequest
from tests.support.paths import DATA_DIRECTORY

FUZZ_SCALE = int(os.environ.get("DSH_FUZZ", 1))
SESSION_SETUP = Setup("start", Persona(), "deepseek-flash", None, None, "Work.", ())


def configure_fuzzing(example_count):
    """Return Hypothesis settings for `example_count` times FUZZ_SCALE examples. The seed is fixed at scale 1."""
    return settings(
        max_examples=example_count * FUZZ_SCALE,
        derandomize=FUZZ_SCALE == 1,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def sample_from(*values):
    return st.sampled_from(values)


def concatenate_samples(*fragments, max_count=6):
    """Return a strategy that concatenates up to `max_count` of `fragments`, which are all str or all bytes."""
    separator = b"" if isinstance(fragments[0], bytes) else ""
    return st.lists(sample_from(*fragments), max_size=max_count).map(separator.join)


def build_nested_list(depth):
    return json.loads("[" * depth + "]" * depth)


TEXTS = concatenate_samples(*'a {}"\\\n\0é😀\u2028', "\ud83d", "\ude00")
SCALARS = sample_from(None, True, False, 0, 1, 3, -1, 10**30, 10**400, 0.5, float("nan"), float("inf")) | TEXTS
JSON_VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(TEXTS, SCALARS, max_size=2)


def corrupt_value(value, data, replacements=JSON_VALUES):
    """Return a copy of `value` in which one node is removed, or replaced with a value from `replacements`."""
    is_leaf = not value or not isinstance(value, dict | list)
    if is_leaf or data.draw(st.integers(0, 7)) == 0:
        return data.draw(replacements)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key = data.draw(st.sampled_from(keys))
    corrupted = value.copy()
    corrupted[key] = corrupt_value(value[key], data, replacements)
    if data.draw(st.integers(0, 7)) == 0:
        del corrupted[key]
    return corrupted


def get_validation_error(server, messages):
    """Return the error with which `server` would reject a request that contains `messages`, or None."""
    endpoint = ModelEndpoint(server.url, None, "", None, True)
    body = build_request_body(Request(SESSION_SETUP, messages), endpoint, Config(), False, frozenset())
    request = RecordedRequest(body, "", {})
    server.validate_request(request)
    return request.validation_error


def assemble_reply(chunks, handle_event=lambda _: None):
    accumulator = ReplyAccumulator(handle_event)
    for chunk in chunks:
        accumulator.add_chunk(chunk)
    return accumulator.build_reply()


def build_chunks(deltas):
    """Return one stream chunk for each of `deltas`, followed by a chunk with the finish reason and the usage."""
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
    delta_chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    return [*delta_chunks, {"choices": [{"finish_reason": "stop"}], "usage": usage}]


def split_randomly(text, rng):
    offsets = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(6)))
    return [text[start:end] for start, end in itertools.pairwise([0, *offsets, len(text)])]


def build_call_deltas(call_number, stream_index, arguments_json, rng):
    """Return the deltas of one tool call. After the first delta, the id and the name may be empty or null."""
    deltas = []
    for fragment in split_randomly(arguments_json, rng):
        call_id = f"id{call_number}"
        name = f"tool{call_number}"
        if deltas:
            call_id = rng.choice([call_id, "", None])
            name = rng.choice([name, "", None])
        call = {"index": stream_index, "id": call_id, "function": {"name": name, "arguments": fragment}}
        deltas.append({"tool_calls": [call]})
    return deltas


def interleave_randomly(sequences, rng):
    """Merge `sequences` in a random order that preserves the order within each sequence."""
    iterators = []
    for sequence in sequences:
        iterators += [iter(sequence)] * len(sequence)
    rng.shuffle(iterators)
    return [next(iterator) for iterator in iterators]


@configure_fuzzing(50)
@given(
    TEXTS,
    TEXTS,
    st.lists(st.dictionaries(TEXTS, TEXTS | st.just({})), max_size=3),
    st.randoms(use_true_random=True),
)
def test_reply_does_not_depend_on_chunk_boundaries(text_suffix, reasoning, call_arguments, rng):
    text = f"Text {text_suffix}"
    serialized_arguments = [
        replace_lone_surrogates(json.dumps(arguments, ensure_ascii=False)) for arguments in call_arguments
    ]
    text_deltas = [{"content": fragment} for fragment in split_randomly(text, rng)]
    reasoning_deltas = [{"reasoning_content": fragment} for fragment in split_randomly(reasoning, rng)]
    calls_share_index = rng.random() < 0.3
    deltas_by_index = collections.defaultdict(list)
    for call_number, arguments_json in enumerate(serialized_arguments):
        stream_index = 0 if calls_share_index else call_number
        deltas_by_index[stream_index] += build_call_deltas(call_number, stream_index, arguments_json, rng)
    deltas = interleave_randomly([text_deltas, reasoning_deltas, *deltas_by_index.values()], rng)

    stream_events = []
    reply = assemble_reply(build_chunks(deltas), stream_events.append)
    assert reply.text == replace_lone_surrogates(text)
    assert reply.reasoning == replace_lone_surrogates(reasoning)
    assert "".join(delta.text for delta in stream_events if isinstance(delta, TextDelta)) == text
    expected_calls = [
        (f"id{call_number}", f"tool{call_number}", arguments_json, None)
        for call_number, arguments_json in enumerate(serialized_arguments)
    ]
    assert sorted((call.id, call.name, call.arguments, call.fault) for call in reply.calls) == expected_calls


@configure_fuzzing(50)
@given(st.data())
def test_corrupted_stream_is_rejected_or_yields_a_reply_that_can_be_stored_and_resent(harness, data):
    replacements = JSON_VALUES | sample_from(100, 150, 250).map(build_nested_list)
    arguments = {"a": data.draw(replacements)}
    calls = [{"index": index, "id": "x", "function": {"name": "f", "arguments": arguments}} for index in range(2)]
    reasoning_delta = {"reasoning": "Hm", "reasoning_details": [{"type": "t", "index": 0, "text": "Hm"}]}
    chunks = build_chunks([reasoning_delta, reasoning_delta, {"content": "Hi", "tool_calls": calls}])
    for _ in range(data.draw(st.integers(1, 3))):
        index = data.draw(st.integers(0, len(chunks) - 1))
        chunks[index] = corrupt_value(chunks[index], data, replacements)
    with contextlib.suppress(ModelError):
        stored_reply, line = codec.encode_record(assemble_reply(chunks), 0)
        event("assembled")
        assert codec.decode_record(line, 0) == stored_reply
        assert float(stored_reply.context_tokens or 0) >= 0
        results = [ToolResult(call.id, "Done.") for call in stored_reply.calls]
        assert get_validation_error(harness.server, [UserMessage("Go."), stored_reply, *results]) is None


def read_log_records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


SAMPLE_LOGS = [read_log_records(path) for path in sorted(DATA_DIRECTORY.glob("*.jsonl"))]


@st.composite
def generate_corrupted_log(draw):
    """Generate the bytes of a sample log with changed records, inserted bytes or a truncated end."""
    records = list(draw(sample_from(*SAMPLE_LOGS)))
    data = draw(st.data())
    for _ in range(draw(st.integers(0, 2))):
        target_index = draw(st.integers(0, len(records) - 1))
        source_index = draw(st.integers(0, len(records) - 1))
        match draw(st.integers(0, 6)):
            case 0:
                del records[target_index]
            case 1:
                records[target_index] = records[source_index]
            case 2:
                records.insert(target_index, records[source_index])
            case _:
                records[target_index] = corrupt_value(records[target_index], data)

    lines = []
    for sequence_number, record in enumerate(records):
        if isinstance(record, dict):
            record = record | {"seq": sequence_number}
        lines.append(f"{json.dumps(record)}\n")
    line_count = draw(st.none() | st.integers(0, len(lines)))
    content = "".join(lines[:line_count]).encode()

    offsets_near_end = st.integers(0, 2).map(lambda distance: max(len(content) - distance, 0))
    offset = draw(st.integers(0, len(content)) | offsets_near_end)
    inserted_bytes = draw(concatenate_samples(b"\n", b"\r", b"\0", b"\xff", b"{", max_count=2))
    is_truncated = draw(st.booleans())
    suffix = b"" if is_truncated else content[offset:]
    return content[:offset] + inserted_bytes + suffix


@configure_fuzzing(50)
@given(generate_corrupted_log())
def test_corrupted_log_is_rejected_unmodified_or_can_be_resumed(harness, content):
    path = harness.write_file("logs/old.jsonl", content)
    store = SessionStore(path.parent)
    [listed_session] = store.list_sessions()
    assert all(message.text for message in listed_session.read_recent_messages())
    if listed_session.header:
        assert datetime.fromtimestamp(listed_session.header.created)
    try:
        session = Session.open(store, "old")
    except StorageError:
        assert path.read_bytes() == content
        assert not store.is_open("old")
        with contextlib.suppress(StorageError):
            Session.load_read_only(store, "old")
        return
    event("opened")
    with contextlib.closing(session):
        complete_lines = content[: content.rfind(b"\n") + 1]
        assert path.read_bytes().startswith(complete_lines)
        fail_unanswered_calls(session)
        session.append(UserMessage("Continue."))
    assert repr(Session.load_read_only(store, "old").messages) == repr(session.messages)
    # The log reader validates the order of the messages but not their content, so the server may reject the content.
    if validation_error := get_validation_error(harness.server, session.messages):
        assert validation_error.startswith("Failed to deserialize")


# A and B are placeholders for commands. The generated commands run in a real shell, so no word may refer to a path
# outside the temporary directory, and no program may do more than change a file in it.
COMMAND_TEMPLATES = (
    "A",
    "A; B",
    "A && B",
    "A || B",
    "A | B",
    "A\nB",
    "A & B",
    "(A)",
    "{ A; }",
    "A #B",
    "A #; B",
    "! A",
    "x=1 A",
    "A $(B)",
    "A `B`",
    'A "$(B)"',
    'A "`B`"',
    "A <(B)",
    "A ${x:-$(B)}",
    "A ${x:-`B`}",
    "A 'B'",
    "x=$(B) A",
    "A <<X\nB\nX",
    "A <<X\n$(B)\nX",
    "A <<X | B\nx\nX",
    'A <<< "$(B)"',
    "A > m",
    "A >&m",
    "2>&1 A",
    "A \\\nB",
    "if A; then B; fi",
    "for x in 1; do A; done",
    "case x in x) A;; esac",
    "[[ $(A) ]]",
    "time A",
    "nice A",
    "bash -c 'A'",
    "echo 'A' | sh",
    "sh <<X\nA\nX",
    "sh <<< 'A'",
    "command A",
    "xargs A",
    "A # \\\nB",
    "eval A",
    "A#; B",
    "A ''#; B",
    "A |& B",
    "A &>m",
    "A <>m",
    "A $'\\''; B",
    "A $((1)); B",
    "A <<-X\n\t`B`\n\tX",
    "A <<'X'\nX\nB",
)
NOISE_FRAGMENTS = (
    *"\\\\\\'\"#$`{}[]*?=!;&|<>() \t\n\r,-é",
    "''",
    '""',
    "\\\n",
    "\\ ",
    "$x",
    " 2>&1",
    " >/dev/null ",
    " <f",
)


def generate_shell_command(*simple_commands, predicate=bool):
    """Return a strategy for compound commands that consist of `simple_commands` and noise, and satisfy `predicate`."""

    def expand_template(rng, depth):
        if rng.random() < 0.3 or depth == 0:
            return rng.choice(simple_commands)
        template = rng.choice(COMMAND_TEMPLATES)
        return re.sub("[AB]", lambda _: expand_template(rng, rng.randrange(depth)), template)

    def add_noise(command, rng):
        fragments = list(command)
        for _ in range(rng.randrange(4)):
            index = rng.randrange(len(fragments))
            prefixed_fragment = rng.choice(NOISE_FRAGMENTS) + fragments[index]
            quoted_fragment = f"'{fragments[index]}'"
            fragments[index] = rng.choice([prefixed_fragment] * 5 + [quoted_fragment])
        return "".join(fragments)

    def build_command(seed):
        rng = random.Random(seed)
        while True:
            command = add_noise(expand_template(rng, 2), rng)
            if predicate(command):
                return command

    return st.integers(0, 100 * FUZZ_SCALE**3).map(build_command)


def run_shell_command(command, directory, bin_directory=None):
    """Run `command` with `directory` as the working and home directory, and `bin_directory` first in PATH."""
    search_path = "/usr/bin:/bin"
    if bin_directory:
        search_path = f"{bin_directory}:{search_path}"
    subprocess.run(
        ["bash", "-c", command],
        cwd=directory,
        env={"PATH": search_path, "HOME": directory, "LANG": "C.UTF-8"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=60,
    )


READ_COMMANDS = (
    "ls",
    "cat f",
    "echo a",
    "sort f",
    "uniq -c",
    "sed -n 1p f",
    "find . -name f",
    "printf %s a",
    "rg a f",
)
WRITE_COMMANDS = (
    "touch m",
    "sort -o m f",
    "sort f -om",
    "sort *",
    "uniq f m",
    "sed -n 1p -i f",
    "sed -n wm f",
    "sed -n 1p *",
    "find . -delete",
    "find . -fprint m",
    "git diff --no-index --output=m f f",
    "git init",
)


def is_possible_misclassification(command):
    """Return whether `command` is classified as read-only although its text contains one of WRITE_COMMANDS."""
    if not is_read_only(command):
        return False
    text_without_noise = re.sub(r"[^\w *.=-]", "", command)
    return any(write_command in text_without_noise for write_command in WRITE_COMMANDS)


@configure_fuzzing(30)
@given(generate_shell_command(*READ_COMMANDS, *WRITE_COMMANDS, predicate=is_possible_misclassification))
def test_command_classified_as_read_only_changes_no_file(tmp_path, command):
    directory = tmp_path / "workspace"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    original_files = {"f": "b\na\n", "-i": "", "-om": ""}
    for name, content in original_files.items():
        (directory / name).write_text(content)
    run_shell_command(command, directory)
    assert all(path.is_file() for path in directory.iterdir())
    assert {path.name: path.read_text() for path in directory.iterdir()} == original_files


def record_git_invocations(command, parent_directory):
    """Run `command` with a fake `git` that only logs its arguments, and return the words of each invocation."""
    # Each example has its own directory, because a background command of an earlier example may still be running.
    example_directory = Path(tempfile.mkdtemp(dir=parent_directory))
    working_directory = example_directory / "workspace"
    working_directory.mkdir()
    (working_directory / "f").touch()
    log_path = example_directory / "calls"
    log_path.touch()
    fake_git_path = example_directory / "git"
    fake_git_path.write_text(f"#!/bin/sh\nprintf '%s\\0' git \"$@\" END >> '{log_path}'\n")
    fake_git_path.chmod(0o755)
    run_shell_command(command, working_directory, bin_directory=example_directory)
    *invocations, _ = log_path.read_bytes().decode().split("\0END\0")
    return [tuple(invocation.split("\0")) for invocation in invocations]


@configure_fuzzing(40)
@given(
    generate_shell_command(
        "git reset --hard", "git push -f", "git -C a push", "git push 2>&1 -f", "git reset <f --hard", "git", "true"
    )
)
def test_approval_rules_match_every_command_that_bash_executes(tmp_path, command):
    parsed = parse_commands(command)
    for words in filter(None, parsed.explicit_commands):
        assert build_grant_pattern(words)
        assert allows_destructive_command(("git", "absent"), words, CommandContext()) is False

    possible_commands = parsed.possible_commands
    has_glob = re.search(r"[*?\[]", command)
    is_fully_resolved = parsed.is_literal and (UNRESOLVED_EXPANSION,) not in possible_commands and not has_glob
    for executed_words in record_git_invocations(command, tmp_path):
        event("executed")
        for rule in (("git",), ("git", "push"), ("git", "reset", "--hard")):
            if executed_words[: len(rule)] == rule:
                assert any(matches_deny_rule(rule, words, match_expansions=True) for words in possible_commands)
        if is_fully_resolved and describe_destructive_effect(executed_words, CommandContext()):
            assert any(describe_destructive_effect(words, CommandContext()) for words in possible_commands)


def list_option_names(options_class):
    """Return the property names in the JSON schema of `options_class`, including those of its nested models."""
    schema = options_class.model_json_schema()
    model_schemas = (schema, *schema.get("$defs", {}).values())
    return [name for model_schema in model_schemas for name in model_schema.get("properties", ())]


def list_plugin_option_names(builtin):
    """Return the option names of the plugin `builtin`, or one unknown name if it has no options."""
    plugin = LoadedPlugin(ConfigEntry(builtin.id, builtin.name, builtin.config))
    return list_option_names(type(plugin.config)) or ["x"]


OPTION_NAMES_BY_ENTRY_ID = {builtin.id: list_plugin_option_names(builtin) for builtin in BUILTIN_PLUGINS}
# Each id occurs once per option, so that an entry with more options is sampled more often.
ENTRY_IDS = sample_from(*(entry_id for entry_id, names in OPTION_NAMES_BY_ENTRY_ID.items() for _ in names))
CONFIG_STRINGS = sample_from(
    "bash", "sandbox", "dsh:undo", "cordis:group", "./a.py", "~none/a.py", ".", "x" * 300, "${A}", "["
)
YAML_PLACEHOLDER = "TAG"  # Replaced with one of YAML_FRAGMENTS after serialization.
CONFIG_VALUES = st.recursive(
    SCALARS | CONFIG_STRINGS | st.just(YAML_PLACEHOLDER),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(SCALARS | CONFIG_STRINGS, children),
    max_leaves=3,
)
YAML_FRAGMENTS = sample_from(
    "!!js process.env.A",
    "!!js process.cwd()",
    "!!js [a]",
    "!!binary /w==",
    "!!set {a}",
    "!!omap [a: 1]",
    "!!map a",
    "2027-01-01",
    "&a [*a]",
    "{<<: {id: bash}}",
    "{[a]: 1}",
    "{!!js process.cwd(): 1}",
    "0x" + "f" * 4_000,
)


def generate_options(option_names):
    return st.dictionaries(sample_from(*option_names), CONFIG_VALUES, max_size=2)


@st.composite
def generate_config_document(draw):
    """Generate a file name and its document, which has arbitrary option values or one corrupted node."""
    entry_id = draw(ENTRY_IDS)
    servers = {"a": {"command": "a", "args": ["a.py"], "env": {"A": "${A}"}, "cwd": ".", "headers": {"A": "a"}}}
    file_name = "cordis.yml"
    match draw(st.integers(0, 7)):
        case 0:
            return "a.yml", draw(generate_options(list_option_names(PersonaFile)))
        case 1:
            file_name = ".mcp.json"
            document = {"mcpServers": servers}
        case 2:
            document = [{"id": "mcp", "config": {"servers": servers}}]
        case 3:
            document = [{"group": True, "isolate": {"fs": True}, "config": [{"id": entry_id, "name": "./a.py"}]}]
        case 4:
            document = [{"id": entry_id, "inject": {"fs": {"a": 1}}, "intercept": {"fs": {}}, "disabled": False}]
        case 5:
            file_name = draw(sample_from(".env", "a.md"))
            document = {"name": "a", "description": "A=b"}
        case _:
            options = draw(generate_options(OPTION_NAMES_BY_ENTRY_ID[entry_id]))
            return file_name, [{"id": entry_id, "config": options}]
    return file_name, corrupt_value(document, draw(st.data()), CONFIG_VALUES)


@st.composite
def generate_config_file(draw):
    """Generate a file name and its text, in which up to two syntax characters may be inserted."""
    file_name, document = draw(generate_config_document())
    text = json.dumps(document) if file_name.endswith(".json") else yaml.safe_dump(document, sort_keys=False)
    text = f"---\n{text}---\nBody" if file_name == "a.md" else text.replace(YAML_PLACEHOLDER, draw(YAML_FRAGMENTS))
    offset = draw(st.integers(0, len(text)))
    syntax_characters = concatenate_samples(*":-[{\"'\\\t\n&*!%\ufeff\x85", max_count=2)
    inserted_text = draw(st.just("") | st.just("") | syntax_characters)
    return file_name, text[:offset] + inserted_text + text[offset:]


@configure_fuzzing(50)
@given(generate_config_file())
def test_config_file_loads_or_raises_a_usage_error_that_names_the_file(harness, config_file):
    """No plugin is started, so no command in the file is run and no address in it is contacted."""
    file_name, content = config_file
    harness.write_file("a.py", "def apply(ctx): pass")
    path = harness.write_file(file_name, content)
    try:
        dsh = Dsh(harness.cwd, environ=harness.env, trust=True)
        assert yaml.safe_load(dsh.configuration())
        entries = dsh._host.resolved_config.get_enabled_entries()
        if "disabled" not in content:
            assert {"dsh:secrets", "dsh:approvals", "dsh:sandbox"} <= {entry.name for entry in entries}
        for entry in entries:
            if entry.source != ConfigEntry.source or entry.config:
                LoadedPlugin(entry)
        if file_name == "a.md":
            _, body = MarkdownFile(path, None).read_fields_and_body()
            assert body
        if file_name == "a.yml":
            setup = replace(SESSION_SETUP, persona=resolve_persona(file_name, harness.cwd, None))
            stored_setup, line = codec.encode_record(setup, 1)
            assert codec.decode_record(line, 1) == stored_setup
        event("loaded")
    except UsageError as error:
        assert file_name in str(error)
        assert not re.search(r"[a-z]Error\b", str(error))  # The message names no Python exception class.
    finally:
        path.unlink()


FILE_TEXTS = concatenate_samples(
    "a", "b", "ab", " ", "\n", "\r\n", "\r", "\\", "\\xe9", "é", "中", "\u2028", "\ufeff", "😀", max_count=5
)


def normalize_line_endings(text):
    return re.sub("\r+\n", "\n", text)


@configure_fuzzing(100)
@given(
    sample_from("utf-8", "utf-8-sig", "utf-16", "utf-32", "latin-1", "gbk"),
    st.tuples(FILE_TEXTS, FILE_TEXTS, FILE_TEXTS),
    FILE_TEXTS,
    st.booleans(),
)
def test_edit_preserves_every_byte_outside_the_replaced_text(encoding, segments, new_string, replace_all):
    original_bytes = "".join(segments).encode(encoding, "ignore")
    document = TextDocument.from_bytes(original_bytes)
    assert document.encode(document.text) == original_bytes

    if not re.search("\r(?!\n)|\r\r|^\ufeff", document.text):
        with contextlib.suppress(ToolError):
            displayed_text = escape_raw_bytes(document.text).replace("\r\n", "\n")
            assert document.encode(replace_content(document, displayed_text)) == original_bytes

    start = min(len(segments[0]), len(document.text))
    end = start + len(segments[1])
    prefix, target, suffix = document.text[:start], document.text[start:end], document.text[end:]
    if not target:
        return
    has_lone_carriage_return = re.search("\r(?!\n)", target)
    old_string = escape_raw_bytes(target if has_lone_carriage_return else target.replace("\r\n", "\n"))
    with contextlib.suppress(ToolError):
        edited_text, replacement_count = replace_text(document, old_string, new_string, replace_all)
        event("edited")
        edited_bytes = document.encode(edited_text)
        if not replace_all:
            if target.startswith("\n"):
                prefix = prefix.removesuffix("\r")  # A CRLF line ending is replaced as a unit.
            assert replacement_count == 1
            assert edited_bytes.startswith(document.encode(prefix))
            assert edited_bytes.endswith(document.encode(suffix).removeprefix(document.bom))
        has_carriage_return = "\r" in old_string + new_string + document.text.replace("\r\n", "")
        if not document.has_legacy_encoding and not has_carriage_return:
            expected_text = normalize_line_endings(document.text).replace(old_string, new_string)
            assert normalize_line_endings(edited_text) == expected_text
