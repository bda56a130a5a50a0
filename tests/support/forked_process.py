"""Runs the dsh command in a child of a fork server, which has already imported the slow modules."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

DSH_COMMAND = [sys.executable, "-m", "dsh_cli"]
_fork_server = multiprocessing.get_context("forkserver")
_fork_server.set_forkserver_preload(["tests.support.preload"])


class ForkedProcess:
    """A dsh process with a subset of the interface of subprocess.Popen."""

    def __init__(self, arguments, cwd, env, terminal=None, cold=False):
        """Start `dsh *arguments`. `terminal` is the path of a terminal device to use for the standard streams.

        The child executes a new interpreter if `cold` is true, or if `env` has a variable that Python reads at startup.
        """
        needs_new_interpreter = cold or any(name.startswith(("PYTHON", "LC_")) for name in env)
        self._output_directory = tempfile.TemporaryDirectory()
        self._output_paths = [Path(self._output_directory.name, name) for name in ("stdout", "stderr")]
        stream_paths = [terminal] * 3 if terminal else [os.devnull, *self._output_paths]
        string_arguments = [str(argument) for argument in arguments]
        self._process = _fork_server.Process(
            target=_run_dsh, args=(string_arguments, cwd, env, stream_paths, needs_new_interpreter)
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        """Return the exit code, or None if the process is running."""
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=100):
        """Return the exit code. Fail if the process is still running after `timeout` seconds."""
        self._process.join(timeout)
        assert self.returncode is not None, f"dsh (pid {self.pid}) did not exit within {timeout} s"
        return self.returncode

    def communicate(self, timeout=100):
        """Wait for the process to exit, and return (stdout, stderr). It must have been started without `terminal`."""
        self.wait(timeout)
        return tuple(path.read_text(encoding="utf-8") for path in self._output_paths)

    def send_signal(self, number):
        """Send the signal `number`, unless the process has exited."""
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        """Send SIGKILL, unless the process has exited."""
        self.send_signal(signal.SIGKILL)


def _run_dsh(arguments, cwd, env, stream_paths, needs_new_interpreter):
    """Run dsh in the forked child. `stream_paths` are the files for stdin, stdout and stderr."""
    os.setsid()  # The first terminal that a session leader opens becomes its controlling terminal.
    os.chdir(cwd)
    for standard_descriptor, path in enumerate(stream_paths):
        file_descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
        os.dup2(file_descriptor, standard_descriptor)
        os.close(file_descriptor)
    if needs_new_interpreter:
        os.execve(DSH_COMMAND[0], [*DSH_COMMAND, *arguments], env)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    sys.argv = ["dsh", *arguments]
    os.environ.clear()
    os.environ.update(env)
    from dsh_cli.__main__ import start

    start()
