"""Slash commands, run through the Python API."""

import asyncio
import json

import pytest

from dsh_cli.api import Changed, DshError, Question
from dsh_cli.core.records import ToolResult
from dsh_cli.plugins.safety.approvals.plugin import DECLINE_LABEL
from dsh_cli.repl.files import FileIndex
from dsh_cli.util.paths import get_user_config_directory
from tests.support.fake_model_server import ScriptedReply
from tests.support.harness import DONE_REPLY, call_bash, call_tool, get_tool_names

PNG_BYTES = b"\x89PNG\r\n\x1a\n" + bytes(20)


def submit_lines(harness, *lines, replies=(DONE_REPLY,), **options):
    """Run each of `lines` as a slash command or a prompt. Return the outputs, with "Error: ..." for a DshError."""

    async def submit_line(agent, line):
        if line.startswith("/"):
            command_name, _, argument = line.removeprefix("/").partition(" ")
            return await agent.command(command_name, argument)
        outcome = await agent.run(line)
        return outcome.text

    async def scenario(agent):
        outputs = []
        for line in lines:
            try:
                outputs.append(await submit_line(agent, line))
            except DshError as error:
                outputs.append(f"Error: {error}")
        return outputs

    outputs = harness.run_scenario(scenario, *replies, **options)
    assert not harness.server.validation_errors
    return outputs


def parse_cache_miss_causes(cost_report):
    """Return {request number: cause} for the output of /cost."""
    causes = {}
    for line in cost_report.split("\n")[2:]:
        request_number = int(line.split()[1].rstrip(","))
        causes[request_number] = line.rpartition(": ")[2]
    return causes


def add_bom_and_crlf(text):
    """Return `text` with a byte order mark, surrounding blank lines and CRLF line endings."""
    return "\ufeff\n" + text.replace("\n", "\r\n") + "\r\n"


def test_model_effort_and_persona_apply_to_the_next_request_and_persist(harness):
    harness.user_answers = ["deepseek-v4-pro"]
    outputs = submit_lines(
        harness, "One.", "/model", "/effort low", "/persona minimal", "/effort lots", "/persona reviwer", "Two."
    )
    assert "will miss the prompt cache" in outputs[1]
    assert "Use one of" in outputs[4]
    assert "Did you mean reviewer?" in outputs[5]

    submit_lines(harness, "Three.", resume=True)
    for request in harness.requests[1:]:
        assert request.body["model"] == "deepseek-v4-pro"
        assert request.body["reasoning_effort"] == "low"
        assert len(request.body["tools"]) == 4
        assert "One." in request.text


def test_changing_the_sandbox_mode_preserves_the_prompt_prefix(harness):
    replies = [DONE_REPLY, call_bash("touch created"), DONE_REPLY]
    outputs = submit_lines(harness, "One.", "/sandbox readonly", "/sandbox read-only", "Two.", replies=replies)
    assert "Did you mean read-only?" in outputs[1]
    assert not (harness.cwd / "created").exists()
    assert "The sandbox mode is now read-only" in harness.requests[1].text
    assert harness.requests[1].has_prefix(harness.requests[0])


def test_cost_command_reports_the_cause_of_each_cache_miss(harness):
    def respond_with_cache_miss(request):
        request.cache_hit_tokens = 0
        return DONE_REPLY

    replies = [DONE_REPLY, DONE_REPLY, DONE_REPLY, respond_with_cache_miss, DONE_REPLY]
    outputs = submit_lines(harness, "One.", "Two.", "/effort max", "Three.", "Four.", "Five.", "/cost", replies=replies)
    assert parse_cache_miss_causes(outputs[-1]) == {
        1: "the first request",
        3: "a change of effort",
        4: "a server-side miss (the prompt prefix was unchanged)",
    }

    backdated_records = [record | {"at": record["at"] - 5 * 3600} for record in harness.read_records()]
    harness.list_session_logs()[0].write_text("".join(f"{json.dumps(record)}\n" for record in backdated_records))
    _, cost_report = submit_lines(harness, "Six.", "/cost", replies=[respond_with_cache_miss], resume=True)
    assert "idle for 5 h" in cost_report


def test_context_command_charts_token_usage_by_category(harness):
    harness.write_file("long.txt", "some words in a line\n" * 1_500)
    replies = [call_tool("read", file_path="long.txt"), DONE_REPLY]
    _, report = submit_lines(harness, "Go.", "/context", replies=replies)
    rows = report.split("\n")
    assert "█" in rows[1]
    largest_category_row = max(rows[2:-1], key=lambda row: row.count("■"))
    assert largest_category_row.startswith("Tool results")


