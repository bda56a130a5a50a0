"""Replaces older messages with a summary when the context window fills, preserving the user's messages.

The summary is sent as a note: a user-role message that dsh wrote. The "prefix" is the system prompt and the tool
list, which compaction cannot shrink. A "fact" is a key-value record in the session log, which compaction keeps.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from dsh_cli.config.options import Options
from dsh_cli.core.agent import Agent
from dsh_cli.core.agent_state import AgentState
from dsh_cli.core.errors import LimitError, UsageError
from dsh_cli.core.events import Notice
from dsh_cli.core.hooks import HookPriority, Hooks
from dsh_cli.core.model import ModelError
from dsh_cli.core.records import Compaction, Fact, Message, Reply
from dsh_cli.core.session import apply_compaction, get_message_images, is_from_user, replace_message_text
from dsh_cli.host.context import Context, LaunchContext
from dsh_cli.plugins.context import spill
from dsh_cli.plugins.context.summary import HistorySummarizer
from dsh_cli.plugins.context.token_meter import TokenMeter
from dsh_cli.plugins.context.truncation import MIN_TRUNCATED_CHARS, ScaledTokenCounter, find_cut_index
from dsh_cli.util.text import truncate_middle
from dsh_cli.util.threads import invoke_callback

inject = ("meter",)  # The services that this plugin requires.

_USER_TEXTS_KEY = "user-words"  # This fact holds the texts of the user's messages that compaction has removed.
_IMAGE_REMOVED_SUFFIX = " [The image was removed to shrink the request. If you need it, read a smaller copy.]"
_MAX_TOKEN_SCALE = 3
_MIN_FREED_RATIO = 0.05  # A compaction that frees a smaller fraction of the message tokens is not applied.


class Config(Options):
    context_window: PositiveInt | None = Field(
        None, description="The context window in tokens, if the `token-meter` entry sets none."
    )
    threshold_ratio: float = Field(
        0.8, gt=0, le=1, description="The fraction of the context window at which compaction starts."
    )
    retain_tokens: NonNegativeInt = Field(
        20_480, description="Tokens of recent messages to keep, up to 40% of those available below the threshold."
    )
    max_tokens: PositiveInt = Field(8_192, description="The maximum length of a summary, in tokens.")
    summarization_model: str = Field(
        "",
        description="The model that writes summaries. Only the default, the session's model, can use the prompt cache.",
    )
    compaction_retries: NonNegativeInt = Field(
        1, description="Additional attempts if compaction frees too little. Each halves `retainTokens`."
    )
    auto: bool = Field(True, description="If false, only `/compact` and a context overflow error trigger compaction.")
    chars_per_token: PositiveFloat = Field(4, description="Used to estimate token counts when no tokenizer is loaded.")


class ContextCompactor(Hooks):
    """Compacts a session at the threshold, after a context overflow error, and on /compact."""

    def __init__(self, config: Config, meter: TokenMeter, launch_context: LaunchContext) -> None:
        self._config = config
        self._meter = meter
        self._launch_context = launch_context
        # The token count after a compaction that stayed above the threshold. The next attempt waits for 10% growth.
        self._tokens_after_failure = AgentState[int]()

    async def before_request(self, agent: Agent) -> None:
        """Compact if usage exceeds the threshold. Raise LimitError if it still exceeds the context window."""
        if not self._config.auto:
            return
        context_window = self._meter.get_context_window(agent)
        threshold = int(context_window * self._config.threshold_ratio)
        retry_threshold = min(self._tokens_after_failure.get(agent, 0) * 1.1, context_window)
        used_tokens = self._meter.count_used_tokens(agent)
        if used_tokens <= max(threshold, retry_threshold):
            return
        self._tokens_after_failure.pop(agent, None)
        for attempt in range(self._config.compaction_retries + 1):
            retain_tokens = self._config.retain_tokens >> attempt
            was_compacted = await self._compact_session(agent, "threshold", used_tokens, threshold, retain_tokens)
            used_tokens = self._meter.count_used_tokens(agent)
            if used_tokens <= threshold:
                return
            if not was_compacted:
                break
        if used_tokens > context_window:
            raise LimitError(self._describe_failure(agent))
        self._tokens_after_failure[agent] = used_tokens
        agent.emit(Notice(self._describe_failure(agent)))

    async def recover(self, agent: Agent, error: ModelError) -> bool:
        """After a context overflow `error`, compact or remove images. Return True to resend the request."""
        if error.kind != "overflow":
            return False
        self._meter.record_reported_window(agent, error)
        used_tokens = max(self._meter.count_used_tokens(agent), error.request_tokens or 0, error.context_window or 0)
        # The request was too large regardless of the local count, so an unreported window is assumed to be smaller.
        assumed_window = used_tokens if error.context_window else used_tokens * 0.6
        target_tokens = int(min(self._meter.get_context_window(agent), assumed_window) * self._config.threshold_ratio)
        # An error without token counts may refer to a limit in bytes, and images contribute the most bytes.
        if not (error.request_tokens or error.context_window) and _drop_images(agent):
            return True
        if await self._compact_session(agent, "overflow", used_tokens, target_tokens, self._config.retain_tokens):
            return True
        if _drop_images(agent):
            return True
        raise LimitError(f"{error} {self._describe_failure(agent)}")

    async def handle_compact_command(self, agent: Agent, focus: str) -> str:
        """Summarize the older messages now. Text after the command sets the focus of the summary."""
        used_tokens = self._meter.count_used_tokens(agent)
        target_tokens = int(self._meter.get_context_window(agent) * self._config.threshold_ratio)
        message_tokens = self._meter.count_message_tokens(agent, agent.session.messages)
        retain_tokens = min(self._config.retain_tokens, message_tokens // 4)
        if not await self._compact_session(agent, "asked", used_tokens, target_tokens, retain_tokens, focus):
            return "Nothing to compact yet."
        agent.session.sync()
        return f"Compacted the context from about {used_tokens:,} tokens to {self._meter.count_used_tokens(agent):,}."

    async def _compact_session(
        self, agent: Agent, reason: str, used_tokens: int, target_tokens: int, retain_tokens: int, focus: str = ""
    ) -> bool:
        """Try to reduce the context to well below `target_tokens`. Return whether a compaction was recorded."""
        session = agent.session
        messages = session.messages
        counter = self._create_scaled_counter(agent, used_tokens)
        prefix_tokens = counter.prefix_tokens
        available_tokens = target_tokens - prefix_tokens
        if available_tokens <= 0:  # The prefix alone reaches the target, so use part of the remaining window.
            available_tokens = (self._meter.get_context_window(agent) - prefix_tokens) // 4
        if available_tokens <= 0 or not messages:
            return False
        max_kept_tokens = available_tokens * 3 // 5
        retain_tokens = min(retain_tokens, available_tokens * 2 // 5)
        cut_index = _choose_cut_index(counter, messages, retain_tokens, max_kept_tokens)

        original_tokens = counter.count_message_tokens(messages)
        user_texts = _collect_user_texts(counter, messages[:cut_index], available_tokens // 4)
        user_text_tokens = sum(map(counter.count_text_tokens, user_texts))
        if counter.count_message_tokens(messages[:cut_index]) - user_text_tokens <= original_tokens * _MIN_FREED_RATIO:
            cut_index = 0  # A summary would free too little to justify a model request.

        summary = ""
        if cut_index:
            summary = await self._build_summary_note(counter, cut_index, user_texts, available_tokens, focus)
        kept_budget = max(available_tokens * 9 // 10 - counter.count_text_tokens(summary), max_kept_tokens // 2)
        replacements = _truncate_kept_messages(counter, messages, cut_index, kept_budget)
        compaction = Compaction(reason, cut_index, summary, replacements)
        compacted_tokens = counter.count_message_tokens(apply_compaction(messages, compaction))
        if compacted_tokens > original_tokens * (1 - _MIN_FREED_RATIO):
            return False
        if cut_index:
            session.append(compaction, Fact(_USER_TEXTS_KEY, user_texts))
        else:
            session.append(compaction)
        return True

    def _create_scaled_counter(self, agent: Agent, used_tokens: int) -> ScaledTokenCounter:
        """Return a counter that is scaled up, within _MAX_TOKEN_SCALE, to count `used_tokens` for the session."""
        meter = self._meter
        local_tokens = meter.count_prefix_tokens(agent) + meter.count_message_tokens(agent, agent.session.messages)
        scale = min(max(used_tokens / max(local_tokens, 1), 1), _MAX_TOKEN_SCALE)
        return ScaledTokenCounter(agent, meter, scale)

    async def _build_summary_note(
        self, counter: ScaledTokenCounter, cut_index: int, user_texts: list[str], available_tokens: int, focus: str
    ) -> str:
        """Return the text that replaces the messages before `cut_index`.

        It consists of the summary, `user_texts`, and the text that each `carry_over` hook preserves.
        """
        agent = counter.agent
        summary = await self._generate_summary(counter, cut_index, focus)
        carry_overs = [text for hook in agent.hooks if (text := await hook.carry_over(agent))]
        quoted_user_texts = "\n".join(f"<user>\n{text}\n</user>" for text in user_texts)
        max_summary_tokens = min(available_tokens // 5, self._config.max_tokens * 2)
        (summary,) = counter.truncate_to_budget([summary], max_summary_tokens, truncate_middle)
        truncate = functools.partial(spill.truncate_and_spill, agent.session)
        parts = [
            f"<compacted-summary>\n{summary}\n</compacted-summary>",
            "That summary replaces the older messages. The user's messages, in order, were:",
            *counter.truncate_to_budget([quoted_user_texts], available_tokens // 3, truncate),
            *counter.truncate_to_budget(carry_overs, available_tokens // 4, truncate),
        ]
        return "\n".join(parts)

    async def _generate_summary(self, counter: ScaledTokenCounter, cut_index: int, focus: str) -> str:
        """Summarize the messages before `cut_index` with the `compress` callback, or else with the model."""
        agent = counter.agent
        setup = agent.session.setup
        context_window = self._meter.get_context_window(agent)
        if model := self._config.summarization_model:
            setup = replace(setup, model=model)
            context_window = min(context_window, agent.registry.get_model(model).get_model_info(model).window)
        agent.emit(Notice("Compacting the conversation…"))
        if compress := self._launch_context.get_callback(agent.session, "compress"):
            summary = await invoke_callback(compress, agent.session.messages[:cut_index])
            if not isinstance(summary, str) or not summary.strip():
                raise UsageError("The compress callback must return a non-empty string. Nothing was compacted.")
            return summary
        summarizer = HistorySummarizer(counter, setup, context_window, self._config.max_tokens, focus)
        return await summarizer.summarize_messages(cut_index)

    def _describe_failure(self, agent: Agent) -> str:
        used_tokens = self._meter.count_used_tokens(agent)
        context_window = self._meter.get_context_window(agent)
        prefix_tokens = self._meter.count_prefix_tokens(agent)
        return (
            f"Compaction cannot free enough tokens: about {used_tokens:,} of {context_window:,} "
            f"are in use, {prefix_tokens:,} by the system prompt and tools and the rest by messages that must be kept. "
            "Increase `contextWindow` in the `token-meter` entry of cordis.yml, use a smaller persona, "
            "or start a new session."
        )


def _choose_cut_index(
    counter: ScaledTokenCounter, messages: Sequence[Message], retain_tokens: int, max_kept_tokens: int
) -> int:
    """Return `find_cut_index`, or a later index if truncation cannot fit the kept messages.

    The later index also removes the first kept reply and its tool results.
    """
    cut_index = find_cut_index(counter, messages, retain_tokens, max_kept_tokens)
    kept_messages = messages[cut_index:]
    # Tool calls and reasoning cannot be truncated, and a truncated text still has up to MIN_TRUNCATED_CHARS.
    truncated_messages = [
        replace_message_text(message, message.text[:MIN_TRUNCATED_CHARS]) for message in kept_messages
    ]
    if counter.count_message_tokens(truncated_messages) > max_kept_tokens:
        for index, message in enumerate(kept_messages, cut_index):
            if isinstance(message, Reply):
                return index + 1 + len(message.calls)
    return cut_index


def _collect_user_texts(
    counter: ScaledTokenCounter, removed_messages: Sequence[Message], budget_tokens: int
) -> list[str]:
    """Return the user's texts from earlier compactions and from `removed_messages`, truncated to `budget_tokens`."""
    session = counter.agent.session
    texts = list(session.facts.get(_USER_TEXTS_KEY, ()))
    texts += (message.text for message in removed_messages if is_from_user(message))
    return counter.truncate_to_budget(texts, budget_tokens, functools.partial(spill.truncate_and_spill, session))


