"""Completion of slash commands, their arguments and `@path` mentions."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from concurrent.futures import Future

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from dsh_cli.api import Agent
from dsh_cli.api.internal import LaunchContext
from dsh_cli.repl.files import FileIndex, rank_matches
from dsh_cli.repl.parsing import PARTIAL_MENTION_PATTERN, format_mention
from dsh_cli.util.text import escape_control_chars
from dsh_cli.util.threads import run_in_thread, start_in_thread

_MAX_FILE_COMPLETIONS = 30
_INDEX_IDLE_TIMEOUT_SECONDS = 10


class InputCompleter(Completer):
    """Completes commands on the event loop, and paths from a file index that is built and searched in a thread."""

    def __init__(self, get_agent: Callable[[], Agent], launch_context: LaunchContext) -> None:
        self._get_agent = get_agent
        self._launch_context = launch_context
        self._index_future: Future[FileIndex] | None = None
        self._index_used_at = 0.0

    def invalidate_file_index(self) -> None:
        self._index_future = None

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        text = document.text_before_cursor
        if text.startswith("/") and "\n" not in text:
            return self._complete_command(text[1:])
        return ()

    async def get_completions_async(
        self, document: Document, complete_event: CompleteEvent
    ) -> AsyncGenerator[Completion]:
        mention = PARTIAL_MENTION_PATTERN.search(document.text_before_cursor[-500:])
        if not mention or document.text.startswith("!"):
            for completion in self.get_completions(document, complete_event):
                yield completion
            return
        file_index = await asyncio.wrap_future(self._get_file_index())
        query = mention[1].lstrip('"')
        for path in await run_in_thread(lambda: file_index.search(query, _MAX_FILE_COMPLETIONS)):
            yield Completion(_format_path_completion(path), -len(mention[0]), path)

    def _complete_command(self, text: str) -> Iterator[Completion]:
        """Complete the command name or the argument in `text`, which is the input after the slash."""
        agent = self._get_agent()
        commands = agent.registry.commands
        name, separator, argument = text.partition(" ")
        if not separator:
            for match in _find_matching_names(name, sorted(commands)):
                usage = f"/{match} {commands[match].usage}".strip()
                yield Completion(
                    f"/{match} ",
                    -len(text) - 1,
                    escape_control_chars(usage),
                    escape_control_chars(commands[match].help),
                )
        elif name in commands and (get_choices := commands[name].choices):
            for match in _find_matching_names(argument, list(get_choices(agent))):
                yield Completion(match, -len(argument), escape_control_chars(match))

    def _get_file_index(self) -> Future[FileIndex]:
        """Return the cached index. Start building a new one if there is none, or if it has been idle for too long."""
        is_expired = time.monotonic() - self._index_used_at > _INDEX_IDLE_TIMEOUT_SECONDS
        if self._index_future is None or (self._index_future.done() and is_expired):
            launch_context = self._launch_context
            self._index_future = start_in_thread(
                lambda: FileIndex(launch_context.cwd, launch_context.find_executable("git"))
            )
        self._index_used_at = time.monotonic()
        return self._index_future


def _format_path_completion(path: str) -> str:
    """Return the text to insert for `path`. The mention of a directory stays open, so that typing can extend it."""
    if path.endswith("/"):
        return format_mention(path).removesuffix('"')
    return f"{format_mention(path)} "


def _find_matching_names(query: str, names: list[str]) -> list[str]:
    lowercase_names = [name.lower() for name in names]
    return [names[index] for index in rank_matches(query.lower(), lowercase_names, lowercase_names)]
