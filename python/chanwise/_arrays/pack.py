"""The parameter pack: many contiguous arrays of one dtype, to and from one flat buffer."""

import math
from collections.abc import Sequence
from typing import Any

from chanwise import _core
from chanwise._arrays.call import Array, Call
from chanwise._arrays.libraries import library_of
from chanwise._options.geometry import integers


def pack_offsets(tensors: Sequence[Any], alignment: int = 1) -> list[int]:
    """[begin0, end0, begin1, end1, ...] in elements, where each tensor begins at a multiple of `alignment` bytes."""
    check_list("tensors", tensors)
    for index, tensor in enumerate(tensors):
        if not hasattr(tensor, "dtype"):
            raise TypeError(f"tensor {index} must be an array, but is a {type(tensor).__name__}")
        if tensor.dtype != tensors[0].dtype:
            raise ValueError(f"tensor {index} must have the dtype of tensor 0")
    (alignment,) = integers("alignment", [alignment])
    return _core.pack_offsets(tensors[0].dtype.itemsize, [math.prod(tensor.shape) for tensor in tensors], alignment)


def pack(tensors: Sequence[Array], offsets: Sequence[int] | None = None, *, out: Array | None = None) -> Array:
    """One flat buffer with the tensors at `offsets` and zeros between them, or else back to back."""
    check_list("tensors", tensors)
    call = Call("tensor 0", tensors[0])
    parts = [call.read(f"tensor {index}", tensor) for index, tensor in enumerate(tensors)]
    plan = _plan(parts, offsets, splits=False)
    buffer: Array
    buffer, packed = call.result("out", out, (plan.size,), call.first.view.dtype)
    _check_like("out", packed, parts[0])
    _run(plan, buffer, packed, parts)
    return buffer


def unpack(buffer: Array, shapes: Sequence[Sequence[int]], offsets: Sequence[int] | None = None) -> list[Array]:
    """The reverse of `pack`: a copy of each range, in its own shape."""
    check_shapes(shapes)
    call = Call("buffer", buffer)
    tensors, parts = zip(*(call.result("out", None, shape, call.first.view.dtype) for shape in shapes), strict=True)
    _split(buffer, call.first, parts, offsets)
    return list(tensors)


def unpack_into(buffer: Array, tensors: Sequence[Array], offsets: Sequence[int] | None = None) -> None:
    """Overwrites each tensor with its range of the buffer."""
    check_list("tensors", tensors)
    call = Call("buffer", buffer)
    _split(buffer, call.first, [call.write(f"tensor {index}", tensor) for index, tensor in enumerate(tensors)], offsets)


def check_list(name: str, items: object) -> None:
    if not isinstance(items, list | tuple):
        raise TypeError(f"{name} must be a list or a tuple, but is a {type(items).__name__}")
    if not items:
        raise ValueError("a pack needs at least one tensor")


def check_shapes(shapes: Sequence[Sequence[int]]) -> None:
    check_list("shapes", shapes)
    for index, shape in enumerate(shapes):
        if not isinstance(shape, list | tuple) or any(size < 0 for size in shape):
            raise ValueError(f"shape {index} must be a tuple of sizes, but is {shape!r}")


def _check_like(name: str, array: _core.Array, first: _core.Array) -> None:
    if array.view.dtype != first.view.dtype:
        raise ValueError(f"{name} must have the dtype of tensor 0")
    if not array.view.lies_like(_core.View.dense(array.view.dtype, array.view.shape)):
        raise ValueError(f"{name} must be contiguous")


def _plan(parts: Sequence[_core.Array], offsets: Sequence[int] | None, *, splits: bool) -> _core.PackPlan:
    for index, part in enumerate(parts):
        _check_like(f"tensor {index}", part, parts[0])
    counts = [math.prod(part.view.shape) for part in parts]
    return _core.PackPlan(
        parts[0].view.itemsize, counts, None if offsets is None else integers("offsets", offsets), parts[0].gpu, splits
    )


def _split(buffer: Any, packed: _core.Array, parts: Sequence[_core.Array], offsets: Sequence[int] | None) -> None:
    plan = _plan(parts, offsets, splits=True)
    _check_like("buffer", packed, parts[0])
    if packed.view.shape != (plan.size,):
        raise ValueError(f"buffer must have shape ({plan.size},)")
    _run(plan, buffer, packed, parts)


def _run(plan: Any, buffer: Any, packed: _core.Array, parts: Sequence[_core.Array]) -> None:
    library_of("buffer", buffer).run(plan, [array.address for array in (packed, *parts)], packed.gpu)
