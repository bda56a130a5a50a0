"""`dsh acp`, started outside the project directory and driven by the ACP SDK's client."""

import asyncio
import base64
import contextlib
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import acp
import pytest
from acp import schema

from dsh_cli.util.paths import get_user_config_directory
from tests.support.fake_model_server import ScriptedReply
from tests.support.harness import (
    DONE_REPLY,
    DSH_COMMAND,
    call_bash,
    call_tool,
    combine_calls,
    get_tool_names,
    is_process_alive,
    wait_until_async,
)
from tests.support.paths import MCP_SERVER_SCRIPT

SECRET = "hunter2-hunter2-hunter2"
PNG_DATA = b"\x89PNG\r\n\x1a\n" + bytes(20)
IMAGE_BLOCK = {"type": "image", "mimeType": "image/png", "data": base64.b64encode(PNG_DATA).decode()}
UNSANDBOXED_CALL = call_bash("touch ~/created", outside_sandbox="The command writes to the home directory.")

# The plugin writes to stdout and reads stdin, which are also the streams of the protocol.
STDIO_PLUGIN = """
import os
from dsh_cli.api import Hooks

class StdioHooks(Hooks):
    async def before_prompt(self, agent, prompt):
        print("from print")
        os.system("cat; echo from a child")

def apply(ctx, config):
    ctx.add_hooks(StdioHooks())
"""


@dataclass
class PermissionRequest:
    title: str
    tool_call: schema.ToolCallUpdate
    option_kinds_by_name: dict[str, str]


class FakeEditor:
    """An ACP client that records what dsh sends.

    `answers` supplies the responses to permission requests and forms, in order. An exception in it is raised. A
    permission request that finds it empty is never answered.
    """

    def __init__(self, harness):
        self.harness = harness
        self.connection = None
        self.process = None
        self.session_id = None
        self.answers = []
        self.clear_recordings()

    def clear_recordings(self):
        self.updates = []
        self.calls_by_id = {}
        self.permission_requests = []

    # The ACP SDK defines the names of the next three methods.

    async def session_update(self, session_id, update):
        fields = update.model_dump(by_alias=True, exclude_none=True)
        self.updates.append(fields | {"session": session_id})
        call_id = fields.get("toolCallId")
        if fields["sessionUpdate"] == "tool_call":
            assert call_id not in self.calls_by_id
            self.calls_by_id[call_id] = {"status_history": []}
        if call_id is not None:
            self.calls_by_id[call_id] |= fields
            self.calls_by_id[call_id]["status_history"].append(fields["status"])

    async def request_permission(self, session_id, tool_call, options):
        title = self.calls_by_id[tool_call.tool_call_id]["title"]
        option_kinds_by_name = {option.name: option.kind for option in options}
        self.permission_requests.append(PermissionRequest(title, tool_call, option_kinds_by_name))
        if not self.answers:
            await asyncio.Event().wait()
        answer = self.answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        option_id = next(option.option_id for option in options if option.name.startswith(answer))
        return schema.RequestPermissionResponse(outcome=schema.AllowedOutcome(option_id=option_id))

    async def create_elicitation(self, message, mode):
        draft = mode.requested_schema.properties["text"].default
        return schema.AcceptElicitationResponse(content={"text": draft + self.answers.pop(0)})

    async def open_session(self, cwd=None, mcp_servers=()):
        response = await self.connection.new_session(cwd=str(cwd or self.harness.cwd), mcp_servers=[*mcp_servers])
        self.session_id = response.session_id
        return self.session_id

    async def send_prompt(self, text, *replies, blocks=(), session_id=None):
        """Clear the recordings, send `text` and `blocks`, and return the turn's stop reason."""
        if replies:
            self.harness.server.set_replies(*replies)
        self.clear_recordings()
        prompt = [{"type": "text", "text": text}, *blocks]
        response = await self.connection.prompt(session_id=session_id or self.session_id, prompt=prompt)
        return response.stop_reason

    def get_updates(self, kind):
        return [update for update in self.updates if update["sessionUpdate"] == kind]

    def get_messages(self, kind="agent_message_chunk"):
        """Return the text of each message, joined from its chunks. An image is represented as "<image block>"."""
        texts_by_id = {}
        for chunk in self.get_updates(kind):
            chunk_text = chunk["content"].get("text", "<image block>")
            texts_by_id[chunk["messageId"]] = texts_by_id.get(chunk["messageId"], "") + chunk_text
        return [*texts_by_id.values()]

    def get_diffs(self):
        """Return (file name, old text, new text) for each diff in the recorded tool calls."""
        diffs = []
        for call in self.calls_by_id.values():
            for block in call.get("content", ()):
                if block["type"] == "diff":
                    file_name = Path(block["path"]).relative_to(self.harness.cwd).name
                    diffs.append((file_name, block.get("oldText"), block["newText"]))
        return diffs


