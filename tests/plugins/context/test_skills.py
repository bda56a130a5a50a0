"""Skill discovery, activation, persona filtering and truncation."""

import asyncio
import re
from pathlib import Path

import pytest

from dsh_cli.api import Notice
from dsh_cli.plugins.context.skills import MAX_CONTENT_CHARS
from tests.support.harness import DONE_REPLY, call_bash, call_tool, get_tool_names

DESCRIPTION = "A test skill."


def format_skill_file(name, description=DESCRIPTION):
    return f"---\nname: {name}\ndescription: {description}\n---\n\nThe steps of {name}.\n"


def format_skill_entry(name, description=DESCRIPTION):
    """Return the line that lists a skill in a model request."""
    return f"- {name}: {description}"


def test_only_names_and_descriptions_are_sent_until_a_skill_is_activated(harness):
    harness.run_successful_turn()
    assert "activate_skill" not in get_tool_names(harness.requests[0])

    release_skill = format_skill_file("release", ">-\n  Prépare une version:\n  pas à pas.")
    shadowed_skill = format_skill_file("release", "Hidden by the project's skill.")
    manual_skill = format_skill_file("manual", "Hidden.\ndisable-model-invocation: yes # manual only")
    harness.write_file(".agents/skills/release/SKILL.md", "\ufeff" + release_skill.replace("\n", "\r\n"))
    harness.write_file(harness.home / ".claude/skills/release/SKILL.md", shadowed_skill)
    harness.write_file(harness.home / ".agents/skills/personal/SKILL.md", format_skill_file("personal"))
    harness.write_file(".claude/skills/manual/SKILL.md", manual_skill)
    harness.write_file(".claude/skills/invalid/SKILL.md", "No front matter.")
    misspelled_result, activation_result = harness.run_successful_turn(
        call_tool("activate_skill", name="relase"), call_tool("activate_skill", name="release")
    )

    initial_request_text = harness.requests[1].text
    expected_entries = [
        format_skill_entry("personal"),
        format_skill_entry("release", "Prépare une version: pas à pas."),
    ]
    assert "\n".join(expected_entries) in initial_request_text
    assert "Hidden" not in initial_request_text
    assert "The steps" not in initial_request_text
    assert "Did you mean release?" in misspelled_result
    assert "invalid/SKILL.md has no description" in harness.get_events(Notice)[0].text
    skill_directory = harness.cwd / ".agents/skills/release"
    assert activation_result == f"The steps of release.\n\n[Paths in this skill are relative to {skill_directory}]"


def test_new_skill_is_listed_without_changing_the_request_prefix(harness):
    harness.write_file(".agents/skills/a/SKILL.md", format_skill_file("a"))
    harness.run_successful_turn(call_bash("cd .agents/skills; cp -r a b; sed -i 's/name: a/name: b/' b/SKILL.md"))
    harness.run_successful_turn(resume=True)
    assert format_skill_entry("b") in harness.requests[-1].text
    assert harness.requests[-1].has_prefix(harness.requests[0])


@pytest.mark.parametrize(
    ("skills_option", "expected_names"), [("all", ["a", "b"]), ("[a]", ["a"]), ("none", []), ("[]", [])]
)
def test_persona_selects_the_available_skills(harness, skills_option, expected_names):
    async def run_session():
        async with harness.create_dsh() as dsh:
            await dsh.use(lambda ctx: ctx.add_skill("b", DESCRIPTION, "From the API."))
            await dsh.start(persona="custom").run("Go.")

    harness.write_file(".agents/skills/a/SKILL.md", format_skill_file("a"))
    harness.write_file("personas/custom.yml", f"skills: {skills_option}")
    harness.server.set_replies(call_tool("activate_skill", name="b"), DONE_REPLY)
    asyncio.run(run_session())
    first_request = harness.requests[0]
    listed_names = [name for name in ("a", "b") if format_skill_entry(name, description="") in first_request.text]
    assert listed_names == expected_names
    has_activation_tool = "activate_skill" in get_tool_names(first_request)
    assert has_activation_tool == bool(expected_names)
    was_activated = harness.tool_results == ["From the API."]
    assert was_activated == ("b" in expected_names)


def test_secrets_in_a_long_skill_are_masked_before_it_is_truncated_and_saved(harness):
    api_key = harness.env["DEEPSEEK_API_KEY"]
    # The padding makes the API key span the truncation boundary.
    padding = "x" * (MAX_CONTENT_CHARS // 2 - len(api_key))
    body = f"{padding} {api_key} {'y' * MAX_CONTENT_CHARS}"
    harness.write_file(".agents/skills/a/SKILL.md", f"---\ndescription: {DESCRIPTION}\n---\n{body}")
    (result,) = harness.run_successful_turn(call_tool("activate_skill", name="a"))
    saved_text = Path(re.search(r"the full text is in (.*)\]", result)[1]).read_text()
    assert api_key[:-1] not in result
    assert api_key not in saved_text
    assert "[masked DEEPSEEK_API_KEY" in saved_text
