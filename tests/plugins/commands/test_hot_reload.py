"""Hot reload of plugins and configuration files in a running session."""

import asyncio

import pytest

from dsh_cli.api import Notice, Question
from dsh_cli.config.trust import UntrustedError
from dsh_cli.plugins.commands.hmr.watcher import FileWatcher
from tests.support.harness import DONE_REPLY, call_bash, call_tool, get_tool_names, wait_until_async

CONFIG = "- {id: hmr, config: {debounce: 10}}\n- name: ./provider.py\n- name: ./consumer.py\n"
CONSUMER_PLUGIN = """
inject = ["value"]

def apply(ctx):
    value = ctx.service("value")
    ctx.add_tool(lambda: value, name="get_value")
"""
EDIT_PROVIDER_COMMAND = "sed -i s/old/edited/ provider.py"
TRUST_OPTION = "Trust and reload"
REJECT_OPTION = "Keep the loaded version"


def format_provider_plugin(value):
    return f"def apply(ctx):\n    ctx.provide('value', {value!r})\n"


@pytest.fixture(autouse=True)
def install_plugins(harness):
    harness.write_file("provider.py", format_provider_plugin("old"))
    harness.write_file("consumer.py", CONSUMER_PLUGIN)
    harness.write_trusted_config(CONFIG)


async def read_loaded_value(harness, agent):
    """Run a turn that calls the consumer's tool, and return the value from the loaded provider."""
    harness.server.set_replies(call_tool("get_value"), DONE_REPLY)
    outcome = await agent.run("Get the value.")
    assert outcome.status == "done"
    return harness.tool_results[-1]


def get_notice_text(harness):
    return "\n".join(notice.text for notice in harness.get_events(Notice))


def test_modified_plugin_is_reloaded_unless_it_fails_to_load(harness):
    invalid_plugins = [
        ("def apply(:", "provider.py:1: SyntaxError"),
        ("def apply(ctx): 1 / 0", "ZeroDivisionError"),
    ]

    async def scenario(agent):
        assert await read_loaded_value(harness, agent) == "old"
        harness.write_file("provider.py", format_provider_plugin("new"))
        await wait_until_async(lambda: "Reloaded ./provider.py" in get_notice_text(harness))
        assert await read_loaded_value(harness, agent) == "new"

        for source, expected_error in invalid_plugins:
            harness.write_file("provider.py", source)
            assert await read_loaded_value(harness, agent) == "new"
            assert get_notice_text(harness).count(expected_error) == 1

        harness.write_file("provider.py", format_provider_plugin("last"))
        assert await read_loaded_value(harness, agent) == "last"

    harness.run_scenario(scenario)
    assert harness.requests[-1].has_prefix(harness.requests[0])
    assert harness.run_successful_turn(call_tool("get_value")) == ["last"]


def test_configuration_changes_apply_to_the_running_session(harness):
    invalid_entry = "- {id: bash, config: {timeoutMs: soon}}"
    valid_entries = (
        "- {id: stdio-agent, config: {persona: New rules.}}\n"
        "- {id: sandbox, config: {network: false}}\n"
        "- {id: tool-web}\n"
        "- {id: tool-todo, disabled: true}"
    )

    async def scenario(agent):
        await agent.command("sandbox", "read-only")
        await agent.run("One.")
        harness.write_file("cordis.yml", CONFIG + invalid_entry)
        await agent.run("Two.")
        harness.write_file("cordis.yml", CONFIG + valid_entries)
        await agent.run("Three.")
        return await agent.command("sandbox")

    sandbox_status = harness.run_scenario(scenario)
    assert sandbox_status.startswith("Mode: read-only.")
    assert "cordis.yml:4: bash: timeoutMs" in get_notice_text(harness)
    first_request, second_request, third_request = harness.requests
    assert second_request.has_prefix(first_request)
    assert third_request.messages[0]["content"] == "New rules."
    assert "One." in third_request.text
    assert "web_fetch" in get_tool_names(third_request)
    assert not harness.server.validation_errors


