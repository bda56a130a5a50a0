"""The model adapter: retries, stream parsing, request fields, server errors and cost."""

import asyncio
import json
from datetime import UTC, datetime

import pytest

from dsh_cli.core.events import Notice, Retrying
from dsh_cli.core.records import ERROR_PREFIX, ToolResult
from dsh_cli.plugins.llm import catalog
from dsh_cli.plugins.llm.endpoint import ModelEndpoint
from dsh_cli.plugins.llm.errors import classify_server_error
from dsh_cli.plugins.llm.sse import iter_event_data
from tests.support.fake_model_server import ScriptedReply
from tests.support.harness import DONE_REPLY, call_bash

TOOL_CALL_MARKUP = '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="bash">'
MODERATED_TEXT = "TABOO"
MODERATION_REPLY = ScriptedReply("Content Exists Risk", status_code=400)
DEEPLY_NESTED_LIST = json.loads("[" * 250 + "]" * 250)


def build_call_delta(index, name=None, arguments="", **extra_fields):
    return {"tool_calls": [{"index": index, "function": {"name": name, "arguments": arguments}, **extra_fields}]}


def format_echo_arguments(text):
    return json.dumps({"command": f"echo {text}"})


ECHO_A = format_echo_arguments("a")
ECHO_B = format_echo_arguments("b")


@pytest.mark.parametrize(
    "failing_reply",
    [
        ScriptedReply("Slow down", status_code=429),
        ScriptedReply("Internal error", status_code=500),
        ScriptedReply(status_code=502, raw_body="<html>Bad gateway</html>"),
        ScriptedReply("Partial text", disconnects=True),
        ScriptedReply("Partial text", call_bash("touch ran").calls, disconnects=True),
        ScriptedReply("Partial text", stalls=True),
        ScriptedReply(deltas=[], stalls=True),
        ScriptedReply(),
        ScriptedReply(" \n", reasoning=""),
        ScriptedReply("Partial text", finish_reason="insufficient_system_resource"),
        ScriptedReply("", call_bash("touch ran").calls, finish_reason="aborted"),
        ScriptedReply(f"Partial text {TOOL_CALL_MARKUP}", chunk_chars=3),
        ScriptedReply('<||DSML|| invoke name="bash">'),
        ScriptedReply('<tool_call>\n{"name": "bash"}'),
        ScriptedReply(raw_body='data: {"error": {"code": 502, "message": "upstream"}}\n\n'),
        ScriptedReply(raw_body='data: {"object": "error", "message": "upstream"}\n\n'),
        ScriptedReply(
            raw_body='{"error": {"code": 503, "message": "upstream"}}', headers={"Content-Type": "application/json"}
        ),
        ScriptedReply(raw_body="data: {not json\n\n"),
        ScriptedReply(raw_body='data: {"choices": [{"delta": {"content": 7}}]}\n\n'),
        ScriptedReply(raw_body="data: [DONE]\n\n"),
        ScriptedReply(deltas=[{"content": "Hi", "reasoning_details": [{"data": DEEPLY_NESTED_LIST}]}]),
    ],
)
def test_transient_error_is_retried_without_side_effects(harness, failing_reply):
    if failing_reply.stalls:
        harness.configure_entry("llm-deepseek", stallTimeoutMs=500, firstTokenTimeoutMs=2_000)
    harness.run_successful_turn(failing_reply)
    first_request, retried_request = harness.requests
    assert first_request.raw_body == retried_request.raw_body
    assert len(harness.get_events(Retrying)) == 1
    assert [record["text"] for record in harness.read_records("reply")] == ["Done."]
    assert not (harness.cwd / "ran").exists()


