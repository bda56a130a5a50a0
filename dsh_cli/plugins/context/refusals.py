"""Withdraws new content that the server refuses, which would otherwise fail every later request of the session.

To withdraw a message is to replace its text with a placeholder in later requests. The original stays in the session
log. A note is a user-role message that dsh added, such as the content of AGENTS.md or a compaction summary.
"""

from collections.abc import Sequence

from dsh_cli.core.agent import Agent
from dsh_cli.core.agent_state import TurnState
from dsh_cli.core.events import Notice
from dsh_cli.core.hooks import HookPriority, Hooks
from dsh_cli.core.model import ModelError
from dsh_cli.core.records import Call, Compaction, Message, Note, Reply, ToolResult
from dsh_cli.core.session import get_message_images
from dsh_cli.host.context import Context
from dsh_cli.util.text import truncate_line

# Session logs store these two strings, and withdrawn messages are recognized by them, so they must not be reworded.
_RESULT_PLACEHOLDER = (
    "Error: the call ran, but the server refused its result, so it is withheld. Get what you need another way."
)
_MESSAGE_PLACEHOLDER = "[A message that the server refused has been withdrawn.]"


class RefusalRecoveryHooks(Hooks):
    """Retries a refused request. The server does not identify the content, so each retry withdraws one more kind."""

    def __init__(self) -> None:
        # The original texts, by message index, of the notes that were withdrawn from the current request.
        self._withdrawn_notes = TurnState[dict[int, str]]()

    async def recover(self, agent: Agent, error: ModelError) -> bool:
        """Withdraw the content that may have caused `error`. Return True to resend the request.

        The error kind "moderated" comes from the server's content moderation. Repeated errors of that kind withdraw the
        new tool results, then the notes, then the user's new messages. The kind "refused" is any other rejection of the
        request. It withdraws only new images, since the server may be unable to decode one.
        """
        if error.kind not in ("refused", "moderated"):
            return False
        messages = agent.session.messages
        first_new_index = _find_first_new_index(messages)
        intact_messages = {
            index: message
            for index, message in enumerate(messages)
            if message.text not in (_RESULT_PLACEHOLDER, _MESSAGE_PLACEHOLDER)
        }
        new_messages = {index: message for index, message in intact_messages.items() if index >= first_new_index}
        if error.kind == "refused":
            return _withdraw_images(agent, error, new_messages)
        result_indices = [index for index, message in new_messages.items() if isinstance(message, ToolResult)]
        if result_indices:
            _replace_and_notify(agent, error, dict.fromkeys(result_indices, _RESULT_PLACEHOLDER))
            return True
        if self._withdraw_notes(agent, intact_messages, first_new_index):
            return True
        # The notes were not the cause, so restore them and withdraw the user's messages. That leaves nothing to retry,
        # but the next turn can succeed.
        replacements = self._withdrawn_notes.pop(agent, {}) | dict.fromkeys(new_messages, _MESSAGE_PLACEHOLDER)
        if replacements:
            _replace_and_notify(agent, error, replacements)
        return False

    async def after_step(self, agent: Agent, calls: list[tuple[Call, ToolResult]]) -> None:
        self._report_withdrawn_notes(agent)

    async def before_answer(self, agent: Agent) -> None:
        self._report_withdrawn_notes(agent)

    async def after_turn(self, agent: Agent) -> None:
        """Restore the notes that were withdrawn without a successful retry, as nothing shows they were the cause."""
        messages = agent.session.messages
        original_texts = {
            index: text
            for index, text in self._withdrawn_notes.get(agent, {}).items()
            if index < len(messages) and messages[index].text == _MESSAGE_PLACEHOLDER
        }
        if original_texts:
            agent.session.append(Compaction("refused", replaced=original_texts))

    def _withdraw_notes(self, agent: Agent, messages: dict[int, Message], first_new_index: int) -> bool:
        """Withdraw dsh's new notes, or else the compaction summary. Return whether any note was withdrawn."""
        notes = {
            index: message for index, message in messages.items() if isinstance(message, Note) and not message.from_user
        }
        indices = [index for index in notes if index >= first_new_index]
        if not indices:
            indices = [index for index, note in notes.items() if note.key == "summary"]
        if not indices:
            return False
        self._withdrawn_notes.setdefault(agent, {}).update({index: notes[index].text for index in indices})
        agent.session.append(Compaction("refused", replaced=dict.fromkeys(indices, _MESSAGE_PLACEHOLDER)))
        return True

    def _report_withdrawn_notes(self, agent: Agent) -> None:
        """Tell the user which notes stay withdrawn, now that a request without them has succeeded."""
        for text in self._withdrawn_notes.pop(agent, {}).values():
            agent.emit(
                Notice(
                    "The server's content moderation refused a request, "
                    f"so this note was removed: {truncate_line(text, 160)}"
                )
            )


def _find_first_new_index(messages: Sequence[Message]) -> int:
    """Return the index after the last reply. The server has already accepted the messages before it."""
    for index in reversed(range(len(messages))):
        if isinstance(messages[index], Reply):
            return index + 1
    return 0


def _withdraw_images(agent: Agent, error: ModelError, messages: dict[int, Message]) -> bool:
    """Withdraw each of `messages` that has an image. Return whether any was withdrawn."""
    replacements = {
        index: _RESULT_PLACEHOLDER if isinstance(message, ToolResult) else _MESSAGE_PLACEHOLDER
        for index, message in messages.items()
        if get_message_images(message)
    }
    if replacements:
        _replace_and_notify(agent, error, replacements)
    return bool(replacements)


def _replace_and_notify(agent: Agent, error: ModelError, replacements: dict[int, str]) -> None:
    agent.session.append(Compaction("refused", replaced=replacements))
    agent.emit(Notice(f"{error} The newest content was removed from the conversation. It remains in the session log."))


def apply(ctx: Context) -> None:
    """Plugin entry point: register the hooks that retry a refused model request."""
    ctx.add_hooks(RefusalRecoveryHooks(), priority=HookPriority.CONVERSATION)
