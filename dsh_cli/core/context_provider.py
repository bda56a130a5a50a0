"""Sends changing text to the model as notes, which leaves the cached prompt prefix intact."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from dsh_cli.core.agent import Agent
from dsh_cli.core.hooks import Hooks
from dsh_cli.util.text import compute_fingerprint

# Returns the current text, or several texts by section name. "" means that there is nothing to send.
# None means that this provider does not apply to the agent, and leaves the key to another provider.
type RenderFunction = Callable[[Agent], str | Mapping[str, str] | None]

_UNNAMED_SECTION = ""  # The section name for a RenderFunction that returns a single text.


@dataclass(eq=False)
class ContextProvider(Hooks):
    """Sends a note for each section whose text has changed, and repeats the current texts after compaction.

    A note is a user-role message that dsh appends to the history. The fingerprints of the texts that were last sent are
    logged as the session fact (key-value state) `key`, so they follow a resume or a rewind.
    """

    key: str
    render: RenderFunction
    describe_removal: Callable[[str], str] | None = None  # Returns the note that retracts the named section.
    replacement_prefix: str = ""  # Precedes a text that replaces an earlier one.
    refresh: Literal["turn", "request"] = "turn"  # Whether to render before each turn, or before each request too.
    is_in_system_prompt: bool = False  # The system prompt has the first text, so only changes need a note.

    async def before_turn(self, agent: Agent) -> None:
        self._send_changes(agent)

    async def before_request(self, agent: Agent) -> None:
        if self.refresh == "request":
            self._send_changes(agent)

    async def carry_over(self, agent: Agent) -> str:
        """Return the sent texts, to repeat after compaction. A text that has changed is sent as a note instead."""
        sent = self._get_sent_fingerprints(agent)
        texts = self._render_sections(agent) or {}
        return "\n\n".join(text for section, text in texts.items() if sent.get(section) == compute_fingerprint(text))

    def _send_changes(self, agent: Agent) -> None:
        if (texts := self._render_sections(agent)) is None:
            return
        sent = self._get_sent_fingerprints(agent)
        current = {section: compute_fingerprint(text) for section, text in texts.items()}
        if sent == current:
            return
        if sent or not self.is_in_system_prompt:
            for section in sent | current:
                if sent.get(section) != current.get(section):
                    self._send_note(agent, section, texts.get(section), is_replacement=section in sent)
        # A single text is stored as its fingerprint, and sections as a mapping. None removes the fact.
        is_single_text = current.keys() == {_UNNAMED_SECTION}
        agent.session.set_fact(self.key, current[_UNNAMED_SECTION] if is_single_text else (current or None))

    def _send_note(self, agent: Agent, section: str, text: str | None, is_replacement: bool) -> None:
        note_key = f"{self.key}:{section}" if section else self.key
        if text:
            agent.note(self.replacement_prefix + text if is_replacement else text, key=note_key)
        elif self.describe_removal:
            agent.note(self.describe_removal(section), key=note_key)

    def _render_sections(self, agent: Agent) -> dict[str, str] | None:
        if (rendered := self.render(agent)) is None:
            return None
        texts = {_UNNAMED_SECTION: rendered} if isinstance(rendered, str) else rendered
        return {section: text for section, text in texts.items() if text}

    def _get_sent_fingerprints(self, agent: Agent) -> dict[str, object]:
        stored = agent.session.facts.get(self.key, {})
        return stored if isinstance(stored, dict) else {_UNNAMED_SECTION: stored}