@pytest.mark.parametrize(
    ("answer", "expected_value"), [(None, "old"), (REJECT_OPTION, "old"), (TRUST_OPTION, "edited")]
)
def test_plugin_modified_by_the_agent_is_reloaded_only_if_the_user_trusts_it(harness, answer, expected_value):
    harness.user_answers = [answer] if answer else None

    async def scenario(agent):
        harness.server.set_replies(call_bash(EDIT_PROVIDER_COMMAND), DONE_REPLY)
        await agent.run("Edit the plugin.")
        # The user's later edit of another file must not make the agent's edit trusted.
        harness.write_file("consumer.py", CONSUMER_PLUGIN + "# Edited by the user.\n")
        return [await read_loaded_value(harness, agent) for _ in range(2)]

    assert harness.run_scenario(scenario) == [expected_value, expected_value]
    questions = harness.get_events(Question)
    assert len(questions) == (1 if answer else 0)
    for question in questions:
        assert "provider.py" in question.text
        assert answer in question.options
    if answer != TRUST_OPTION:
        with pytest.raises(UntrustedError):
            harness.create_dsh()


def test_reload_is_postponed_while_it_would_stop_background_jobs(harness):
    harness.user_answers = [TRUST_OPTION, TRUST_OPTION]

    async def scenario(agent):
        harness.server.set_replies(call_bash("sleep 200", run_in_background=True), DONE_REPLY)
        await agent.run("Start the job.")
        harness.write_file("cordis.yml", CONFIG + "- {id: bash, config: {graceMs: 1}}")
        return await agent.command("reload"), await agent.command("jobs")

    reload_output, jobs_output = harness.run_scenario(scenario)
    assert "postponed until they finish" in reload_output
    assert "running" in jobs_output
    assert "sleep 200" in jobs_output


@pytest.mark.parametrize("watch_option", ["ignored: ['**/provider*']", "root: [src]", "base: src"])
def test_unwatched_plugin_is_not_reloaded(harness, watch_option):
    harness.write_trusted_config(CONFIG.replace("debounce: 10", watch_option))

    async def scenario(agent):
        harness.write_file("provider.py", format_provider_plugin("new"))
        return await read_loaded_value(harness, agent)

    assert harness.run_scenario(scenario) == "old"


@pytest.mark.parametrize("temporary_config", [CONFIG + "- {id: bsh}", CONFIG.replace("./provider.py", "./other.py")])
def test_agent_edit_is_untrusted_even_if_the_plugin_was_not_in_use_at_the_time(harness, temporary_config):
    harness.write_file("other.py", format_provider_plugin("old"))

    async def scenario(agent):
        harness.write_file("cordis.yml", temporary_config)
        harness.server.set_replies(call_bash(f"{EDIT_PROVIDER_COMMAND}; cp provider.py new.py"), DONE_REPLY)
        await agent.run("Edit the plugin.")
        values = []
        for config in (CONFIG, CONFIG.replace("./provider.py", "./new.py")):
            harness.write_file("cordis.yml", config)
            values.append(await read_loaded_value(harness, agent))
        return values

    assert harness.run_scenario(scenario) == ["old", "old"]


def test_reload_preserves_the_order_of_hooks(harness):
    async def scenario(agent):
        original_hook_types = [type(hooks) for hooks in agent.hooks]
        harness.write_file("cordis.yml", CONFIG + "- {id: secrets, config: {passEnv: [A_TOKEN]}}")
        assert await agent.command("reload") == "Reloaded secrets."
        assert [type(hooks) for hooks in agent.hooks] == original_hook_types

    harness.run_scenario(scenario)


def test_undecodable_file_name_stops_the_watcher_without_an_exception(harness):
    async def main():
        watcher = FileWatcher(lambda: None)
        watcher.watch_files({harness.cwd / "provider.py"})

        def write_file_and_poll_watcher():
            # The write is repeated because the watcher starts asynchronously, and may miss the first one.
            harness.write_file("\udcff")
            return watcher._tasks[0].done()

        await wait_until_async(write_file_and_poll_watcher)
        await watcher.close()
        return watcher._tasks[0].exception()

    assert asyncio.run(main()) is None
