"""Finds the lines that two versions of a text have in common, in roughly linear time."""

import difflib
from collections import Counter
from collections.abc import Iterator

_MAX_COMPARED_PAIRS = 10_000  # difflib takes cubic time on repetitive text, so larger inputs are split first.


class LineMatcher(difflib.SequenceMatcher[str]):
    """A SequenceMatcher whose matching blocks are computed by divide and conquer."""

    def __init__(self, before: list[str], after: list[str]) -> None:
        super().__init__()
        self._blocks: list[difflib.Match] = []
        for old_start, new_start, size in _find_matches(before, after, 0, 0):
            previous = self._blocks[-1] if self._blocks else None
            if previous and (previous.a + previous.size, previous.b + previous.size) == (old_start, new_start):
                self._blocks[-1] = previous._replace(size=previous.size + size)
            elif size:
                self._blocks.append(difflib.Match(old_start, new_start, size))
        self._blocks.append(difflib.Match(len(before), len(after), 0))

    def get_matching_blocks(self) -> list[difflib.Match]:
        return self._blocks


def _find_matches(
    before: list[str], after: list[str], old_offset: int, new_offset: int
) -> Iterator[tuple[int, int, int]]:
    """Yield (old index, new index, line count) for each run of equal lines, in order. A run may be empty."""
    shorter_length = min(len(before), len(after))
    prefix_length = next((index for index in range(shorter_length) if before[index] != after[index]), shorter_length)
    remaining_length = shorter_length - prefix_length
    suffix_length = next(
        (index for index in range(remaining_length) if before[-1 - index] != after[-1 - index]), remaining_length
    )
    yield old_offset, new_offset, prefix_length
    old_lines = before[prefix_length : len(before) - suffix_length]
    new_lines = after[prefix_length : len(after) - suffix_length]
    old_offset += prefix_length
    new_offset += prefix_length
    if len(old_lines) * len(new_lines) <= _MAX_COMPARED_PAIRS or min(len(old_lines), len(new_lines)) < 4:
        for match in difflib.SequenceMatcher(None, old_lines, new_lines, autojunk=False).get_matching_blocks():
            yield old_offset + match.a, new_offset + match.b, match.size
    else:
        old_split, new_split = _find_split_indices(old_lines, new_lines)
        yield from _find_matches(old_lines[:old_split], new_lines[:new_split], old_offset, new_offset)
        yield from _find_matches(
            old_lines[old_split:], new_lines[new_split:], old_offset + old_split, new_offset + new_split
        )
    yield old_offset + len(old_lines), new_offset + len(new_lines), suffix_length


def _find_split_indices(old_lines: list[str], new_lines: list[str]) -> tuple[int, int]:
    """Return the indices of the median line among those that occur once in each list, or else the two midpoints."""
    old_counts = Counter(old_lines)
    new_counts = Counter(new_lines)
    unique_indices = [index for index, line in enumerate(new_lines) if old_counts[line] == new_counts[line] == 1]
    if len(unique_indices) < 2:
        return len(old_lines) // 2, len(new_lines) // 2
    median_index = unique_indices[len(unique_indices) // 2]
    return old_lines.index(new_lines[median_index]), median_index