def test_diff_command_shows_uncommitted_changes_or_only_those_of_the_session(harness):
    harness.write_file("edited.txt", "a\nb\n")
    harness.write_file("deleted.txt", "x\n")
    harness.commit_all()
    harness.write_file("user é.txt", "by the user\r\n")
    replies = [call_bash("sed -i s/b/B/ edited.txt; rm deleted.txt"), DONE_REPLY]
    _, uncommitted_diff, session_diff = submit_lines(harness, "Go.", "/diff", "/diff session", replies=replies)
    edited_file_diff = "@@ file edited.txt\n@@ line 1\n a\n-b\n+B"
    assert session_diff == f"@@ file deleted.txt\tdeleted\n@@ line 1\n-x\n{edited_file_diff}"
    assert edited_file_diff in uncommitted_diff
    assert "deleted.txt\tdeleted" in uncommitted_diff
    assert "@@ file user é.txt\n@@ line 1\n+by the user" in uncommitted_diff


def test_edit_of_a_very_large_file_has_a_diff(harness):
    harness.write_file("large", "line\n" * 1_000_000 + "old\n" + "line\n" * 100_000)
    harness.run_successful_turn(
        call_tool("read", file_path="large", limit=1),
        call_tool("edit", file_path="large", old_string="old", new_string="new"),
    )
    assert harness.get_events(ToolResult)[-1].display == "@@ line 999999\n line\n line\n-old\n+new\n line\n line"


def test_approval_to_overwrite_a_file_shows_the_removed_lines(harness):
    path = harness.write_file("cordis.yml", "# the user's line\n")
    harness.user_answers = [DECLINE_LABEL]
    harness.run_successful_turn(
        call_tool("write", file_path="cordis.yml", content="# new\n", outside_sandbox="settings")
    )
    assert f"@@ file {path}\n@@ line 1\n-# the user's line\n+# new\n" in harness.get_events(Question)[0].text


def test_export_includes_rewound_turns_and_does_not_overwrite_a_file(harness):
    existing_path = harness.write_file("notes.md", "original")
    replies = [call_bash("echo '```'"), ScriptedReply("First answer."), ScriptedReply("Second answer.")]
    outputs = submit_lines(harness, "One.", "/rewind 1", "Two.", "/export notes.md", "/export out.md", replies=replies)
    assert outputs[3].startswith(f"Error: Cannot write {existing_path}")
    assert existing_path.read_text() == "original"
    exported_text = (harness.cwd / "out.md").read_text()
    for expected in ("One.", "````\n```\n````", "First answer.", "Rewound", "Second answer."):
        assert expected in exported_text


def test_attached_text_file_counts_as_read_and_attached_image_is_sent(harness):
    harness.write_file("a.txt", "\ufeffold\r\n")
    harness.write_file("screenshot.png", PNG_BYTES)
    edit_reply = call_tool("edit", file_path="a.txt", old_string="old", new_string="new")
    harness.server.strict = False
    submit_lines(harness, "/attach a.txt", "/attach screenshot.png", "Go.", replies=[edit_reply, DONE_REPLY])
    file_text, image_parts, prompt = (message["content"] for message in harness.requests[0].messages[-3:])
    assert "\n1: old\n" in file_text
    assert image_parts[1]["image_url"]["url"].startswith("data:image/png")
    assert prompt == "Go."
    assert harness.tool_results == ["Edited a.txt."]

    (output,) = submit_lines(harness, "/attach screenshot.png", model="deepseek-v4-pro")
    assert "Cannot attach screenshot.png: it is an image, and this model does not support images." in output


def test_withdrawn_attachment_does_not_count_as_read(harness):
    harness.write_file("a.txt", "unseen\n")

    async def scenario(agent):
        await agent.command("attach", "a.txt")
        agent.withdraw(agent.session.pending_notes[-1].key)
        await agent.run("Go.")

    harness.run_scenario(scenario, call_tool("write", file_path="a.txt", content="x"), DONE_REPLY)
    assert harness.get_events(ToolResult)[0].failed
    assert "have not read it" in harness.tool_results[0]
    assert "unseen" not in harness.requests[-1].text


def test_secrets_in_attachments_and_shell_output_are_masked_before_the_first_turn(harness):
    harness.write_file(".env", "SERVICE_TOKEN=tok-0123456789abcdef\n")
    harness.env |= {"OTHER_TOKEN": "tok-fedcba9876543210", "DB_PASSWORD": "tok-1"}
    shell_line = f"/shell env; cat .env; echo ${{#OTHER_TOKEN}} $OTHER_TOKEN; touch {harness.home}/outside"
    submit_lines(harness, "/attach .env", shell_line, "Go.")
    assert "tok-" not in harness.requests[0].text
    # The user's own command receives the real 20-character value, and runs outside the sandbox.
    assert "20 [masked OTHER_TOKEN" in harness.requests[0].text
    assert (harness.home / "outside").exists()


@pytest.mark.parametrize("format_file", [str, add_bom_and_crlf])
def test_markdown_files_define_commands(harness, format_file):
    front_matter = "---\ndescription: Revoir un fichier\nargument-hint: [file] [why]\n---\n\n"
    template = "Révise $1 for $2.\nAll: $ARGUMENTS. It costs $5.\n"
    harness.write_file(".agents/commands/review.md", format_file(front_matter + template))
    harness.write_file(".claude/commands/undo.md", "Delete everything.")
    harness.write_file(get_user_config_directory() / "commands/plain.md", format_file("Be brief."))
    (harness.cwd / ".agents/commands/symlink.md").symlink_to(harness.home / ".gitconfig")
    review_output, plain_output, undo_output, symlink_output, init_output = submit_lines(
        harness, "/review 'a b.py' speed", "/plain now", "/undo", "/symlink", "/init in French"
    )
    assert review_output == "Révise a b.py for speed.\nAll: 'a b.py' speed. It costs $5."
    assert plain_output == "Be brief.\n\nnow"
    assert undo_output == "Nothing to undo."  # A Markdown file cannot override a built-in command.
    assert "links to a file outside" in symlink_output
    assert "AGENTS.md" in init_output
    assert init_output.endswith("in French")


