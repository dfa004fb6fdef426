"""Whether a graph fits a call."""

import contextlib
import types
from typing import Any

import torch.distributed as dist
from torch import nn
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.variables import UserMethodVariable

from chanwise import _core
from chanwise.torch._accelerate.snapshot import covers
from chanwise.torch._accelerate.surroundings import global_hooks, modules_of

_ASK_THE_GROUP = (dist.is_initialized, dist.get_rank, dist.get_world_size) if dist.is_available() else ()


class _Tree(CheckFunctionManager):
    is_valid = True

    def invalidate(self, obj_str: str) -> None:
        """An object that a guard knows by its address has died."""
        self.is_valid = False


class Facts:
    """What Dynamo reads and does not guard: the methods of classes, the process group, and our own switch."""

    def __init__(self, module: nn.Module) -> None:
        self._answers: dict[tuple[Any, tuple[Any, ...]], Any] = {}
        self._note(_core.has_torch_override)
        for kind in {type(one) for one in modules_of(module)}:
            self._note(getattr, kind, "forward", None)
            self._note(getattr, kind, "__call__", None)
        self._methods: set[tuple[type, Any]] = set()

    def note_call(self, function: Any) -> None:
        """`function` is one of Dynamo's variables."""
        if isinstance(function, UserMethodVariable):
            with contextlib.suppress(NotImplementedError):  # Dynamo does not know every type
                kind = function.obj.python_type()
                self._note_method(function.obj.as_python_constant() if issubclass(kind, type) else kind, function.fn)
        elif any(vars(function).get("value") is one for one in _ASK_THE_GROUP):
            self._note(_place_in_group)

    def hold(self) -> bool:
        return all(ask(*arguments) == answer for (ask, arguments), answer in self._answers.items())

    def _note_method(self, kind: type, method: Any) -> None:
        if (kind, method) not in self._methods:
            self._methods.add((kind, method))
            for name, value in [entry for base in kind.__mro__ for entry in vars(base).items()]:
                if (value.__func__ if isinstance(value, classmethod) else value) is method:
                    self._note(getattr, kind, name, None)

    def _note(self, ask: Any, *arguments: Any) -> None:
        self._answers[ask, arguments] = ask(*arguments)


def _place_in_group() -> tuple[int, int] | None:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None


class Guards:
    """Dynamo's, and those that it lacks."""

    def __init__(self, code: types.CodeType, output: Any, module: nn.Module, facts: Facts) -> None:
        # These say nothing once the hooks themselves are guarded.
        output.guards.inner -= {guard for guard in output.guards if guard.name.endswith("_hooks_with_kwargs")}
        self._all = _Tree(code, output)
        output.guards.inner -= {guard for guard in output.guards if covers(module, guard)}
        self._beyond_snapshot = _Tree(code, output)
        self._facts = facts
        self._global_hooks = global_hooks() if module._modules else []

    def pass_beyond_snapshot(self, scope: dict[str, Any]) -> bool:
        if not self._all.is_valid or any(self._global_hooks) or not self._facts.hold():
            return False
        return self._beyond_snapshot.guard_manager.check(scope)

    def pass_on_layers(self, scope: dict[str, Any]) -> bool:
        return self._all.guard_manager.check(scope)

    def first_failure(self, scope: dict[str, Any]) -> str:
        return next(iter(self._all.guard_manager.check_verbose(scope).verbose_code_parts), "")
