"""Plugin loading from files and packages, services, load errors, and the output of `dsh config` and `dsh doctor`."""

import asyncio
import shutil
import tomllib

import pytest
import yaml

from docs import reference
from dsh_cli.config.trust import UntrustedError
from dsh_cli.core.errors import UsageError
from dsh_cli.util.paths import get_user_config_directory
from tests.support.fake_model_server import ScriptedReply
from tests.support.harness import DONE_REPLY, call_bash, call_tool, get_tool_names
from tests.support.paths import EXAMPLES_DIRECTORY

PROVIDER_PLUGIN = "def apply(ctx, config):\n    ctx.provide('store', config['value'])\n"
CONSUMER_PLUGIN = """
inject = ["store"]
def apply(ctx):
    ctx.add_tool(lambda: ctx.service("store"), name=ctx.id, description="Return the stored value.", access="read")
"""


def test_complete_composition_configures_the_agent_and_is_not_modified(harness):
    plugin_names = ("bash-local", "tool-todo", "fs-policy", "tool-fs", "subagent", "subagent-fork", "tool-workflow")
    harness.write_trusted_config(
        "".join(f"- name: '@deepseek-ai/dsh-{name}'\n" for name in plugin_names)
        + """
- {name: '@cordisjs/plugin-hmr', config: {root: ['.']}}
- {name: '@deepseek-ai/dsh-fs-local', config: {cwd: !!js process.cwd() }}
- {name: '@deepseek-ai/dsh-workflow-workerthread', config: {provider: fork}}
- name: '@deepseek-ai/dsh-tool-subagent'
  config: {provider: fork, toolName: delegate, agentOptions: {model: deepseek-v4-pro}}
- name: '@deepseek-ai/dsh-llm-deepseek'
  config:
    apiKey: !!js process.env.DEEPSEEK_API_KEY
    baseURL: !!js process.env.DEEPSEEK_BASE_URL
- name: '@deepseek-ai/dsh-stdio-demo'
  config:
    persona: Work on {{model}}.
    toolOrder: [write, delegate, '*', bash]
    resumeSessionId: !!js process.env.RESUME_SESSION_ID
"""
    )
    original_config_bytes = (harness.cwd / "cordis.yml").read_bytes()
    harness.server.set_replies(call_tool("delegate", prompt="Help."), DONE_REPLY)
    result = harness.run_cli("run", "First.")
    assert (result.returncode, result.stdout) == (0, "Done.\n")
    first_request, subagent_request, last_request = harness.requests
    expected_tool_order = "write delegate edit job_kill job_output read todo_write workflow bash"
    assert " ".join(get_tool_names(first_request)) == expected_tool_order
    assert first_request.messages[0]["content"] == "Work on deepseek-flash."
    assert subagent_request.body["model"] == "deepseek-v4-pro"

    harness.env["RESUME_SESSION_ID"] = result.stderr.split()[-1]
    assert harness.run_cli("run", "Second.").returncode == 0
    assert harness.requests[-1].has_prefix(last_request)
    assert (harness.cwd / "cordis.yml").read_bytes() == original_config_bytes


def test_echo_example_runs_without_an_api_key(harness):
    shutil.copytree(EXAMPLES_DIRECTORY / "echo-agent", harness.cwd, dirs_exist_ok=True)
    del harness.env["DEEPSEEK_API_KEY"], harness.env["DEEPSEEK_BASE_URL"]
    result = harness.run_cli("chat", "--trust", input="echo héllo\nhi\n")
    assert result.returncode == 0
    assert "It answered: ECHO: HÉLLO" in result.stdout
    assert "You said: hi" in result.stdout


