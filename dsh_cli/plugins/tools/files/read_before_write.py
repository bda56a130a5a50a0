"""A write policy that lets the model change a file only after reading its current version."""

import hashlib
from pathlib import Path

from dsh_cli.core.agent import Agent
from dsh_cli.core.errors import ToolError
from dsh_cli.host.context import Context
from dsh_cli.plugins.tools.files.service import FileService
from dsh_cli.util.text import replace_lone_surrogates

inject = ("fs",)  # The services that this plugin requires.

_MAX_HASHED_BYTES = 8_000_000


class ReadBeforeWritePolicy:
    """A FileWritePolicy that stores, in the session log, the version of each file that the model last saw."""

    def get_version(self, path: Path) -> str:
        """Return a content hash, or the file's inode, size and timestamps if it is too large to hash quickly.

        With a hash, a `touch` or a checkout of the same content does not require another read.
        """
        stat = path.stat()
        if stat.st_size > _MAX_HASHED_BYTES:
            return f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
        return hashlib.sha256(path.read_bytes()).hexdigest()[:24]

    def record_version(self, agent: Agent, path: Path, version: str) -> None:
        agent.session.set_fact(_get_version_key(path), version)

    def check_write(self, agent: Agent, path: Path) -> None:
        if not path.exists():
            return
        recorded_version = agent.session.facts.get(_get_version_key(path))
        if recorded_version is None:
            raise ToolError(f"{path} exists, and you have not read it. Read it with the read tool, then try again.")
        if recorded_version != self.get_version(path):
            raise ToolError(f"{path} has changed since you read it. Read it again, then redo your change.")


def _get_version_key(path: Path) -> str:
    return replace_lone_surrogates(f"seen:{path}")


def apply(ctx: Context) -> None:
    """Plugin entry point: add ReadBeforeWritePolicy to the "fs" service."""
    ctx.register_in_order(ctx.service("fs", FileService).write_policies, ReadBeforeWritePolicy())
