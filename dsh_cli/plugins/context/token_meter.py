"""Measures context window usage as the server's last token count plus a local count of the later messages."""

import json
import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Literal

from pydantic import Field, PositiveInt

from dsh_cli.config.options import Options
from dsh_cli.core.agent import Agent
from dsh_cli.core.errors import UsageError
from dsh_cli.core.events import Notice
from dsh_cli.core.hooks import HookPriority, Hooks
from dsh_cli.core.model import ModelError
from dsh_cli.core.records import Call, Message, Note, Reply, ToolResult, UserMessage
from dsh_cli.core.session import get_message_images
from dsh_cli.host.context import Context, LaunchContext
from dsh_cli.plugins.context.tokenizer import is_hub_id, load_token_counter
from dsh_cli.plugins.context.usage_chart import format_usage_chart
from dsh_cli.util.paths import resolve_user_path
from dsh_cli.util.threads import run_in_thread, start_in_thread

TOKENIZER_LOAD_RATIO = 0.5  # The tokenizer is loaded when usage exceeds this fraction of the context window.
_TOKENS_PER_IMAGE = 1_000
_MESSAGE_OVERHEAD_TOKENS = 6
_CALL_OVERHEAD_TOKENS = 30
_TOOL_PREAMBLE_TOKENS = 200


class Config(Options):
    context_window: PositiveInt | None = Field(
        None,
        description="Defaults to the model's context window. A smaller one reported in a server error overrides it.",
    )
    tokenizer: str | Literal[False] | None = Field(
        None,
        description="A Hugging Face id, a `tokenizer.json` path, or `false`. DeepSeek's models default to their own.",
    )


