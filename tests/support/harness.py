"""The test harness, builders for scripted tool calls, and polling helpers."""

import asyncio
import json
import os
import stat
import subprocess
import sys
import time

import psutil

from dsh_cli.api import Dsh, Question
from dsh_cli.plugins.delegation.subagent.service import SUBAGENT_ROLE_PROMPT
from tests.support.fake_model_server import ScriptedReply
from tests.support.forked_process import DSH_COMMAND, ForkedProcess

DONE_REPLY = ScriptedReply("Done.")
_RUN_TIMEOUT_SECONDS = 100


def call_tool(name, /, **arguments):
    """Return a reply that calls the tool `name` with `arguments`."""
    return ScriptedReply(calls=[(name, arguments)])


def call_bash(command, **arguments):
    """Return a reply that runs `command` with the bash tool."""
    return call_tool("bash", command=command, **arguments)


def call_workflow(script):
    """Return a reply that runs `script` with the workflow tool."""
    return call_tool("workflow", script=script)


def combine_calls(*replies):
    """Return one reply with the tool calls of all `replies`."""
    return ScriptedReply(calls=[call for reply in replies for call in reply.calls])


def get_tool_names(request):
    """Return the names of the tools that `request` offers to the model."""
    return [tool["function"]["name"] for tool in request.body.get("tools", ())]


