"""`dsh batch`, in one process and on a Dask cluster."""

import asyncio
import json
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from dsh_cli.api import UsageError
from dsh_cli.batch.tasks import read_tasks
from tests.support.fake_model_server import ScriptedReply
from tests.support.harness import DONE_REPLY, call_bash, call_tool, combine_calls, wait_until

BATCH_ARGUMENTS = ("batch", "tasks.jsonl", "--output", "out.jsonl")


def write_tasks(harness, *tasks):
    harness.write_file("tasks.jsonl", "".join(f"{json.dumps(task)}\n" for task in tasks))


def get_task_prompt(request):
    """Return the first user message of `request` that is not a note."""
    contents = (message["content"] for message in request.messages if message["role"] == "user")
    return next(content for content in contents if not content.startswith("<note>"))


def run_task_as_command(request):
    """Run the prompt as a shell command and answer with its output. A numeric prompt is an HTTP status to fail with."""
    prompt = get_task_prompt(request)
    if prompt.isdigit():
        return ScriptedReply("Rejected.", status_code=int(prompt))
    if request.tool_results:
        return ScriptedReply(request.tool_results[0])
    return call_bash(prompt)


def run_task_then_stall(request):
    if request.tool_results:
        return ScriptedReply("Partial", stalls=True)
    return run_task_as_command(request)


def read_results(harness):
    """Return the lines of the output file by task id, and assert that the ids are unique."""
    results = [json.loads(line) for line in (harness.cwd / "out.jsonl").read_bytes().splitlines()]
    results_by_id = {result["id"]: result for result in results}
    assert len(results_by_id) == len(results)
    return results_by_id


def count_worktrees(harness):
    return len(harness.run_git("worktree", "list").splitlines())


def start_dask_process(harness, program, *arguments, **extra_env):
    """Start the Dask `program`, "scheduler" or "worker", on loopback."""
    command = [sys.executable, "-m", f"distributed.cli.dask_{program}", "--host", "127.0.0.1"]
    command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    command += ["--scheduler-file", harness.root / "scheduler.json", *arguments]
    process = subprocess.Popen(command, env=harness.env | extra_env, cwd=harness.root, stderr=subprocess.PIPE)
    harness.processes.append(process)
    return process


def test_tasks_in_one_repository_return_git_branches_and_patches_and_can_be_resumed(harness):
    harness.write_file("shared", "start\n")
    harness.write_file(".gitignore", "*.log\n")
    harness.write_file("ignored.log/existing")
    harness.commit_all()
    harness.write_file("uncommitted", "user\n")
    harness.write_file("sub/existing")
    write_tasks(
        harness,
        {
            "id": "a",
            "task": "echo a >>shared; printf '\\0\\377' >binary; touch output.log; mkdir empty",
            "check": "test -f binary",
        },
        {"id": 2, "task": "echo b >>shared; git commit -qam Edit", "check": "false", "model": "deepseek-v4-pro"},
        {"id": "http_error", "task": "400"},
        {"id": "nested", "task": "git init -q inner; touch inner/x"},
        {"id": "rebase", "task": "touch n; git add n; git commit -qm New; git rebase -f -x false HEAD^ >/dev/null"},
        {"id": "skip_worktree", "task": "git update-index --skip-worktree shared; echo hidden >shared"},
        {"id": "ignored", "task": "mv existing moved", "cwd": "ignored.log"},
        {"id": "read0", "task": "ls; cat shared"},
        {"id": "read1", "task": "ls; cat shared"},
        {"id": "subdirectory", "task": "rm existing", "cwd": "sub", "persona": "minimal"},
    )
    harness.server.respond = run_task_as_command
    process = harness.run_cli(*BATCH_ARGUMENTS, "--jobs", "2")
    assert process.returncode == 1
    assert "8 of 10 passed (80.0%)" in process.stdout
    assert "deepseek-v4-pro, coding: 0 of 1" in process.stdout

    results = read_results(harness)
    assert [results[task_id]["status"] for task_id in ("a", 2, "http_error")] == ["done", "failed", "model_failed"]
    assert results["read0"]["answer"] == results["read1"]["answer"] == "shared\nsub\nuncommitted\nstart"
    assert results["read0"]["branch"] is None
    assert results["subdirectory"]["changed_files"] == ["sub/existing"]
    assert results["subdirectory"]["base"] == results["a"]["base"]
    assert harness.run_git("show", f"{results[2]['branch']}:shared") == "start\nb"
    assert "rebase unfinished" in results["rebase"]["remark"]
    assert results["skip_worktree"]["changed_files"] == ["shared"]
    assert (harness.cwd / "ignored.log/moved").exists()
    preserved_directory = Path(re.search(r"preserved in (.*)\.", results["nested"]["remark"])[1])
    assert (preserved_directory / "inner/x").exists()
    assert count_worktrees(harness) == 1
    assert (harness.cwd / "shared").read_text() == "start\n"
    harness.run_git("apply", results["a"]["patch"])
    assert (harness.cwd / "binary").read_bytes() == b"\0\xff"
    assert results["a"]["changed_files"] == ["binary", "shared"]
    assert not harness.server.validation_errors

    # Simulate a crash: remove one result, and end the output file with a truncated line.
    output_path = harness.cwd / "out.jsonl"
    lines = output_path.read_bytes().splitlines(keepends=True)
    retained_lines = [line for line in lines if json.loads(line)["id"] != "subdirectory"]
    output_path.write_bytes(b"".join(retained_lines) + retained_lines[0][:40])
    request_count = len(harness.requests)
    harness.run_cli(*BATCH_ARGUMENTS)
    results = read_results(harness)
    assert len(results) == 10
    assert [get_task_prompt(request) for request in harness.requests[request_count:]] == ["rm existing"] * 2
    assert results["subdirectory"]["branch"]
    assert (harness.cwd / "sub/existing").exists()