def _drop_images(agent: Agent) -> bool:
    """Remove the images that the model has seen, or else the unseen ones. Return whether any were removed."""
    messages = agent.session.messages
    replacements = {
        index: message.text + _IMAGE_REMOVED_SUFFIX
        for index, message in enumerate(messages)
        if get_message_images(message)
    }
    if not replacements:
        return False
    last_reply_index = max((index for index, message in enumerate(messages) if isinstance(message, Reply)), default=0)
    seen_replacements = {index: text for index, text in replacements.items() if index < last_reply_index}
    agent.session.append(Compaction("overflow", replaced=seen_replacements or replacements))
    agent.emit(Notice("The request was too large, so images were removed from it. They remain in the session log."))
    return True


def _truncate_kept_messages(
    counter: ScaledTokenCounter, messages: Sequence[Message], cut_index: int, budget_tokens: int
) -> dict[int, str]:
    """Return replacement texts, by message index, that fit the messages from `cut_index` into `budget_tokens`."""
    kept_messages = messages[cut_index:]
    if counter.count_message_tokens(kept_messages) <= budget_tokens:
        return {}
    fixed_tokens = counter.count_message_tokens([replace_message_text(message, "") for message in kept_messages])
    texts = counter.truncate_to_budget(
        [message.text for message in kept_messages],
        (budget_tokens - fixed_tokens) * 2 // 3,
        functools.partial(spill.truncate_and_spill, counter.agent.session),
    )
    replacements = {}
    for index, text in enumerate(texts, cut_index):
        if get_message_images(messages[index]):
            replacements[index] = text + _IMAGE_REMOVED_SUFFIX
        elif text != messages[index].text:
            replacements[index] = text
    return replacements


def apply(ctx: Context, config: Config) -> None:
    """Plugin entry point: register the compaction hooks and /compact, and configure the token meter."""
    meter = ctx.service("meter", TokenMeter)
    original_window = meter.configured_window
    original_chars_per_token = meter.chars_per_token

    def restore_meter_settings() -> None:
        meter.configured_window = original_window
        meter.chars_per_token = original_chars_per_token

    meter.configured_window = original_window or config.context_window
    meter.chars_per_token = config.chars_per_token
    ctx.on_unload(restore_meter_settings)
    compactor = ContextCompactor(config, meter, ctx.launch_context)
    ctx.add_hooks(compactor, priority=HookPriority.COMPACTION)
    ctx.add_command("compact", compactor.handle_compact_command, usage="[focus]")
