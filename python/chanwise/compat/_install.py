"""Makes `import NAME` give `chanwise.compat.NAME`, for each module in this folder that has no underscore in front."""

import importlib.abc
import importlib.util
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_PACKAGE = "chanwise.compat"


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        modules = pkgutil.iter_modules([str(Path(__file__).parent)])
        self._names = {module.name for module in modules if not module.name.startswith("_")}

    def covers(self, name: str) -> bool:
        return name.partition(".")[0] in self._names

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self.covers(name) or (ours := importlib.util.find_spec(f"{_PACKAGE}.{name}")) is None:
            return None
        return ModuleSpec(name, self, origin=ours.origin, is_package=ours.submodule_search_locations is not None)

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever it then finds under its name. So both names lead to one module.
        sys.modules[module.__name__] = importlib.import_module(f"{_PACKAGE}.{module.__name__}")


def install() -> None:
    """Registers the drop-ins under their original names, ahead of any other copy, for the rest of this process.

    It imports none of them. Call it before the code that does: what has imported an original already keeps that one.
    """
    aliases = next((finder for finder in sys.meta_path if isinstance(finder, _Aliases)), None) or _Aliases()
    sys.meta_path[:] = [aliases, *(finder for finder in sys.meta_path if finder is not aliases)]

    loaded = [name for name in list(sys.modules) if aliases.covers(name)]
    originals = [name for name in loaded if sys.modules[name] is not sys.modules.get(f"{_PACKAGE}.{name}")]
    for name in originals:
        del sys.modules[name]
    if originals:
        warnings.warn(
            f"chanwise.compat.install() came after the import of {min(originals)}, so code that has it keeps that copy",
            stacklevel=2,
        )