def test_installed_package_adds_a_tool_and_a_command(harness, monkeypatch):
    example_directory = EXAMPLES_DIRECTORY / "word-count"
    project = tomllib.loads((example_directory / "pyproject.toml").read_text())["project"]
    entry_points_text = ""
    for group, entry_points in project["entry-points"].items():
        entry_points_text += f"[{group}]\n"
        entry_points_text += "".join(f"{name} = {target}\n" for name, target in entry_points.items())
    site_directory = harness.root / "site"
    dist_info_directory = site_directory / "dsh_word_count-1.0.0.dist-info"
    harness.write_file(dist_info_directory / "entry_points.txt", entry_points_text)
    harness.write_file(dist_info_directory / "METADATA", "Name: dsh-word-count\nVersion: 1.0.0\n")
    shutil.copy(example_directory / "dsh_word_count.py", site_directory)
    monkeypatch.syspath_prepend(site_directory)

    harness.write_trusted_config("- {name: word-count, config: {minLetters: 2}}")
    assert harness.run_successful_turn(call_tool("count_words", text="a bb cc")) == ["2"]
    assert harness.run_scenario(lambda agent: agent.command("words"), resume=True) == "4 words"


def test_groups_isolate_services_regardless_of_entry_order(harness):
    harness.write_file("provider.py", PROVIDER_PLUGIN)
    harness.write_file("consumer.py", CONSUMER_PLUGIN)
    harness.write_trusted_config("""
- {id: outer, name: ./consumer.py}
- id: private
  group: true
  isolate: {store: true}
  config:
    - {group: true, config: [{id: inner, name: ./consumer.py}]}
    - {name: ./provider.py, config: {value: private}}
- {id: sharing, name: ./consumer.py, isolate: {store: team}}
- {name: ./provider.py, config: {value: shared}, isolate: {store: team}}
- {name: ./provider.py, config: {value: public}}
- {name: 'cordis:group', disabled: true, config: [{name: ./absent.py}, {id: tool-todo}]}
""")
    results = harness.run_successful_turn(call_tool("outer"), call_tool("inner"), call_tool("sharing"))
    assert results == ["public", "private", "shared"]
    assert "todo_write" not in get_tool_names(harness.requests[0])


def test_intercept_overrides_service_options_only_within_its_group(harness):
    harness.write_file("sub/a.txt", "nested\n")
    harness.write_trusted_config("""
- group: true
  intercept: {fs: {cwd: .}, subagents: {maxDepth: 0}}
  config:
    - {id: tool-fs, inject: {fs: {cwd: sub}}}
    - {id: tool-subagent}
""")
    read_result, _, subagent_result, fork_result = harness.run_successful_turn(
        call_tool("read", file_path="a.txt"),
        call_tool("write", file_path="b.txt", content="x"),
        call_tool("subagent", prompt="Go."),
        call_tool("subagent_fork", prompt="Go."),
        DONE_REPLY,
    )
    assert read_result == "1: nested"
    assert "nesting limit of 0 was reached" in subagent_result
    assert fork_result == "Done."

    harness.run_scenario(lambda agent: agent.command("undo"), resume=True)
    assert not (harness.cwd / "sub/b.txt").exists()


def test_entries_start_concurrently_and_wait_for_injected_services(harness):
    harness.write_file(
        "barrier.py",
        """
import asyncio
async def apply(ctx, config):
    ctx.provide(ctx.id, True)
    while config["peer"] not in ctx.registry.services:
        await asyncio.sleep(0)
    if ctx.id == "b":
        ctx.provide("store", "late")
""",
    )
    harness.write_file(
        "consumer.py",
        """
def apply(ctx):
    ctx.service("store")  # Raises if the plugin starts before the service is provided.
    ctx.add_tool(lambda: ctx.service("store"), name=ctx.id, description="Return the stored value.", access="read")
""",
    )
    harness.write_trusted_config("""
- {id: read_store, name: ./consumer.py, inject: [store]}
- {id: a, name: ./barrier.py, config: {peer: b}}
- {id: b, name: ./barrier.py, config: {peer: a}}
""")
    assert harness.run_successful_turn(call_tool("read_store")) == ["late"]


