"""Makes `import NAME` give `chanwise.compat.NAME`."""

import importlib.abc
import importlib.util
import re
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "chanwise.compat"

# Of mmcv it is one module. Programs keep a copy of correlation_package inside their own packages.
_NAMES = re.compile(
    r"(^causal_conv1d|^depthwise_conv2d_implicit_gemm|^spatial_correlation_sampler|^mmcv\.ops\.correlation"
    r"|\bcorrelation_package)(\..*)?$"
)


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (own_name := _stand_in(name)) is None or (ours := importlib.util.find_spec(own_name)) is None:
            return None
        return ModuleSpec(name, self, origin=ours.origin, is_package=ours.submodule_search_locations is not None)

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever it then finds under its name. So both names lead to one module.
        sys.modules[module.__name__] = importlib.import_module(_stand_in(module.__name__) or "")


def _stand_in(name: str) -> str | None:
    found = None if name.startswith(_PACKAGE) else _NAMES.search(name)
    return found and f"{_PACKAGE}.{found[0]}"


def install() -> None:
    """Registers the drop-ins under their original names, ahead of any other copy, for the rest of this process.

    It imports none of them. Call it before the code that does: what has imported an original already keeps that one.
    """
    aliases = next((finder for finder in sys.meta_path if isinstance(finder, _Aliases)), None) or _Aliases()
    sys.meta_path[:] = [aliases, *(finder for finder in sys.meta_path if finder is not aliases)]

    loaded = {name: own_name for name in list(sys.modules) if (own_name := _stand_in(name))}
    originals = [name for name, own_name in loaded.items() if sys.modules[name] is not sys.modules.get(own_name)]
    for name in originals:
        del sys.modules[name]
    if originals:
        warnings.warn(
            f"chanwise.compat.install() came after the import of {min(originals)}, so code that has it keeps that copy",
            stacklevel=2,
        )
