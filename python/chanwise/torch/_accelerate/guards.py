"""Whether a graph fits a call."""

import types
from typing import Any

from torch import nn
from torch._dynamo.guards import CheckFunctionManager

from chanwise import _core
from chanwise.torch._accelerate.snapshot import covers
from chanwise.torch._accelerate.surroundings import global_hooks


class _Tree(CheckFunctionManager):
    is_valid = True

    def invalidate(self, obj_str: str) -> None:
        """An object that a guard knows by its address has died."""
        self.is_valid = False


class Guards:
    """Dynamo's, and those that it lacks: on global hooks, the classes' methods, and the switch of `enable()`."""

    def __init__(self, code: types.CodeType, output: Any, module: nn.Module) -> None:
        # These say nothing once the hooks themselves are guarded.
        output.guards.inner -= {guard for guard in output.guards if guard.name.endswith("_hooks_with_kwargs")}
        self._all = _Tree(code, output)
        output.guards.inner -= {guard for guard in output.guards if covers(module, guard.name)}
        self._beyond_snapshot = _Tree(code, output)
        self._methods = [(kind, kind.forward, kind.__call__) for kind in {type(one) for one in module.modules()}]
        self._was_enabled = _core.has_torch_override()
        self._global_hooks = global_hooks() if module._modules else []

    def pass_beyond_snapshot(self, scope: dict[str, Any]) -> bool:
        if not self._all.is_valid or self._was_enabled != _core.has_torch_override() or any(self._global_hooks):
            return False
        for kind, forward, call in self._methods:
            if kind.forward is not forward or kind.__call__ is not call:
                return False
        return self._beyond_snapshot.guard_manager.check(scope)

    def pass_on_layers(self, scope: dict[str, Any]) -> bool:
        return self._all.guard_manager.check(scope)

    def first_failure(self, scope: dict[str, Any]) -> str:
        return next(iter(self._all.guard_manager.check_verbose(scope).verbose_code_parts), "")
