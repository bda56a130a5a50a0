"""The text format of the diffs that dsh shows to users and stores in tool results.

    @@ file NAME<TAB>REMARK   starts a file in a diff of several files; the tab and the remark are optional
    @@ line N                 starts a hunk whose first line is line N of the new text; a bare `@@` has no position
    +added, -removed, and unchanged lines that start with a space

Any other line is a remark for the reader, such as a truncation notice.
"""

from typing import NamedTuple

_FILE_PREFIX = "@@ file "


class FileHeading(NamedTuple):
    """The line that starts a file in a diff of several files."""

    name: str
    remark: str = ""  # Such as "deleted".

    @property
    def label(self) -> str:
        return f"{self.name} ({self.remark})" if self.remark else self.name


def format_file_heading(heading: FileHeading) -> str:
    """Return the line for `heading`. Newlines and tabs in the file name become visible symbols."""
    name = heading.name.replace("\n", "␊").replace("\t", "␉")
    if heading.remark:
        return f"{_FILE_PREFIX}{name}\t{heading.remark}"
    return f"{_FILE_PREFIX}{name}"


def parse_file_heading(line: str) -> FileHeading | None:
    """Return the heading that `line` holds, or None if it is another kind of line."""
    if not line.startswith(_FILE_PREFIX):
        return None
    name, _, remark = line.removeprefix(_FILE_PREFIX).partition("\t")
    return FileHeading(name, remark)