def test_tasks_run_sequentially_without_a_commit_and_failures_can_be_retried(harness):
    command_template = "mkdir lock && echo {} >>order && sleep 0.05 && rmdir lock"
    tasks = [{"id": index, "task": command_template.format(index), "check": "test -f ready"} for index in range(2)]
    write_tasks(harness, *tasks)
    harness.configure_entry("acceptance", maxTries=1)
    harness.server.respond = run_task_as_command
    process = harness.run_cli(*BATCH_ARGUMENTS)
    assert process.returncode == 1
    assert "will run sequentially" in process.stderr
    assert harness.read_completed_output("order") == "0\n1"

    harness.write_file("ready")
    process = harness.run_cli(*BATCH_ARGUMENTS, "--model", "deepseek-v4-pro")
    assert process.returncode == 2
    assert "Use a different --output file" in process.stderr

    assert harness.run_cli(*BATCH_ARGUMENTS, "--retry-failed").returncode == 0
    results = read_results(harness).values()
    assert [(result["status"], result["changed_files"]) for result in results] == [("done", ["order"])] * 2


def test_tasks_share_the_token_budget_and_sigterm_preserves_partial_changes(harness):
    harness.commit_all()
    write_tasks(harness, *({"id": index, "task": f"echo {index} >created"} for index in range(6)))
    harness.server.respond = run_task_as_command
    process = harness.run_cli(*BATCH_ARGUMENTS, "--jobs", "1", "--token-budget", "4000")
    assert process.returncode == 4
    assert list(read_results(harness)) == [0]
    assert len(harness.requests) == 3
    assert "5 of 6 tasks have no result" in process.stdout

    harness.server.respond = run_task_then_stall
    process = harness.fork_cli(*BATCH_ARGUMENTS, "--jobs", "2")
    wait_until(lambda: len(harness.requests) == 7)
    process.send_signal(signal.SIGTERM)
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == 143
    assert list(read_results(harness)) == [0]
    git_branches = re.findall(r"the git branch (\S+)\.", stderr)
    assert {harness.run_git("show", f"{git_branch}:created") for git_branch in git_branches} == {"1", "2"}


def test_invalid_tasks_and_output_files_are_reported_before_any_task_runs(harness):
    write_tasks(
        harness,
        {"id": 0, "task": "Go."},
        {"id": 1, "task": "Go.", "cwd": "missing"},
        {"id": 2, "task": "Go.", "persona": "minimla"},
    )
    process = harness.run_cli(*BATCH_ARGUMENTS)
    assert process.returncode == 2
    assert not harness.requests
    assert not harness.list_session_logs()
    assert re.search(r"tasks.jsonl:2: .*not a directory.*\ntasks.jsonl:3: .*minimal", process.stderr)

    unrelated_path = harness.write_file("notes", "User notes")
    process = harness.run_cli("batch", "tasks.jsonl", "-o", unrelated_path)
    assert "notes:1 is not a batch result" in process.stderr
    assert unrelated_path.read_text() == "User notes"


@pytest.mark.parametrize(
    ("invalid_line", "expected_error"),
    [
        pytest.param(b'{"id": "b", "task": "x"', "invalid JSON", id="truncated_json"),
        pytest.param(b"[" * 100_000, "expected a JSON object", id="deep_nesting"),
        pytest.param(b'{"id": 1, "task": "x"}', "already used at .*:1", id="duplicate_id"),
        pytest.param(b'{"id": "b", "task": "x", "chek": "y"}', "Did you mean check", id="unknown_key"),
        pytest.param(b'{"id": "b", "task": " "}', "task must be a non-blank string", id="blank_task"),
        pytest.param(b'{"id": true, "task": "x"}', "id must be an integer or a non-blank string", id="boolean_id"),
        pytest.param(b'{"task": "x"}', "id is missing", id="missing_id"),
        pytest.param(b'{"id": "b", "task": "x", "task": "y"}', "duplicate key", id="duplicate_key"),
        pytest.param(b'{"id": "b", "task": "caf\xe9"}', "not UTF-8", id="invalid_utf8"),
    ],
)
def test_invalid_input_line_is_reported_with_its_line_number(tmp_path, invalid_line, expected_error):
    path = tmp_path / "tasks"
    valid_lines = '\ufeff{"id": "1", "task": "é\u2028"}\r\n\r\n'.encode()
    path.write_bytes(valid_lines)
    assert [task.prompt for task in read_tasks(path, {})] == ["é\u2028"]
    path.write_bytes(valid_lines + invalid_line)
    with pytest.raises(UsageError, match=f"tasks:3.*{expected_error}"):
        read_tasks(path, {})


