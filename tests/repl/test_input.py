"""Keyboard input in the REPL, tested on a pseudo-terminal."""

import stat

import pytest

from dsh_cli.util.paths import get_user_state_directory
from tests.support.fake_model_server import ScriptedReply
from tests.support.harness import DONE_REPLY, call_bash, call_tool, is_process_alive
from tests.support.terminal import DOWN, ENTER, ESC, TAB, TERMINAL_INJECTION_TEXT, UP, encode_ctrl_key, encode_paste

BACKSPACE = "\x7f"
APPROVAL_PROMPT = "Allow it?"
FREE_TEXT_OPTION = "Type another answer"
# The command tries to read stdin and the terminal, writes its pid, and blocks until the file `release` exists.
BLOCKING_CALL = call_bash("cat; read line </dev/tty; echo $$ > pid; until [ -e release ]; do sleep 0.05; done")


def wait_for_request(harness, repl, request_number):
    """Wait for model request `request_number` (1-based), and return the content of its last message."""
    repl.wait_until(lambda: len(harness.requests) >= request_number)
    return harness.requests[request_number - 1].last_content


def test_enter_steers_the_current_turn_and_tab_queues_the_next_turn(harness, terminal):
    harness.server.set_replies(BLOCKING_CALL, ScriptedReply("First done."), ScriptedReply("Second done."))
    repl = terminal("chat", "Wait.")
    repl.wait_until(lambda: harness.read_completed_output("pid"))
    repl.press_keys("Afterwards.", TAB, "Now." + ENTER, "/cost" + ENTER)
    repl.wait_for_text("queued: Afterwards.", "steering: Now.", "1 request")
    harness.write_file("release")
    repl.wait_for_text("Second done.")
    assert [request.last_content for request in harness.requests] == ["Wait.", "Now.", "Afterwards."]
    assert harness.requests[2].has_prefix(harness.requests[1])
    assert not harness.server.validation_errors


@pytest.mark.parametrize("interrupt_key", [ESC, encode_ctrl_key("c")])
def test_interrupt_returns_unsent_messages_to_the_editor(harness, terminal, interrupt_key):
    harness.write_file("wrong.txt", "not for the model")
    harness.server.set_replies(BLOCKING_CALL, DONE_REPLY)
    repl = terminal("chat", "Wait.")
    repl.wait_until(lambda: harness.read_completed_output("pid"))
    repl.press_keys("Steer @wrong.txt" + ENTER, "Queued", TAB, "Draft")
    repl.wait_until(lambda: len(harness.read_records("note")) == 2)
    repl.press_keys(interrupt_key)
    repl.wait_for_text("Interrupted.", "› Steer @wrong.txt\n  Queued\n  Draft")
    assert not is_process_alive(harness.read_completed_output("pid"))
    assert len(harness.requests) == 1

    repl.wait_for_input_line("  Draft")
    repl.press_keys(encode_ctrl_key("c"), "Other." + ENTER)
    assert wait_for_request(harness, repl, 2) == "Other."
    assert not harness.server.validation_errors
    assert "Steer" not in harness.requests[1].text
    assert "not for the model" not in harness.requests[1].text


def test_paste_is_a_single_draft_and_is_sent_verbatim(harness, terminal):
    repl = terminal()
    repl.wait_for_prompt()
    bracketed_paste = encode_paste("你好\n第二行")
    unbracketed_paste = "你好\r第二行"
    for request_number, paste in enumerate((bracketed_paste, unbracketed_paste), 1):
        repl.press_keys(paste)
        repl.wait_for_input_line("  第二行")
        repl.read_for_seconds(0.1)
        assert len(harness.requests) == request_number - 1
        repl.press_keys(ENTER)
        assert wait_for_request(harness, repl, request_number) == "你好\n第二行"
        repl.wait_for_prompt()

    harness.write_file("named.txt", "not attached")
    pasted_text = "\n".join(["!touch created @named.txt", *(f"\tline {index} 宽" for index in range(39))])
    crlf_paste = encode_paste(pasted_text.replace("\n", "\r\n"))
    repl.press_keys(encode_paste("x\n" * 50), BACKSPACE, "前前", crlf_paste, "后后")
    repl.wait_for_text("› 前前[40 pasted lines]后后")
    repl.press_keys(ENTER)
    assert wait_for_request(harness, repl, 3) == f"前前{pasted_text}后后"
    repl.submit_line(encode_paste(pasted_text))
    assert wait_for_request(harness, repl, 4) == pasted_text
    assert not (harness.cwd / "created").exists()
    assert "not attached" not in harness.requests[-1].text


