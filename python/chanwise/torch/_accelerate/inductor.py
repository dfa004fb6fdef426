"""Gives Inductor our pass while `enable()` is on, without importing it, which takes seconds."""

import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from chanwise import _core

_CONFIG = "torch._inductor.config"


def follow_switch() -> None:
    """Puts the pass after any that is there, or takes it out."""
    config: Any = sys.modules.get(_CONFIG)
    if not hasattr(config, "pre_grad_custom_pass"):
        if _core.has_torch_override() and _watcher not in sys.meta_path:
            sys.meta_path.insert(0, _watcher)
        return
    present = config.pre_grad_custom_pass
    if _core.has_torch_override() != isinstance(present, Fusion):
        importlib.import_module("torch._inductor.custom_graph_pass").CustomGraphPass.register(Fusion)
        config.pre_grad_custom_pass = present.before if isinstance(present, Fusion) else Fusion(present)


class Fusion:
    """Inductor pickles its settings into the keys of its caches, so this is no closure."""

    def __init__(self, before: Any) -> None:
        self.before = before

    def __call__(self, graph: Any) -> None:
        from chanwise.torch._accelerate import inductor_pass

        for other in self._others():
            other(graph)
        inductor_pass.fuse(graph.owning_module)

    def uuid(self) -> Any:
        from chanwise.torch._accelerate import inductor_pass

        others = [getattr(other, "uuid", lambda: None)() for other in self._others()]
        if None in others:
            return None
        if hasattr(sys.modules[_CONFIG], "pre_grad_pass_timing"):  # such a release skips the pass if its cache hits
            inductor_pass.guard_on_switch()
        return inductor_pass.source_hash(), *others

    def _others(self) -> list[Any]:
        return list(self.before) if isinstance(self.before, list | tuple) else [self.before] * (self.before is not None)


class _Watcher(importlib.abc.MetaPathFinder):
    """Follows the switch once Inductor's settings have been imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _CONFIG:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)))
        execute = spec.loader.exec_module

        def execute_and_follow(module: Any) -> None:
            execute(module)
            follow_switch()

        spec.loader.exec_module = execute_and_follow
        return spec  # type: ignore[no-any-return]


_watcher = _Watcher()
