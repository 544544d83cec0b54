"""Import paths of earlier releases. Each gives the very module that has taken its place."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "minference_like."
_HELPERS = ("checkpoints", "files", "presets", "reading", "settings", "tables", "units", "versions")
MOVED = {
    "benchmarks": "harness.benchmarks",
    "cost": "memory.cost",
    "dropin": "compat.dropin",
    "legacy": "compat.legacy",
    "patches.placement": "memory.placement",
    "planner": "memory.planner",
    "planning": "memory",
    **{name: f"utils.{name}" for name in _HELPERS},
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for old, new in MOVED.items():
            if f"{name}.".startswith(f"{_PACKAGE}{old}."):
                return ModuleSpec(name, self, loader_state=_PACKAGE + new + name.removeprefix(_PACKAGE + old))
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)
