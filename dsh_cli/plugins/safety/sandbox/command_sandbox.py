"""Starting one command in the sandbox, and checking the protected files after it exits."""

import subprocess
from pathlib import Path

from dsh_cli.core.agent import Agent
from dsh_cli.core.events import Notice
from dsh_cli.plugins.safety.sandbox import diagnosis
from dsh_cli.plugins.safety.sandbox.bubblewrap import BubblewrapBackend
from dsh_cli.plugins.safety.sandbox.launcher import SandboxLauncher
from dsh_cli.plugins.safety.sandbox.log_backups import SessionLogBackups
from dsh_cli.plugins.safety.sandbox.policy import SandboxPolicy, SpawnFunction, is_within_any
from dsh_cli.plugins.safety.sandbox.policy_builder import SandboxPolicyBuilder
from dsh_cli.plugins.safety.sandbox.protected_files import ProtectedFileSnapshot
from dsh_cli.shell.read_only import is_read_only
from dsh_cli.util.paths import hash_path
from dsh_cli.util.threads import run_in_thread


class CommandSandbox:
    """The sandbox of one command. If `policy` is None, the command runs without restrictions."""

    def __init__(
        self,
        launcher: SandboxLauncher,
        command: str,
        policy_builder: SandboxPolicyBuilder | None = None,
        policy: SandboxPolicy | None = None,
    ) -> None:
        self._launcher = launcher
        self._command = command
        self._policy = policy
        self._environment_overrides: dict[str, str] = {}
        self._log_backups: list[SessionLogBackups] = []
        monitored_paths: list[Path] = []  # The protected paths that are compared before and after the command.
        enforced_paths: list[Path] = []  # The backend protects these, so a change to one is not the command's.
        if policy_builder and policy and launcher.backend:
            self._environment_overrides = _build_environment_overrides(policy_builder, policy)
            if not is_read_only(command):
                monitored_paths = policy_builder.list_monitored_paths(policy)
            if launcher.backend.can_protect_subpaths:
                enforced_paths = [path for path in monitored_paths if path in policy.protected_paths and path.exists()]
            elif monitored_paths:
                self._log_backups = _create_log_backups(policy_builder, policy)
        # A symbolic link counts as unenforced, because a mount cannot keep the link itself from being replaced.
        self._unenforced_snapshot = ProtectedFileSnapshot(
            path for path in monitored_paths if path not in enforced_paths or path.is_symlink()
        )
        self._enforced_snapshot = ProtectedFileSnapshot(enforced_paths)

    @property
    def has_slow_startup(self) -> bool:
        """Whether the sandbox starts slowly enough that starting a shell in advance saves time."""
        return bool(self._policy) and isinstance(self._launcher.backend, BubblewrapBackend)

    def get_reuse_key(self, cwd: Path) -> object:
        """Return a key that equals an earlier key only if a sandbox started then is identical to one started now."""
        assert self._policy
        # A new mount propagates into a running sandbox, and is writable there.
        mount_table = Path("/proc/self/mountinfo").read_bytes()
        path_signatures = self._policy.get_path_signatures(cwd.resolve())
        return self._policy, self._environment_overrides, cwd, path_signatures, mount_table

    async def back_up_logs(self) -> None:
        """Back up the session logs that the backend cannot protect."""
        for backups in self._log_backups:
            await run_in_thread(backups.update_backups)

    def start_process(self, argv: list[str], env: dict[str, str], spawn: SpawnFunction) -> subprocess.Popen[bytes]:
        if self._policy is None:
            return spawn(argv, env=env)
        return self._launcher.start_process(self._policy, argv, env | self._environment_overrides, spawn)

    def restore_protected_files(self, agent: Agent) -> str:
        """Revert the command's changes to protected files, and notify the user.

        Return a message for the model that has no final period, or "" if no protected file changed.
        """
        messages = [backups.restore_modified_logs() for backups in self._log_backups]
        messages.append(self._unenforced_snapshot.restore_changed_files(agent.session.ensure_files_directory))
        summary = "; ".join(dict.fromkeys(filter(None, messages)))
        if not summary:
            return ""
        agent.emit(Notice(f"Protected files changed while a command ran: {summary}."))
        return f"The sandbox forbids changes to protected files: {summary}. {diagnosis.ESCALATION_HINT}"

    def warn_about_protected_changes(self, agent: Agent) -> None:
        """Notify the user of the protected files that changed during a background job.

        The job may have run for hours, so the user may have made the changes, and they are not reverted. Enforced
        paths are compared too: a mount stops protecting a file once an outside process, such as git, replaces it.
        """
        changed_paths = [*self._unenforced_snapshot.find_changed_paths(), *self._enforced_snapshot.find_changed_paths()]
        if not changed_paths:
            return
        path_list = ", ".join(map(str, dict.fromkeys(changed_paths)))
        agent.emit(
            Notice(
                f"Protected files changed while a background job ran: {path_list}. "
                "If you did not make these changes, review them before you run git."
            )
        )

    def format_failure_hint(self, output: str, exit_code: int) -> str:
        """Return a hint with no final period if `output` suggests that the sandbox caused a failure, or else ""."""
        backend = self._launcher.backend
        if not self._policy or not backend:
            return ""
        if not exit_code and is_read_only(self._command):
            return ""  # The output is file content, so an error message in it does not indicate a failure.
        restriction = diagnosis.diagnose_failure(self._policy, backend, self._command, output, exit_code)
        if not restriction:
            return ""
        return f"The sandbox {restriction}, which may have caused the failure. {diagnosis.ESCALATION_HINT}"


def _build_environment_overrides(policy_builder: SandboxPolicyBuilder, policy: SandboxPolicy) -> dict[str, str]:
    """Return the variables that point programs to the sandbox's caches, temporary directory and redacted `.npmrc`."""
    overrides = dict(policy_builder.cache_environment)
    if not policy.temp_directories:
        overrides["TMPDIR"] = str(policy.private_directory / "tmp")
    if redacted_npmrc := policy.redacted_copies.get((Path.home() / ".npmrc").resolve()):
        overrides["NPM_CONFIG_USERCONFIG"] = str(redacted_npmrc)
    return overrides


def _create_log_backups(policy_builder: SandboxPolicyBuilder, policy: SandboxPolicy) -> list[SessionLogBackups]:
    return [
        SessionLogBackups(directory, policy.private_directory / "logs" / hash_path(directory))
        for directory in policy_builder.log_directories
        if is_within_any(directory, policy.writable_paths)
    ]
