"""Presentation of an agent's questions, including approval requests."""

import asyncio
from collections.abc import Iterator

from rich.text import Text

from dsh_cli.api import Agent, Question
from dsh_cli.repl.dispatch import TaskSpawner
from dsh_cli.repl.terminal.dialogs import ChoiceDialog, MultilineEditDialog, TextInputDialog
from dsh_cli.repl.terminal.screen import TerminalScreen
from dsh_cli.repl.view.code import SyntaxHighlighter
from dsh_cli.repl.view.diffs import render_diff
from dsh_cli.repl.view.printer import ACCENT_COLOR, ScrollbackPrinter
from dsh_cli.util.text import format_count, truncate_line

_MAX_OPTION_CHARS = 200


class QuestionPresenter:
    """Shows questions one at a time, in order of arrival, and resolves each with the user's answer."""

    def __init__(self, screen: TerminalScreen, printer: ScrollbackPrinter, spawn_task: TaskSpawner) -> None:
        self._screen = screen
        self._printer = printer
        self._spawn_task = spawn_task
        self._dialog_lock = asyncio.Lock()
        self._question_tasks: set[asyncio.Task[None]] = set()

    def enqueue_question(self, source: Agent, question: Question, ring_bell: bool) -> None:
        task = self._spawn_task(self._ask_question(source, question, ring_bell))
        self._question_tasks.add(task)
        task.add_done_callback(self._question_tasks.discard)
        question.answer.add_done_callback(lambda _: task.cancel())

    def close(self) -> None:
        for task in self._question_tasks:
            task.cancel()

    async def _ask_question(self, source: Agent, question: Question, ring_bell: bool) -> None:
        printer = self._printer
        async with self._dialog_lock:
            if ring_bell and not question.draft:
                self._screen.ring_bell()
            printer.request_blank_line()
            printer.print_rows(self._render_rows(source, question))
            printer.request_blank_line()
            with self._screen.defer_output() as print_immediately:
                if question.draft:
                    answer = await self._screen.show_dialog(MultilineEditDialog(question.draft))
                else:
                    answer = await self._read_choice(question)
                if not question.answer.done():
                    answer_rows = printer.render_paragraphs(answer or "No changes made.", "", "→ ")
                    print_immediately(printer.format_scrollback_rows(answer_rows))
                    question.answer.set_result(answer)

    async def _read_choice(self, question: Question) -> str:
        """Return the selected option or a free-text answer. If the user cancels the text input, ask again."""
        labels = list(question.options)
        if question.comment:  # The label of an extra option that opens a text input.
            labels.append(question.comment)
        labels = [truncate_line(self._printer.sanitize_text(label), _MAX_OPTION_CHARS) for label in labels]
        accepts_text = bool(question.comment) and question.syntax == "text"
        while True:
            answer = await self._screen.show_dialog(ChoiceDialog(labels, self._screen.editor, accepts_text))
            if isinstance(answer, int) and answer < len(question.options):
                return question.options[answer]
            if not isinstance(answer, str):
                answer = await self._screen.show_dialog(TextInputDialog(f"{question.comment}: "))
            if not answer:
                continue
            if answer in question.options:
                return f"{answer}."  # Free text must never equal an option, or it could count as an approval.
            return answer

    def _render_rows(self, source: Agent, question: Question) -> Iterator[Text]:
        """Render `question` without collapsing or truncating it, since the user approves exactly what is shown."""
        printer = self._printer
        if queued_count := len(self._question_tasks) - 1:
            yield Text(f"{format_count(queued_count, 'more question')} after this one", "dim")
        if source.parent:
            yield from printer.render_paragraphs(f"Question from subagent: {source.session.header.title}", "dim")
        if question.syntax == "text":
            first_line, newline, details = question.text.partition("\n")
            yield from printer.render_paragraphs(first_line, "bold", "? ")
            if newline:
                yield from printer.render_paragraphs(details, "", "  ")
        else:
            code, _, last_line = printer.sanitize_text(question.text).rpartition("\n")
            if question.syntax == "diff":
                yield from render_diff(code, printer.width)
            else:
                for row in SyntaxHighlighter(question.syntax).highlight_lines(code.split("\n")):
                    yield Text.assemble(("┃ ", ACCENT_COLOR), row)
            yield from printer.render_paragraphs(last_line, "bold", "? ")
        for number, option in enumerate(question.options, 1):
            if len(option) > _MAX_OPTION_CHARS:
                yield from printer.render_paragraphs(f"Option {number} in full: {option}", "", "  ")
