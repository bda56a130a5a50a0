"""Reloads changed plugins and configuration between turns. Files that the agent may have changed require trust."""

import asyncio
from dataclasses import replace
from pathlib import Path

from dsh_cli.config.composition import ResolvedConfig
from dsh_cli.config.files import read_bytes
from dsh_cli.config.trust import TrustRequest
from dsh_cli.core.agent import Agent
from dsh_cli.core.errors import BusyError, DshError, format_exception
from dsh_cli.core.events import Notice
from dsh_cli.core.hooks import Hooks
from dsh_cli.core.setup import refresh_setup_tools
from dsh_cli.host.context import Context
from dsh_cli.host.host import PluginHost
from dsh_cli.plugins.application import ApplicationService
from dsh_cli.plugins.application import Config as ApplicationConfig
from dsh_cli.plugins.commands.hmr.authorship import AuthorshipTracker
from dsh_cli.plugins.commands.hmr.scope import Config
from dsh_cli.plugins.commands.hmr.watcher import FileWatcher
from dsh_cli.plugins.tools.jobs import JobManager
from dsh_cli.util.paths import get_user_config_directory
from dsh_cli.util.threads import await_uncancellable

inject = ("host", "application")  # The services that this plugin requires.

_TRUST_OPTION = "Trust and reload"
_REJECT_OPTION = "Keep the loaded version"