@contextlib.asynccontextmanager
async def connect_editor(harness, *flags, **capabilities):
    """Start `dsh acp` with `flags`, and yield a FakeEditor that has initialized the connection."""
    harness.write_user_config()
    editor = FakeEditor(harness)
    stderr_path = harness.root / "stderr"
    with stderr_path.open("w") as stderr:
        agent_process = acp.spawn_agent_process(
            editor,
            *DSH_COMMAND,
            "acp",
            *flags,
            use_unstable_protocol=True,
            env=harness.env,
            cwd=harness.home,
            transport_kwargs={"stderr": stderr, "shutdown_timeout": 30},
        )
        async with agent_process as (editor.connection, editor.process), asyncio.timeout(100):
            await editor.connection.initialize(1, schema.ClientCapabilities(**capabilities))
            yield editor
    assert "Traceback" not in stderr_path.read_text()
    assert not harness.server.validation_errors


async def capture_error(request):
    """Await `request`, which must raise RequestError, and return the error as "CODE MESSAGE"."""
    with pytest.raises(acp.RequestError) as error_info:
        await request
    return f"{error_info.value.code} {error_info.value}"


def test_turn_streams_diffs_and_plans_and_a_new_process_replays_the_session(harness):
    harness.write_file(".env", f"API_TOKEN={SECRET}\n")
    original_text = f"token = '{SECRET}'\n" + "pass\n" * 9 + "x = 1\n"
    file_uri = harness.write_file("a b.py", original_text).as_uri()
    link_block = {"type": "resource_link", "name": "a b.py", "uri": file_uri}
    selection_uri = f"{harness.cwd.as_uri()}/c.py#L1:2"
    selection_block = {"type": "resource", "resource": {"uri": selection_uri, "text": "unsaved text"}}
    todo = {"content": "Fix it", "status": "in_progress"}
    long_answer = "".join(f"{number:04} " for number in range(4_000))

    def respond_to_subagent(request):
        if request.tool_results:
            return ScriptedReply("Seen.")
        return call_tool("read", file_path="new.txt")

    async def record_session():
        async with connect_editor(harness) as editor:
            await editor.open_session()
            await wait_until_async(lambda: editor.get_updates("available_commands_update"))
            assert {"undo", "compact"} < {command["name"] for command in editor.updates[0]["availableCommands"]}
            harness.set_agent_replies(
                combine_calls(
                    call_tool("todo_write", todos=[todo]),
                    call_tool("edit", file_path="a b.py", old_string="x = 1", new_string="x = 2"),
                    call_tool("write", file_path="new.txt", content="one\n"),
                    call_bash("sed -i s/one/two/ new.txt; echo '```'; exit 3"),
                    call_tool("read", file_path=7),
                    call_tool("subagent", prompt="Look.", description="Reader"),
                ),
                ScriptedReply("Half a", disconnects=True),
                ScriptedReply(f"It is {SECRET}.", chunk_chars=4, seconds_per_chunk=0.015),
                respond_to_subagent=respond_to_subagent,
            )
            assert await editor.send_prompt("Fix", blocks=[link_block, selection_block, IMAGE_BLOCK]) == "end_turn"
            first_request = harness.requests[0]
            assert first_request.last_content == "Fix @a b.py @c.py#L1:2 [image]"
            for attachment_text in ("11: x = 1", "unsaved text", IMAGE_BLOCK["data"]):
                assert attachment_text in first_request.text

            messages = editor.get_messages()
            placeholder = messages[-1].removeprefix("It is ").removesuffix(".")
            assert placeholder.startswith("[masked API_TOKEN")
            assert SECRET not in json.dumps(editor.updates)
            assert messages[0] == "Half a"
            assert "has been discarded" in messages[1]
            assert editor.get_messages("agent_thought_chunk") == ["Let me think."] * 3
            masked_text = original_text.replace(SECRET, placeholder)
            assert editor.get_diffs() == [
                ("a b.py", masked_text, masked_text.replace("x = 1", "x = 2")),
                ("new.txt", None, "one\n"),
                ("new.txt", "one\n", "two\n"),
            ]

            calls = [*editor.calls_by_id.values()]
            assert [call["kind"] for call in calls] == ["think", "edit", "edit", "execute", "read", "think", "read"]
            _, edit_call, _, bash_call, _, subagent_call, subagent_read_call = calls
            assert edit_call["status_history"] == ["pending", "in_progress", "completed"]
            assert edit_call["locations"] == [{"path": str(harness.cwd / "a b.py"), "line": 11}]
            assert bash_call["status"] == "failed"
            assert bash_call["content"][0]["content"]["text"].startswith("````\n```\n")
            assert subagent_read_call["title"] == "[Reader] read new.txt"
            assert "Seen." in str(subagent_call["content"])
            assert [plan["entries"] for plan in editor.get_updates("plan")] == [[todo | {"priority": "medium"}]]
            assert editor.get_updates("usage_update")[-1]["size"] == 1_048_576
            assert editor.get_updates("session_info_update")

            await editor.send_prompt("Forget this.", DONE_REPLY)
            editor.answers = ["Rewind"]
            await editor.send_prompt("/rewind 2")
            await editor.send_prompt("Count.", ScriptedReply(long_answer, chunk_chars=5))
            assert editor.get_messages() == [long_answer]
            assert len(editor.updates) < 2_000  # The 4,000 chunks are coalesced.
            await editor.send_prompt("/compact", ScriptedReply("A summary."))
        assert editor.process.returncode == 0
        assert harness.read_records("compaction")
        return editor.session_id

    async def replay_session(session_id):
        cwd = str(harness.cwd)
        async with connect_editor(harness) as editor:
            (session_info,) = (await editor.connection.list_sessions(cwd=cwd)).sessions
            assert session_info.session_id == session_id
            assert session_info.title.startswith("Fix")
            error = await capture_error(editor.connection.load_session(cwd, "missing", []))
            assert error.startswith("-32002 No session 'missing'")

            await editor.connection.load_session(cwd, session_id, [])
            first_prompt = harness.requests[0].last_content
            assert editor.get_messages("user_message_chunk") == ["<image block>", first_prompt, "Count."]
            assert editor.get_messages()[1:] == [long_answer]
            assert len(editor.calls_by_id) == 6
            assert editor.get_diffs() == [
                ("a b.py", "pass\npass\nx = 1\n", "pass\npass\nx = 2\n"),
                ("new.txt", None, "one\n"),
            ]
            await wait_until_async(lambda: editor.get_updates("plan"))

            await editor.connection.close_session(session_id)
            assert "is not open" in await capture_error(editor.send_prompt("Hello?", session_id=session_id))
            await editor.connection.resume_session(session_id, cwd)
            assert await editor.send_prompt("Continue.", DONE_REPLY, session_id=session_id) == "end_turn"
            assert editor.get_messages() == ["Done."]
            assert "A summary." in harness.requests[-1].text

    recorded_session_id = asyncio.run(record_session())
    asyncio.run(replay_session(recorded_session_id))


