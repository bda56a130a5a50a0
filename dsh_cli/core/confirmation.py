"""Asks for approval through the program's callback if it has one, and otherwise asks the user."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dsh_cli.core.agent import Agent
from dsh_cli.core.events import QuestionSyntax
from dsh_cli.util.threads import invoke_callback


@dataclass(frozen=True)
class Confirmation:
    """The response to a request for approval."""

    # "other" means another option or a free-text answer. "no_user" means that the session is not interactive.
    decision: Literal["approved", "rejected", "other", "no_user"]
    answer: str = ""  # With "other": the selected option or the free text.


async def request_confirmation(
    agent: Agent,
    question: str,
    options: Sequence[str],
    *,
    callback: Callable[..., Any] | None,
    callback_arguments: Sequence[Any],
    free_text_label: str = "",
    syntax: QuestionSyntax = "text",
    always_option: str = "",
) -> Confirmation:
    """Call `callback` with `callback_arguments` if it is set, and otherwise ask the user `question`.

    The first of `options` approves and the last rejects. `callback` approves only by returning True.
    `free_text_label` adds an option for a free-text answer. See Question for `syntax` and `always_option`.
    """
    if callback:
        callback_result = await invoke_callback(callback, *callback_arguments)
        return Confirmation("approved" if callback_result is True else "rejected")
    if not agent.can_ask_user:
        return Confirmation("no_user")
    answer = await agent.ask_user(
        question,
        *options,
        free_text_label=free_text_label,
        syntax=syntax,
        reject_option=options[-1],
        always_option=always_option,
    )
    if answer == options[0]:
        return Confirmation("approved")
    if answer is None or answer == options[-1]:
        return Confirmation("rejected")
    return Confirmation("other", answer)