@pytest.mark.parametrize(
    ("failing_reply", "request_count", "expected_message"),
    [
        (ScriptedReply("Bad key sk-for-deepseek", status_code=401), 1, "Bad key [API key]. Check DEEPSEEK_API_KEY"),
        (ScriptedReply("Insufficient Balance", status_code=402), 1, "Add funds"),
        (ScriptedReply("No such route", status_code=404), 1, "/v1"),
        (ScriptedReply(status_code=307, headers={"Location": "/elsewhere"}), 1, "base URL"),
        (ScriptedReply(raw_body="<html>", headers={"Content-Type": "text/html"}), 1, "base URL"),
        (ScriptedReply("Later", status_code=429, headers={"Retry-After": "3600"}), 1, "3600 s"),
        (ScriptedReply("Partial text", finish_reason="content_filter"), 1, "content filter"),
        (ScriptedReply("Busy", status_code=503), 6, "Gave up after attempt 6"),
        (ScriptedReply(TOOL_CALL_MARKUP), 4, "nothing ran"),
        (ScriptedReply(), 4, "was empty"),
        (ScriptedReply("Partial text", disconnects=True), 6, "Gave up after attempt 6"),
    ],
)
def test_persistent_error_is_reported_and_the_session_can_resume(
    harness, failing_reply, request_count, expected_message
):
    outcome = harness.run_turn(failing_reply)
    assert outcome.status == "model_failed"
    assert expected_message in outcome.text
    assert len(harness.requests) == request_count

    harness.run_successful_turn(resume=True)
    assert harness.requests[-1].has_prefix(harness.requests[0])


def test_retries_back_off_exponentially_and_honour_retry_after(harness):
    harness.configure_entry("llm-deepseek", retryDelayMs=10)
    busy_reply = ScriptedReply("Busy", status_code=503)
    rate_limit_reply = ScriptedReply("Wait", status_code=429, headers={"Retry-After": "0.2"})
    harness.run_successful_turn(busy_reply, busy_reply, rate_limit_reply)
    delays = [event.seconds for event in harness.get_events(Retrying)]
    assert delays == pytest.approx([0.01, 0.02, 0.2], rel=0.11)


@pytest.mark.parametrize("stream_end", ["", "\n\ndata: junk\n\n", "\r\n\r\ndata: [DONE]\r\n\r\ndata: junk\r\n\r\n"])
def test_server_sent_events_are_parsed_with_any_framing(harness, stream_end):
    ignored_events = "event: ping\n\nretry: 5\n\nid: 1\n: alive\n\ndata:\n\n"
    multiline_event = 'data: {"choices":\r\ndata: [{"delta": {"content": "a\u2028b"}}]}\r\n\r\n'
    final_event = 'data:{"choices": [{"delta": {"content": "c"}, "finish_reason": "stop"}]}'
    raw_body = ignored_events + multiline_event + final_event + stream_end
    assert harness.run_turn(ScriptedReply(raw_body=raw_body)).text == "a\u2028bc"
    assert len(harness.requests) == 1

    async def iter_single_bytes():
        for byte in raw_body.encode():
            yield bytes([byte])

    async def read_payloads():
        return [payload async for payload in iter_event_data(iter_single_bytes())]

    payloads = asyncio.run(read_payloads())
    contents = [json.loads(payload)["choices"][0]["delta"]["content"] for payload in payloads[:2]]
    assert contents == ["a\u2028b", "c"]


def test_openai_package_is_fully_usable_after_the_lazy_import(harness):
    script = """
import sys
from dsh_cli.plugins.llm.sdk_import import import_openai
import_openai()
assert "openai.types.responses.response" not in sys.modules
import openai
from concurrent.futures import ThreadPoolExecutor
assert all(ThreadPoolExecutor().map(getattr, [openai.types.responses] * 2, ["ParsedContent"] * 2))
from openai.types import Batch, shared
from openai.types.chat import *
assert openai.types.responses.Response.__module__ == "openai.types.responses.response"
assert ChatCompletionChunk
print(openai.OpenAI(api_key="unused").chat.completions.create.__name__, shared.ErrorObject.__name__)
"""
    result = harness.run_python(harness.write_file("use_openai.py", script))
    assert result.stdout == "create ErrorObject\n", result.stderr