class TokenMeter(Hooks):
    """The "meter" service: counts tokens with the model's tokenizer once it has loaded, and estimates until then."""

    def __init__(self, config: Config, launch_context: LaunchContext) -> None:
        self.configured_window = config.context_window
        self.chars_per_token = 4.0
        self._environment = launch_context.environment
        self._configured_tokenizer = config.tokenizer
        if config.tokenizer and not is_hub_id(config.tokenizer):
            path = resolve_user_path(config.tokenizer, launch_context.cwd)
            if not path.is_file():
                raise UsageError(
                    f"{path} is not a file. "
                    "Set tokenizer to the path of a tokenizer.json, a Hugging Face model id, or false."
                )
            self._configured_tokenizer = str(path)
        self._counter_futures: dict[str, Future[Callable[[str], int]]] = {}  # The key is the tokenizer source.
        self._reported_windows: dict[tuple[str | None, str], int] = {}  # The key is (server, model).
        self._has_warned_of_truncation = False

    def get_context_window(self, agent: Agent) -> int:
        """Return the smaller of the configured window and the one that the server reported, or else the model's."""
        setup = agent.session.setup
        reported_window = self._reported_windows.get((setup.server, setup.model))
        return min(filter(None, (self.configured_window, reported_window)), default=agent.model_info.window)

    def count_used_tokens(self, agent: Agent) -> int:
        """Return the size of the next request: the server's last count, if any, plus the messages added since."""
        message_count, measured_tokens = agent.session.token_measurement or (0, self.count_prefix_tokens(agent))
        return measured_tokens + self.count_message_tokens(agent, agent.session.messages[message_count:])

    def count_prefix_tokens(self, agent: Agent) -> int:
        """Count the tokens of the system prompt and the tool list."""
        setup = agent.session.setup
        count_tokens = self.get_token_counter(agent)
        total = count_tokens(setup.system)
        if setup.tools:
            total += _TOOL_PREAMBLE_TOKENS + count_tokens(json.dumps([vars(tool) for tool in setup.tools]))
        return total

    def count_message_tokens(self, agent: Agent, messages: Iterable[Message]) -> int:
        count_tokens = self.get_token_counter(agent)
        total = 0
        for message in messages:
            total += _MESSAGE_OVERHEAD_TOKENS + count_tokens(message.text)
            total += _TOKENS_PER_IMAGE * len(get_message_images(message))
            if isinstance(message, Reply):
                total += count_tokens(message.reasoning)
                total += sum(_CALL_OVERHEAD_TOKENS + count_tokens(call.arguments) for call in message.calls)
        return total

    def get_token_counter(self, agent: Agent) -> Callable[[str], int]:
        """Return the tokenizer's counting function if it has loaded, or else `estimate_tokens`. This never waits."""
        future = self._counter_futures.get(self._get_tokenizer_source(agent) or "")
        if future and future.done() and not future.exception():
            return future.result()
        return self.estimate_tokens

    def estimate_tokens(self, text: str) -> int:
        """Estimate from the length of `text`. A Chinese character counts as one token, which is an overestimate."""
        extra_bytes = 0 if text.isascii() else len(text.encode(errors="replace")) - len(text)
        return math.ceil(len(text) / self.chars_per_token + extra_bytes * 0.375)

    def record_reported_window(self, agent: Agent, error: ModelError) -> None:
        if error.context_window:
            self._reported_windows[agent.session.setup.server, agent.session.setup.model] = error.context_window

    async def before_request(self, agent: Agent) -> None:
        if self.count_used_tokens(agent) > self.get_context_window(agent) * TOKENIZER_LOAD_RATIO:
            self._start_loading_tokenizer(agent)

    async def after_step(self, agent: Agent, calls: list[tuple[Call, ToolResult]]) -> None:
        self._warn_if_prompt_truncated(agent)

    async def before_answer(self, agent: Agent) -> None:
        self._warn_if_prompt_truncated(agent)

    async def handle_context_command(self, agent: Agent, _: str) -> str:
        """Show context window usage by category."""
        method = self._describe_counting_method(agent, self._start_loading_tokenizer(agent))
        if agent.session.token_measurement:
            method = f"the server's last count plus {method}"
        used_tokens = self.count_used_tokens(agent)
        context_window = self.get_context_window(agent)
        tokens_by_category = await run_in_thread(lambda: self._count_tokens_by_category(agent))
        return (
            f"{used_tokens:,} of {context_window:,} tokens ({used_tokens / context_window:.0%}), based on {method}.\n"
            + format_usage_chart(tokens_by_category, used_tokens, context_window)
        )

    def format_status(self, agent: Agent) -> str:
        used_fraction = self.count_used_tokens(agent) / self.get_context_window(agent)
        decimal_places = 1 if used_fraction < 0.1 else 0
        return f"{used_fraction:.{decimal_places}%} context"

    def _warn_if_prompt_truncated(self, agent: Agent) -> None:
        """Warn once if the server counted far too few tokens. Ollama, for example, silently truncates long prompts."""
        session = agent.session
        if not session.token_measurement or agent.model_info.tokenizer is not None or self._has_warned_of_truncation:
            return
        message_count, measured_tokens = session.token_measurement
        sent_tokens = sum(self.estimate_tokens(message.text) for message in session.messages[:message_count])
        if sent_tokens > 4_000 and measured_tokens < sent_tokens * 0.4:
            self._has_warned_of_truncation = True
            warning = (
                f"The server counted {measured_tokens:,} tokens of about {sent_tokens:,} sent, "
                "so it may be truncating the prompt. "
                "Increase its context size, and set `contextWindow` in the `token-meter` entry of cordis.yml to match."
            )
            agent.emit(Notice(warning))

    def _describe_counting_method(self, agent: Agent, future: Future[Callable[[str], int]] | None) -> str:
        if future is None:
            return "an estimate"
        if not future.done():
            return "an estimate while the tokenizer loads"
        source = self._get_tokenizer_source(agent)
        if error := future.exception():
            return f"an estimate, because the tokenizer {source} failed to load: {error}"
        return f"a local count with the tokenizer {source}"

    def _count_tokens_by_category(self, agent: Agent) -> dict[str, int]:
        count_tokens = self.get_token_counter(agent)
        messages = list(agent.session.messages)
        system_tokens = count_tokens(agent.session.setup.system)
        reasoning_tokens = sum(count_tokens(message.reasoning) for message in messages if isinstance(message, Reply))

        def count_tokens_of_type(message_type: type) -> int:
            matching_messages = (message for message in messages if isinstance(message, message_type))
            return self.count_message_tokens(agent, matching_messages)

        return {
            "System prompt": system_tokens,
            "Tool list": self.count_prefix_tokens(agent) - system_tokens,
            "Your messages": count_tokens_of_type(UserMessage),
            "Notes and files": count_tokens_of_type(Note),
            "Replies": count_tokens_of_type(Reply) - reasoning_tokens,
            "Reasoning": reasoning_tokens,
            "Tool results": count_tokens_of_type(ToolResult),
        }

    def _get_tokenizer_source(self, agent: Agent) -> str | None:
        """Return a Hugging Face model id or a path, or None if no tokenizer is to be used."""
        if self._configured_tokenizer is None:
            return agent.model_info.tokenizer
        return self._configured_tokenizer or None

    def _start_loading_tokenizer(self, agent: Agent) -> Future[Callable[[str], int]] | None:
        """Load the tokenizer in a thread, once per source. Return its future, or None if there is no tokenizer."""
        source = self._get_tokenizer_source(agent)
        if not source:
            return None
        if source not in self._counter_futures:
            self._counter_futures[source] = start_in_thread(lambda: load_token_counter(source, self._environment))
        return self._counter_futures[source]


def apply(ctx: Context, config: Config) -> None:
    """Plugin entry point: register the "meter" service, its hooks, /context and the status line item."""
    meter = TokenMeter(config, ctx.launch_context)
    ctx.provide("meter", meter)
    ctx.add_hooks(meter, priority=HookPriority.METER)
    ctx.add_command("context", meter.handle_context_command, anytime=True)
    ctx.add_status(meter.format_status)
