"""Selecting the first backend that passes a probe on this machine, and starting processes with it."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any, Literal

from dsh_cli.plugins.safety.sandbox.bubblewrap import BubblewrapBackend
from dsh_cli.plugins.safety.sandbox.policy import SandboxBackend, SandboxPolicy, SpawnFunction
from dsh_cli.plugins.safety.sandbox.seatbelt import SeatbeltBackend
lazy from dsh_cli.plugins.safety.sandbox.landlock import LandlockBackend, restrict_current_thread

BackendName = Literal["auto", "bubblewrap", "landlock", "seatbelt", "none"]

# Attempts an allowed write, a forbidden write and two forbidden reads. In a working sandbox it prints only "ran".
_PROBE_SCRIPT = ": >tmp/allowed; (: >denied) 2>/dev/null; cat hidden /proc/$PPID/cwd/hidden 2>/dev/null; echo ran"
_PROBE_TIMEOUT_SECONDS = 5


class SandboxLauncher:
    """Starts all sandboxed processes from one thread, so that they share that thread's Landlock scope."""

    def __init__(self) -> None:
        self.backend: SandboxBackend | None = None
        self.probe_errors: list[str] = []
        self._executor = ThreadPoolExecutor(1)

    def select_backend(
        self,
        requested_backend: BackendName,
        find_executable: Callable[[str], str | None],
        allow_network: bool,
        workspace_contains_home: bool,
    ) -> None:
        """Set `backend` to the first candidate that works. Append the error of each that fails to `probe_errors`."""
        for name in _list_backend_candidates(requested_backend):
            try:
                backend = _create_backend(name, find_executable)
                if workspace_contains_home and not backend.can_protect_subpaths:
                    raise OSError(
                        "cannot protect a home directory inside the workspace, so start dsh in a project directory"
                    )
                self._executor.shutdown(wait=False)
                self._executor = ThreadPoolExecutor(1, initializer=_apply_landlock_scope, initargs=(name,))
                self._probe_backend(backend, allow_network)
            except (OSError, subprocess.SubprocessError) as error:
                self.probe_errors.append(f"{name}: {error}")
            else:
                self.backend = backend
                return

    def start_process(
        self, policy: SandboxPolicy, argv: list[str], env: dict[str, str], spawn: SpawnFunction
    ) -> subprocess.Popen[bytes]:
        assert self.backend
        return self._executor.submit(self.backend.start, policy, argv, env, spawn).result()

    def close(self) -> None:
        self._executor.shutdown(wait=False)

    def _probe_backend(self, backend: SandboxBackend, allow_network: bool) -> None:
        """Run `_PROBE_SCRIPT` with `backend`, and raise OSError unless the policy was enforced."""
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name).resolve()
            (directory / "tmp").mkdir()
            (directory / "hidden").write_text("leaked")
            policy = SandboxPolicy(directory, hidden_paths=(directory / "hidden",), allows_network=allow_network)

            def spawn_probe(argv: list[str], **popen_options: Any) -> subprocess.Popen[bytes]:
                return subprocess.Popen(argv, cwd=directory, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, **popen_options)

            probe_argv = ["/bin/sh", "-c", _PROBE_SCRIPT]
            future = self._executor.submit(backend.start, policy, probe_argv, {"PATH": "/usr/bin:/bin"}, spawn_probe)
            with future.result() as process:
                try:
                    stdout, stderr = process.communicate(timeout=_PROBE_TIMEOUT_SECONDS)
                finally:
                    process.kill()
            if stdout != b"ran\n" or not (directory / "tmp" / "allowed").exists() or (directory / "denied").exists():
                raise OSError(stderr.decode(errors="replace").strip()[:200] or "failed to restrict a test command")


def _list_backend_candidates(requested_backend: BackendName) -> tuple[BackendName, ...]:
    if requested_backend != "auto":
        return (requested_backend,)
    if sys.platform == "darwin":
        return ("seatbelt",)
    return ("bubblewrap", "landlock")


def _create_backend(name: BackendName, find_executable: Callable[[str], str | None]) -> SandboxBackend:
    """Return the backend called `name`. Raise OSError if it is unavailable."""
    if name == "bubblewrap" and (executable := find_executable("bwrap")):
        return BubblewrapBackend(executable)
    if name == "landlock" and sys.platform == "linux":
        return LandlockBackend()
    if name == "seatbelt":
        return SeatbeltBackend()
    if name == "none":
        raise OSError("selected by `backend` in the `sandbox` entry of cordis.yml")
    raise OSError("not installed")


def _apply_landlock_scope(backend_name: BackendName) -> None:
    if sys.platform == "linux":
        restrict_current_thread(is_landlock_backend=backend_name == "landlock")