def test_tool_call_markup_in_backticks_is_a_valid_answer(harness):
    answer = f"The raw form is `<｜DSML｜invoke>`, as in:\n```\n{TOOL_CALL_MARKUP}\n```"
    assert harness.run_turn(ScriptedReply(answer)).text == answer


def test_tool_call_markup_in_an_indented_code_block_is_a_valid_answer(harness):
    answer = "The template writes:\n\n    <tool_call>\n    {}\n    </tool_call>"
    assert harness.run_turn(ScriptedReply(answer)).text == answer


@pytest.mark.parametrize(
    "reply",
    [
        ScriptedReply(calls=[("bash", '{"command": "touch ran; ec')]),
        ScriptedReply(calls=[("bash", '["touch ran"]')]),
        ScriptedReply(calls=[("bash", '{"command": "touch ran \\ud83d"}')]),
        ScriptedReply(calls=call_bash("touch ran").calls, finish_reason="length"),
        ScriptedReply(calls=[("bash", {"cmd": "touch ran"})]),
        ScriptedReply(calls=[("ba sh!", {"command": "touch ran"})]),
        ScriptedReply(calls=[("", {"command": "touch ran"})]),
    ],
)
def test_malformed_tool_call_fails_without_running(harness, reply):
    (result_text,) = harness.run_successful_turn(reply)
    assert result_text.startswith(ERROR_PREFIX)
    assert harness.get_events(ToolResult)[0].failed
    assert not (harness.cwd / "ran").exists()


@pytest.mark.parametrize(
    "deltas",
    [
        [
            build_call_delta(0, "bash", id="x"),
            build_call_delta(0, "", ECHO_A, id=""),
            build_call_delta(1, "bash", ECHO_B, id="x"),
        ],
        [build_call_delta(0, "bash", ECHO_A, id="x"), build_call_delta(0, "bash", ECHO_B, id="y")],
        [
            build_call_delta(0, "bash", id="x"),
            build_call_delta(0, "bash", id="y"),
            build_call_delta(0, None, ECHO_A, id="x"),
            build_call_delta(0, None, ECHO_B, id="y"),
        ],
        [build_call_delta(None, "bash", ECHO_A), build_call_delta(None, "bash", json.loads(ECHO_B))],
        [
            build_call_delta(0, "bash", ECHO_A[:5]),
            build_call_delta(1, "bash", ECHO_B),
            build_call_delta(0, "bash", ECHO_A[5:]),
        ],
    ],
)
def test_tool_calls_are_separated_despite_duplicate_or_missing_ids_and_indexes(harness, deltas):
    assert harness.run_successful_turn(ScriptedReply(deltas=deltas, finish_reason="stop")) == ["a", "b"]
    assert harness.run_successful_turn(resume=True) == ["a", "b"]


def test_split_surrogate_pair_is_joined_and_lone_surrogates_are_replaced(harness):
    reply = ScriptedReply(deltas=[{"content": "\ud83d"}, {"content": "\ude00 \ud83d"}])
    assert harness.run_turn(reply, task="\udce9").text == "😀 \ufffd"
    harness.run_successful_turn(resume=True)


def test_reply_truncated_by_the_output_limit_is_continued_until_the_retry_limit(harness):
    outcome = harness.run_turn(ScriptedReply("First ha", finish_reason="length"), ScriptedReply("lf."))
    assert outcome.text == "First half."

    outcome = harness.run_turn(ScriptedReply(finish_reason="length"))
    assert outcome.status == "failed"
    assert "output token limit" in outcome.text
    assert not harness.server.validation_errors


def test_reasoning_is_sent_back_verbatim(harness):
    harness.run_successful_turn(
        ScriptedReply("", call_bash("true").calls, reasoning=" Hm…\n"),
        ScriptedReply("", call_bash("ls").calls, reasoning=""),
    )
    harness.run_successful_turn(resume=True)
    assistant_messages = [message for message in harness.requests[-1].messages if message["role"] == "assistant"]
    assert [message["reasoning_content"] for message in assistant_messages] == [" Hm…\n", "", "Let me think."]


