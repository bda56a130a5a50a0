"""Shell processes. Each runs in its own POSIX session, and is terminated when dsh exits unless it was detached."""

import asyncio
import functools
import itertools
import os
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

from dsh_cli.plugins.safety.sandbox.command_sandbox import CommandSandbox
from dsh_cli.plugins.tools.bash.prestarted_shell import PRESTARTED_SHELL_ARGV, PrestartedShell, get_deferred_variables
from dsh_cli.process.watchdog import ProcessWatchdog, spawn_detached
from dsh_cli.util.threads import run_in_thread, start_in_thread
lazy from dsh_cli.process import reaper

_NON_INTERACTIVE_VARIABLES = {
    "TERM": "dumb",
    "NO_COLOR": "1",
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER", "GH_PAGER"), "cat"),
    **dict.fromkeys(("EDITOR", "VISUAL"), "false"),
    # With `true` as its editor, git uses the prepared message, or aborts if there is none.
    **dict.fromkeys(("GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "true"),
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_OPTIONAL_LOCKS": "0",  # Keeps `git status` from writing the index.
    "PYTHONUNBUFFERED": "1",
}
# Appends stdin to the file $0 in the background, and discards the input that exceeds the file size limit.
_LOG_WRITER_SCRIPT = 'exec 3<&0; ( (trap "" XFSZ; ulimit -f 125000; cat >>"$0"); exec cat >/dev/null ) <&3 &'
_PRELUDE_PATH = Path(__file__).with_name("prelude.sh")
# Bash expands BASH_ENV, which would corrupt a literal path that contains `$`, so the path is in another variable.
_PRELUDE_VARIABLES = {"BASH_ENV": "$DSH_PRELUDE"}
_MAX_PIPE_BYTES = 1 << 20


class ShellManager:
    """Starts the shells of one dsh process. Their descendants inherit a marker variable that identifies orphans."""

    def __init__(self, environment: Mapping[str, str], grace_seconds: float, keep_jobs: bool) -> None:
        self._environment = {**environment, **_NON_INTERACTIVE_VARIABLES}
        self._keep_jobs = keep_jobs
        self._watchdog = ProcessWatchdog(self._environment)
        self.marker_variable = self._watchdog.marker_variable
        self.grace_seconds = grace_seconds
        self._marker_values = map(str, itertools.count(1))
        self._active_pids: set[int] = set()
        self._prestarted_shells: dict[object, PrestartedShell] = {}  # The key is the owner, which is an agent.
        self._deferred_variables = get_deferred_variables(self._environment)

    def start_shell(
        self,
        owner: object,
        arguments: list[str],
        cwd: Path,
        on_output: Callable[[bytes], None],
        variables: Mapping[str, str],
        sandbox: CommandSandbox,
    ) -> ShellProcess:
        """Run bash with `arguments` in `sandbox`, reusing the prestarted shell of `owner` if it is compatible."""
        if not self._keep_jobs:
            self._watchdog.start()
        argv = ["bash", *arguments]
        variables = {**variables, **_PRELUDE_VARIABLES}
        process = None
        if sandbox.has_slow_startup and owner in self._prestarted_shells:
            prestarted = self._prestarted_shells.pop(owner)
            marker_value = prestarted.marker_value
            process = prestarted.exec_command(sandbox.get_reuse_key(cwd), argv, self._deferred_variables | variables)
        if process is None:
            marker_value = next(self._marker_values)
            process = self._spawn_process(argv, cwd, marker_value, variables, sandbox)
        shell = ShellProcess(self, marker_value, process, on_output)
        self._active_pids.add(shell.pid)
        self._watchdog.update_session_ids(self._active_pids)
        return shell

    def prestart_shell(self, owner: object, cwd: Path, sandbox: CommandSandbox) -> None:
        """Start an idle shell for the next command of `owner`, assuming that it will use `cwd` and `sandbox`."""
        if not sandbox.has_slow_startup or owner in self._prestarted_shells:
            return
        marker_value = next(self._marker_values)
        start_process = functools.partial(
            self._spawn_process, PRESTARTED_SHELL_ARGV, cwd, marker_value, {}, sandbox, subprocess.PIPE
        )
        self._prestarted_shells[owner] = PrestartedShell(sandbox.get_reuse_key(cwd), marker_value, start_process)

    def discard_prestarted_shell(self, owner: object) -> None:
        if prestarted := self._prestarted_shells.pop(owner, None):
            prestarted.discard()

    def unregister_shell(self, shell: ShellProcess) -> None:
        self._active_pids.discard(shell.pid)
        self._watchdog.update_session_ids(self._active_pids)

    async def close(self) -> None:
        for owner in [*self._prestarted_shells]:
            self.discard_prestarted_shell(owner)
        await self._watchdog.close(self._active_pids, self.grace_seconds)

    def _spawn_process(
        self,
        argv: list[str],
        cwd: Path,
        marker_value: str,
        variables: Mapping[str, str],
        sandbox: CommandSandbox,
        stdin: int = subprocess.DEVNULL,
    ) -> subprocess.Popen[bytes]:
        environment = {
            **self._environment,
            **variables,
            "PWD": str(cwd),
            self.marker_variable: marker_value,
            "DSH_PRELUDE": str(_PRELUDE_PATH),
            "DSH_USER_BASH_ENV": self._environment.get("BASH_ENV", ""),
            "DSH_RLIMIT_MARKER": f"{self._watchdog.marker_id}{marker_value:0>6}",
        }
        if argv is PRESTARTED_SHELL_ARGV:
            environment = {name: value for name, value in environment.items() if name not in self._deferred_variables}
        return sandbox.start_process(
            argv, environment, functools.partial(spawn_detached, stdin=stdin, stdout=subprocess.PIPE, cwd=cwd)
        )


class ShellProcess:
    """A running shell, whose output is passed to `on_output` on the event loop."""

    def __init__(
        self,
        manager: ShellManager,
        marker_value: str,
        process: subprocess.Popen[bytes],
        on_output: Callable[[bytes], None],
    ) -> None:
        assert process.stdout
        self.pid = process.pid
        self._manager = manager
        self._marker_value = marker_value
        self._on_output = on_output
        self._pipe = process.stdout
        self._exit_future = start_in_thread(process.wait)
        self._is_detached = False
        os.set_blocking(self._pipe.fileno(), False)
        asyncio.get_running_loop().add_reader(self._pipe, self._read_chunk)

    async def wait_for_exit(self) -> int:
        """Return the shell's return code once it exits. Its children may still be running and hold the pipe open."""
        return_code = await asyncio.wrap_future(self._exit_future)
        self._drain_pipe()
        return return_code

    async def has_children(self, force_scan: bool) -> bool:
        """Return whether any process that the command started is still running.

        A scan of all processes takes milliseconds. Without `force_scan`, it is skipped if the process group is empty
        and the pipe is closed.
        """
        try:
            os.killpg(self.pid, 0)
        except OSError:
            if self._pipe.closed and not force_scan:
                return False
        find_processes = functools.partial(
            reaper.find_processes, self._manager.marker_variable, self._marker_value, [self.pid]
        )
        return bool(await run_in_thread(find_processes))

    async def kill(self) -> None:
        """Terminate the shell and its descendants, unless it was detached."""
        if self._is_detached:
            return
        terminate_processes = functools.partial(
            reaper.terminate_processes,
            self._manager.marker_variable,
            self._marker_value,
            [self.pid],
            self._manager.grace_seconds,
        )
        await run_in_thread(terminate_processes)

    def detach_to_log(self, log_path: Path) -> None:
        """Pass the pipe to a process that outlives dsh. Without a reader, the job's next write would raise SIGPIPE."""
        self._is_detached = True
        if not self._pipe.closed:
            asyncio.get_running_loop().remove_reader(self._pipe)
            os.set_blocking(self._pipe.fileno(), True)
            argv = ["/bin/sh", "-c", _LOG_WRITER_SCRIPT, str(log_path)]
            spawn_detached(argv, stdin=self._pipe, env={"PATH": os.defpath}).wait()
            self._pipe.close()

    def close(self) -> None:
        self._drain_pipe()
        self._close_pipe()
        self._manager.unregister_shell(self)

    def _read_chunk(self) -> int:
        """Forward the available output, and return its length in bytes. Close the pipe at end of file."""
        data = self._pipe.read(65_536)
        if data:
            self._on_output(data)
            return len(data)
        if data is not None:
            self._close_pipe()
        return 0

    def _drain_pipe(self) -> None:
        """Read the buffered output, but at most one pipe capacity, because a child may write indefinitely."""
        drained_bytes = 0
        while not self._pipe.closed and drained_bytes < _MAX_PIPE_BYTES:
            chunk_bytes = self._read_chunk()
            if not chunk_bytes:
                break
            drained_bytes += chunk_bytes

    def _close_pipe(self) -> None:
        if not self._pipe.closed:
            asyncio.get_running_loop().remove_reader(self._pipe)
            self._pipe.close()
