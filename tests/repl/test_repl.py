"""The REPL's output, start-up and shutdown, tested on a pseudo-terminal."""

import re
import select
import shlex
import shutil
import signal
import socket
import stat
import subprocess
import termios
import threading

import pytest

from dsh_cli.util.paths import get_user_config_directory
from tests.support.fake_model_server import ScriptedReply
from tests.support.harness import (
    DONE_REPLY,
    DSH_COMMAND,
    call_bash,
    call_tool,
    combine_calls,
    is_process_alive,
    wait_until,
)
from tests.support.terminal import ENTER, TERMINAL_INJECTION_TEXT, encode_ctrl_key

WAIT_FOR_RELEASE_COMMAND = "until [ -e release ]; do sleep 0.05; done"
ACTIVITY_LABEL = "Working"  # Displayed only while a turn is running.
BRACKETED_PASTE_MODE = 2004
SYNCHRONIZED_OUTPUT_MODE = 2026

# The /ask command emits a notice during its first question, and makes the rendering of its second question raise.
RENDER_FAILURE_PLUGIN = """
import asyncio
from dsh_cli.api import Notice
from {module_name} import {class_name}

async def ask_questions(agent, _):
    asyncio.get_running_loop().call_later(0.05, agent.emit, Notice("Meanwhile."))
    await agent.ask_user("Which?", "This", "That")
    {class_name}._render_rows = lambda *_: 1 / 0
    await agent.ask_user("And now?", "This")

def apply(ctx):
    ctx.add_command("ask", ask_questions)
"""


def call_todo_write(*statuses):
    todos = [{"content": f"Step {number}", "status": status} for number, status in enumerate(statuses, 1)]
    return call_tool("todo_write", todos=todos)


def assert_terminal_modes_restored(repl):
    """Assert that the cursor is visible, and that each private mode was reset after it was last set."""
    assert not repl.screen.cursor.hidden
    for mode in (BRACKETED_PASTE_MODE, SYNCHRONIZED_OUTPUT_MODE):
        assert repl.raw_output.rfind(f"\x1b[?{mode}l") > repl.raw_output.rfind(f"\x1b[?{mode}h")


def test_long_reply_is_printed_once_with_highlighting_and_reasoning_is_expandable(harness, terminal):
    code_lines = [f"value_{index} = {index}" for index in range(60)]
    reply_text = "\n".join(
        [f"Use **{TERMINAL_INJECTION_TEXT}** and <T>.", "", "```python", *code_lines, "return", "```", "", "- the end"]
    )
    reasoning = f"{'Hm. ' * 80}\nA late thought."
    harness.server.set_replies(ScriptedReply(reply_text, reasoning=reasoning, seconds_per_chunk=0.005))
    repl = terminal("chat", "Show me.")
    repl.wait_for_text("• the end", "deepseek-flash · workspace-write", "% cached", "$0.000")
    assert "A late thought." not in repl.text
    assert "\x1b[35mreturn" in repl.raw_output
    repl.press_keys(encode_ctrl_key("o"))
    repl.wait_for_text("A late thought.")
    assert repl.exit_repl() == 0
    assert [line for line in repl.lines if line.startswith("value_")] == code_lines
    assert "[/tmp/x] list[str] ␛[2J␛]0;title␇" in repl.text
    assert "\x1b[2J" not in repl.raw_output
    assert "\a" not in repl.raw_output
    assert f"dsh resume {harness.list_session_logs()[0].stem}" in repl.text


@pytest.mark.skipif(not shutil.which("tmux"), reason="requires tmux, which rewraps lines when it is resized")
def test_resize_during_streaming_does_not_lose_or_duplicate_lines(harness):
    def run_tmux(*arguments):
        argv = ["tmux", "-u", "-f", "/dev/null", "-S", harness.root / "tmux", *arguments]
        return subprocess.run(argv, cwd=harness.cwd, env=harness.env, capture_output=True, text=True).stdout

    def capture_scrollback():
        return run_tmux("capture-pane", "-pJ", "-S", "-")

    def has_turn_ended():
        screen_text = run_tmux("capture-pane", "-pJ")
        return "L299" in screen_text and ACTIVITY_LABEL not in screen_text

    lines = [f"L{index:03} {'some words that fill the row ' * 3}" for index in range(300)]
    harness.server.set_replies(ScriptedReply("\n".join(lines), chunk_chars=41, seconds_per_chunk=0.003))
    run_tmux("new", "-d", "-x", "100", "-y", "24", shlex.join([*DSH_COMMAND, "chat", "Go."]))
    try:
        for resize_index in range(20):
            line_label = f"L{resize_index * 14:03}"
            wait_until(lambda line_label=line_label: line_label in capture_scrollback())
            run_tmux("resize-window", "-x", str(50 + resize_index * 37 % 60))
        wait_until(has_turn_ended)
        assert re.findall(r"L\d{3}", capture_scrollback()) == [line[:4] for line in lines]
    finally:
        run_tmux("kill-server")


