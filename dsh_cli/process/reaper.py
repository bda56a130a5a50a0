"""Finding and terminating the processes that commands started, including those that left their process group.

The watchdog runs this module as `reaper.py MARKER_VARIABLE [SESSION_ID ...]` to clean up after dsh is killed.

The marker is an environment variable, unique to one dsh process, that all descendants of its commands inherit.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Collection

import psutil

_KILL_TIMEOUT_SECONDS = 2


def find_processes(
    marker_variable: str, marker_value: str | None, session_ids: Collection[int]
) -> list[psutil.Process]:
    """Return the live processes that are in one of the POSIX sessions `session_ids`, or that have the marker.

    If `marker_value` is None, any non-empty value of `marker_variable` matches.
    """
    processes = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            is_match = os.getsid(pid) in session_ids or _has_marker(process, marker_variable, marker_value)
            if is_match and process.status() != psutil.STATUS_ZOMBIE:
                processes.append(process)
    return processes


def _has_marker(process: psutil.Process, marker_variable: str, expected_value: str | None) -> bool:
    actual_value = _read_marker_value(process, marker_variable)
    return bool(actual_value) and expected_value in (None, actual_value)


def _read_marker_value(process: psutil.Process, marker_variable: str) -> str:
    """Return the marker value from the RLIMIT_LOCKS limit that prelude.sh sets, or else from the environment."""
    if sys.platform == "linux":  # Unlike the variable, the limit is inherited even if a process clears its environment.
        marker_id, marker_value = divmod(process.rlimit(psutil.RLIMIT_LOCKS)[0], 1_000_000)
        if marker_variable == f"DSH_COMMAND_{marker_id}":
            return str(marker_value)
    return process.environ().get(marker_variable, "")


def terminate_processes(
    marker_variable: str, marker_value: str | None, session_ids: Collection[int], grace_seconds: float
) -> None:
    """Send SIGTERM to the processes that `find_processes` returns, and SIGKILL to those left after `grace_seconds`."""
    grace_deadline = time.monotonic() + grace_seconds
    signalled_processes: set[psutil.Process] = set()
    while processes := find_processes(marker_variable, marker_value, session_ids):
        if time.monotonic() >= grace_deadline + _KILL_TIMEOUT_SECONDS:
            return
        is_grace_expired = time.monotonic() >= grace_deadline
        for process in processes:
            with contextlib.suppress(psutil.Error):
                if is_grace_expired:
                    process.send_signal(signal.SIGKILL)
                elif process not in signalled_processes:
                    process.send_signal(signal.SIGTERM)
        time.sleep(0.03 if signalled_processes else 0.005)
        signalled_processes.update(processes)


if __name__ == "__main__":
    terminate_processes(sys.argv[1], None, [int(session_id) for session_id in sys.argv[2:]], grace_seconds=1)
