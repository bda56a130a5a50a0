"""Rendering of subagents as a tree, with the state and token count of each."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.text import Text

from dsh_cli.api import Agent, Outcome, ReasoningDelta, Retrying, TextDelta, ToolResult, UserMessage
from dsh_cli.api.internal import CallStarted, Event
from dsh_cli.frontend.activity import format_call_title
from dsh_cli.repl.view.printer import ACCENT_COLOR, ScrollbackPrinter, truncate_row
from dsh_cli.util.text import format_compact_number, format_count, format_duration, truncate_line

_MAX_SUMMARY_ROWS = 30


@dataclass
class _SubagentProgress:
    """The display state of one subagent."""

    description: str = "starting"  # The current activity, or the status of the finished turn.
    has_succeeded: bool = False
    call_count: int = 0
    started_at: float = field(default_factory=time.monotonic)
    ended_at: float | None = None

    def set_description(self, description: str, has_succeeded: bool = False) -> None:
        self.description = description
        self.has_succeeded = has_succeeded


class SubagentView:
    """Tracks subagents from their events. An entry outlives its agent, until `print_summary` has printed it."""

    def __init__(self, printer: ScrollbackPrinter) -> None:
        self._printer = printer
        self._progress_by_agent: dict[Agent, _SubagentProgress] = {}  # Ordered by start time.
        self._running_agents: set[Agent] = set()

    @property
    def is_finished(self) -> bool:
        """Whether there are subagents to summarize, and none of them is running."""
        return bool(self._progress_by_agent) and not self._running_agents

    def handle_event(self, subagent: Agent, event: Event) -> None:
        if subagent.is_closed or (subagent not in self._progress_by_agent and not subagent.is_busy):
            return
        progress = self._progress_by_agent.setdefault(subagent, _SubagentProgress())
        # A finished subagent runs again if it is asked to correct its answer.
        if progress.ended_at is None or isinstance(event, UserMessage):
            progress.ended_at = None
            self._running_agents.add(subagent)
        match event:
            case ReasoningDelta() | ToolResult():
                progress.set_description("thinking")
            case TextDelta():
                progress.set_description("writing")
            case Retrying():
                progress.set_description(f"retry {event.attempt} in {event.seconds:.0f} s: {event.reason}")
            case CallStarted():
                progress.set_description(format_call_title(subagent.session.step_calls[event.call_id]))
                progress.call_count += 1
            case Outcome():
                progress.set_description(event.status.replace("_", " "), has_succeeded=event.status == "done")
                progress.ended_at = time.monotonic()
                self._running_agents.discard(subagent)

    def print_summary(self) -> None:
        """Print the tree to the scrollback, and stop tracking its subagents."""
        if self._progress_by_agent:
            self._printer.request_blank_line()
            self._printer.print_rows(self.render_rows("●", _MAX_SUMMARY_ROWS))
            self._printer.request_blank_line()
        self._progress_by_agent = {}
        self._running_agents = set()

    def render_rows(self, spinner: str, max_rows: int) -> list[Text]:
        if not self._progress_by_agent:
            return []
        visible_agents = self._select_visible_agents(max_rows)
        children_by_parent: dict[Agent | None, list[Agent]] = {}
        for subagent in visible_agents:
            parent = subagent.parent if subagent.parent in visible_agents else None
            children_by_parent.setdefault(parent, []).append(subagent)
        labels = {
            subagent: self._render_label(subagent, prefix, spinner)
            for subagent, prefix in _walk_tree(children_by_parent, None, "  ")
        }
        label_width = min(max((label.cell_len for label in labels.values()), default=0), self._printer.width // 2)
        rows = [self._render_subagent_row(subagent, label, label_width) for subagent, label in labels.items()]
        return [self._render_heading(spinner, len(visible_agents)), *rows]

    def _select_visible_agents(self, max_rows: int) -> list[Agent]:
        """Return the subagents that fit below the heading. Successful ones are omitted first, and then failed ones."""
        if len(self._progress_by_agent) < max_rows:
            return list(self._progress_by_agent)

        def get_sort_key(subagent: Agent) -> tuple[bool, bool]:
            progress = self._progress_by_agent[subagent]
            return bool(progress.ended_at), progress.has_succeeded

        limit = max_rows - 1
        if self._running_agents:
            limit = min(limit, len(self._running_agents))
        return sorted(self._progress_by_agent, key=get_sort_key)[: max(limit, 1)]

    def _render_heading(self, spinner: str, visible_count: int) -> Text:
        total_count = len(self._progress_by_agent)
        details = ""
        marker_color = "green"
        if self._running_agents:
            details = f" · {total_count - len(self._running_agents)} of {total_count} finished"
            marker_color = ACCENT_COLOR
        if visible_count < total_count:
            details += f" · {visible_count} shown"
        noun = "branch" if all(subagent.session.header.branch for subagent in self._progress_by_agent) else "subagent"
        return Text.assemble((f"{spinner} ", marker_color), (format_count(total_count, noun), "bold"), (details, "dim"))

    def _render_label(self, subagent: Agent, tree_prefix: str, spinner: str) -> Text:
        progress = self._progress_by_agent[subagent]
        if not progress.ended_at:
            marker = (spinner, ACCENT_COLOR)
        elif progress.has_succeeded:
            marker = ("✓", "green")
        else:
            marker = ("✗", "red")
        title = truncate_line(self._printer.sanitize_text(subagent.session.header.title), 100)
        return Text.assemble((tree_prefix, "dim"), marker, " ", title)

    def _render_subagent_row(self, subagent: Agent, label: Text, label_width: int) -> Text:
        progress = self._progress_by_agent[subagent]
        totals = subagent.session.totals
        token_count = format_compact_number(totals.input_tokens + totals.output_tokens)
        duration = format_duration((progress.ended_at or time.monotonic()) - progress.started_at)
        description = truncate_line(self._printer.sanitize_text(progress.description), 200)
        if progress.has_succeeded and progress.call_count:
            description += f", {format_count(progress.call_count, 'call')}"
        label.truncate(label_width, overflow="ellipsis", pad=True)
        label.append(f" {token_count:>5} tokens · {duration} · {description}", "dim")
        return truncate_row(label, self._printer.width)


def _walk_tree(
    children_by_parent: dict[Agent | None, list[Agent]], parent: Agent | None, indent: str
) -> Iterator[tuple[Agent, str]]:
    """Yield each descendant of `parent` in depth-first order, with the box-drawing prefix of its row."""
    children = children_by_parent.get(parent, [])
    for child in children:
        connector, child_indent = ("└ ", "  ") if child is children[-1] else ("├ ", "│ ")
        yield child, indent + connector
        yield from _walk_tree(children_by_parent, child, indent + child_indent)