def test_tool_calls_display_progress_diffs_and_todos_at_60_columns(harness, terminal):
    harness.write_file("a.py", "one\ntwo\n")
    harness.server.set_replies(
        call_todo_write("completed", "in_progress"),
        combine_calls(
            call_tool("read", file_path="a.py"), call_tool("edit", file_path="a.py", old_string="two", new_string="2")
        ),
        call_tool("write", file_path=f"b{TERMINAL_INJECTION_TEXT}".replace("/", ""), content=TERMINAL_INJECTION_TEXT),
        call_bash("printf '[/out] list[int] \\033[2J\\033]0;title\\007\\n' | tr a-z A-Z"),
        call_tool("read", file_path="a.py", **{"[/bad]": 1}),
        call_bash(f"seq 101 120; {WAIT_FOR_RELEASE_COMMAND}; rm release; sed -i s/one/uno/ a.py; exit 3"),
        DONE_REPLY,
    )
    repl = terminal("chat", "Go.", columns=60)
    repl.wait_for_text("│ 120", "☑ Step 1", "▶ Step 2", ACTIVITY_LABEL)
    repl.wait_until(lambda: re.search(r"bash seq .* · [1-9]\d* s", repl.text))
    harness.write_file("release")
    repl.wait_for_text("Done.", "● read a.py · 2 lines", "● edit a.py · +1 -1", "    2 + 2", "exit code 3", "1 + uno")
    repl.wait_for_text("[/OUT] LIST[INT]", "[/bad]")
    assert re.search(r"\x1b\[(1;)?31mtwo", repl.raw_output)
    assert "101" not in repl.text.replace("seq 101", "")
    repl.press_keys(encode_ctrl_key("o"))
    repl.wait_for_text("\n101\n")
    assert "\x1b[2J" not in repl.raw_output
    assert "\x1b]0" not in repl.raw_output
    repl.wait_for_text("deepseek-flash", "workspace-write", "% context", "% cached", "$0.0")


def test_subagent_tree_updates_live_and_retry_displays_reason_and_delay(harness, terminal):
    release_inner_subagent = threading.Event()
    rate_limit_replies = [ScriptedReply("Too many requests", status_code=429, headers={"Retry-After": "1"})]

    def respond_to_request(request):
        if rate_limit_replies:
            return rate_limit_replies.pop()
        if request.last_content == "Go.":
            return combine_calls(*(call_tool("subagent", prompt=name, description=name) for name in ("Quick", "Slow")))
        if request.last_content == "Slow":
            return call_tool("subagent", prompt="Inner")
        if request.last_content == "Inner":
            release_inner_subagent.wait(30)
        return DONE_REPLY

    harness.server.respond = respond_to_request
    repl = terminal("chat", "Go.")
    repl.wait_for_text("Too many requests", "Retrying in 1 s")
    repl.wait_for_text("3 subagents · 1 of 3 finished")
    tree_pattern = r"├ ✓ Quick +1\.\dk tokens.* done\n +└ . Slow .*subagent Inner\n +└ . Inner"
    repl.wait_until(lambda: re.search(tree_pattern, repl.text))
    release_inner_subagent.set()
    repl.wait_for_text("● 3 subagents", "Done.")
    assert repl.text.count("3 subagents") == 1


@pytest.mark.parametrize(
    ("environment", "forbidden_pattern"),
    [
        pytest.param({"NO_COLOR": "1"}, r"\x1b\[(\d+;)*[349]\d(;\d+)*m", id="no_color"),
        pytest.param({"TERM": "dumb"}, r"\x1b", id="dumb_terminal"),
    ],
)
def test_plain_terminal_receives_no_unsupported_escape_sequences(harness, terminal, environment, forbidden_pattern):
    harness.server.set_replies(
        call_tool("write", file_path="a", content="new\n"), call_bash("git reset --hard"), ScriptedReply("# `Done.`")
    )
    repl = terminal(**environment)
    repl.submit_line("Go.")
    repl.select_option("Reject")
    repl.wait_for_text("1 + new", "declined", "Done.")
    assert repl.exit_repl() == 0
    assert not re.search(forbidden_pattern, repl.raw_output)


def test_resume_picker_searches_previews_and_restores_a_session(harness, terminal):
    harness.run_turn(call_todo_write("completed", "pending"), ScriptedReply("The old answer."), task="The old task.")
    old_session_id = harness.list_session_logs()[0].stem
    harness.run_successful_turn(task="A newer task.")
    repl = terminal("resume")
    repl.wait_for_text("s ago  A newer task.", "1 of 2")
    repl.press_keys("OLD")
    repl.wait_for_text("│ The old answer.", "1 of 1")
    repl.press_keys(ENTER)
    repl.wait_for_text("› The old task.", "\nThe old answer.", "☐ Step 2", "% cached")
    repl.submit_line("More.")
    repl.wait_for_text("Done.")
    assert harness.requests[-1].has_prefix(harness.requests[1])

    repl.submit_line("/new")
    repl.wait_for_text("Started a new session.", f"dsh resume {old_session_id}")
    repl.submit_line("Start over.")
    repl.wait_until(lambda: harness.requests[-1].last_content == "Start over.")
    assert "The old task." not in harness.requests[-1].text
    repl.submit_line(f"/resume {old_session_id[:6]}")
    repl.wait_for_text(f"Resumed session {old_session_id}")
    repl.submit_line("/quit")
    assert repl.wait_for_exit() == 0
    assert len(harness.list_session_logs()) == 3


