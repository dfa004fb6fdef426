"""A quick proof that a module's layers are as they were, in place of most of Dynamo's guards.

Those walk a tree with some twenty nodes for each layer. That takes milliseconds for a large model.
"""

import re
from collections import OrderedDict
from types import NoneType
from typing import Any

import torch
from torch import nn

from chanwise import _core
from chanwise.torch._accelerate.surroundings import HOOKS, modules_of

_TABLES = "_modules", "_parameters", "_buffers", *HOOKS
_SOURCE = re.compile(r"L\['module'\]((?:\._modules\['[^']+'\])+)(?:\.(\w+)(\[[^\]]+\])?)?")


class Snapshot:
    """It leaves out the module's own attributes, among which it is kept."""

    def __init__(self, module: nn.Module) -> None:
        layers = modules_of(module)[1:]
        self._children = module._modules
        tables = [self._children, *(table for one in layers for table in (vars(one), *map(vars(one).get, _TABLES)))]
        self._objects = *layers, *tables
        self._contents = _core.contents_of(self._objects)
        self._is_complete = all(type(one) in (dict, OrderedDict, NoneType) for one in tables)
        self._orders = [(one, list(one)) for one in tables if type(one) is OrderedDict and len(one) > 1]
        self._tensors = list({id(one): one for one in self._contents if _is_dense(one)}.values())  # a tied one, once
        guards: Any = torch._C._dynamo.guards
        self._metadata = guards.TensorGuards(*self._tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def holds(self, module: nn.Module) -> bool:
        return (
            self._is_complete
            and module._modules is self._children
            and _core.have_contents(self._objects, self._contents)
            and all(list(table) == keys for table, keys in self._orders)
            and self._metadata.check(*self._tensors)
        )


def covers(module: nn.Module, guard: Any) -> bool:
    """Whether one of Dynamo's guards cannot fail while a snapshot holds."""
    if not (found := _SOURCE.fullmatch(guard.name)):
        return False
    if getattr(guard.create_fn, "keywords", {}).get("source_b"):  # that must be the same object
        return False
    path, name, index = found.groups()
    for child in re.findall("'([^']+)'", path):
        module = module._modules[child]  # type: ignore[assignment]
    if name in _TABLES:
        return index is None or name not in HOOKS
    return (name in (None, "__dict__") and index is None) or _is_constant(vars(module).get(name, module))


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str)


def _is_dense(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested
