"""Gives torchvision's RAFT our lookup, in place of its volume of all pairs.

Its correlation block is never called as a module, and keeps state between two methods. So no graph can replace it.
Instead those methods ask each time whether the block is meant, and whether we would do just what they do.
"""

import collections
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chanwise import _core
from chanwise._import_watcher import ImportWatcher
from chanwise._options.lookup import MOST_LEVELS, MOST_RADIUS
from chanwise.torch._accelerate import surroundings
from chanwise.torch._ops.jit_trace import is_tracing
from chanwise.torch._ops.lookup_functional import CorrBlock
from chanwise.torch._ops.operators import FLOATING, autocast, has_kernels

_MODULE = "torchvision.models.optical_flow.raft"
_METHODS = "build_pyramid", "index_pyramid", "_compute_corr_volume"

_reasons: list[Callable[[nn.Module], bool]] = []  # each says of some blocks that they are meant


def is_block(module: nn.Module) -> bool:
    return type(module) is getattr(sys.modules.get(_MODULE), "CorrBlock", None)


def serve(is_meant: Callable[[nn.Module], bool]) -> None:
    if is_meant not in _reasons:
        _reasons.append(is_meant)
    if hasattr(sys.modules.get(_MODULE), "CorrBlock"):
        _step_in()
    else:
        _watcher.watch()


def is_enabled(_: nn.Module) -> bool:
    """For `serve`: every block is meant, while `enable()` is on."""
    return _core.has_torch_override()


class _Volumes(collections.UserList[Tensor]):
    """A block's `corr_pyramid`, which is only computed if somebody reads it. From then on the block uses it."""

    def __init__(self, source: Any) -> None:
        if isinstance(source, CorrBlock):
            self.lookup = source
        else:  # a slice or a copy
            super().__init__(source)

    @functools.cached_property
    def data(self) -> list[Tensor]:  # type: ignore[override]
        a, pyramid = self.lookup.first, self.lookup.pyramid
        _, channels, height, width = a.shape
        with torch.enable_grad(), torch.autocast(a.device.type, enabled=False):
            pairs = a.flatten(2).mT @ pyramid[:, :, : height * width] / channels**0.5
            volumes = [pairs.view(-1, 1, height, width)]
            while len(volumes) < self.lookup.num_levels:
                volumes.append(F.avg_pool2d(volumes[-1], 2))
        return volumes

    def __copy__(self) -> "_Volumes":
        return self.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle of a model must not take more memory than its run. So it gets a new block's list."""
        return list, (vars(self).get("data", [torch.tensor(0)]),)


def _build(block: Any, fmap1: Any, fmap2: Any) -> Any:
    if not (_is_usual(block, fmap1, fmap2) and any(is_meant(block) for is_meant in _reasons)):
        return NotImplemented
    a, b = autocast(fmap1, fmap2)
    levels, radius = block.num_levels, block.radius
    if not (
        type(levels) is type(radius) is int
        and 1 <= levels <= MOST_LEVELS
        and 0 <= radius <= MOST_RADIUS[False]
        and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
        and min(a.shape[2:]) >= 2**levels
    ):
        return NotImplemented
    block.corr_pyramid = _Volumes(CorrBlock(a, b, levels, radius))
    return None


def _index(block: Any, centroids_coords: Any) -> Any:
    volumes, coords = block.corr_pyramid, centroids_coords
    if type(volumes) is not _Volumes or "data" in vars(volumes) or not _is_usual(block, coords):
        return NotImplemented
    lookup, a = volumes.lookup, volumes.lookup.first
    # The dtype in which it samples, which the coordinates must have too.
    dtype = torch.promote_types(a.dtype, torch.float32) if torch.is_autocast_enabled(a.device.type) else a.dtype
    if not (
        (coords.shape, coords.dtype, coords.device) == ((a.shape[0], 2, *a.shape[2:]), dtype, a.device)
        and torch.promote_types(dtype, torch.get_default_dtype()) == dtype
        and dtype.itemsize > 2
        and (block.radius, block.out_channels) == (lookup.radius, lookup.num_levels * (2 * lookup.radius + 1) ** 2)
    ):
        return NotImplemented
    return lookup(coords)


def _is_usual(block: nn.Module, *tensors: Any) -> bool:
    """Whether it has torchvision's own code, nothing is tracing that, and these are ordinary images."""
    return (
        is_block(block)
        and not (surroundings.is_unusual() or is_tracing())
        and all(getattr(getattr(block, name), "__module__", None) == _MODULE for name in _METHODS)
        and all(
            type(one) is Tensor and one.ndim == 4 and one.numel() > 0 and one.dtype in FLOATING and has_kernels(one)
            for one in tensors
        )
    )


def _with_ours_first(stock: Any, ours: Callable[..., Any]) -> Any:
    is_compiling = torch.compiler.is_compiling

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = NotImplemented if is_compiling() else ours(self, *args, **kwargs)
        return stock(self, *args, **kwargs) if result is NotImplemented else result

    # TorchScript reads the source of the wrapped function, but looks its names up in the wrapper's globals.
    return functools.wraps(stock)(types.FunctionType(method.__code__, stock.__globals__, closure=method.__closure__))


def _for_torchscript(block: Any) -> Any:
    block.corr_pyramid = list(block.corr_pyramid)
    return block


def _step_in() -> None:
    kind = sys.modules[_MODULE].CorrBlock
    if "__prepare_scriptable__" not in vars(kind):
        kind.build_pyramid = _with_ours_first(kind.build_pyramid, _build)
        kind.index_pyramid = _with_ours_first(kind.index_pyramid, _index)
        kind.__prepare_scriptable__ = _for_torchscript


_watcher = ImportWatcher(_MODULE, _step_in)
