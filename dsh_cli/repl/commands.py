"""The slash commands that control the REPL itself. The docstring of each command is its text in /help."""

from collections.abc import Callable
from dataclasses import dataclass

from dsh_cli.api import Agent, Context, Dsh
from dsh_cli.repl.picker import pick_session
from dsh_cli.repl.terminal.surface import ChatSurface

_KEY_DESCRIPTIONS = {
    "Enter": "Send the message. During a turn, the model receives it at its next step.",
    "Tab": "Complete a command or path. During a turn, queue the message until the turn ends.",
    "Esc": "Interrupt the turn and return unsent messages to the editor.",
    "Shift-Tab": "Turn plan mode on or off.",
    "Alt-Enter": "Insert a newline. You can also type \\ and press Enter.",
    "Ctrl-G": "Edit the draft in $EDITOR.",
    "Ctrl-O": "Expand collapsed output or a collapsed paste.",
    "↑, Ctrl-R": "Recall or search the input history.",
    "Ctrl-D": "Exit.",
    "@path": "Attach a file or an image.",
    "!command": "Run a shell command. The model receives its output with your next message.",
}
_NAME_COLUMN_WIDTH = 19


@dataclass(frozen=True)
class SessionSwitch:
    """A request to switch sessions after the current command, since a session cannot close during its own command."""

    next_agent: Agent
    announcement: str
    initial_prompt: str = ""  # Submitted to `next_agent` as its first message.
    show_history: bool = True
    archive_previous: bool = False


class ChatCommands:
    """A plugin that provides /help, /new, /resume and /quit."""

    def __init__(self, dsh: Dsh, surface: ChatSurface, request_exit: Callable[[], None]) -> None:
        self._dsh = dsh
        self._surface = surface
        self._request_exit = request_exit
        self.pending_switch: SessionSwitch | None = None

    def apply(self, ctx: Context) -> None:
        """Plugin entry point: register the slash commands. Those with `anytime` can run during a turn."""
        ctx.add_command("help", self.show_help, anytime=True)
        ctx.add_command("new", self.start_new_session)
        ctx.add_command("resume", self.resume_session, usage="[id]")
        ctx.add_command("quit", self.quit_chat, anytime=True)

    async def show_help(self, agent: Agent, _: str) -> str:
        """List the commands and keyboard shortcuts."""
        command_descriptions = {
            f"/{command.name} {command.usage}": command.help for _, command in sorted(agent.registry.commands.items())
        }
        return f"{_format_help_table(command_descriptions)}\n\n{_format_help_table(_KEY_DESCRIPTIONS)}"

    async def start_new_session(self, agent: Agent, _: str) -> str:
        """Start a new session with the same model and persona."""
        self.pending_switch = SessionSwitch(self._dsh.start_like(agent), "Started a new session.")
        return ""

    async def resume_session(self, agent: Agent, requested_id: str) -> str:
        """Resume a saved session."""
        if requested_id and agent.id.startswith(requested_id):
            return f"Already in session {agent.id}."
        session_id = requested_id or await pick_session(self._dsh, self._surface, excluded_id=agent.id)
        if session_id:
            next_agent = self._dsh.resume(session_id)
            self.pending_switch = SessionSwitch(next_agent, f"Resumed session {next_agent.id}.")
        return ""

    async def quit_chat(self, agent: Agent, _: str) -> str:
        """Exit. The session is saved."""
        self._request_exit()
        return ""


def _format_help_table(descriptions: dict[str, str]) -> str:
    return "\n".join(f"{name:<{_NAME_COLUMN_WIDTH}}  {description}" for name, description in descriptions.items())
