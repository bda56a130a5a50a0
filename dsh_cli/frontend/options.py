"""The values of the shared command-line flags, and the Dsh instance and session that they select."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsh_cli.api import UsageError
lazy from dsh_cli.api import Agent, Dsh


@dataclass(frozen=True)
class CliOptions:
    """One field for each shared flag. None means that the flag was not given."""

    model: str | None = None
    effort: str | None = None
    base_url: str | None = None
    persona: str | None = None
    sandbox: str | None = None
    max_steps: int | None = None
    token_budget: int | None = None
    max_cost: float | None = None
    config: Path | None = None
    trust: bool = False
    strategy: str | None = None
    plan: bool | None = None  # Turns plan mode on or off.
    session_id: str | None = None  # Set by --resume.
    latest: bool = False  # Set by --continue.
    keep_jobs: bool = False  # Leave background jobs running at exit.

    def create_dsh(self, cwd: Path | str = ".", **options: Any) -> Dsh:
        """Create a Dsh for `cwd` from the flags. `options` are further keyword arguments of Dsh."""
        return Dsh(
            cwd,
            config=self.config,
            trust=self.trust,
            keep_jobs=self.keep_jobs,
            sandbox=self.sandbox,
            max_steps=self.max_steps,
            token_budget=self.token_budget,
            max_cost=self.max_cost,
            **options,
        )

    @property
    def session_options(self) -> dict[str, str | None]:
        """The keyword arguments for `Dsh.start` and `Dsh.resume`."""
        return {name: getattr(self, name) for name in ("persona", "model", "effort", "base_url", "strategy")}

    def open_session(self, dsh: Dsh, ignore_configured_session: bool = False) -> Agent:
        """Resume the session that the flags or the configuration select, or else start a new one.

        With `ignore_configured_session`, only the flags can select a session.
        """
        if self.session_id is not None and self.latest:
            raise UsageError("--continue and --resume cannot be used together. Remove one of them.")
        if self.session_id is not None or self.latest:
            agent = dsh.resume(self.session_id, **self.session_options)
        elif not ignore_configured_session and (configured_id := dsh.application.config.resume_session_id.strip()):
            agent = dsh.resume(configured_id, **self.session_options)
        else:
            agent = dsh.start(**self.session_options)
        dsh.plan_mode(agent, self.plan)
        return agent
