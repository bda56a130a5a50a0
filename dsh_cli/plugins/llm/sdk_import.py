"""Imports the openai package without loading the many type modules that dsh never uses.

Each openai module gets a `__lazy_modules__` attribute, which makes its imports of `openai.types` lazy. The
alternative, `sys.set_lazy_imports`, is global to the process and would change imports in other threads too.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class _TypeModuleNames:
    """The value of `__lazy_modules__`: a container of all module names under `openai.types`."""

    def __contains__(self, module_name: str) -> bool:
        return module_name.startswith("openai.types")


class _LazyTypesLoader(SourceFileLoader):
    """Sets `__lazy_modules__` on a module before executing it."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__lazy_modules__"] = _TypeModuleNames()
        super().exec_module(module)


class _OpenAIFinder:
    """Selects _LazyTypesLoader for the source modules of the openai package."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "openai":
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _LazyTypesLoader(name, spec.loader.path)
        return spec


def import_openai() -> None:
    """Import `openai`. Each of its type modules loads when a name from that module is first used."""
    if _OpenAIFinder not in sys.meta_path:
        sys.meta_path.insert(0, _OpenAIFinder)
    importlib.import_module("openai")