class HotReloader(Hooks):
    """Reloads when a watched file is saved, before each turn, and on /reload."""

    scope = "top"

    def __init__(self, ctx: Context, config: Config) -> None:
        self.config = config
        self._host = ctx.service("host", PluginHost)
        self._application = ctx.service("application", ApplicationService)
        config_directory = ctx.config_file.parent if ctx.config_file else ctx.launch_context.workspace_root
        self._base_directories = [config_directory]
        if config_directory == get_user_config_directory():  # A user-level configuration also watches the project.
            self._base_directories.append(ctx.launch_context.workspace_root)
        self._host.config_resolver.read_source = self._read_plugin_source
        self._declined_subjects = {
            request.subject
            for request in self._host.resolved_config.trust_requests
            if request.is_optional and not request.is_trusted
        }
        self._last_handled_state: object = None  # Prevents a second notice or question about the same file contents.
        self._reload_lock = asyncio.Lock()
        self._file_changed = asyncio.Event()
        self._authorship = AuthorshipTracker()
        self._watcher = FileWatcher(self._file_changed.set)
        self._track_accessed_files()
        self._watch_task = asyncio.create_task(self._reload_on_file_changes())

    async def between_turns(self, agent: Agent) -> None:
        """Reload before the turn starts, and treat file changes from here on as possibly made by the agent."""
        try:
            _emit_notice(agent, await self._reload_if_changed(agent))
        finally:
            self._authorship.begin_agent_activity()

    async def after_turn(self, agent: Agent) -> None:
        """Stop attributing file changes to the agent, unless another agent or a background job is still running."""
        jobs = agent.registry.find_service("jobs", JobManager)
        if not self._is_other_agent_busy(agent) and not (jobs and jobs.has_running_jobs()):
            self._authorship.end_agent_activity()

    async def handle_reload_command(self, agent: Agent, _: str) -> str:
        """Reload changed plugins and configuration."""
        self._last_handled_state = None
        return await self._reload_if_changed(agent) or "No watched file has changed."

    def update_config(self, config: Config) -> None:
        self.config = config

    async def close(self) -> None:
        async with self._reload_lock:
            self._watch_task.cancel()
        await self._watcher.close()

    async def _reload_on_file_changes(self) -> None:
        while True:
            await self._file_changed.wait()
            while self._file_changed.is_set():
                self._file_changed.clear()
                await asyncio.sleep(self.config.debounce / 1000)
            notice = await self._reload_if_changed(None)
            newest_agent = next((agent for agent in reversed(self._host.agents) if not agent.is_closed), None)
            _emit_notice(newest_agent, notice)

    async def _reload_if_changed(self, caller: Agent | None) -> str:
        """Reload if the files have changed, and return a notice for the user, or "" if there is nothing to report.

        `caller` is None when the file watcher triggers the reload. The user cannot be asked for trust in that case.
        """
        async with self._reload_lock:
            if self._is_other_agent_busy(caller):
                return ""
            config_or_error = self._try_resolve_config()
            state = _get_comparable_state(config_or_error)
            if state in (self._last_handled_state, _get_comparable_state(self._host.resolved_config)):
                self._last_handled_state = state
                return ""
            if isinstance(config_or_error, str):
                self._last_handled_state = state
                return f"Not reloaded. {config_or_error}"
            return await self._reload_if_trusted(caller, config_or_error, state)

    async def _reload_if_trusted(self, caller: Agent | None, new_config: ResolvedConfig, state: object) -> str:
        """Ask for trust where `new_config` requires it, then apply `new_config`. Return a notice for the user."""
        new_requests = [
            request for request in new_config.trust_requests if not request.is_trusted and self._is_accepted(request)
        ]
        untrusted_paths = self._authorship.untrusted_paths & self._host.config_resolver.accessed_paths
        optional_descriptions = (request.description for request in new_requests if request.is_optional)
        if untrusted_items := sorted({*map(str, untrusted_paths), *optional_descriptions}):
            item_list = ", ".join(untrusted_items)
            if caller is None:
                return f"Changed but not trusted yet: {item_list}. Send a message or run /reload to review the changes."
            if not await _ask_for_trust(caller, untrusted_items):
                self._last_handled_state = state
                return f"Not reloaded, because you have not trusted {item_list}."
        for request in new_requests:
            request.grant_trust()
        self._last_handled_state = state
        self._authorship.untrusted_paths -= untrusted_paths
        reload_task = asyncio.create_task(self._apply_config(new_config))
        try:
            return await await_uncancellable(reload_task)  # Cancelling midway would leave some plugins unloaded.
        except asyncio.CancelledError:
            _emit_notice(caller, reload_task.result())
            raise

    async def _apply_config(self, new_config: ResolvedConfig) -> str:
        """Reload the plugins and update the open sessions. Return a notice for the user."""
        old_defaults = self._application.config
        try:
            entry_ids = await self._host.reload_plugins(new_config)
        except Exception as error:
            if isinstance(error, BusyError):
                self._last_handled_state = None  # The next check retries the same files.
            return f"Not reloaded. {format_exception(error)}"
        try:
            for agent in self._host.agents:
                if not agent.is_closed:
                    self._update_session_setup(agent, old_defaults)
        except DshError as error:
            return f"Reloaded, but the changes could not be applied to this session. {error}"
        if not entry_ids:
            return ""
        return f"Reloaded {', '.join(entry_ids)}."

    def _update_session_setup(self, agent: Agent, old_defaults: ApplicationConfig) -> None:
        """Log a new setup (model, persona and tools) if the reload changed the session's tools or the defaults.

        A session branch ignores changed defaults, because its settings come from the fork.
        """
        old_setup = agent.session.setup
        setup = old_setup
        if not agent.session.header.branch:
            setup = self._application.apply_changed_defaults(old_setup, old_defaults)
        new_setup = refresh_setup_tools(agent.registry, setup, include_optional=False)
        if new_setup == old_setup:
            return
        if setup is old_setup:  # Only the tools changed.
            new_setup = replace(new_setup, reason="plugins")
        agent.session.append(new_setup)

    def _is_other_agent_busy(self, agent: Agent | None) -> bool:
        return any(other.is_busy for other in self._host.agents if other is not agent)

    def _is_accepted(self, request: TrustRequest) -> bool:
        """Return False for an optional trust request that was left untrusted at startup, so that it stays unloaded."""
        return request.subject not in self._declined_subjects

    def _try_resolve_config(self) -> ResolvedConfig | str:
        """Return the configuration that the files now define, or an error message."""
        try:
            return self._host.config_resolver.resolve_config(self._is_accepted)
        except Exception as error:
            return format_exception(error)
        finally:
            self._track_accessed_files()

    def _track_accessed_files(self) -> None:
        self._authorship.scan_files(self._host.config_resolver.accessed_paths)
        self._watcher.watch_files(self._authorship.tracked_paths)

    def _read_plugin_source(self, path: Path) -> bytes:
        """Read `path` from disk. For a loaded file that is not watched, return the loaded bytes instead."""
        if not any(self.config.is_watched(path, directory) for directory in self._base_directories):
            for entry in self._host.resolved_config.entries:
                if path in entry.source_files:
                    return entry.source_files[path]
        return read_bytes(path)


async def _ask_for_trust(agent: Agent, untrusted_items: list[str]) -> bool:
    warning = "The agent may have changed these files, which would run with your permissions. Review them first."
    question = "\n".join([warning, *untrusted_items])
    return await agent.ask_user(question, _TRUST_OPTION, _REJECT_OPTION, reject_option=_REJECT_OPTION) == _TRUST_OPTION


def _get_comparable_state(config_or_error: ResolvedConfig | str) -> object:
    """Return a value that compares equal for two results of `_try_resolve_config` if nothing relevant has changed."""
    if isinstance(config_or_error, str):
        return config_or_error
    return config_or_error.entries, [request.subject for request in config_or_error.trust_requests]


def _emit_notice(agent: Agent | None, text: str) -> None:
    if agent and text:
        agent.emit(Notice(text))


def apply(ctx: Context, config: Config) -> None:
    """Plugin entry point: register the reloader's hooks and /reload."""
    reloader = HotReloader(ctx, config)
    ctx.add_hooks(reloader)
    ctx.add_command("reload", reloader.handle_reload_command)
    ctx.on_unload(reloader.close)
    ctx.get_reload_blocker = lambda: "Hot reload cannot unload its own plugin. Restart dsh."
    ctx.can_update_config = lambda _: True
    ctx.update_config = reloader.update_config