def test_questions_are_forwarded_to_the_editor_and_turns_are_cancellable(harness):
    harness.configure_entry("llm-deepseek", prices={"deepseek-v4-pro": {"miss": 1e5, "output": 1}})

    async def assert_turn_is_cancellable(editor, reply, cancel_condition):
        turn = asyncio.create_task(editor.send_prompt("Go.", reply))
        await asyncio.sleep(0)  # The task clears the recordings before `cancel_condition` reads them.
        await wait_until_async(cancel_condition)
        error = await capture_error(editor.connection.prompt(editor.session_id, [IMAGE_BLOCK]))
        assert "already running a prompt" in error
        await editor.connection.cancel(editor.session_id)
        assert await turn == "cancelled"
        assert all(call["status"] == "failed" for call in editor.calls_by_id.values())

    async def check_cancellation(editor):
        stalled_reply = ScriptedReply("So far", stalls=True)
        await assert_turn_is_cancellable(editor, stalled_reply, lambda: editor.get_messages() == ["So far"])
        blocking_call = call_bash("echo $((6*7))s; sleep 200")
        await assert_turn_is_cancellable(editor, blocking_call, lambda: "42s" in str(editor.calls_by_id))
        await assert_turn_is_cancellable(editor, UNSANDBOXED_CALL, lambda: editor.permission_requests)
        (permission_request,) = editor.permission_requests
        assert permission_request.title == "touch ~/created"
        option_kinds = [*permission_request.option_kinds_by_name.values()]
        assert option_kinds == ["allow_once", "allow_always", "reject_once", "reject_once"]

    async def check_approvals_and_questions(editor):
        # The feedback text equals the label of the approving option, and must not count as approval.
        approval_label = next(iter(editor.permission_requests[0].option_kinds_by_name))
        editor.answers = ["Reject with feedback", approval_label, acp.RequestError.internal_error(), "Blue", "Skip"]
        question_call = call_tool("ask_user", question="Which?", options=["Red", "Blue"])
        unsandboxed_calls = combine_calls(UNSANDBOXED_CALL, UNSANDBOXED_CALL)
        await editor.send_prompt("Go.", unsandboxed_calls, question_call, question_call, DONE_REPLY)
        feedback_result, editor_error_result, answered_result, skipped_result = harness.tool_results[-4:]
        assert "declined this call with this feedback: Allow once." in feedback_result
        assert "declined" in editor_error_result
        assert not (harness.home / "created").exists()
        assert answered_result == "Answer: Blue"
        assert "The user did not answer" in skipped_result
        assert "so it was declined" in editor.get_updates("notice")[0]["title"]

    async def check_plan_review(editor):
        await editor.connection.set_session_mode(editor.session_id, "plan")
        editor.answers = ["Edit", "\n3. Report", "Allow once"]
        write_call = call_tool("write", file_path="~/created", content="new\n", outside_sandbox="It belongs there.")
        await editor.send_prompt("Plan it.", ScriptedReply("1. Write\n2. Check"), write_call, DONE_REPLY)
        plan_entries = editor.get_updates("plan")[0]["entries"]
        assert [entry["content"] for entry in plan_entries] == ["Write", "Check", "Report"]
        assert [update["currentModeId"] for update in editor.get_updates("current_mode_update")] == ["default"]
        diff = editor.permission_requests[1].tool_call.content[0]
        assert diff.new_text == "new\n"
        assert Path(diff.path).read_text() == "new\n"

    async def check_model_switch_and_cost_limit(editor):
        error = await capture_error(editor.connection.set_config_option("model", editor.session_id, "deepseek-pro"))
        assert "Did you mean" in error
        response = await editor.connection.set_config_option("model", editor.session_id, "deepseek-v4-pro")
        values_by_id = {option.id: option.current_value for option in response.config_options}
        assert values_by_id["model"] == "deepseek-v4-pro"
        error = await capture_error(editor.send_prompt("Look.", blocks=[IMAGE_BLOCK]))
        assert "deepseek-v4-pro does not accept images" in error
        editor.answers = ["Stop"]
        assert await editor.send_prompt("Spend.", call_bash("true")) == "max_turn_requests"
        assert editor.permission_requests[0].title.startswith("This turn has cost $")
        assert "cost limit" in editor.get_messages()[-1]

    async def run_session():
        async with connect_editor(harness, elicitation={"form": {}}, session={"notices": {}}) as editor:
            await editor.open_session()
            await check_cancellation(editor)
            await check_approvals_and_questions(editor)
            await check_plan_review(editor)
            await check_model_switch_and_cost_limit(editor)

    asyncio.run(run_session())


