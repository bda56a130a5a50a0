"""Parses server-sent events. The parser in the openai package stops at a ping event, and is several times slower."""

from collections.abc import AsyncIterator


async def iter_event_data(blocks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yield the data of each event in `blocks`, skipping events with no data. The last event may be unterminated."""
    partial_line: list[bytes] = []
    data_lines: list[bytes] = []
    async for block in _append_block(blocks, b"\n\n"):
        end_index = block.rfind(b"\n") + 1
        if not end_index:
            partial_line.append(block)
            continue
        lines = b"".join([*partial_line, block[:end_index]]).splitlines()
        partial_line = [block[end_index:]]
        for line in lines:
            if line.startswith(b"data:"):
                data_lines.append(line[5:])
            elif data_lines and not line:
                if event_data := b"\n".join(data_lines).strip():
                    yield event_data
                data_lines = []


async def _append_block(blocks: AsyncIterator[bytes], last_block: bytes) -> AsyncIterator[bytes]:
    async for block in blocks:
        yield block
    yield last_block