@pytest.mark.parametrize(
    ("options", "effort", "expected_fields"),
    [
        ({}, None, {"thinking": {"type": "enabled"}}),
        (
            {"reasoningEffort": "max", "maxTokens": 9},
            None,
            {"thinking": {"type": "enabled"}, "reasoning_effort": "max", "max_tokens": 9},
        ),
        ({"thinking": "disabled", "reasoningEffort": "max"}, None, {"thinking": {"type": "disabled"}}),
        ({"thinking": "disabled"}, "low", {"thinking": {"type": "enabled"}, "reasoning_effort": "low"}),
        ({"extraBody": {"top_p": 1}}, "off", {"thinking": {"type": "disabled"}, "top_p": 1}),
    ],
)
def test_options_and_effort_determine_the_request_fields(harness, options, effort, expected_fields):
    harness.configure_entry("llm-deepseek", **options)
    harness.run_successful_turn(effort=effort)
    ignored_names = ("messages", "tools", "stream", "stream_options")
    fields = {name: value for name, value in harness.requests[0].body.items() if name not in ignored_names}
    assert fields == {"model": "deepseek-flash", **expected_fields}


def test_reasoning_fields_of_a_third_party_server_are_sent_back(harness):
    harness.server.strict = False
    deltas = [{"reasoning": text, "reasoning_details": [{"type": "t", "index": 0, "text": text}]} for text in "ab"]
    deltas.append(build_call_delta(0, "bash", format_echo_arguments("x")))
    harness.run_successful_turn(ScriptedReply(deltas=deltas), base_url=harness.server.url, model="other")
    assistant_message = harness.requests[-1].messages[-2]
    assert assistant_message["reasoning"] == "ab"
    assert assistant_message["reasoning_content"] == "ab"
    assert assistant_message["reasoning_details"] == [{"type": "t", "index": 0, "text": "ab"}]
    assert "thinking" not in harness.requests[0].body


def test_empty_reasoning_content_is_added_after_a_server_requires_it(harness):
    harness.server.strict = False
    reply_without_reasoning = ScriptedReply(calls=call_bash("true").calls, reasoning="")
    error_reply = ScriptedReply(
        "The `reasoning_content` in the thinking mode must be passed back to the API.", status_code=400
    )
    harness.run_successful_turn(reply_without_reasoning, error_reply, base_url=harness.server.url, model="coder")
    assert [request.messages[-2].get("reasoning_content") for request in harness.requests[1:]] == [None, ""]


def test_openai_custom_headers_variable_is_ignored(harness, monkeypatch):
    header_names = ("Host", "Accept", "Accept-Encoding", "User-Agent", "Authorization", "X-Other")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "\n".join(f"{name}: custom-value" for name in header_names))
    harness.run_successful_turn()
    assert "custom-value" not in harness.requests[0].headers.values()


def test_request_is_retried_without_the_fields_that_the_server_rejects(harness):
    harness.server.strict = False
    harness.configure_entry("llm-deepseek", maxTokens=50)
    harness.run_successful_turn(
        ScriptedReply("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.", status_code=400),
        ScriptedReply("Unrecognized request argument supplied: reasoning_effort", status_code=400),
        base_url=harness.server.url,
        model="other",
        effort="high",
    )
    body = harness.requests[-1].body
    assert body["max_completion_tokens"] == 50
    assert "max_tokens" not in body
    assert "reasoning_effort" not in body
    assert "without reasoning_effort" in harness.get_events(Notice)[0].text