def test_sessions_require_trust_and_api_key_and_run_concurrently_until_sigterm(harness):
    env_file_text = "".join(f"{name}={harness.env.pop(name)}\n" for name in ("DEEPSEEK_API_KEY", "DEEPSEEK_BASE_URL"))
    second_project = harness.root / "second"
    second_project.mkdir()
    harness.write_file("stdio_plugin.py", STDIO_PLUGIN)
    builtin_names = [f"@deepseek-ai/dsh-{name}" for name in ("acp-demo", "llm-deepseek", "bash-local")]
    harness.write_file("cordis.yml", json.dumps([{"name": name} for name in ("./stdio_plugin.py", *builtin_names)]))
    server_script = shutil.copy(MCP_SERVER_SCRIPT, harness.cwd)
    mcp_server = schema.McpServerStdio(
        name="editor",
        command=sys.executable,
        args=[server_script, ".", "stubborn"],
        env=[schema.EnvVariable(name="COLOR", value="teal")],
    )
    harness.configure_entry("sandbox", mode="off")  # Without a PID namespace, commands report their host pids.
    command_pid_paths = [harness.cwd / "pid", second_project / "pid"]

    async def run_sessions():
        async with connect_editor(harness, "--trust", "--max-steps", "2") as editor:
            assert "must be an absolute path" in await capture_error(editor.open_session("workspace"))
            assert f"run `dsh config --trust` in {harness.cwd}" in await capture_error(editor.open_session())
            harness.create_dsh(trust=True)
            error = await capture_error(editor.open_session())
            assert error.startswith("-32000 No API key is set. Add the line DEEPSEEK_API_KEY=")
            (get_user_config_directory() / ".env").write_text(env_file_text)
            first_session_id = await editor.open_session(mcp_servers=[mcp_server])
            second_session_id = await editor.open_session(second_project)

            mcp_tool_name = "editor_peek"
            mcp_call = call_tool(mcp_tool_name, variable="COLOR")
            await editor.send_prompt("/tmp is full", mcp_call, DONE_REPLY, session_id=first_session_id)
            assert harness.tool_results == ["teal"]
            assert "read" not in get_tool_names(harness.requests[-1])

            assert "Did you mean /undo?" in await capture_error(editor.send_prompt("/undoo"))
            error = await capture_error(editor.send_prompt("Go.", ScriptedReply("No such model.", status_code=404)))
            assert error.startswith("-32603")
            assert await editor.send_prompt("Go.", call_bash("date +%N")) == "max_turn_requests"
            assert mcp_tool_name not in get_tool_names(harness.requests[-1])

            blocking_call = call_bash("sleep 200 & echo $! > pid; wait")
            turns = asyncio.gather(
                editor.send_prompt("Go.", blocking_call, session_id=first_session_id),
                editor.send_prompt("Go.", blocking_call, session_id=second_session_id),
                return_exceptions=True,
            )
            await wait_until_async(lambda: all(harness.read_completed_output(path) for path in command_pid_paths))
            editor.process.terminate()
            await turns
            assert await editor.process.wait() == 143

    asyncio.run(run_sessions())
    for pid_path in (*command_pid_paths, "server.pid"):
        assert not is_process_alive(harness.read_completed_output(pid_path))
    assert harness.read_records()[-1]["status"] == "interrupted"
    assert "from print\nfrom a child\n" in (harness.root / "stderr").read_text()
