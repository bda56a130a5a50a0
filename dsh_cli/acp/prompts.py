"""Converts the content blocks of an editor's prompt to text and attachments."""

import json
from pathlib import Path
from urllib.parse import unquote, urlsplit

from acp import schema

from dsh_cli.acp.outbox import SessionUpdateQueue, generate_id
from dsh_cli.api import Agent, UsageError
from dsh_cli.util.text import truncate_middle

type PromptBlock = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)

_MAX_EMBEDDED_CHARS = 200_000
_IMAGE_MIME_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def build_image_block(data_url: str) -> schema.ImageContentBlock:
    mime_type, _, base64_data = data_url.removeprefix("data:").partition(";base64,")
    return schema.ImageContentBlock(mime_type=mime_type, data=base64_data)


class EditorPrompt:
    """A prompt from the editor.

    `text` has a placeholder for each attachment. The content is sent separately as a note: a user-role message that
    dsh queues for the next model request.
    """

    def __init__(self, agent: Agent, blocks: list[PromptBlock]) -> None:
        self._agent = agent
        self._blocks = blocks
        self._attachment_note_keys: list[str] = []
        self.text = ""
        for block_text in map(self._format_block, blocks):
            if self.text[-1:].strip() and block_text[:1].strip():
                self.text += " "
            self.text += block_text

    async def add_attachments(self, update_queue: SessionUpdateQueue) -> None:
        """Queue a note for each file, embedded text and image in the prompt."""
        for block in self._blocks:
            match block:
                case schema.ResourceContentBlock():
                    await self._attach_file(block.uri, update_queue)
                case schema.EmbeddedResourceContentBlock(resource=schema.TextResourceContents() as resource):
                    await self._attach_text(resource.uri, resource.text)
                case schema.EmbeddedResourceContentBlock(resource=schema.BlobResourceContents() as blob):
                    self._attach_image(blob.mime_type, blob.blob)
                case schema.ImageContentBlock() | schema.AudioContentBlock():
                    self._attach_image(block.mime_type, block.data)  # Raises UsageError for audio.

    def withdraw_attachments(self) -> None:
        """Withdraw the attachments that the model has not received, so that they are not sent with the next prompt."""
        for note_key in self._attachment_note_keys:
            self._agent.withdraw(note_key)

    def _format_block(self, block: PromptBlock) -> str:
        match block:
            case schema.TextContentBlock():
                return block.text
            case schema.ResourceContentBlock():
                return f"@{self._format_resource_name(block.uri)}"
            case schema.EmbeddedResourceContentBlock():
                return f"@{self._format_resource_name(block.resource.uri)}"
        return "[image]"

    def _format_resource_name(self, uri: str) -> str:
        """Return a file URI as a path with its fragment (a line range), and any other URI unchanged."""
        path = _parse_file_uri(uri)
        if not path:
            return uri
        if path.is_relative_to(self._agent.cwd):
            path = path.relative_to(self._agent.cwd)
        if fragment := uri.partition("#")[2]:
            return f"{path}#{fragment}"
        return str(path)

    async def _attach_file(self, uri: str, update_queue: SessionUpdateQueue) -> None:
        path = _parse_file_uri(uri)
        if not path or "attach" not in self._agent.registry.commands:
            return
        try:
            await self._agent.command("attach", str(path))
        except UsageError as error:
            update_queue.send_notice(f"{error} Only the file name is sent to the model.")
            return
        if note_key := self._agent.session.pending_notes[-1].key:
            self._attachment_note_keys.append(note_key)

    async def _attach_text(self, uri: str, text: str) -> None:
        """Attach `text`. It may be an unsaved buffer or a selection, so the file at `uri` is not marked as read."""
        # The hooks register the secrets of a `.env` file, so that they are masked before the text is logged.
        for hook in self._agent.hooks:
            await hook.before_command(self._agent, "attach", str(_parse_file_uri(uri) or ""))
        content = truncate_middle(self._agent.registry.mask_secrets(text), _MAX_EMBEDDED_CHARS)
        quoted_name = json.dumps(self._format_resource_name(uri), ensure_ascii=False)
        self._queue_attachment_note(f"<attachment path={quoted_name}>\n{content}\n</attachment>")

    def _attach_image(self, mime_type: str | None, base64_data: str) -> None:
        if mime_type not in _IMAGE_MIME_TYPES:
            raise UsageError(
                f"Cannot attach {mime_type or 'binary data'}. Send text, or a PNG, JPEG, GIF or WebP image."
            )
        if not self._agent.model_info.images:
            raise UsageError(
                f"{self._agent.session.setup.model} does not accept images. Remove the image, or select another model."
            )
        self._queue_attachment_note(
            "This image is attached to the next message.", f"data:{mime_type};base64,{base64_data}"
        )

    def _queue_attachment_note(self, text: str, *image_urls: str) -> None:
        note_key = f"attachment:{generate_id()}"
        self._attachment_note_keys.append(note_key)
        self._agent.share(text, key=note_key, images=image_urls)


def _parse_file_uri(uri: str) -> Path | None:
    """Return the path of a local file URI, or None for any other URI."""
    if not uri.startswith(("file:///", "file://localhost/")):
        return None
    return Path(unquote(urlsplit(uri).path))