def wait_until(condition, timeout_seconds=30):
    """Poll until `condition()` is true. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} s"
        time.sleep(0.02)


async def wait_until_async(condition):
    """Poll until `condition()` is true, without blocking the event loop. Raise TimeoutError after 30 seconds."""
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def run_interrupted_turn(agent, when, prompt="Go."):
    """Start a turn with `prompt`, interrupt it once `when()` is true, and return its Outcome."""
    turn_task = asyncio.create_task(agent.run(prompt))
    await wait_until_async(when)
    agent.interrupt()
    return await turn_task


def is_process_alive(pid):
    """Return whether the process `pid`, an int or a string, exists and is not a zombie."""
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Harness:
    """Runs dsh against `server`, with a home directory and a git workspace that it creates under `root`."""

    def __init__(self, root, server):
        self.root = root
        self.server = server
        self.cwd = root / "workspace"
        self.home = root / "home"
        self.home.mkdir()
        (self.home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.invalid\n")
        subprocess.run(["git", "init", "-q", self.cwd], check=True)
        self.env = {
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "HOME": str(self.home),
            "DEEPSEEK_API_KEY": "sk-for-deepseek",
            "DEEPSEEK_BASE_URL": server.url,
            "HF_ENDPOINT": server.url.removesuffix("/v1"),
        }
        self.events = []  # The events of all agents that `run_scenario` has run.
        self.processes = []  # The CLI processes to kill after the test.
        # The answers to Question events, in order. Each is a substring of an option, free text, or a function that
        # returns either. None in place of the list makes the agent non-interactive.
        self.user_answers = None
        self.dsh_options = {}  # Default keyword arguments for Dsh.
        self._entry_options = {"llm-deepseek": {"retryDelayMs": 1}}

    @property
    def requests(self):
        """The model requests that the server has received."""
        return self.server.requests

    @property
    def tool_results(self):
        """The texts of the tool results in the last model request."""
        return self.requests[-1].tool_results

    def write_file(self, name, content=""):
        """Write text or bytes to `name`, which is absolute or relative to the workspace. Return the path."""
        path = self.cwd / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def read_completed_output(self, name):
        """Return the stripped text of the file `name`, or "" until it exists and ends with a newline."""
        path = self.cwd / name
        if not path.exists():
            return ""
        text = path.read_text()
        return text.strip() if text.endswith("\n") else ""

    def snapshot_workspace(self):
        """Return {relative path: (mode string, content)} for the workspace, excluding .git and .sessions.

        The content is the target of a symlink, the bytes of a regular file, and otherwise False.
        """
        snapshot = {}
        for path in self.cwd.rglob("*"):
            if ".git" in path.parts or ".sessions" in path.parts:
                continue
            if path.is_symlink():
                content = path.readlink()
            elif path.is_file():
                content = path.read_bytes()
            else:
                content = False
            snapshot[str(path.relative_to(self.cwd))] = (stat.filemode(path.lstat().st_mode), content)
        return snapshot

    def run_git(self, *arguments):
        """Run git in the workspace, and return its stripped stdout. Raise CalledProcessError if it fails."""
        result = subprocess.run(["git", *arguments], cwd=self.cwd, env=self.env, check=True, capture_output=True)
        return result.stdout.decode().strip()

    def commit_all(self):
        """Commit all changes in the workspace, even if there are none."""
        self.run_git("add", "-A")
        self.run_git("commit", "-qm", "Start", "--allow-empty")

    def configure_entry(self, entry, **config):
        """Set options of the entry with id `entry` in the user configuration of subsequent runs."""
        self._entry_options.setdefault(entry, {}).update(config)

    def write_trusted_config(self, settings):
        """Write the YAML text `settings` to the project's cordis.yml, and trust it."""
        self.write_file("cordis.yml", settings)
        self.create_dsh(trust=True)

    def set_agent_replies(self, *replies, respond_to_subagent):
        """Answer the top-level agent with `replies` in order, and subagents with `respond_to_subagent(request)`."""
        self.server.set_replies(*replies)
        respond_to_top_level_agent = self.server.respond

        def route_request(request):
            if SUBAGENT_ROLE_PROMPT in request.text:
                return respond_to_subagent(request)
            return respond_to_top_level_agent(request)

        self.server.respond = route_request

    def list_session_logs(self):
        """Return the paths of the session logs, with the most recently modified last."""
        return sorted((self.cwd / ".sessions").glob("*.jsonl"), key=lambda path: path.stat().st_mtime_ns)

    def read_records(self, kind=None):
        """Return the records of the most recently modified session log. `kind` filters by their `type` field."""
        log_path = self.list_session_logs()[-1]
        records = [json.loads(line) for line in log_path.read_bytes().splitlines()]
        return [record for record in records if kind is None or record["type"] == kind]

    def write_user_config(self):
        """Write the options from `configure_entry` to the user's cordis.yml."""
        entries = [{"id": entry_id, "config": options} for entry_id, options in self._entry_options.items()]
        self.write_file(self.home / ".config/dsh-cli/cordis.yml", json.dumps(entries))

    def create_dsh(self, **options):
        """Write the user configuration, and return a Dsh for the workspace. `options` override `dsh_options`."""
        self.write_user_config()
        return Dsh(self.cwd, environ=self.env, **(self.dsh_options | options))

    def run_scenario(self, scenario, *replies, resume=False, **session_options):
        """Return the result of `await scenario(agent)`, for an agent of the Python API that is kept in `self.agent`.

        Any `replies` replace the server's script. `session_options` go to `Dsh.start`, or `Dsh.resume` with `resume`.
        """

        async def main():
            async with self.create_dsh() as dsh:
                self.agent = dsh.resume(**session_options) if resume else dsh.start(**session_options)
                self.agent.attended = self.user_answers is not None
                self.agent.listen(self._handle_event)
                return await asyncio.wait_for(scenario(self.agent), _RUN_TIMEOUT_SECONDS)

        if replies:
            self.server.set_replies(*replies)
        return asyncio.run(main())

    def _handle_event(self, _agent, event):
        """Record `event`, and answer it if it is a Question."""
        self.events.append(event)
        if isinstance(event, Question):
            event.answer.set_result(self._pop_user_answer(event.options))

    def _pop_user_answer(self, options):
        """Return the first of `options` that contains the next of `user_answers`, or else that answer itself."""
        answer = self.user_answers.pop(0) if self.user_answers else None
        if callable(answer):
            answer = answer()
        if not answer:
            return answer
        return next((option for option in options if answer in option), answer)

    def run_turn(self, *replies, task="Do the task.", **options):
        """Run one turn with the prompt `task`, and return its Outcome. `options` go to `run_scenario`."""
        return self.run_scenario(lambda agent: agent.run(task), *replies, **options)

    def run_successful_turn(self, *replies, **options):
        """Run a turn of `replies` followed by DONE_REPLY, assert that it succeeds, and return `tool_results`."""
        outcome = self.run_turn(*replies, DONE_REPLY, **options)
        assert (outcome.status, outcome.text) == ("done", "Done."), outcome
        assert not self.server.validation_errors, self.server.validation_errors
        return self.tool_results

    def get_events(self, kind):
        """Return the recorded events that are instances of `kind`."""
        return [event for event in self.events if isinstance(event, kind)]

    def fork_cli(self, *arguments, extra_env=(), **options):
        """Start `dsh *arguments`, and return its ForkedProcess. `options` go to ForkedProcess."""
        self.write_user_config()
        process = ForkedProcess(arguments, self.cwd, self.env | dict(extra_env), **options)
        self.processes.append(process)
        return process

    def spawn_cli(self, *arguments, **options):
        """Start `dsh *arguments` in a new interpreter with piped output, and return its Popen. `options` go to it."""
        self.write_user_config()
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.cwd}
        process = subprocess.Popen([*DSH_COMMAND, *arguments], env=self.env, encoding="utf-8", **(defaults | options))
        self.processes.append(process)
        return process

    def run_python(self, script):
        """Run the Python file `script` in the workspace, and return its CompletedProcess."""
        return subprocess.run([sys.executable, script], cwd=self.cwd, env=self.env, capture_output=True, text=True)

    def run_cli(self, *arguments, input=None, cold=False, **options):
        """Run `dsh *arguments`, assert that stderr has no traceback, and return a CompletedProcess.

        `input` for stdin, or any Popen `options`, select `spawn_cli` instead of the faster `fork_cli`.
        """
        if options or input is not None:
            stdin_options = {} if input is None else {"stdin": subprocess.PIPE}
            process = self.spawn_cli(*arguments, **stdin_options, **options)
            stdout, stderr = process.communicate(input, timeout=_RUN_TIMEOUT_SECONDS)
        else:
            process = self.fork_cli(*arguments, cold=cold)
            stdout, stderr = process.communicate()
        self.processes.remove(process)
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)
