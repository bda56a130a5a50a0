"""Separate package caches for sandboxed commands.

The user's own caches stay read-only, because they contain code that later runs outside the sandbox.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path

_CACHE_SUBDIRECTORIES = {
    "XDG_CACHE_HOME": "",
    "PIP_CACHE_DIR": "pip",
    "UV_CACHE_DIR": "uv",
    "POETRY_CACHE_DIR": "poetry",
    "PRE_COMMIT_HOME": "pre-commit",
    "npm_config_cache": "npm",
    "NPM_CONFIG_CACHE": "npm",
    "PNPM_HOME": "pnpm",
    "YARN_CACHE_FOLDER": "yarn",
    "YARN_GLOBAL_FOLDER": "yarn-global",
    "BUN_INSTALL_CACHE_DIR": "bun",
    "DENO_DIR": "deno",
    "CARGO_HOME": "cargo",
    "GOPATH": "go",
    "GOMODCACHE": "go/pkg/mod",
    "GOCACHE": "go-build",
    "GRADLE_USER_HOME": "gradle",
    "NUGET_PACKAGES": "nuget",
    "COMPOSER_CACHE_DIR": "composer",
    "CCACHE_DIR": "ccache",
}
# The directories that these variables name also contain the user's mirror configuration, in these files.
_CONFIG_FILE_NAMES = {
    "CARGO_HOME": ("config.toml", "config"),
    "GRADLE_USER_HOME": ("init.gradle", "init.gradle.kts", "init.d"),
}


def prepare_cache_environment(cache_root: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """Create `cache_root` if it is missing, and return the environment variables that make package managers use it.

    `variables` is the user's environment.
    """
    if not cache_root.exists():
        _link_user_config_files(cache_root, variables)
    overrides = {}
    if "UV_LINK_MODE" not in variables:
        overrides["UV_LINK_MODE"] = "copy"  # A hard link cannot cross from the cache to the workspace.
    browsers_directory = Path.home() / ".cache" / "ms-playwright"
    if browsers_directory.is_dir() and "PLAYWRIGHT_BROWSERS_PATH" not in variables:
        overrides["PLAYWRIGHT_BROWSERS_PATH"] = str(browsers_directory)
    overrides |= {variable: str(cache_root / name) for variable, name in _CACHE_SUBDIRECTORIES.items()}
    if " " not in str(cache_root):  # Maven splits MAVEN_OPTS at spaces.
        overrides["MAVEN_OPTS"] = f"{variables.get('MAVEN_OPTS', '')} -Dmaven.repo.local={cache_root / 'maven'}".strip()
    return overrides


def _link_user_config_files(cache_root: Path, variables: Mapping[str, str]) -> None:
    """Create symbolic links in `cache_root` to those of the user's Cargo and Gradle configuration files that exist."""
    for variable, file_names in _CONFIG_FILE_NAMES.items():
        sandbox_directory = cache_root / _CACHE_SUBDIRECTORIES[variable]
        sandbox_directory.mkdir(parents=True, exist_ok=True)
        user_directory = Path(variables.get(variable) or Path.home() / f".{sandbox_directory.name}")
        for file_name in file_names:
            with contextlib.suppress(OSError):
                (sandbox_directory / file_name).symlink_to((user_directory / file_name).resolve(strict=True))
