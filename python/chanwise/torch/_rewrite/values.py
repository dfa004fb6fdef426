"""The values that reading a function deals in, besides nodes and the objects that it finds."""

import enum
import functools
import gc
import sys
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import fx, nn

MISSING: Any = object()
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
CODE = (FunctionType, BuiltinFunctionType, MethodType, ModuleType, type)

# Given a module and no function of the user's, these do no more with it than call it or its items in turn.
_LIBRARIES = ("torch", "chanwise", "huggingface_hub", "timm.models._manipulate", "transformers.utils")


class Unreadable(Exception):
    """Says why code cannot be followed."""


@dataclass(eq=False)
class Display:
    """A list or a dict. Its content is known until code that could change it gets hold of it."""

    content: list[Any] | dict[Any, Any] | None
    node: fx.Node | None = None


@dataclass(eq=False)
class Call:
    """A call of a module whose code is followed, or the body of a `with` or `try` if there is no module."""

    module: nn.Module | None
    layers: list[fx.Node] = field(default_factory=list)
    result: Any = None


def is_literal(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_literal, value))
    if isinstance(value, slice):
        return is_literal((value.start, value.stop, value.step))
    kinds = (int, float, str, range, enum.Enum, torch.dtype, torch.memory_format, type(None), type(...))
    return isinstance(value, kinds)


def is_library(code: Any) -> bool:
    return is_standard(code) or any(f"{_home_of(code)}.".startswith(f"{one}.") for one in _LIBRARIES)


def is_standard(code: Any) -> bool:
    return _home_of(code).partition(".")[0] in sys.stdlib_module_names


def _home_of(code: Any) -> str:
    """The module that it was written in, whichever function it poses as."""
    if isinstance(code, functools.partial):
        return _home_of(code.func)
    if isinstance(code, FunctionType):
        return str(code.__globals__.get("__name__"))
    return str(getattr(code, "__module__", None) or type(code).__module__)


def modules_behind(value: Any) -> set[nn.Module]:
    """Those that it holds through some other object than a list, a tuple, a set or a dict."""
    found, seen, pending = set(), set(), [(value, False)]
    while pending:
        one, is_behind = pending.pop()
        if isinstance(one, nn.Module):
            found |= {one} if is_behind else set()
        # A model's copy shares its functions and classes with it, so they cannot hold the copy's layers.
        elif not isinstance(one, FunctionType | ModuleType | type | torch.Tensor) and (id(one), is_behind) not in seen:
            seen.add((id(one), is_behind))
            is_behind |= not isinstance(one, tuple | list | set | dict)
            pending += ((part, is_behind) for part in gc.get_referents(one))
    return found


def origins_of(value: Any) -> set[Any]:
    """The modules that a value may be or hold, and the layers and functions whose result it may be."""
    if not isinstance(value, fx.Node):
        return {*modules_in(value)}
    return {*modules_in(value), *value.meta.get("origins", [value.meta.get("layer", id(value.target))])}


def modules_in(value: Any) -> set[nn.Module]:
    """Those that a value may be or hold, without their children."""
    if isinstance(value, nn.Module):
        return {value}
    if isinstance(value, fx.Node):
        return {*value.meta.get("may_be", ()), *value.meta.get("may_hold", ())}
    if isinstance(value, Display):
        return modules_in((value.content, value.node))
    if isinstance(value, functools.partial):
        return modules_in((value.func, value.args, value.keywords))
    if isinstance(value, MethodType):
        return modules_in(value.__self__)
    if isinstance(value, dict):
        return modules_in(tuple(value.values()))
    return {one for item in value for one in modules_in(item)} if isinstance(value, tuple | list | set) else set()
