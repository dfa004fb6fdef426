"""What differs between array libraries: how to borrow an array's memory, allocate, and find the current stream.

No framework is imported here. If we are given one of its arrays, the caller has done that.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from chanwise import _core

_CACHE_LINE = 64


class Library:
    """Any library that speaks DLPack. The subclasses know more about theirs."""

    def borrow(self, name: str, array: Any, written: bool) -> _core.Array:
        """On a GPU, DLPack has the library order its pending work before the default stream, which ours follows."""
        if written and type(array).__module__.startswith("jax"):  # older releases do not mark their arrays as such
            raise ValueError(f"{name} is read-only")
        return _core.borrow(name, array, written)

    def check_no_copy(self, name: str, array: Any, borrowed: _core.Array) -> None:
        """DLPack may hand out a copy, in which a result would be lost. A second copy cannot have the same address."""
        refusal = f"{name} cannot be written, since DLPack gives only a copy of it"
        try:
            again = array.__dlpack__(max_version=(1, 0), copy=False)
        except BufferError as error:
            raise ValueError(refusal) from error
        except (TypeError, ValueError, NotImplementedError):  # it predates these keywords
            again = array
        if 0 not in borrowed.view.shape and _core.borrow(name, again, False).address != borrowed.address:
            raise ValueError(refusal)

    def empty(self, like: Any, shape: Sequence[int], channels_last: bool, dtype: str | None = None) -> Any:
        """An array with the device of `like`, and its dtype unless another is named."""
        if not hasattr(like, "__array_namespace__"):
            raise TypeError(f"chanwise cannot allocate a {type(like).__name__}: give it an array to fill as out")
        space = like.__array_namespace__()
        return _empty(
            space, shape, channels_last, dtype=getattr(space, dtype) if dtype else like.dtype, device=like.device
        )

    def allows_split(self) -> bool:
        """Whether its user has agreed to float32 products that are not exact."""
        return False

    def run(self, plan: _core.Plan, addresses: Sequence[int], gpu: int | None) -> None:
        if gpu is None:
            workspace = np.empty(plan.workspace_bytes, np.uint8)
            plan.run(addresses, workspace.ctypes.data, 0)
        else:
            self.run_on_gpu(plan, addresses, gpu)

    def run_on_gpu(self, plan: _core.Plan, addresses: Sequence[int], gpu: int) -> None:
        """The library cannot be told to wait for a stream, so we wait for the result ourselves."""
        workspace = _core.GpuMemory(gpu, plan.workspace_bytes)
        plan.run(addresses, workspace.address, _core.own_stream(gpu))
        _core.wait_for_own_stream(gpu)


class _Known(Library):
    def check_no_copy(self, name: str, array: Any, borrowed: _core.Array) -> None:
        """These libraries always export an array's own memory."""


class NumPy(_Known):
    def borrow(self, name: str, array: Any, written: bool) -> _core.Array:
        if type(array) is not np.ndarray and np.ma.is_masked(array):
            raise ValueError(f"{name} has masked elements, and chanwise knows no masks: call its filled() first")
        if not written and not array.flags.aligned:
            array = array.copy(order="K")
        # NumPy cannot export the bfloat16 that ml_dtypes adds to it.
        if array.dtype.type.__name__ == "bfloat16":
            return _core.borrow(name, array.view(np.uint16), written, bfloat16_bits=True)
        return _core.borrow(name, array, written)

    def empty(self, like: Any, shape: Sequence[int], channels_last: bool, dtype: str | None = None) -> Any:
        kind = np.dtype(dtype or like.dtype)
        if not channels_last:
            return np.empty(shape, kind)
        # NumPy aligns to 16 bytes, so that each vector of a pixel's channels would straddle two cache lines.
        memory = np.empty(math.prod(shape) * kind.itemsize + _CACHE_LINE, np.uint8)
        pixels = np.ndarray((shape[0], *shape[2:], shape[1]), kind, memory, -memory.ctypes.data % _CACHE_LINE)
        return np.moveaxis(pixels, -1, 1)


