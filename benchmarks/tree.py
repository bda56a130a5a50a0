"""Times listing and formatting all session trees, with and without a session memory and changed files per branch.

Run from the repository root, with the dev extra installed:

    python -m benchmarks.tree
"""

import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.features import RUN_COUNT, write_session_trees
from dsh_cli.api import Dsh
from dsh_cli.frontend.tree import format_tree
from tests.support.fake_model_server import FakeModelServer
from tests.support.harness import Harness
from tests.support.terminal import ENTER, PseudoTerminal

# Each case is a session count, and whether the branches have a session memory.
CASES = ((100, True), (10_000, False), (10_000, True))


def measure_api(harness):
    async def measure_topology():
        async with Dsh(harness.cwd, environ=harness.env) as dsh:
            started_at = time.monotonic()
            tree_text = format_tree(await dsh.tree.topology())
            elapsed_seconds = time.monotonic() - started_at
            assert tree_text.count(" ago") == len(harness.list_session_logs())
            return elapsed_seconds

    return asyncio.run(measure_topology())


def measure_cli(harness):
    started_at = time.monotonic()
    assert harness.run_cli("sessions", "tree", cold=True).returncode == 0
    return time.monotonic() - started_at


def measure_repl(harness):
    repl = PseudoTerminal(harness, ["chat"])
    repl.wait_for_prompt()
    repl.read_for_seconds(1)
    started_at = time.monotonic()
    repl.press_keys(f"/tree all{ENTER}")
    repl.pty_master.expect_exact("Stored session 99 ", searchwindowsize=70_000)
    elapsed_seconds = time.monotonic() - started_at
    repl.process.kill()
    repl.close()
    return elapsed_seconds


def main():
    print("| Sessions | Session memories | API | `dsh sessions tree`, with start-up | `/tree all` |")
    print("|---|---|---|---|---|")
    for session_count, has_session_memory in CASES:
        with tempfile.TemporaryDirectory() as root, FakeModelServer(strict=False) as server:
            harness = Harness(Path(root), server)
            os.environ["HOME"] = harness.env["HOME"]
            write_session_trees(harness, session_count, has_session_memory=has_session_memory)
            cells = [f"{session_count:,}", "Yes" if has_session_memory else "No"]
            for measure_seconds in (measure_api, measure_cli, measure_repl):
                seconds = statistics.median(measure_seconds(harness) for _ in range(RUN_COUNT))
                cells.append(f"{seconds:.2f} s")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
