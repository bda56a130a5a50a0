"""Records of what the user has trusted. They are stored outside the project, so a repository cannot supply them."""

import contextlib
import hashlib
from dataclasses import dataclass
from pathlib import Path

from dsh_cli.core.errors import UsageError
from dsh_cli.core.records import Setup
from dsh_cli.util.paths import get_user_state_directory


@dataclass(frozen=True)
class TrustRequest:
    """Project configuration that the user must trust before it is used.

    A trust record is an empty file named after the SHA-256 of `subject`. The subject is therefore a stored format:
    any change to how it is built invalidates users' existing records.
    """

    subject: str  # Changes whenever any of the covered configuration changes.
    description: str  # Lists the covered files and variables for the user. Empty if nothing needs trust.
    is_optional: bool = False  # Whether dsh can start without this configuration.

    @property
    def is_trusted(self) -> bool:
        return not self.description or is_trusted(self.subject)

    def grant_trust(self) -> None:
        """Record the trust. If the record cannot be written, the trust applies only to the current process."""
        if self.description:
            with contextlib.suppress(OSError):
                record_trust(self.subject)


class UntrustedError(UsageError):
    """The project has required configuration that the user has not trusted."""

    def __init__(self, description: str) -> None:
        super().__init__(
            f"This project's configuration is new or changed: {description}. "
            "This configuration can run code on your machine and send your source code and API key to another server.",
            advice="Review it, then run again with --trust.",
        )
        self.description = description


def compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def is_trusted(subject: str) -> bool:
    return _get_record_path(subject).exists()


def record_trust(subject: str) -> None:
    """Create the trust record for `subject`. Raise OSError if the user's state directory is not writable."""
    record_path = _get_record_path(subject)
    record_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    record_path.touch()


def _get_record_path(subject: str) -> Path:
    return get_user_state_directory() / "trusted" / compute_sha256(subject.encode(errors="replace"))


def get_trusted_server(logged_setup: Setup) -> str | None:
    """Return the --base-url that a session logged, or raise UsageError if this user has never specified that server.

    A session log may come from a cloned repository, so it must not be able to select an arbitrary server.
    """
    server = logged_setup.server
    if server and not is_trusted(f"server {server}"):
        raise UsageError(
            f"This session used the server {server}, which you have not trusted. "
            "Pass that URL with --base-url, or pass --base-url '' to use the default server."
        )
    return server
