"""The read, write and edit tools."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from dsh_cli.core.agent import Agent
from dsh_cli.core.errors import ToolError
from dsh_cli.core.hooks import HookPriority
from dsh_cli.core.tools import Invocation, Result, Tool
from dsh_cli.host.context import Context
from dsh_cli.plugins.safety.approvals.plugin import ApprovalService
from dsh_cli.plugins.safety.sandbox.escalation import EscalationReason
from dsh_cli.plugins.tools.files.attachments import FileAttachments
from dsh_cli.plugins.tools.files.changed_files import ChangedFilesHooks, record_changed_files
from dsh_cli.plugins.tools.files.service import FileService
from dsh_cli.textfile.diffs import MAX_DISPLAY_CHARS, format_text_diff
from dsh_cli.textfile.document import TextDocument
from dsh_cli.textfile.reading import MAX_PAGE_LINES, read_page
from dsh_cli.textfile.replace import replace_content, replace_text
from dsh_cli.textfile.saving import save_file
from dsh_cli.util.text import truncate_middle
from dsh_cli.util.threads import run_in_thread

inject = ("fs", "approvals")  # The services that this plugin requires.

MAX_EDITABLE_FILE_BYTES = 256_000_000


class FileTools:
    """The file tools. The name, parameters and docstring of each public method are sent to the model."""

    def __init__(self, files: FileService) -> None:
        self._files = files

    async def read(
        self, invocation: Invocation, file_path: str, offset: int = 1, limit: int = MAX_PAGE_LINES
    ) -> Result:
        """Read a text file as numbered lines, or view an image. offset is the first line."""
        agent = invocation.agent
        if offset < 0 or limit < 1:  # An offset of 0 is accepted and treated as 1.
            raise ToolError("offset and limit must be at least 1. To read the end of a file, run tail in bash.")
        with _wrap_os_errors(file_path):
            path = self._files.resolve_accessible_file(agent, file_path, must_exist=True)
            # The versions are computed first, so that a modification during the read makes them stale.
            versions = [(policy, policy.get_version(path)) for policy in self._files.write_policies]
            page = await run_in_thread(lambda: read_page(path, max(offset, 1), limit, agent.model_info.images))
        for policy, version in versions:
            policy.record_version(agent, path, version)
        return page

    async def write(
        self, invocation: Invocation, file_path: str, content: str, outside_sandbox: EscalationReason = ""
    ) -> Result:
        """Create a file, or replace one that you have read."""
        with _wrap_os_errors(file_path):
            path = self._files.resolve_accessible_file(
                invocation.agent, file_path, must_exist=False, for_write=True, outside_sandbox=bool(outside_sandbox)
            )
            message = f"Replaced {file_path}." if path.exists() else f"Created {file_path}."
            return self._modify_file(
                invocation.agent, path, lambda document: (replace_content(document, content), message)
            )

    async def edit(
        self,
        invocation: Invocation,
        file_path: str,
        old_string: str,
        new_string: str,
        replace_all: bool = False,
        outside_sandbox: EscalationReason = "",
    ) -> Result:
        """Replace exact text in a file that you have read. old_string must occur once, unless replace_all."""
        if not old_string or old_string == new_string:
            raise ToolError("old_string must not be empty, and new_string must differ from it.")

        def apply_edit(document: TextDocument) -> tuple[str, str]:
            text, replacement_count = replace_text(document, old_string, new_string, replace_all)
            if replacement_count > 1:
                return text, f"Edited {file_path} ({replacement_count} replacements)."
            return text, f"Edited {file_path}."

        with _wrap_os_errors(file_path):
            path = self._files.resolve_accessible_file(
                invocation.agent, file_path, must_exist=True, for_write=True, outside_sandbox=bool(outside_sandbox)
            )
            return self._modify_file(invocation.agent, path, apply_edit)

    def _modify_file(self, agent: Agent, path: Path, transform: Callable[[TextDocument], tuple[str, str]]) -> Result:
        """Check the write policies and save the file. `transform` returns the new text and the result message.

        This method is synchronous, so that neither a subagent nor an interrupt can run between the check and the save.
        """
        original_stat = path.stat() if path.exists() else None
        if original_stat and original_stat.st_size > MAX_EDITABLE_FILE_BYTES:
            raise ToolError(f"{path} exceeds the limit of {MAX_EDITABLE_FILE_BYTES:,} bytes. Edit it with sed in bash.")
        for policy in self._files.write_policies:
            policy.check_write(agent, path)
        document = TextDocument.from_bytes(path.read_bytes()) if original_stat else TextDocument()
        text, message = transform(document)
        if original_stat and text == document.text:
            return Result(f"{path.name} is unchanged: it already has this text. To convert line endings, use bash.")
        save_file(path, document.encode(text), original_stat)
        for policy in self._files.write_policies:
            policy.record_version(agent, path, policy.get_version(path))
        record_changed_files(agent, [path])
        diff = truncate_middle(agent.registry.mask_secrets(format_text_diff(document.text, text)), MAX_DISPLAY_CHARS)
        return Result(message, display=diff, file_change="modified" if original_stat else "created")


@contextlib.contextmanager
def _wrap_os_errors(file_path: str) -> Iterator[None]:
    """Convert an OSError into a ToolError that names `file_path`."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"{file_path}: {error.strerror}. Fix the cause, or use another path.") from None


def apply(ctx: Context) -> None:
    """Plugin entry point: register the file tools, their approval check, their hooks and /attach."""
    files = ctx.service("fs", FileService)
    tools = FileTools(files)
    ctx.add_tool(Tool(tools.read, access="read", cwd=files.get_working_directory))
    for tool in (tools.write, tools.edit):
        ctx.add_tool(
            tool,
            cwd=files.get_working_directory,
            writes=lambda agent, arguments: files.resolve_path(agent, str(arguments["file_path"])),
        )
    ctx.register_in_order(ctx.service("approvals", ApprovalService).call_inspectors, files.inspect_call)
    ctx.add_hooks(ChangedFilesHooks(), priority=HookPriority.CONVERSATION)
    attachments = FileAttachments(files)
    ctx.add_hooks(attachments, priority=HookPriority.CONVERSATION)
    ctx.add_command("attach", attachments.handle_attach_command, usage="PATH", anytime=True)