def test_multiline_input_external_editor_and_persistent_history(harness, terminal):
    harness.write_file(".env", "SERVICE_TOKEN=tok-0123456789abcdef\n")
    # The editor appends to the draft, and saves it with a byte order mark and CRLF line endings.
    editor_command = r"""sh -c 'printf "\357\273\277%s, edited\r\nand café\r\n" "$(cat "$0")" > "$0"'"""
    repl = terminal(cold=True, EDITOR=editor_command)
    repl.press_keys("one")  # Typed before start-up has finished.
    repl.wait_for_text("› one")
    repl.press_keys(ESC + ENTER, "two", encode_ctrl_key("g"))
    repl.wait_for_input_line("  and café")
    repl.press_keys(ENTER)
    assert wait_for_request(harness, repl, 1) == "one\ntwo, edited\nand café"
    repl.submit_line(encode_paste("!touch created\n" * 20))
    wait_for_request(harness, repl, 2)
    repl.submit_line("Use tok-0123456789abcdef.")
    wait_for_request(harness, repl, 3)
    assert repl.exit_repl() == 0
    (history_path,) = (get_user_state_directory() / "history").iterdir()
    assert stat.S_IMODE(history_path.stat().st_mode) == 0o600
    assert "tok-0123" not in history_path.read_text()

    repl = terminal()
    repl.wait_for_prompt()
    repl.press_keys(UP)
    repl.wait_for_text("› Use [masked SERVICE_TOKEN")
    repl.press_keys(UP)
    repl.wait_for_text("› [20 pasted lines]")
    repl.press_keys(encode_ctrl_key("c"), encode_ctrl_key("r"), "EDITED")
    repl.wait_for_text("two, edited")
    repl.press_keys(ENTER, ENTER)
    assert wait_for_request(harness, repl, 4) == "one\ntwo, edited\nand café"


def test_completion_attachments_and_user_shell_command(harness, terminal):
    harness.write_file(".gitignore", "build/\n")
    harness.write_file("build/parser_out.py")
    harness.write_file("src/my parser.py", "answer = 42\n")
    harness.write_file("blob", b"\0\1")
    repl = terminal()
    repl.wait_for_prompt()
    repl.press_keys("/cntx")
    repl.wait_for_text("Show context window usage")
    repl.press_keys(TAB, ENTER)
    repl.wait_for_text("Tool list")

    repl.submit_line("!echo $((6 * 7))x")
    repl.wait_for_text("\n42x")

    repl.submit_line("Read @blob")
    repl.wait_for_text("Cannot attach blob", "binary")
    repl.wait_for_input_line("› Read @blob")
    repl.press_keys(encode_ctrl_key("u"), "Ask @someone about @prsr")
    repl.wait_for_text("src/my parser.py")
    assert "parser_out" not in repl.text
    assert not harness.requests
    repl.press_keys(ENTER, "please" + ENTER)
    assert wait_for_request(harness, repl, 1) == 'Ask @someone about @"src/my parser.py" please'
    assert "1: answer = 42" in harness.requests[0].text
    assert "42x" in harness.requests[0].text


def test_type_ahead_does_not_answer_an_approval_prompt(harness, terminal):
    echo_commands = [f"echo line-{index}" for index in range(40)]
    command = "\n".join([*echo_commands, f"echo '{TERMINAL_INJECTION_TEXT}\r'", "git reset --hard"])
    harness.server.set_replies(call_bash("touch created"), call_bash(command), DONE_REPLY)
    repl = terminal("chat", "Go.")
    while APPROVAL_PROMPT not in repl.text:
        repl.press_keys("1")
        repl.read_output()
    repl.press_keys("1", "2", UP, "1")
    repl.wait_for_text(APPROVAL_PROMPT, "Always allow in this project: git reset --hard")
    assert len(harness.requests) == 2
    assert "\a" in repl.raw_output
    screen_text = repl.text
    for echo_command in echo_commands:
        assert f"{echo_command}\n" in screen_text
    assert "[/tmp/x] list[str] ␛[2J␛]0;title␇␍" in screen_text
    assert "\x1b[2J" not in repl.raw_output
    assert "\x1b]0" not in repl.raw_output

    repl.read_for_seconds(0.9)
    repl.press_keys("1", ".")  # A digit that is followed by more typing does not select an option.
    repl.read_for_seconds(0.4)
    assert len(harness.requests) == 2
    repl.press_keys(encode_ctrl_key("u"))
    repl.read_for_seconds(0.9)
    repl.press_keys(ENTER)  # No option is preselected, so Enter has no effect.
    repl.select_option("Reject with feedback")
    repl.wait_for_text("Reject with feedback:")
    repl.press_keys("Keep my work." + ENTER)
    repl.wait_for_text("Done.")
    assert "declined this call with this feedback: Keep my work." in harness.tool_results[1]

    repl.submit_line("/undo")
    repl.select_option("Undo and delete 1 file")
    repl.wait_for_text("1 file changed.", "delete   created")
    assert not (harness.cwd / "created").exists()


def test_ask_user_accepts_an_option_free_text_or_an_interrupt(harness, terminal):
    question_call = call_tool("ask_user", question="Which store?", options=["Files", "SQLite"])
    harness.server.set_replies(question_call, question_call, question_call, DONE_REPLY)
    repl = terminal("chat", "Go.")
    repl.wait_for_text("? Which store?", "2  SQLite", FREE_TEXT_OPTION)
    repl.read_for_seconds(0.5)
    repl.press_keys(DOWN, DOWN, ENTER)
    assert wait_for_request(harness, repl, 2) == "Answer: SQLite"

    repl.wait_until(lambda: repl.text.count("? Which store?") == 2)
    repl.read_for_seconds(0.5)
    repl.press_keys("Neither" + ENTER)
    assert wait_for_request(harness, repl, 3) == "Answer: Neither"

    repl.wait_until(lambda: repl.text.count("? Which store?") == 3)
    repl.press_keys(ESC)
    repl.wait_for_text("Interrupted.")
    assert repl.exit_repl() == 0
    assert FREE_TEXT_OPTION not in repl.text  # The options of a closed dialog do not remain in the scrollback.
