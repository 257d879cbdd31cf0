"""Acting on a module once its own program imports it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[Any], None]


def when_imported(name: str, hook: Hook) -> None:
    """Calls `hook` with the module: now, or when it has been imported."""
    if module := sys.modules.get(name):
        hook(module)
    else:
        sys.meta_path.insert(0, _Finder(name, hook))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, hook: Hook) -> None:
        self._name, self._hook = name, hook
        self._searching = False

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                self._hook(module)

            spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec
