"""The picker in which the user selects a saved session."""

import functools
import time

from dsh_cli.api import Dsh, UsageError, UserMessage
from dsh_cli.api.internal import StoredSession
from dsh_cli.frontend.listing import format_session_title
from dsh_cli.repl.terminal.dialogs import PickerDialog, PickerItem
from dsh_cli.repl.terminal.screen import TerminalScreen
from dsh_cli.repl.terminal.surface import ChatSurface
from dsh_cli.util.text import format_duration, truncate_line
from dsh_cli.util.threads import run_in_thread

_MAX_PREVIEW_MESSAGES = 4


async def pick_session(dsh: Dsh, surface: ChatSurface, excluded_id: str = "") -> str | None:
    """Return the id of the session that the user selects, or None if the user cancels."""
    sessions = [
        session
        for session in await run_in_thread(dsh.sessions)
        if not session.is_subagent and session.id != excluded_id
    ]
    if not sessions:
        raise UsageError(f"No {'other ' if excluded_id else ''}saved sessions in {dsh.application.store.root}.")
    if not isinstance(surface, TerminalScreen):
        raise UsageError("The session picker requires a terminal. Pass a session id from `dsh sessions`.")
    now = time.time()
    column_count = surface.size[0]
    get_preview = functools.cache(functools.partial(_format_preview, width=column_count - 5))
    items = [
        PickerItem(
            value=session.id,
            prefix_text=f"{format_duration(max(now - session.updated_at, 0)):>7} ago",
            title=truncate_line(format_session_title(session), column_count - 16),
            search_text=f"{format_session_title(session)} {session.id}",
            get_preview=functools.partial(get_preview, session),
        )
        for session in sessions
    ]
    return await surface.show_dialog(PickerDialog("Search sessions: ", items))


def _format_preview(session: StoredSession, width: int) -> list[str]:
    rows = [session.id]
    for message in session.read_recent_messages()[-_MAX_PREVIEW_MESSAGES:]:
        prefix = "› " if isinstance(message, UserMessage) else ""
        rows.append(truncate_line(prefix + message.text, width))
    return rows
