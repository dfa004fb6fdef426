"""Makes `import NAME` give `chanwise.compat.NAME`, unless NAME is an unrelated module of the program."""

import importlib.abc
import importlib.metadata
import importlib.util
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from chanwise.compat._displaced import defines, keep_additions

CAUSAL_CONV1D_RELEASE = "1.7.0"  # whose interface the drop-in has

_PACKAGE = "chanwise.compat"

# Of mmcv it is one module. Programs keep a copy of correlation_package inside their own packages.
_NAMES = re.compile(
    r"(^causal_conv1d|^causal_conv1d_cuda|^depthwise_conv2d_implicit_gemm|^spatial_correlation_sampler"
    r"|^alt_cuda_corr|^corr_sampler|^mmcv\.ops\.correlation|\bcorrelation_package)(\..*)?$"
)

# A module that is there already is a copy of the original if it has these names. One without an entry always stays.
_MAIN_NAMES = {
    "alt_cuda_corr": ("forward", "backward"),
    "causal_conv1d": ("causal_conv1d_fn", "causal_conv1d_update"),
    "causal_conv1d.causal_conv1d_interface": ("causal_conv1d_fn", "causal_conv1d_update"),
    "causal_conv1d.causal_conv1d_varlen": ("causal_conv1d_varlen_states",),
    "causal_conv1d.cpp_functions": ("causal_conv1d_fwd_function", "causal_conv1d_bwd_function"),
    "causal_conv1d_cuda": ("causal_conv1d_fwd", "causal_conv1d_bwd"),
    "corr_sampler": ("forward", "backward"),
    "correlation_package.correlation": ("Correlation",),
    "depthwise_conv2d_implicit_gemm": ("DepthWiseConv2dImplicitGEMM",),
    "mmcv.ops.correlation": ("Correlation",),
    "spatial_correlation_sampler": ("SpatialCorrelationSampler",),
    "spatial_correlation_sampler.spatial_correlation_sampler": ("SpatialCorrelationSampler",),
}


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (own_name := _stand_in(name)) is None:
            return None
        displaced, parent = self._find_elsewhere(name, path), name.rpartition(".")[0]
        if not _is_ours(parent):
            # Nor does a package that stays gain submodules.
            is_absent = displaced is None or _is_mere_folder(displaced)
            stays = _stand_in(parent) is not None if is_absent else not (displaced and _is_original(displaced))
            if stays:
                return None
        if (ours := importlib.util.find_spec(own_name)) is None:
            return None
        is_package = ours.submodule_search_locations is not None
        return ModuleSpec(name, self, origin=ours.origin, loader_state=displaced, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        drop_in = importlib.import_module(_stand_in(module.__name__) or "")
        if module.__spec__ is not None and module.__spec__.loader_state is not None:
            keep_additions(module.__spec__.loader_state, drop_in)
        # An import returns whatever it then finds under its name. So both names lead to one module.
        sys.modules[module.__name__] = drop_in

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        """Libraries ask `importlib.metadata` whether causal-conv1d is there. Lists of what is installed stay true."""
        name = re.sub("[-.]", "_", getattr(context, "name", None) or "").lower()
        if name == "causal_conv1d" and (_is_ours(name) if name in sys.modules else self.find_spec(name, None)):
            yield _CausalConv1d()

    def _find_elsewhere(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        if path is not None:
            path = [folder for folder in path if not Path(folder).is_relative_to(Path(__file__).parent)]
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        return next(filter(None, (finder.find_spec(name, path, None) for finder in finders)), None)


class _CausalConv1d(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: causal_conv1d\nVersion: {CAUSAL_CONV1D_RELEASE}\n" if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


def _stand_in(name: str) -> str | None:
    found = None if name.startswith(_PACKAGE) else _NAMES.search(name)
    return found and f"{_PACKAGE}.{found[0]}"


def _is_ours(name: str) -> bool:
    own_name = _stand_in(name)
    return own_name in sys.modules and sys.modules[own_name] is sys.modules.get(name)


def _is_mere_folder(spec: ModuleSpec) -> bool:
    """Python takes any folder for a package: a clone of the original's repository, or a leftover `__pycache__`."""
    modules = [module.name for module in pkgutil.iter_modules(spec.submodule_search_locations or ())]
    return spec.origin is None and (not modules or "setup" in modules)


def _is_original(spec: ModuleSpec) -> bool:
    names = _MAIN_NAMES.get((_stand_in(spec.name) or "").removeprefix(f"{_PACKAGE}."))
    return names is not None and defines(spec, names)


def install() -> None:
    """Registers the drop-ins under their original names, ahead of any copy of an original, from now on.

    A module that has such a name but not the original's main functions or classes is the program's own, and stays.
    It imports no drop-in. Call it before the code that does: what has imported an original already keeps that one.
    """
    aliases = next((finder for finder in sys.meta_path if isinstance(finder, _Aliases)), None) or _Aliases()
    sys.meta_path[:] = [aliases, *(finder for finder in sys.meta_path if finder is not aliases)]

    loaded = {name: module for name, module in sys.modules.copy().items() if _stand_in(name) and not _is_ours(name)}
    specs = {name: getattr(module, "__spec__", None) for name, module in loaded.items()}
    originals = [name for name, spec in specs.items() if spec is not None and _is_original(spec)]
    for name in loaded:
        if any(f"{name}.".startswith(f"{original}.") for original in originals):
            del sys.modules[name]
    if originals:
        warnings.warn(
            f"chanwise.compat.install() came after the import of {min(originals)}, so code that has it keeps that copy",
            stacklevel=2,
        )
