"""Token budgeting for compaction: where to split the history, and how to truncate texts to a number of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dsh_cli.core.agent import Agent
from dsh_cli.core.records import Message, Reply, ToolResult
from dsh_cli.plugins.context.token_meter import TokenMeter

_MIN_KEPT_CHARS = 200
MIN_TRUNCATED_CHARS = 500  # The length of a maximally truncated text, including the path of its spill file.


@dataclass(frozen=True)
class ScaledTokenCounter:
    """Multiplies the counts of `meter` by `scale`, which exceeds 1 if the server has counted more tokens."""

    agent: Agent
    meter: TokenMeter
    scale: float

    @property
    def prefix_tokens(self) -> int:
        """The scaled token count of the system prompt and the tool list."""
        return round(self.meter.count_prefix_tokens(self.agent) * self.scale)

    def count_message_tokens(self, messages: Sequence[Message]) -> int:
        return round(self.meter.count_message_tokens(self.agent, messages) * self.scale)

    def count_text_tokens(self, text: str) -> int:
        return round(self.meter.get_token_counter(self.agent)(text) * self.scale)

    def truncate_to_budget(
        self, texts: Sequence[str], budget_tokens: int, truncate: Callable[[str, int], str]
    ) -> list[str]:
        """Fit `texts` into `budget_tokens` by calling `truncate(text, max_chars)`.

        Short texts stay intact, and the long ones divide the remaining budget equally.
        """
        fitted_texts = list(texts)
        token_counts = sorted((self.count_text_tokens(text), index) for index, text in enumerate(texts))
        for processed_count, (token_count, index) in enumerate(token_counts):
            allowed_tokens = max(budget_tokens, 0) // (len(texts) - processed_count)
            if token_count > allowed_tokens:
                max_chars = max(len(texts[index]) * allowed_tokens // token_count, _MIN_KEPT_CHARS)
                fitted_texts[index] = truncate(texts[index], max_chars)
            budget_tokens -= min(token_count, allowed_tokens)
        return fitted_texts


def group_messages(messages: Sequence[Message]) -> list[list[Message]]:
    """Return the groups that must not be split: a reply with its tool results, or any other single message."""
    groups: list[list[Message]] = []
    for message in messages:
        if isinstance(message, ToolResult):
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups


def find_cut_index(
    counter: ScaledTokenCounter, messages: Sequence[Message], retain_tokens: int, max_tokens: int
) -> int:
    """Return the index of the first message to keep.

    The kept messages have at least `retain_tokens`, unless that would exceed `max_tokens`. Messages that the model has
    not seen yet are kept regardless of their size.
    """
    cut_index = len(messages)
    kept_tokens = 0
    is_unseen = True
    for group in reversed(group_messages(messages)):
        starts_with_reply = isinstance(group[0], Reply)
        if starts_with_reply and len(group) == 1:
            is_unseen = False  # This reply has no tool results, so nothing in its group is new to the model.
        group_tokens = counter.count_message_tokens(group)
        if not is_unseen and (kept_tokens >= retain_tokens or kept_tokens + group_tokens > max_tokens):
            break
        cut_index -= len(group)
        kept_tokens += group_tokens
        if starts_with_reply:
            is_unseen = False
    return cut_index
