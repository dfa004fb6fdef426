"""The module that an import would give if there were no drop-in: what it defines, learnt without running it."""

import functools
import importlib.util
import mmap
import symtable
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def defines(spec: ModuleSpec, names: Collection[str]) -> bool:
    """Whether the module has all of these names. One that cannot be read has none: its import will say why."""
    try:
        if (source := _source_of(spec)) is not None:
            return _names_in(source).issuperset(names)
        with open(spec.origin or "", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as compiled:
            return all(compiled.find(name.encode()) >= 0 for name in names)
    except (ImportError, OSError, SyntaxError, ValueError):
        return False


def keep_additions(spec: ModuleSpec, drop_in: ModuleType) -> None:
    """Lets the drop-in serve the names and submodules that only the displaced copy has, which runs when one is used."""
    if hasattr(drop_in, "__path__"):
        folders = spec.submodule_search_locations or ()
        drop_in.__path__ = list(dict.fromkeys([*drop_in.__path__, *folders]))

    @functools.cache
    def load() -> ModuleType:
        assert spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    additions = vars(drop_in).setdefault("__getattr__", _Additions(drop_in.__name__))
    additions.loaders |= {name: load for name in _names_in(_source_of(spec) or "") if not name.startswith("__")}


class _Additions:
    """A module's `__getattr__`."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name
        self.loaders: dict[str, Callable[[], ModuleType]] = {}

    def __call__(self, name: str) -> Any:
        loaders = self.loaders
        if name not in loaders:
            raise AttributeError(f"module {self._module_name!r} has no attribute {name!r}")
        # While the copy runs, its own `from . import name` must find no attribute, and so import the submodule.
        load = loaders[name]
        self.loaders = {other: loader for other, loader in loaders.items() if loader is not load}
        try:
            return getattr(load(), name)
        finally:
            self.loaders = loaders


def _source_of(spec: ModuleSpec) -> str | None:
    get_source = getattr(spec.loader, "get_source", None)
    return None if get_source is None else get_source(spec.name)


def _names_in(source: str) -> set[str]:
    symbols = symtable.symtable(source, "<displaced>", "exec").get_symbols()
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
