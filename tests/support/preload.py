"""Imports the slow modules once in the fork server, so that each ForkedProcess inherits them."""

import gc
import importlib
import pkgutil

from dsh_cli.plugins.llm.sdk_import import import_openai

import_openai()
for package_name in ("batch", "cli", "frontend", "plugins", "repl", "tree"):
    package = importlib.import_module(f"dsh_cli.{package_name}")
    for module_info in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module_info.name.endswith("cluster"):  # It imports Dask, which is slow and which only one test needs.
            importlib.import_module(module_info.name)
for library_name in ("httpcore2", "psutil", "rich.markdown"):
    importlib.import_module(library_name)
gc.freeze()
