"""Input that the user has submitted and the model has not received yet, so that it can still be withdrawn.

A "note" is a user-role message that dsh queues in the session for the next model request. Steering messages and
attachments are queued as notes, each with a key by which it can be withdrawn.
"""

import asyncio
import os
import secrets
from dataclasses import dataclass, field

from dsh_cli.api import Agent
from dsh_cli.repl.parsing import parse_mentions
from dsh_cli.repl.terminal.surface import InputDraft
from dsh_cli.util.paths import resolve_user_path


@dataclass(eq=False)
class PendingInput:
    """A submitted draft, and the keys of the notes that have been queued in the session for it."""

    draft: InputDraft
    command: tuple[str, str] | None  # The command's name and argument, or None for a message.
    note_key: str = field(default_factory=lambda: f"steer:{secrets.token_hex(4)}")
    steering_task: asyncio.Task[None] | None = None
    is_steering_sent: bool = False
    attachment_keys: list[str] = field(default_factory=list)  # The keys of the attachments' notes.
    attachment_notices: list[str] = field(default_factory=list)

    async def attach_mentioned_files(self, agent: Agent) -> None:
        """Attach each `@path` in the draft. A mention that matches no file, such as a decorator, stays plain text."""
        if "attach" not in agent.registry.commands:
            return
        for candidates in parse_mentions(self.draft):
            existing_paths = (path for path in candidates if os.path.lexists(resolve_user_path(path, agent.cwd)))
            if path := next(existing_paths, None):
                self.attachment_notices.append(await agent.command("attach", path))
                if key := agent.session.pending_notes[-1].key:
                    self.attachment_keys.append(key)
            elif "/" in candidates[-1] or "." in candidates[-1]:  # The mention looks like a path.
                self.attachment_notices.append(f"File {candidates[-1]} not found, so it was not attached.")

    def was_delivered(self, agent: Agent) -> bool:
        """Return whether this input was sent as a steering message that is no longer pending in the session."""
        return self.is_steering_sent and all(note.key != self.note_key for note in agent.session.pending_notes)

    def withdraw_notes(self, agent: Agent) -> None:
        """Withdraw the steering message and the attachments, so that the input can be edited or sent again."""
        if self.steering_task and self.steering_task is not asyncio.current_task():
            self.steering_task.cancel()
        keys = [self.note_key, *self.attachment_keys]
        self.attachment_keys = []
        self.attachment_notices = []
        self.steering_task = None
        self.is_steering_sent = False
        for key in keys:
            agent.withdraw(key)