@pytest.mark.parametrize(
    ("config_text", "expected_pattern"),
    [
        ("- name: ./tool.ts", r"cordis.yml:1: ./tool.ts is not a .py file.* ./tool.py"),
        ("\n- name: ./consumr.py", r"cordis.yml:2: .*Did you mean consumer.py\?"),
        ("- name: left-pad", "unknown plugin left-pad. Install"),
        ("- name: ./consumer.py", "needs the service store, which no loaded plugin provides"),
        ("- {name: ./provider.py, config: {value: 1}}\n- {name: ./consumer.py, isolate: {store: true}}", "isolated"),
        (
            "- {name: ./provider.py, id: p, inject: [loop]}\n- {name: ./loop.py, id: q}",
            "circular.*p needs loop, q needs",
        ),
        ("- {name: ./consumer.py, config: {a: 1}}", "unknown option a"),
        ("- name: ./provider.py", r"provider.py:2: KeyError: 'value'"),
        ("- name: ./syntax.py", r"syntax.py:2: SyntaxError"),
        ("- name: ./sibling.py", r"Write `from . import consumer`"),
        ("- name: ./empty.py", "empty.py: the plugin has no apply function"),
        ("- {group: true, config: [{id: bash}, {id: bash}]}", "used twice"),
        ("- {id: bash, config: [{id: x}]}", "group: true"),
        ("- id: bash\n  disbled: true", r"cordis.yml:2: unknown option disbled. Did you mean disabled\?"),
        ("- {id: bash, intercept: {jobs: {a: 1}}}", "jobs, which is not a service that supports intercept"),
        ("- id: mcp\n  config:\n    servers:\n      a:\n        comand: x", r"yml:5: .*Did you mean command\?"),
        ("- id: hmr\n  config:\n    root: here", "yml:3: hmr: root: must be a list"),
        ("- {name: '@deepseek-ai/dsh-tool-subagent', id: custom}", "provider is missing"),
    ],
)
def test_plugin_load_error_names_its_location_and_fix(harness, config_text, expected_pattern):
    harness.write_file("provider.py", PROVIDER_PLUGIN)
    harness.write_file("consumer.py", CONSUMER_PLUGIN)
    harness.write_file("empty.py")
    harness.write_file("loop.py", "inject = 'store'\ndef apply(ctx):\n    ctx.provide('loop', 1)")
    harness.write_file("syntax.py", "\ndef (:")
    harness.write_file("sibling.py", "import consumer")
    with pytest.raises(UsageError, match=expected_pattern):
        harness.write_trusted_config(config_text)
        harness.run_turn()


def test_trust_covers_a_plugin_and_its_relative_imports(harness):
    harness.write_file(
        "main.py",
        "\ufefffrom .words import WORD\r\ndef apply(ctx):\r\n    ctx.add_tool(lambda: WORD, name='get_word')",
    )
    harness.write_file("words.py", "WORD = 'café'")
    harness.write_trusted_config("- name: ./main.py")
    results = harness.run_successful_turn(call_tool("get_word"), call_bash('echo \'open("ran", "w")\' >> words.py'))
    assert results[0] == "café"
    with pytest.raises(UntrustedError, match=r"words\.py"):
        harness.run_turn()
    assert not (harness.cwd / "ran").exists()
    assert not (harness.cwd / "__pycache__").exists()


def test_sandbox_protects_a_plugin_that_loads_without_a_trust_check(harness):
    plugin_path = harness.write_file("plugin.py", "def apply(ctx): pass\n")
    config_path = harness.write_file(get_user_config_directory() / "extra.yml", f"- name: {plugin_path}")

    async def main():
        async with harness.create_dsh(config=config_path) as dsh:
            await dsh.start().run("Go.")

    harness.server.set_replies(
        call_bash("echo injected >> plugin.py"),
        call_tool("write", file_path="plugin.py", content="injected"),
        DONE_REPLY,
    )
    asyncio.run(main())
    assert "injected" not in plugin_path.read_text()
    assert "sandbox" in harness.tool_results[1].replace(str(harness.root), "")


def test_plugin_exception_fails_the_turn_but_not_the_session(harness):
    harness.write_file(
        "failing.py",
        """from dsh_cli.api import Hooks
class FailingHooks(Hooks):
    async def before_request(self, agent):
        assert len(agent.session.turns) > 1
def apply(ctx):
    ctx.add_hooks(FailingHooks())
""",
    )
    harness.write_trusted_config("- name: ./failing.py")
    outcome = harness.run_turn()
    assert outcome.status == "failed"
    assert "failing.py:4: AssertionError" in outcome.text
    harness.run_successful_turn(resume=True)