def test_requests_adapt_to_the_server_concurrency_limit(harness):
    semaphore = threading.Semaphore(2)
    rejected_requests = []

    def respond_with_concurrency_limit(request):
        if not semaphore.acquire(blocking=False):
            rejected_requests.append(request)
            return ScriptedReply("Too many concurrent requests", status_code=429)
        time.sleep(0.02)
        semaphore.release()
        return ScriptedReply("Accepted.")

    harness.configure_entry("llm-deepseek", retries=2, retryDelayMs=30)
    harness.set_agent_replies(
        combine_calls(*(call_tool("subagent", prompt=f"Part {index}.") for index in range(16))),
        DONE_REPLY,
        respond_to_subagent=respond_with_concurrency_limit,
    )
    assert harness.run_turn().status == "done"
    assert harness.tool_results == ["Accepted."] * 16
    assert rejected_requests


def test_batch_retries_after_a_rate_limit_and_stops_after_consecutive_model_failures(harness):
    write_tasks(harness, *({"id": index, "task": "Go."} for index in range(13)))
    rate_limit_replies = [ScriptedReply("Slow down", status_code=429)] * 8
    harness.server.set_replies(*rate_limit_replies, DONE_REPLY, ScriptedReply("No funds", status_code=402))
    process = harness.run_cli(*BATCH_ARGUMENTS)
    assert process.returncode == 3
    assert process.stderr.count("Slow down") == 1
    results = read_results(harness)
    assert len(results) == 11
    assert results[0]["status"] == "done"


def test_cluster_returns_one_result_per_task_if_a_worker_is_killed_and_cancels_tasks_if_the_client_is_killed(harness):
    def respond_and_kill_first_worker(request):
        if request.tool_results and request.headers["authorization"] == "Bearer sk-first-worker":
            first_worker.kill()
        return run_task_as_command(request)

    harness.commit_all()
    harness.write_user_config()
    tasks = [{"id": index, "task": f"echo {index} >created", "check": f"grep {index} created"} for index in range(6)]
    write_tasks(harness, *tasks)
    harness.server.respond = respond_and_kill_first_worker
    start_dask_process(harness, "scheduler", "--port", "0")
    worker_flags = ("--no-nanny", "--nthreads", "2")
    first_worker = start_dask_process(harness, "worker", *worker_flags, DEEPSEEK_API_KEY="sk-first-worker")
    second_worker = start_dask_process(harness, "worker", *worker_flags, DEEPSEEK_API_KEY="sk-second-worker")
    del harness.env["DEEPSEEK_API_KEY"]
    for worker in (first_worker, second_worker):
        assert any(b"Registered to" in line for line in worker.stderr)
    scheduler_address = json.loads((harness.root / "scheduler.json").read_text())["address"]

    process = harness.run_cli(*BATCH_ARGUMENTS, "--scheduler", scheduler_address, "--jobs", "4")
    assert process.returncode == 0, process.stderr
    assert "6 of 6 passed" in process.stdout
    assert first_worker.poll() == -signal.SIGKILL
    results = read_results(harness)
    patch_suffixes = {task_id: Path(result["patch"]).read_text()[-3:] for task_id, result in results.items()}
    assert patch_suffixes == {index: f"+{index}\n" for index in range(6)}
    authorization_headers = {request.headers["authorization"] for request in harness.requests}
    assert authorization_headers == {"Bearer sk-first-worker", "Bearer sk-second-worker"}

    harness.server.respond = run_task_then_stall
    write_tasks(harness, {"id": "orphan", "task": "echo orphan >created"})
    request_count = len(harness.requests)
    client = harness.fork_cli(*BATCH_ARGUMENTS, "--scheduler", scheduler_address)
    wait_until(lambda: len(harness.requests) == request_count + 2)
    client.kill()
    # The worker commits the task's changes when it cancels the task.
    wait_until(lambda: "orphan" in harness.run_git("log", "--all", "--format=%s"))
    # Only the main checkout and the second worker's worktree remain.
    assert count_worktrees(harness) == 2


def test_worktree_in_use_is_not_acquired_by_another_dsh_instance(harness):
    async def main():
        async with harness.create_dsh() as first_dsh, harness.create_dsh() as second_dsh:
            first_agent = await first_dsh.apart.start()
            (first_agent.cwd / "created").touch()
            second_agent = await second_dsh.apart.start()
            second_changes = await second_dsh.apart.hand_in(second_agent, "Change nothing")
            assert not second_changes.branch
            return await first_dsh.apart.hand_in(first_agent, "Create a file")

    harness.commit_all()
    assert asyncio.run(main()).files == ["created"]
