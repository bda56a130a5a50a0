"""The options of the hmr plugin, which select the plugin files to watch."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import Field, NonNegativeInt

from dsh_cli.config.options import Options
from dsh_cli.util.paths import resolve_user_path


class Config(Options):
    root: tuple[str, ...] = Field((".",), description="The directories whose plugin files are watched.")
    base: str = Field(
        "", description="The base directory of `root` and `ignored`. Defaults to the configuration file's directory."
    )
    ignored: tuple[str, ...] = Field(
        ("**/node_modules", "**/.*", "cache", "data"), description="Glob patterns of files and directories to ignore."
    )
    debounce: NonNegativeInt = Field(100, description="Milliseconds without a file change to wait before reloading.")

    def is_watched(self, path: Path, config_directory: Path) -> bool:
        """Return whether `path` is under a `root` and is not `ignored`. `base` resolves against `config_directory`."""
        base_directory = resolve_user_path(self.base, config_directory).resolve()
        path = path.parent.resolve() / path.name
        if not any(path.is_relative_to((base_directory / root).resolve()) for root in self.root):
            return False
        components = Path(os.path.relpath(path, base_directory)).parts
        return not any(_matches_ignore_pattern(components, pattern) for pattern in self.ignored)


def _matches_ignore_pattern(components: tuple[str, ...], pattern: str) -> bool:
    """Return whether `pattern` matches a relative path or one of its ancestors. A leading `**/` matches any depth."""
    start_count = len(components) if pattern.startswith("**/") else 1
    return any(
        fnmatchcase("/".join(components[start:end]), pattern.removeprefix("**/"))
        for start in range(start_count)
        for end in range(start + 1, len(components) + 1)
        if components[start] != ".."
    )
