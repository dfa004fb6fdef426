"""Acts on a module of another package once the program imports it, which may take seconds or never happen."""

import importlib.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, follow: Callable[[], None]) -> None:
        self._name, self._follow = name, follow

    def watch(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_follow(module: Any) -> None:
            execute(module)
            self._follow()

        spec.loader.exec_module = execute_and_follow
        return spec  # type: ignore[no-any-return]
