"""Session metadata, which any process may write while another process has the session open.

The dataclasses here are stored by field name in `ID.files/card.json`. Read docs/sessions.md before changing them.

A branch is a session that was forked from another. Consolidation summarizes one session as its session memory, and
integration compares a session's branches. A spend is the usage record of one billed model request.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from pydantic import ValidationError

from dsh_cli.core.errors import StorageError, UsageError
from dsh_cli.core.masking import SecretMask
from dsh_cli.core.records import FORMAT_VERSION, Spend
from dsh_cli.core.storage.codec import get_type_adapter
from dsh_cli.core.storage.file_store import SessionStore
from dsh_cli.util.text import replace_lone_surrogates

MAX_TEXT_CHARS = 100_000

# The kinds of inbox message. A file overlaps if two or more active branches in the same tree have changed it.
#   synthesis  For the session whose branches were compared: a summary of all of them.
#   overlaps   For that same session: every overlapping file in its whole tree, with the branches that changed it.
#   overlap    For each branch that changed an overlapping file: only those files, with the other branches that did.
#   insight    For one session: advice from an integration or from `tree.put_insight`.
InboxMessageKind = Literal["synthesis", "overlaps", "overlap", "insight"]


class CorruptMetadataError(StorageError):
    """The session metadata is not valid JSON, or does not match its schema."""


@dataclass
class InboxMessage:
    """Text that a session receives as a note before its next model request."""

    text: str
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    # This flag does not control delivery: a session receives the message unless its log already records `id`.
    delivered: bool = False
    is_integrated: bool = False  # Posted by an integration run; the next run may delete it while `delivered` is False.


@dataclass(frozen=True)
class PendingJob:
    """A consolidation or integration job that has been scheduled and has not ended."""

    token: str  # Distinguishes this submission from a later one of the same job.
    pid: int  # The process that scheduled the job.
    asked: bool  # True if a command or an API call started the job, and False if a configured event did.
    # For an onLeave job that is stored in advance, the id of an open session, and otherwise "". The job waits until
    # that session closes or process `pid` exits.
    at_leave: str = ""


@dataclass(slots=True)
class TreeMetadata:
    """The contents of one session's metadata file."""

    version: int = FORMAT_VERSION
    archived: bool = False
    refs: list[str] = field(default_factory=list)  # The ids of cross-referenced sessions.
    changed: list[str] = field(default_factory=list)  # The changed files, relative to the workspace root.
    memory: str | None = None  # The session memory: a summary of the session, or None if it has none yet.
    memory_revision: int = -1  # The session revision that `memory` summarizes, or -1 without a session memory.
    integrated: str = ""  # A hash of the last integration's input. A triggered run is skipped if it is unchanged.
    letters: dict[InboxMessageKind, InboxMessage] = field(default_factory=dict)  # The inbox: one message per kind.
    spends: list[Spend] = field(default_factory=list)  # Billed requests that the session will copy to its log.
    spends_before: int = 0  # The number of spends that were copied and then removed from the start of `spends`.
    due: dict[str, PendingJob] = field(default_factory=dict)  # On a root: its tree's jobs, by "kind:session_id".

    def get_spends_after(self, count: int) -> list[Spend]:
        """Return the spends after the first `count` ever recorded. `count` includes those that were removed."""
        return self.spends[max(count - self.spends_before, 0) :]

    def get_undelivered_text(self, kind: InboxMessageKind) -> str | None:
        message = self.letters.get(kind)
        return message.text if message and not message.delivered else None

    def get_latest_text(self, kind: InboxMessageKind) -> str | None:
        """Return the text of the inbox message of `kind`, whether or not it has been delivered."""
        message = self.letters.get(kind)
        return message.text if message else None


class TreeMetadataStore:
    """Typed reads and atomic updates of the session metadata in a SessionStore."""

    def __init__(self, session_store: SessionStore, mask_secrets: SecretMask) -> None:
        self.session_store = session_store
        self._mask_secrets = mask_secrets

    def read_metadata(self, session_id: str) -> TreeMetadata:
        """Return the metadata of `session_id`, or default values if it has none."""
        return _parse_metadata(session_id, self.session_store.read_metadata(session_id))

    def update_metadata(self, session_id: str, modify: Callable[[TreeMetadata], object]) -> None:
        """Call `modify` on the current metadata under a lock, and save it. Do nothing if the session was removed."""

        def rewrite_metadata(data: bytes) -> bytes:
            metadata = _parse_metadata(session_id, data)
            modify(metadata)
            return get_type_adapter(TreeMetadata).dump_json(metadata)

        if self.session_store.find_session(session_id):
            self.session_store.update_metadata(session_id, rewrite_metadata)

    def set_archived(self, session_id: str, is_archived: bool) -> None:
        self.update_metadata(session_id, lambda metadata: setattr(metadata, "archived", is_archived))

    def sanitize_text(self, text: object, subject: str) -> str:
        """Return `text` stripped, encodable and with secrets masked. `subject` names it in the error message."""
        if not isinstance(text, str) or not text.strip() or len(text) > MAX_TEXT_CHARS:
            raise UsageError(f"{subject} must be a non-blank string of at most {MAX_TEXT_CHARS:,} characters.")
        return self._mask_secrets(replace_lone_surrogates(text.strip()))

    def post_message(self, session_id: str, kind: InboxMessageKind, text: str, from_integration: bool = False) -> None:
        """Replace the inbox message of `kind`.

        With `from_integration`, keep an existing message that has the same text, so that it is not delivered again.
        """
        message = InboxMessage(self.sanitize_text(text, f"The {kind}"), is_integrated=from_integration)

        def store_message(metadata: TreeMetadata) -> None:
            if not from_integration or metadata.get_latest_text(kind) != message.text:
                metadata.letters[kind] = message

        self.update_metadata(session_id, store_message)

    def delete_message(self, session_id: str, kind: InboxMessageKind, message_id: str | None = None) -> None:
        """Delete the inbox message of `kind`. With `message_id`, delete it only if it still has that id."""

        def remove_message(metadata: TreeMetadata) -> None:
            if kind in metadata.letters and message_id in (None, metadata.letters[kind].id):
                del metadata.letters[kind]

        if kind in self.read_metadata(session_id).letters:
            self.update_metadata(session_id, remove_message)

    def record_usage(self, session_id: str, spend: Spend) -> None:
        self.update_metadata(session_id, lambda metadata: metadata.spends.append(spend))

    def drop_spends(self, session_id: str, count: int) -> None:
        """Remove the first `count` spends ever recorded, which the session has copied to its log."""

        def remove_spends(metadata: TreeMetadata) -> None:
            metadata.spends = metadata.get_spends_after(count)
            metadata.spends_before = count

        self.update_metadata(session_id, remove_spends)

    def get_ancestry(self, session_id: str) -> list[str]:
        """Return `session_id` and then the ids of its ancestors, stopping at a parent that is no longer stored."""
        ancestry = {session_id: None}  # A dict serves as an ordered set.
        stored_session = self.session_store.find_session(session_id)
        while stored_session and stored_session.header:
            parent_id = stored_session.header.parent
            # A corrupt header may form a cycle, or name a path outside the store.
            if not parent_id or parent_id in ancestry or "/" in parent_id:
                break
            stored_session = self.session_store.find_session(parent_id)
            if stored_session:
                ancestry[parent_id] = None
        return list(ancestry)

    def get_root_id(self, session_id: str) -> str:
        return self.get_ancestry(session_id)[-1]


def _parse_metadata(session_id: str, data: bytes) -> TreeMetadata:
    if not data:
        return TreeMetadata()
    try:
        metadata: TreeMetadata = get_type_adapter(TreeMetadata).validate_json(data)
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise CorruptMetadataError(
            f"The session metadata in {session_id}.files/card.json is corrupt: {reason}. Fix or delete the file."
        ) from None
    if metadata.version > FORMAT_VERSION:
        raise StorageError(
            f"The session metadata in {session_id}.files/card.json was written by a newer version of dsh. Upgrade dsh."
        )
    return metadata
