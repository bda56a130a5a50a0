"""A sandboxed shell that starts during a model request, so that the next command does not wait for sandbox startup."""

import contextlib
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Mapping

from dsh_cli.util.threads import start_in_thread

PRESTARTED_SHELL_ARGV = ["/bin/sh", "-s"]

_SHELL_SENSITIVE_NAME = re.compile(
    r"LC_ALL|SHELLOPTS|BASH.*|IFS|PS\d|OPTIND|OLDPWD|_|\d.*|.*\W.*", re.ASCII | re.DOTALL
)
_EXPORTABLE_NAME = re.compile(r"DSH_\w+|BASH_ENV|OLDPWD|_", re.ASCII)
_MAX_SCRIPT_BYTES = 4_096  # A pipe accepts this much without blocking, and a shell reads its stdin one byte at a time.


def get_deferred_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that the idle shell could drop, modify or interpret. Only the command receives them."""
    return {name: value for name, value in environment.items() if _SHELL_SENSITIVE_NAME.fullmatch(name)}


class PrestartedShell:
    """An idle shell that can run one command. If dsh dies, the shell reads end of file and exits.

    `reuse_key` identifies the working directory and sandbox settings, which must match those of the command.
    `marker_value` is the value of the environment variable that identifies the shell's descendants.
    """

    def __init__(
        self, reuse_key: object, marker_value: str, start_process: Callable[[], subprocess.Popen[bytes]]
    ) -> None:
        self.marker_value = marker_value
        self._reuse_key = reuse_key
        self._process_future = start_in_thread(start_process)

    def exec_command(
        self, reuse_key: object, argv: list[str], variables: Mapping[str, str]
    ) -> subprocess.Popen[bytes] | None:
        """Make the shell exec `argv`, and return its process. If it cannot, discard the shell and return None."""
        script = _build_exec_script(argv, variables)
        if reuse_key == self._reuse_key and len(script) <= _MAX_SCRIPT_BYTES and b"\0" not in script:
            with contextlib.suppress(OSError):
                process = self._process_future.result()
                assert process.stdin
                if process.poll() is None:
                    with process.stdin:
                        process.stdin.write(script)
                    return process
        self.discard()
        return None

    def discard(self) -> None:
        start_in_thread(self._close_process)

    def _close_process(self) -> None:
        with self._process_future.result():  # Popen.__exit__ closes stdin and waits for the process.
            pass


def _build_exec_script(argv: list[str], variables: Mapping[str, str]) -> bytes:
    exports = [f"{name}={value}" for name, value in variables.items() if _EXPORTABLE_NAME.fullmatch(name)]
    env_arguments = [f"{name}={value}" for name, value in variables.items() if not _EXPORTABLE_NAME.fullmatch(name)]
    if env_arguments:
        argv = ["/usr/bin/env", "--", *env_arguments, *argv]
    return os.fsencode(f"export {shlex.join(exports)}; exec {shlex.join(argv)} </dev/null\n")