@pytest.mark.parametrize(
    ("server_message", "context_window", "request_tokens"),
    [
        (
            "maximum context length is 9000 tokens. However, you requested 9500 tokens "
            "(8500 in the messages, 1000 in the completion)",
            8000,
            8500,
        ),
        ("request (5000 tokens) exceeds the available context size (4096 tokens)", 4096, 5000),
        (
            "'max_tokens' is too large: 96. This model's maximum context length is 4096 tokens "
            "and your request has 4050 input tokens",
            4000,
            4050,
        ),
        ("maximum context length is 2048 tokens. However, you requested about 3000 tokens", 2048, 3000),
        ("context_length_exceeded", None, None),
    ],
)
def test_token_counts_are_parsed_from_context_overflow_errors(server_message, context_window, request_tokens):
    endpoint = ModelEndpoint(
        "http://127.0.0.1", api_key=None, api_key_source="", proxy_url=None, supports_deepseek_fields=False
    )
    error = classify_server_error(endpoint, 400, {"message": server_message})
    assert error.kind == "overflow"
    assert error.context_window == context_window
    assert error.request_tokens == request_tokens


def test_moderated_tool_result_and_prompt_are_withdrawn(harness):
    def respond_with_moderation(request):
        if MODERATED_TEXT in request.text:
            return MODERATION_REPLY
        if request.tool_results:
            return DONE_REPLY
        # The moderated text must appear only in the tool result, not in the command.
        return call_bash(f"echo {MODERATED_TEXT.lower()} | tr a-z A-Z")

    harness.server.respond = respond_with_moderation
    assert harness.run_turn().status == "done"
    assert "withheld" in harness.tool_results[0]
    assert harness.run_turn(task=MODERATED_TEXT, resume=True).status == "model_failed"
    assert harness.run_turn(resume=True).status == "done"


@pytest.mark.parametrize(
    ("instructions", "task", "expected_status"),
    [(MODERATED_TEXT, "Go.", "done"), ("Use tabs.", MODERATED_TEXT, "model_failed")],
)
def test_moderation_withdraws_only_the_message_that_caused_it(harness, instructions, task, expected_status):
    harness.write_file("AGENTS.md", instructions)
    harness.server.respond = lambda request: MODERATION_REPLY if MODERATED_TEXT in request.text else DONE_REPLY
    assert harness.run_turn(task=task).status == expected_status
    has_instructions_notice = any("AGENTS.md" in notice.text for notice in harness.get_events(Notice))
    assert has_instructions_notice == (instructions == MODERATED_TEXT)

    assert harness.run_turn(resume=True).status == "done"
    retained_texts = {text for text in (instructions, task) if text in harness.requests[-1].text}
    assert retained_texts == {instructions, task} - {MODERATED_TEXT}


def test_cost_includes_cache_hits_and_unusable_replies(harness):
    harness.configure_entry("llm-deepseek", prices={"deepseek-v4-flash": {"hit": 1, "miss": 10, "output": 100}})
    harness.run_successful_turn(call_bash("true"), ScriptedReply())
    input_tokens = sum(len(request.token_ids) for request in harness.requests)
    cached_tokens = sum(request.cache_hit_tokens for request in harness.requests)
    assert cached_tokens > 0

    totals = harness.agent.session.totals
    assert (totals.requests, totals.input_tokens, totals.cached_tokens) == (3, input_tokens, cached_tokens)
    expected_usd = (cached_tokens + (input_tokens - cached_tokens) * 10 + totals.output_tokens * 100) / 1e6
    assert totals.usd == pytest.approx(expected_usd)


def test_price_depends_on_peak_hours_and_is_none_for_unknown_models():
    monday_peak = datetime(2027, 1, 4, 2, tzinfo=UTC)
    monday_off_peak = datetime(2027, 1, 4, 12, tzinfo=UTC)
    sunday = datetime(2027, 1, 3, 2, tzinfo=UTC)
    assert catalog.get_model_price("deepseek-flash", {}, monday_peak).miss == 0.3
    assert catalog.get_model_price("deepseek-flash", {}, monday_off_peak).miss == 0.15
    assert catalog.get_model_price("deepseek-flash", {}, sunday).miss == 0.15
    assert catalog.get_model_price("other", {}, sunday) is None
