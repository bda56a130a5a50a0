"""Times a workflow whose subagents each wait 0.3 s for a reply, against the ideal time at the concurrency limit.

Run from the repository root, with the dev extra installed:

    python -m benchmarks.workflow
"""

import contextlib
import math
import statistics
import tempfile
import time
from pathlib import Path

import pexpect
import psutil

from benchmarks.features import COMMANDS_BY_INTERFACE, END_MARKER, RUN_COUNT
from dsh_cli.plugins.delegation.workflow.plugin import Config
from tests.support.fake_model_server import FakeModelServer, ScriptedReply
from tests.support.harness import DONE_REPLY, Harness, call_workflow

SUBAGENT_COUNTS = (100, 1_000)
REPLY_DELAY_SECONDS = 0.3


def respond_after_delay(request):
    time.sleep(REPLY_DELAY_SECONDS)
    return DONE_REPLY


def measure_workflow(subagent_count, interface):
    """Return the workflow's duration in seconds, and the peak resident megabytes of dsh and its child processes.

    The duration runs from the reply that calls the `workflow` tool to the model request that contains the result.
    """
    request_times = []

    def create_timed_responder(reply):
        def respond(request):
            request_times.append(time.monotonic())
            return reply

        return respond

    with tempfile.TemporaryDirectory() as root, FakeModelServer(strict=False) as server:
        harness = Harness(Path(root), server)
        subagents = f"[agent(f'Part {{index}}.') for index in range({subagent_count})]"
        harness.set_agent_replies(
            create_timed_responder(call_workflow(f"(await asyncio.gather(*{subagents})).count('Done.')")),
            create_timed_responder(ScriptedReply(END_MARKER)),
            respond_to_subagent=respond_after_delay,
        )
        program, *arguments = COMMANDS_BY_INTERFACE[interface]
        terminal = pexpect.spawn(program, [*arguments, "Go."], cwd=harness.cwd, env=harness.env | {"TERM": "xterm"})
        dsh_process = psutil.Process(terminal.pid)
        peak_bytes = 0
        # `expect_exact` returns the index of the match, so each timeout takes a sample and END_MARKER ends the loop.
        while terminal.expect_exact([END_MARKER, pexpect.TIMEOUT], timeout=0.2, searchwindowsize=4_000) != 0:
            with contextlib.suppress(psutil.NoSuchProcess):
                processes = [dsh_process, *dsh_process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(process.memory_info().rss for process in processes))
        terminal.close(force=True)
        assert harness.tool_results == [str(subagent_count)], harness.tool_results
        return request_times[1] - request_times[0], peak_bytes / 2**20


def main():
    print(f"| Subagents | Ideal | {' | '.join(COMMANDS_BY_INTERFACE)} |")
    print("|---|---|" + "---|" * len(COMMANDS_BY_INTERFACE))
    for subagent_count in SUBAGENT_COUNTS:
        ideal_seconds = math.ceil(subagent_count / Config().max_concurrency) * REPLY_DELAY_SECONDS
        cells = []
        for interface in COMMANDS_BY_INTERFACE:
            samples = [measure_workflow(subagent_count, interface) for _ in range(RUN_COUNT)]
            seconds, megabytes = map(statistics.median, zip(*samples, strict=True))
            cells.append(f"{seconds:.2f} s ({seconds / ideal_seconds:.2f} x), {megabytes:.0f} MB")
        print(f"| {subagent_count:,} | {ideal_seconds:.1f} s | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
