"""Collapsed pastes. In the editor each is one private-use character, so it is moved over and deleted as a unit."""

from itertools import accumulate, groupby

from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.layout.processors import Processor, Transformation, TransformationInput
from prompt_toolkit.layout.utils import explode_text_fragments

from dsh_cli.util.text import format_count

_MAX_INLINE_LINES = 8
_MAX_INLINE_CHARS = 1_000
_MAX_CODE_POINT = 0x10FFFD  # Placeholders count down from here, since fonts allocate this plane from its start.


class PasteStore(Processor):
    """Maps placeholder characters to pasted text, and displays each placeholder as a label."""

    def __init__(self) -> None:
        self._texts_by_code_point: dict[int, str] = {}
        self._labels_by_code_point: dict[int, str] = {}

    def collapse_paste(self, text: str) -> str:
        """Return a new placeholder for `text`, or `text` itself if it is short."""
        line_count = text.rstrip("\n").count("\n") + 1
        if line_count <= _MAX_INLINE_LINES and len(text) <= _MAX_INLINE_CHARS:
            return text
        size = format_count(line_count, "pasted line") if line_count > 1 else format_count(len(text), "character")
        code_point = _MAX_CODE_POINT - len(self._texts_by_code_point)
        self._texts_by_code_point[code_point] = text
        self._labels_by_code_point[code_point] = f"[{size}]"
        return chr(code_point)

    def expand_placeholders(self, collapsed_text: str) -> str:
        return collapsed_text.translate(self._texts_by_code_point)

    def label_placeholders(self, collapsed_text: str) -> str:
        return collapsed_text.translate(self._labels_by_code_point)

    def split_segments(self, collapsed_text: str) -> list[str]:
        """Split `collapsed_text` into typed text at even indexes and expanded pastes at odd indexes."""
        segments = [""]
        for is_paste, chars in groupby(collapsed_text, lambda char: ord(char) in self._texts_by_code_point):
            if is_paste:
                for placeholder in chars:
                    segments += [self.expand_placeholders(placeholder), ""]
            else:
                segments[-1] = "".join(chars)
        return segments

    def join_segments(self, segments: list[str]) -> str:
        """Return the collapsed text for `segments`. This is the inverse of `split_segments`."""
        return "".join(self.collapse_paste(segment) if index % 2 else segment for index, segment in enumerate(segments))

    def apply_transformation(self, line: TransformationInput) -> Transformation:
        labels = self._labels_by_code_point
        if not labels or all(fragment[1].isascii() for fragment in line.fragments):
            return Transformation(line.fragments)
        fragments: StyleAndTextTuples = [
            ("class:paste", labels[ord(char)]) if ord(char) in labels else (style, char)
            for style, char, *_ in explode_text_fragments(line.fragments)
        ]
        display_offsets = [0, *accumulate(len(fragment[1]) for fragment in fragments)]

        def get_display_offset(source_offset: int) -> int:
            if source_offset < len(display_offsets):
                return display_offsets[source_offset]
            return display_offsets[-1] + source_offset - len(fragments)

        def get_source_offset(display_offset: int) -> int:
            return sum(offset <= display_offset for offset in display_offsets) - 1

        return Transformation(fragments, source_to_display=get_display_offset, display_to_source=get_source_offset)