def test_startup_prompts_for_trust_and_api_key_and_an_unused_session_is_not_saved(harness, terminal):
    del harness.env["DEEPSEEK_API_KEY"], harness.env["DEEPSEEK_BASE_URL"]
    harness.env["https_proxy"] = harness.server.url  # An unexpected request to the default server stays on loopback.
    harness.write_file("cordis.yml", "- {id: stdio-agent, config: {welcome: Welcome aboard.}}")
    repl = terminal()
    repl.wait_for_text("Trust this configuration?")
    repl.press_keys("y" + ENTER)
    repl.wait_for_text("--persona echo", "API key:")
    repl.press_keys("sk-typed-at-the-prompt" + ENTER)
    repl.wait_for_text("Welcome aboard.")
    assert repl.exit_repl() == 0
    assert "sk-typed" not in repl.raw_output
    assert not harness.list_session_logs()
    env_path = get_user_config_directory() / ".env"
    assert stat.S_IMODE(env_path.stat().st_mode) == 0o600

    harness.env["DEEPSEEK_BASE_URL"] = harness.server.url
    harness.run_successful_turn()
    assert harness.requests[0].headers["authorization"] == "Bearer sk-typed-at-the-prompt"


def test_startup_does_not_use_the_network_or_wait_for_mcp_servers(harness, terminal):
    unresponsive_server = {"command": "sh", "args": ["-c", "echo up > started; exec sleep 200"]}
    harness.configure_entry("mcp", servers={"unresponsive": unresponsive_server}, startTimeoutMs=200_000)
    with socket.create_server(("127.0.0.1", 0)) as proxy_socket:
        harness.env["all_proxy"] = f"http://127.0.0.1:{proxy_socket.getsockname()[1]}"
        repl = terminal(cold=True)
        repl.wait_until(lambda: harness.read_completed_output("started"))
        repl.submit_line("!echo $((6 * 7))x")
        repl.wait_for_text("\n42x")
        assert repl.exit_repl() == 0
        sockets_with_connections, _, _ = select.select([proxy_socket], [], [], 0)
        assert not sockets_with_connections


@pytest.mark.parametrize(
    ("flags", "sends_sigterm", "expected_exit_code"),
    [pytest.param([], True, 143, id="sigterm"), pytest.param(["--persona", "unknown"], False, 2, id="usage_error")],
)
def test_terminal_state_is_restored_on_exit(harness, terminal, flags, sends_sigterm, expected_exit_code):
    harness.server.set_replies(call_bash("echo $$ > pid; sleep 200"))
    repl = terminal("chat", "Wait.", *flags)
    if sends_sigterm:
        repl.wait_until(lambda: harness.read_completed_output("pid"))
        repl.process.send_signal(signal.SIGTERM)
    assert repl.wait_for_exit() == expected_exit_code
    expected_flags = termios.ECHO | termios.ICANON | termios.ISIG
    local_mode_flags = termios.tcgetattr(repl.pty_master.child_fd)[3]
    assert local_mode_flags & expected_flags == expected_flags
    assert "Traceback" not in repl.raw_output
    assert_terminal_modes_restored(repl)


def test_closing_the_terminal_terminates_dsh_and_its_commands(harness, terminal):
    harness.server.set_replies(call_bash("echo $$ > pid; sleep 200"))
    repl = terminal("chat", "Wait.")
    repl.wait_until(lambda: harness.read_completed_output("pid"))
    command_pid = harness.read_completed_output("pid")
    repl.pty_master.close()
    wait_until(lambda: not is_process_alive(command_pid) and not is_process_alive(repl.process.pid))
    harness.run_successful_turn(resume=True)


def test_piped_lines_are_messages_and_never_run_as_shell_commands(harness):
    result = harness.run_cli("chat", "--persona", "echo", input="echo one\n\n!touch created\n/cots\necho two\n")
    assert result.returncode == 0
    assert "The tool said: ECHO: ONE" in result.stdout
    assert "The tool said: ECHO: TWO" in result.stdout
    assert "Did you mean /cost?" in result.stdout
    assert not (harness.cwd / "created").exists()
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize(
    ("module_name", "class_name"), [("terminal.dialogs", "ChoiceDialog"), ("questions", "QuestionPresenter")]
)
def test_notice_is_deferred_during_a_question_and_render_error_exits(harness, terminal, module_name, class_name):
    plugin_source = RENDER_FAILURE_PLUGIN.format(module_name=f"dsh_cli.repl.{module_name}", class_name=class_name)
    harness.write_file("render_failure.py", plugin_source)
    harness.write_trusted_config("- name: ./render_failure.py")
    repl = terminal("chat", "/ask")
    repl.select_option("That")
    assert repl.wait_for_exit() == 1
    assert "dsh: ZeroDivisionError" in repl.text
    assert "Traceback" not in repl.raw_output
    assert "? Which?\n→ That\n\n! Meanwhile." in repl.text
    assert_terminal_modes_restored(repl)
