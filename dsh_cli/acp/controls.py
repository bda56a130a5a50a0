"""Reports the session state that an editor displays: mode, model, effort, commands, plan, title and usage."""

from collections.abc import Iterator
from typing import Any

from acp import schema

from dsh_cli.acp.outbox import SessionUpdateQueue
from dsh_cli.api import Agent, Dsh, UsageError
from dsh_cli.api.internal import suggest_name

MODE_OPTION_ID = "mode"

_DEFAULT_VALUE = "default"
_PLAN_MODE = "plan"
_MODE_DESCRIPTIONS = {
    _DEFAULT_VALUE: "Read and edit files, and run commands.",
    _PLAN_MODE: "Block changes until you approve a plan.",
}
# Each option id other than the mode is also the name of a slash command, and of a field of `session.setup`, which
# holds the session's model settings and persona.
_CATEGORIES_BY_OPTION_ID = {MODE_OPTION_ID: "mode", "model": "model", "effort": "thought_level"}


class SessionControls:
    """Keeps the editor's copy of the session state current, and applies the options that the editor sets."""

    def __init__(self, dsh: Dsh, agent: Agent, update_queue: SessionUpdateQueue) -> None:
        self._dsh = dsh
        self._agent = agent
        self._update_queue = update_queue
        self._last_updates_by_type: dict[type, object] = {}

    def build_initial_state(self) -> dict[str, Any]:
        """Return the fields of the response that opens a session. The next `send_updates` resends all other state."""
        implied_updates = (schema.AgentPlanUpdate(entries=[]), *self._iter_option_updates())
        self._last_updates_by_type = {type(update): update for update in implied_updates}
        modes = [
            schema.SessionMode(id=mode_id, name=mode_id.title(), description=_MODE_DESCRIPTIONS[mode_id])
            for mode_id in self._get_allowed_values(MODE_OPTION_ID)
        ]
        mode_state = schema.SessionModeState(
            current_mode_id=self._get_current_value(MODE_OPTION_ID), available_modes=modes
        )
        return {"modes": mode_state, "config_options": list(self.iter_config_options())}

    def send_updates(self) -> None:
        """Send each part of the state that has changed since it was last sent."""
        for update in (*self._iter_option_updates(), *self._iter_status_updates()):
            if self._last_updates_by_type.get(type(update)) != update:
                self._last_updates_by_type[type(update)] = update
                self._update_queue.send_update(update)

    def iter_config_options(self) -> Iterator[schema.SessionConfigOptionSelect]:
        """Yield a selector for each option that has more than one allowed value."""
        for option_id, category in _CATEGORIES_BY_OPTION_ID.items():
            values = self._get_allowed_values(option_id)
            if len(values) > 1:
                yield schema.SessionConfigOptionSelect(
                    id=option_id,
                    name=option_id.title(),
                    category=category,
                    current_value=self._get_current_value(option_id),
                    options=[schema.SessionConfigSelectOption(value=value, name=value) for value in values],
                )

    async def set_option(self, option_id: str, value: str) -> None:
        if option_id not in _CATEGORIES_BY_OPTION_ID:
            raise UsageError(f"Unknown option {option_id!r}. {suggest_name(option_id, _CATEGORIES_BY_OPTION_ID)}")
        allowed_values = self._get_allowed_values(option_id)
        if value not in allowed_values:
            raise UsageError(f"Unknown {option_id} {value!r}. {suggest_name(value, allowed_values)}")
        if option_id == MODE_OPTION_ID:
            self._dsh.plan_mode(self._agent, value == _PLAN_MODE)
        elif value != self._get_current_value(option_id):
            if self._agent.is_busy:
                raise UsageError(
                    f"Cannot change the {option_id} during a turn. Wait for the turn to end, or cancel it."
                )
            await self._agent.command(option_id, value)
        self.send_updates()

    def _get_current_value(self, option_id: str) -> str:
        if option_id == MODE_OPTION_ID:
            return _PLAN_MODE if self._dsh.plan_mode(self._agent) else _DEFAULT_VALUE
        return getattr(self._agent.session.setup, option_id) or _DEFAULT_VALUE

    def _get_allowed_values(self, option_id: str) -> list[str]:
        """Return the values that the editor may select for `option_id`."""
        commands = self._agent.registry.commands
        if option_id == MODE_OPTION_ID:
            return list(_MODE_DESCRIPTIONS) if "plan" in commands else [_DEFAULT_VALUE]
        values: list[str] = []
        command = commands.get(option_id)
        if command and command.choices:
            values += command.choices(self._agent)
        current_value = self._get_current_value(option_id)
        # An ACP selector must list its current value, even if the slash command does not suggest it.
        if current_value not in values:
            values.insert(0, current_value)
        return values

    def _iter_option_updates(self) -> Iterator[object]:
        yield schema.CurrentModeUpdate(current_mode_id=self._get_current_value(MODE_OPTION_ID))
        yield schema.ConfigOptionUpdate(config_options=[*self.iter_config_options()])

    def _iter_status_updates(self) -> Iterator[object]:
        agent = self._agent
        session = agent.session
        yield schema.AvailableCommandsUpdate(available_commands=list(self._iter_available_commands()))
        todos = session.facts.get("todos", ())
        yield schema.AgentPlanUpdate(entries=[schema.PlanEntry(priority="medium", **todo) for todo in todos])
        if session.header.title:
            yield schema.SessionInfoUpdate(title=session.header.title)
        token_meter: Any = agent.registry.services.get("meter")
        if token_meter and session.totals.requests:
            cost = None if session.totals.unpriced else schema.Cost(amount=session.totals.usd, currency="USD")
            yield schema.UsageUpdate(
                used=token_meter.count_used_tokens(agent), size=token_meter.get_context_window(agent), cost=cost
            )

    def _iter_available_commands(self) -> Iterator[schema.AvailableCommand]:
        sanitize_text = self._update_queue.sanitize_text
        for name, command in sorted(self._agent.registry.commands.items()):
            input_hint = None
            if usage := sanitize_text(command.usage):
                input_hint = schema.AvailableCommandInput(schema.UnstructuredCommandInput(hint=usage))
            yield schema.AvailableCommand(
                name=sanitize_text(name), description=sanitize_text(command.help), input=input_hint
            )
