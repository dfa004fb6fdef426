"""Gives Inductor our pass while `enable()` is on, without importing it, which takes seconds."""

import importlib
import sys
from typing import Any

from chanwise import _core
from chanwise._import_watcher import ImportWatcher

_CONFIG = "torch._inductor.config"


def follow_switch() -> None:
    """Puts the pass after any that is there, or takes it out."""
    config: Any = sys.modules.get(_CONFIG)
    if not hasattr(config, "pre_grad_custom_pass"):
        if _core.has_torch_override():
            _watcher.watch()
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


_watcher = ImportWatcher(_CONFIG, follow_switch)
