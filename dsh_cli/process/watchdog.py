"""Spawning detached processes, and a watchdog process that terminates them if dsh is killed."""

import contextlib
import importlib
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from dsh_cli.util.threads import run_in_thread, start_in_thread
lazy from dsh_cli.process.reaper import terminate_processes

# Stores the last line of session ids from stdin, and runs the reaper at EOF. Stdin closes however dsh exits.
_WATCHDOG_SCRIPT = 'while read -r line; do session_ids=$line; done; exec "$0" -P "$1" "$2" $session_ids'


class ProcessWatchdog:
    """Terminates child processes when dsh exits.

    A process is identified by its POSIX session id, or by `marker_variable`, which the caller must put in the
    process's environment.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.marker_id = 10**11 + secrets.randbelow(10**11)
        self.marker_variable = f"DSH_COMMAND_{self.marker_id}"
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Start the watchdog process, unless it is already running."""
        if self._process is not None:
            return
        reaper_path = Path(__file__).with_name("reaper.py")
        argv = ["/bin/sh", "-c", _WATCHDOG_SCRIPT, sys.executable, str(reaper_path), self.marker_variable]
        self._process = spawn_detached(argv, stdin=subprocess.PIPE, env=self._environment)
        # Import the reaper in the background, so that the import does not delay `close`.
        start_in_thread(lambda: importlib.import_module("dsh_cli.process.reaper"))

    def update_session_ids(self, session_ids: Collection[int]) -> None:
        """Replace the list of POSIX sessions that the watchdog terminates if dsh is killed."""
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.write(f"{' '.join(map(str, session_ids))}\n".encode())

    async def close(self, session_ids: Collection[int], grace_seconds: float) -> None:
        """Terminate the processes that have the marker or are in `session_ids`, and then the watchdog process."""
        process = self._process
        if process is None:
            return
        await run_in_thread(lambda: terminate_processes(self.marker_variable, None, session_ids, grace_seconds))
        self._process = None
        process.kill()
        process.communicate()


def spawn_detached(argv: list[str], **popen_options: Any) -> subprocess.Popen[bytes]:
    """Start `argv` in a new POSIX session, where it has no terminal and does not receive the user's signals to dsh."""
    default_options: dict[str, Any] = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.STDOUT,
        "cwd": "/",
        "bufsize": 0,
    }
    return subprocess.Popen(argv, start_new_session=True, **(default_options | popen_options))


def kill_process_group(process: subprocess.Popen[bytes]) -> None:
    """Send SIGKILL to the process group of `process`, which `spawn_detached` must have started."""
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
