"""Request predicates, a scripted responder and setup helpers for tests of the session tree."""

import asyncio
import json

from dsh_cli.tree import consolidation, integration
from tests.support.fake_model_server import ScriptedReply
from tests.support.harness import call_bash

_CONSOLIDATION_PROMPT_START = consolidation._PROMPT_PREFIX.partition("{label}")[0]


def is_consolidation(request):
    """Return whether `request` asks for a session memory."""
    return _CONSOLIDATION_PROMPT_START in str(request.last_content)


def is_integration(request):
    """Return whether `request` asks for a synthesis and insights."""
    return request.messages[0]["content"].startswith(integration._SYSTEM_PROMPT)


def parse_branch_digests(request):
    """Return the digests in the integration request `request`, by branch label."""
    lines = request.messages[1]["content"].split("\n")
    digests = [json.loads(line) for line in lines if line.startswith('{"sessionId"')]
    return {digest["label"]: digest for digest in digests}


def respond_to_tree_request(request):
    """Return the default reply for any request of a tree scenario.

    An integration gets an insight for each branch, and a consolidation gets "MEMORY of <last prompt>". A prompt that
    starts with "$" is run with the bash tool. Any other request gets "Done.".
    """
    if is_integration(request):
        return _build_integration_reply(parse_branch_digests(request))
    if is_consolidation(request):
        user_texts = [message["content"] for message in request.messages if message["role"] == "user"]
        prompts = [text for text in user_texts if not text.startswith("<note>")]
        return ScriptedReply(f"MEMORY of {prompts[-1]}")
    if request.last_content.startswith("$"):
        return call_bash(request.last_content.removeprefix("$"))
    return ScriptedReply("Done.")


def _build_integration_reply(digests):
    insights = [{"sessionId": digest["sessionId"], "content": f"Mind {label}."} for label, digest in digests.items()]
    insights.append({"sessionId": "nobody", "content": "Lost."})  # dsh must discard an insight for an unknown id.
    return ScriptedReply(json.dumps({"synthesis": f"All of {sorted(digests)}.", "insights": insights}))


def run_tree_scenario(harness, scenario, respond=respond_to_tree_request, **options):
    """Return the result of `await scenario(tree)` in a new Dsh with `options`. Assert that all requests were valid."""

    async def main():
        async with harness.create_dsh(**options) as dsh:
            return await asyncio.wait_for(scenario(dsh.tree), 60)

    harness.server.respond = respond
    result = asyncio.run(main())
    assert not harness.server.validation_errors, harness.server.validation_errors
    return result


async def create_root_with_branches(tree, *labels, **options):
    """Create a root session and fork it once per label with `options`. Return the session ids, root first."""
    root = await tree.create("root")
    session_ids = [root.id]
    for label in labels:
        branch = await tree.fork(root.id, label, **options)
        session_ids.append(branch.id)
    return session_ids