class CuPy(_Known):
    def borrow(self, name: str, array: Any, written: bool) -> _core.Array:
        # -1 asks for no synchronisation, since we run on CuPy's own stream.
        return _core.borrow(name, array.__dlpack__(stream=-1), written)

    def empty(self, like: Any, shape: Sequence[int], channels_last: bool, dtype: str | None = None) -> Any:
        with like.device:
            return _empty(sys.modules["cupy"], shape, channels_last, dtype=dtype or like.dtype)

    def run_on_gpu(self, plan: _core.Plan, addresses: Sequence[int], gpu: int) -> None:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(gpu):
            stream, size = cuda.get_current_stream(), plan.workspace_bytes
            if size and stream.is_capturing():  # CuPy would lend its memory out again, though the graph refers to it
                of_graph = _core.GpuMemory(gpu, size, stream.ptr)
                plan.run(addresses, of_graph.address, stream.ptr)
            else:
                workspace = cuda.alloc(size)
                plan.run(addresses, workspace.ptr, stream.ptr)


class PyTorch(_Known):
    def borrow(self, name: str, array: Any, written: bool) -> _core.Array:
        torch = sys.modules["torch"]
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient: detach it, or use chanwise.torch, which has autograd")
        if self._is_watched(array):
            raise ValueError(f"{name} is traced, wrapped or has a tangent, which only chanwise.torch can follow")
        if array.is_quantized:
            raise ValueError(f"{name} is quantized, which DLPack cannot express: call its dequantize() or int_repr()")
        if array.is_neg():
            raise ValueError(f"{name} is negated lazily, which DLPack cannot express: call its resolve_neg()")
        # Unlike __dlpack__, this neither synchronises nor cares which device is current.
        borrowed = _core.borrow(name, torch.to_dlpack(array), False)
        if written:  # so that autograd refuses a backward pass that needs the old values
            torch.autograd.graph.increment_version(array)
        return borrowed

    def _is_watched(self, tensor: Any) -> bool:
        """Whether PyTorch expects to see what is done with it. A wrapper subclass has not even memory of its own."""
        torch = sys.modules["torch"]
        return bool(
            torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
            or torch._C._is_tracing()
            or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
            or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
        )

    def empty(self, like: Any, shape: Sequence[int], channels_last: bool, dtype: str | None = None) -> Any:
        torch = sys.modules["torch"]
        kind = getattr(torch, dtype) if dtype else like.dtype
        if not channels_last:
            return like.new_empty(shape, dtype=kind)
        return torch.empty_permuted(shape, (0, *range(2, len(shape)), 1), dtype=kind, device=like.device)

    def allows_split(self) -> bool:
        return bool(sys.modules["torch"].backends.cudnn.conv.fp32_precision == "tf32")

    def run_on_gpu(self, plan: _core.Plan, addresses: Sequence[int], gpu: int) -> None:
        torch = sys.modules["torch"]
        size = plan.workspace_bytes
        workspace = torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", gpu)) if size else None
        stream = torch.cuda.current_stream(gpu).cuda_stream
        plan.run(addresses, 0 if workspace is None else workspace.data_ptr(), stream)


PYTORCH = PyTorch()
_KNOWN = (("numpy", "ndarray", NumPy()), ("torch", "Tensor", PYTORCH), ("cupy", "ndarray", CuPy()))
_OTHER = Library()


def library_of(name: str, array: Any) -> Library:
    for module, array_type, library in _KNOWN:
        if isinstance(array, getattr(sys.modules.get(module), array_type, ())):
            return library
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name} must be a NumPy array or support DLPack, but is a {type(array).__name__}")
    return _OTHER


def _empty(namespace: Any, shape: Sequence[int], channels_last: bool, **options: Any) -> Any:
    if not channels_last:
        return namespace.empty(tuple(shape), **options)
    return namespace.moveaxis(namespace.empty((shape[0], *shape[2:], shape[1]), **options), -1, 1)
