"""Generates repl.svg, a screenshot of the real REPL working on real files in tmux, with scripted model replies.

Run from the repository root, with the dev extra and tmux installed:

    python -m docs.picture
"""

import io
import re
import shlex
import subprocess
import tempfile
import threading
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

from tests.support.fake_model_server import FakeModelServer, ScriptedReply
from tests.support.harness import (
    DSH_COMMAND,
    Harness,
    call_bash,
    call_tool,
    combine_calls,
    is_process_alive,
    wait_until,
)

OUTPUT_PATH = Path(__file__).with_name("repl.svg")
COLUMN_COUNT = 92
ROW_COUNT = 40
PROMPT = "@fields.py drops the last field of a line. Fix it, and check what depends on that."
SOURCE_CODE = """def split(line):
    fields, current = [], ""
    for char in line:
        if char == ",":
            fields.append(current)
        current = "" if char == "," else current + char
    return fields
"""
TEST_CODE = """import unittest
from fields import split

class SplitTest(unittest.TestCase):
    def test_last_field(self):
        self.assertEqual(split("a,b"), ["a", "b"])
"""


def create_replies_by_prompt(screen_captured):
    """Return the replies for each agent, keyed by its prompt. One subagent runs until `screen_captured` is set."""

    def reply_after_capture():
        screen_captured.wait(60)
        return ScriptedReply("One caller.")

    edit_reply = call_tool(
        "edit", file_path="fields.py", old_string="return fields", new_string="return [*fields, current]"
    )
    edit_reply.text = "`split` appends a field only when it reaches a comma, so **the last field** is dropped."
    edit_reply.reasoning = "Nothing follows the loop, so the final value of current is never appended."
    todos = [
        {"content": "Fix split", "status": "completed"},
        {"content": "Check the callers and the docs", "status": "in_progress"},
    ]
    delegation_reply = combine_calls(
        call_tool("todo_write", todos=todos),
        call_tool("subagent", prompt="callers", description="Find the callers"),
        call_tool("subagent", prompt="docs", description="Check the docs"),
    )
    return {
        PROMPT: [edit_reply, call_bash("python3 -m unittest"), delegation_reply],
        "callers": [call_bash("grep -rn 'split(' ."), reply_after_capture],
        "docs": [call_bash("ls"), ScriptedReply("There are no docs.")],
    }


def capture_screen(harness):
    """Run the REPL in a private tmux server. Return its screen, with ANSI escapes, while one subagent is running."""

    def run_tmux(*arguments):
        argv = ["tmux", "-u", "-f", "/dev/null", "-S", harness.root / "tmux", *arguments]
        return subprocess.run(argv, cwd=harness.cwd, env=harness.env, capture_output=True, text=True).stdout

    def wait_for_pattern(pattern):
        wait_until(lambda: re.search(pattern, run_tmux("capture-pane", "-p")))

    run_tmux("new", "-d", "-x", str(COLUMN_COUNT), "-y", str(ROW_COUNT), shlex.join([*DSH_COMMAND, "chat"]))
    dsh_pid = int(run_tmux("display-message", "-p", "#{pane_pid}"))
    try:
        wait_for_pattern("context")
        run_tmux("send-keys", "-l", PROMPT, ";", "send-keys", "Enter")
        wait_for_pattern(r"1 of 2 finished\n.*tokens · 2 s")
        run_tmux("send-keys", "-l", "Then add a test for an empty line")
        wait_for_pattern("empty line")
        return run_tmux("capture-pane", "-p", "-e")
    finally:
        run_tmux("kill-server")
        # dsh writes to the workspace while it shuts down, which would make the deletion of the workspace fail.
        wait_until(lambda: not is_process_alive(dsh_pid))


def render_svg(screen):
    """Convert the ANSI text `screen` to an SVG document that uses locally installed fonts."""
    console = Console(record=True, file=io.StringIO(), width=COLUMN_COUNT)
    console.print(Text.from_ansi(screen.rstrip()))
    template = re.sub(r"(?s)\s*@font-face \{\{.*?\}\}", "", CONSOLE_SVG_FORMAT)
    template = template.replace("Fira Code,", "Menlo, 'DejaVu Sans Mono', Consolas,")
    template = template.replace("<svg ", '<svg xml:space="preserve" ', 1)
    return console.export_svg(title="A scripted conversation", code_format=template, unique_id="dsh")


def main():
    screen_captured = threading.Event()
    replies_by_prompt = create_replies_by_prompt(screen_captured)

    def respond(request):
        prompt = next(message["content"] for message in request.messages if message["content"] in replies_by_prompt)
        step_index = sum(message["role"] == "assistant" for message in request.messages)
        reply = replies_by_prompt[prompt][step_index]
        if callable(reply):
            reply = reply()
        if reply.reasoning == ScriptedReply.reasoning:
            reply.reasoning = ""  # Keep the fake server's default reasoning text out of the screenshot.
        return reply

    with tempfile.TemporaryDirectory() as root, FakeModelServer() as server:
        harness = Harness(Path(root).resolve(), server)
        harness.cwd = harness.cwd.rename(harness.home / "fields")
        harness.run_git("branch", "-m", "main")
        harness.write_file("fields.py", SOURCE_CODE)
        harness.write_file("test_fields.py", TEST_CODE)
        server.respond = respond
        screen = capture_screen(harness)
        screen_captured.set()

    OUTPUT_PATH.write_text(render_svg(screen), encoding="utf-8")


if __name__ == "__main__":
    main()