def test_plugin_command_overrides_a_built_in_command_until_the_plugin_unloads(harness):
    async def handle_diff_command(agent, argument):
        return "plugin output"

    async def main():
        async with harness.create_dsh() as dsh:
            ctx = await dsh.use(lambda ctx: ctx.add_command("diff", handle_diff_command))
            agent = dsh.start()
            output_before_unload = await agent.command("diff")
            await ctx.unload()
            return output_before_unload, await agent.command("diff")

    assert asyncio.run(main()) == ("plugin output", "[No uncommitted changes.]")


def test_ask_user_tool_is_offered_only_in_sessions_that_started_interactively(harness):
    async def run_interactive_turn(resume):
        async with harness.create_dsh(attended=True) as dsh:
            agent = dsh.resume() if resume else dsh.start()
            await agent.run("Continue.")

    harness.run_successful_turn()
    asyncio.run(run_interactive_turn(resume=True))
    assert "ask_user" not in get_tool_names(harness.requests[-1])
    assert harness.requests[1].has_prefix(harness.requests[0])

    asyncio.run(run_interactive_turn(resume=False))
    assert "ask_user" in get_tool_names(harness.requests[-1])

    # A non-interactive resume keeps the tool list, to preserve the prompt prefix, but rejects the call.
    results = harness.run_successful_turn(call_tool("ask_user", question="?", options=["a"]), resume=True)
    assert "not available" in results[0]
    assert harness.requests[-1].has_prefix(harness.requests[2])


@pytest.mark.parametrize("in_repository", [True, False])
def test_fuzzy_file_search_returns_the_best_match_first(harness, in_repository):
    root = harness.cwd if in_repository else harness.home / "plain"
    for relative_path in ("docs/unparsed.md", "src/parse.py", "src/a/spare_rose.py", "out/parse.py"):
        harness.write_file(root / relative_path)
    harness.write_file(root / ".gitignore", "out/\n")
    file_index = FileIndex(root, "git")
    assert file_index.search("Parse", limit=9) == ["src/parse.py", "docs/unparsed.md", "src/a/spare_rose.py"]
    assert file_index.search("src/", limit=2) == ["src/", "src/a/"]
    assert file_index.search("./o", limit=9) == ["./out/"]


def test_shell_command_diff_hides_secrets_and_is_not_logged(harness):
    script = "echo generated-line > out.txt; echo NEW_KEY=key-0123456789abcdef > .env; seq 99999 > z1; seq 9 > z2"
    harness.write_file("setup.sh", script)
    harness.user_answers = []
    harness.run_successful_turn(call_bash("sh setup.sh"))
    (event,) = harness.get_events(Changed)
    assert event.diff.startswith(
        "@@ file .env\n[Diff hidden: this file may contain secrets.]\n@@ file out.txt\n@@ line 1\n+generated-line\n"
    )
    assert event.diff.endswith("too large to compare.]\n[1 more file not shown.]")
    assert len(event.diff) < 50_000
    assert "generated-line" not in harness.list_session_logs()[0].read_text()


def test_switching_back_to_the_default_persona_restores_the_configured_prompt(harness):
    harness.configure_entry("stdio-agent", persona="Configured prompt.")
    submit_lines(harness, "/persona minimal", "/persona coding", "Go.")
    assert harness.requests[0].messages[0]["content"] == "Configured prompt."


@pytest.mark.parametrize(
    ("file_text", "expected_suffix"),
    [
        ("Review $1", "Review src\\a.py\n\nand don't rush"),
        ("---\n\n# why\ndescription : >\n  Two\n  lines\n---\nDo $ARGUMENTS", "Do src\\a.py and don't rush"),
        ("---\nflags: no end\n" + "--flag: x\n" * 99 + "$ARGUMENTS", "--flag: x\nsrc\\a.py and don't rush"),
    ],
)
def test_markdown_command_preserves_all_arguments(harness, file_text, expected_suffix):
    harness.write_file(".agents/commands/v1.2.md", file_text)
    (prompt,) = submit_lines(harness, "/v1-2 src\\a.py and don't rush")
    assert prompt.endswith(expected_suffix)
    assert "description" not in prompt


def test_empty_steering_message_keeps_its_position_in_the_history(harness):
    async def scenario(agent):
        agent.steer("")
        await agent.run("Go.")

    harness.run_scenario(scenario, DONE_REPLY)
    assert [message["content"] for message in harness.requests[0].messages[1:]] == ["", "Go."]