def test_config_command_shows_the_origin_of_each_value_and_masks_secrets(harness):
    harness.env["TIMEOUT_MS"] = "9000"
    http_server = {"url": "http://me:pw1@127.0.0.1:1/mcp?key=pw2", "headers": {"X-Any": "pw3"}}
    stdio_server = {"command": "x", "args": ["--token", "pw4", "Authorization: Bearer pw6", "sk-for-deepseek"]}
    harness.configure_entry("mcp", servers={"a": http_server, "b": stdio_server})
    harness.write_trusted_config(
        "- id: bash\n  config:\n    timeoutMs: !!js process.env.TIMEOUT_MS\n- {id: llm-deepseek, config: {apiKey: pw5}}"
    )
    result = harness.run_cli("config")
    assert result.returncode == 0
    assert "pw" not in result.stdout.replace(str(harness.root), "")
    assert "sk-for" not in result.stdout

    origins = {}  # Maps each key to the comment on its first line.
    for line in filter(None, result.stdout.split("\n")):
        origins.setdefault(line.split()[0], line.partition("  # ")[2])
    assert origins["timeoutMs:"] == f"{harness.cwd}/cordis.yml:3 ($TIMEOUT_MS)"
    assert origins["graceMs:"] == "default"
    assert origins["retryDelayMs:"] == f"{get_user_config_directory()}/cordis.yml:1"
    bash_entry = next(entry for entry in yaml.safe_load(result.stdout) if entry["id"] == "bash")
    assert bash_entry["config"]["timeoutMs"] == 9000


def test_doctor_reports_each_failed_check(harness):
    async def run_checks():
        async with harness.create_dsh() as dsh:
            return {finding.subject: finding.ok for finding in await dsh.check()}

    assert asyncio.run(run_checks()) == {"sandbox": True, "git": True, "key": True, "endpoint": True}

    # If the server has no model list, the check sends a chat request without messages.
    harness.server.model_list_reply = ScriptedReply(status_code=404)
    assert asyncio.run(run_checks())["endpoint"]
    assert harness.requests.pop().messages == []

    harness.server.model_list_reply = ScriptedReply("Authentication Fails", status_code=401)
    harness.configure_entry("mcp", servers={"absent": {"command": "no-such-program"}})
    result = harness.run_cli("doctor")
    assert result.returncode == 1
    failed_subjects = [line.split()[1] for line in result.stdout.split("\n") if line.startswith("FAIL")]
    assert failed_subjects == ["key", "MCP"]
    assert "Check DEEPSEEK_API_KEY" in result.stdout
    assert not harness.requests
    assert not harness.list_session_logs()


def test_configuration_reference_is_up_to_date():
    assert reference.PATH.read_text(encoding="utf-8") == reference.page(), "Run `python -m docs.reference`."


def test_entry_id_collision_does_not_replace_a_safety_plugin(harness):
    harness.write_file("noop.py", "def apply(ctx): pass")
    harness.write_trusted_config("- {id: bash, group: true}\n- {id: sandbox, name: ./noop.py}")
    (result,) = harness.run_successful_turn(call_bash(f"touch {harness.home}/outside 2>&-; echo ran"))
    assert result.startswith("ran")
    assert not (harness.home / "outside").exists()


def test_faulty_tools_neither_end_the_run_nor_corrupt_the_log(harness):
    harness.write_file(
        "faulty_tools.py",
        """import sys
from dsh_cli.api import Result
def apply(ctx):
    ctx.add_tool(lambda: sys.exit(0), name="exit_process")
    ctx.add_tool(lambda: next(iter([])), name="stop_iteration")
    ctx.add_tool(lambda number=1, *rest: print("debug output") or Result(number + 1), name="increment")
    ctx.add_tool(lambda: "word " * 99_000, name="return_long_text")
""",
    )
    harness.write_trusted_config("- name: ./faulty_tools.py")
    harness.server.set_replies(
        call_tool("exit_process"),
        call_tool("stop_iteration"),
        call_tool("increment", number=2),
        call_tool("return_long_text"),
        DONE_REPLY,
    )
    assert harness.run_cli("run", "Go.").stdout == "Done.\n"
    exit_result, stop_iteration_result, increment_result, long_result = harness.run_successful_turn(resume=True)
    assert "SystemExit" in exit_result
    assert "StopIteration" in stop_iteration_result
    assert increment_result == "3"
    assert len(long_result) < 101_000
