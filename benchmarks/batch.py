"""Compares `dsh batch` with a shell loop over `dsh run`, on the same tasks in a repository of 500 files.

The fake model server replies immediately. With the default of 500 tasks, each loop takes several minutes.
Run from the repository root, with the dev extra installed:

    python -m benchmarks.batch [TASK_COUNT]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.features import write_source_files
from tests.support.fake_model_server import FakeModelServer
from tests.support.harness import DONE_REPLY, DSH_COMMAND, Harness, call_bash

DEFAULT_TASK_COUNT = 500
# $0 is the task count, and the remaining arguments are the dsh command.
LOOP_SCRIPT = 'for number in $(seq "$0"); do "$@" run "Task $number." || exit; done'
# The command that the model runs before it answers, by table row. With None, it answers immediately.
COMMANDS_BY_ROW = {
    "One reply": None,
    "A command that reads, and a reply": "cat 0/0/0.py",
    "A command that writes, and a reply": "echo 1 >>0/0/0.py",
}


def measure_seconds(argv, task_count, model_command):
    """Return how long `argv` takes to run `task_count` tasks, in each of which the model runs `model_command`."""

    def respond(request):
        if model_command is None or request.tool_results:
            return DONE_REPLY
        return call_bash(model_command)

    with tempfile.TemporaryDirectory() as root, FakeModelServer(strict=False) as server:
        server.respond = respond
        harness = Harness(Path(root), server)
        write_source_files(harness, 500)
        harness.commit_all()
        tasks = [{"id": index, "task": f"Task {index}."} for index in range(task_count)]
        harness.write_file("../tasks", "".join(f"{json.dumps(task)}\n" for task in tasks))
        started_at = time.monotonic()
        subprocess.run(
            argv, cwd=harness.cwd, env=harness.env, stdin=subprocess.DEVNULL, capture_output=True, check=True
        )
        elapsed_seconds = time.monotonic() - started_at
        assert len(harness.list_session_logs()) == task_count
        return elapsed_seconds


def main():
    task_count = int(sys.argv[1]) if sys.argv[1:] else DEFAULT_TASK_COUNT
    loop_argv = ["sh", "-c", LOOP_SCRIPT, str(task_count), *DSH_COMMAND]
    batch_argv = [*DSH_COMMAND, "batch", "../tasks", "--output", "../results"]
    print(f"| Work in each of {task_count} tasks | Loop | Batch | Speedup |")
    print("|---|---|---|---|")
    for row_name, model_command in COMMANDS_BY_ROW.items():
        loop_seconds = measure_seconds(loop_argv, task_count, model_command)
        batch_seconds = measure_seconds(batch_argv, task_count, model_command)
        speedup = loop_seconds / batch_seconds
        print(f"| {row_name} | {loop_seconds:.0f} s | {batch_seconds:.1f} s | {speedup:.0f} |", flush=True)


if __name__ == "__main__":
    main()
