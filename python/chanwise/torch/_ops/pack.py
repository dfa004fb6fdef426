"""The parameter pack on tensors. Packing and unpacking are each other's gradient.

The kernels are in adapters/torch/pack.cpp, and check each tensor: a loop here would cost more than the copy.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._arrays.pack import check_list, check_shapes
from chanwise._options.geometry import integers
from chanwise.torch._ops.aot_inductor import replace_in_packages
from chanwise.torch._ops.decompositions import decomposition, is_constant
from chanwise.torch._ops.jit_trace import is_exporting, is_tracing, require, shape_of, size_of, traced, untraced
from chanwise.torch._ops.operators import check_tensors, define, dispatch, refuse_quantized
from chanwise.torch._ops.transforms import is_transformed

Offsets = Sequence[int] | None


def pack(tensors: Sequence[Tensor], offsets: Offsets = None) -> Tensor:
    """One flat buffer with the tensors at `offsets` and zeros between them, or else back to back."""
    check_list("tensors", tensors)
    if is_tracing():
        offsets = None if offsets is None else integers("offsets", offsets)
        with untraced():
            pack(tensors, offsets)
    if _needs_formula(tensors):
        return _plain_pack(tensors, offsets)
    buffer: Tensor = _Pack.apply(offsets, *tensors) if _is_recorded(tensors) else _run(_concat, tensors, offsets)  # type: ignore[no-untyped-call]
    return buffer


def unpack(buffer: Tensor, shapes: Sequence[Sequence[int]], offsets: Offsets = None) -> list[Tensor]:
    """The reverse of `pack`: a copy of each range, in its own shape."""
    check_tensors({"buffer": buffer})
    refuse_quantized("buffer", buffer)
    if is_tracing():
        check_list("shapes", shapes)
        shapes = [list(map(size_of, shape)) if isinstance(shape, list | tuple) else shape for shape in shapes]
        offsets = None if offsets is None else integers("offsets", offsets)
        with untraced():
            unpack(buffer, shapes, offsets)
    else:
        check_shapes(shapes)
    if _needs_formula([buffer]):
        return _plain_unpack(buffer, shapes, offsets)
    return list(_Unpack.apply(buffer, shapes, offsets))  # type: ignore[no-untyped-call]


def unpack_into(buffer: Tensor, tensors: Sequence[Tensor], offsets: Offsets = None) -> None:
    """Overwrites each tensor with its range of the buffer. It has no gradient."""
    check_tensors({"buffer": buffer})
    refuse_quantized("buffer", buffer)
    check_list("tensors", tensors)
    if _is_recorded((buffer, *tensors)):
        raise ValueError("unpack_into has no gradient: call it under torch.no_grad(), or use unpack")
    if is_tracing():
        offsets = None if offsets is None else integers("offsets", offsets)
        with untraced():
            _run(_split, buffer, tensors, offsets)
        _plain_unpack_into(buffer, tensors, offsets)
    else:
        _run(_split, buffer, tensors, offsets)


def _needs_formula(tensors: Sequence[Tensor]) -> bool:
    """A trace that holds a Function cannot be saved, and an exported program would lose its gradient."""
    return is_tracing() or (is_exporting() and _is_recorded(tensors))


@decomposition("_pack")
def _plain_pack(tensors: Sequence[Tensor], offsets: Offsets) -> Tensor:
    pieces, covered = [], 0
    for tensor, (begin, end) in zip(tensors, _ranges(list(map(shape_of, tensors)), offsets), strict=True):
        if offsets is not None and not is_constant(begin - covered, 0):
            pieces.append(tensor.new_zeros([traced(begin - covered)]))
        pieces.append(tensor.reshape(-1))
        covered = end
    return torch.cat(pieces)


def _plain_unpack(buffer: Tensor, shapes: Sequence[Sequence[int]], offsets: Offsets) -> list[Tensor]:
    ranges = _ranges(shapes, offsets)
    if is_tracing():
        require(traced(shape_of(buffer)[0]) == traced(ranges[-1][1]), "a buffer that ends with its last range")
    return [
        buffer[traced(begin) : traced(end)].reshape(list(map(traced, shape))).clone()
        for shape, (begin, end) in zip(shapes, ranges, strict=True)
    ]


@decomposition("_unpack_into")
def _plain_unpack_into(buffer: Tensor, tensors: Sequence[Tensor], offsets: Offsets) -> None:
    for tensor, part in zip(tensors, _plain_unpack(buffer, list(map(shape_of, tensors)), offsets), strict=True):
        tensor.copy_(part)


def _ranges(shapes: Sequence[Sequence[int]], offsets: Offsets) -> list[tuple[int, int]]:
    counts = list(map(math.prod, shapes))
    if offsets is None:
        return list(pairwise(accumulate(counts, initial=0)))
    ranges = list(zip(offsets[::2], offsets[1::2], strict=True))
    for index, (count, (begin, end)) in enumerate(zip(counts, ranges, strict=True)):
        fits = traced(end - begin) == traced(count)
        if isinstance(fits, Tensor):
            require(fits, f"tensor {index} to fill the range that the offsets give it")
    return ranges


def _is_recorded(tensors: Sequence[Tensor]) -> bool:
    if torch.compiler.is_compiling():
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return is_transformed() or (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors))


def _run(operator: Any, *arguments: Any) -> Any:
    """The list of tensors is the last argument but one."""
    try:
        return dispatch(operator, *arguments)
    except RuntimeError:
        for index, tensor in enumerate(arguments[-2]):
            check_tensors({f"tensor {index}": tensor})
            refuse_quantized(f"tensor {index}", tensor)
        raise


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, offsets: Offsets, *tensors: Tensor) -> Any:
        buffer = _run(_concat, tensors, offsets)
        ctx.shapes, ctx.offsets = [tensor.shape for tensor in tensors], None if offsets is None else tuple(offsets)
        return buffer

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, *unpack(gradients[0].contiguous(), ctx.shapes, ctx.offsets)


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor, shapes: Sequence[Sequence[int]], offsets: Offsets) -> Any:
        tensors = [buffer.new_empty(shape) for shape in shapes]
        _run(_split, buffer, tensors, offsets)
        ctx.offsets = None if offsets is None else tuple(offsets)
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return pack([gradient.contiguous() for gradient in gradients], ctx.offsets), None, None


def _check_one_device(tensors: Sequence[Tensor]) -> None:
    """One meta tensor among real ones leads to a fake kernel."""
    if any(tensor.device != tensors[0].device for tensor in tensors):
        raise ValueError("the tensors are on different devices")


def _fake_concat(tensors: Sequence[Tensor], offsets: Offsets) -> Tensor:
    _check_one_device(tensors)
    return tensors[0].new_empty(offsets[-1] if offsets else sum(tensor.numel() for tensor in tensors))


def _fake_split(buffer: Tensor, tensors: Sequence[Tensor], offsets: Offsets) -> None:
    _check_one_device([buffer, *tensors])


_concat = define("_pack(Tensor[] tensors, SymInt[]? offsets) -> Tensor", _fake_concat)
_split = define("_unpack_into(Tensor buffer, Tensor(a!)[] tensors, SymInt[]? offsets) -> ()", _fake_split)
_core.install_torch_pack_kernels()
replace_in_packages(_concat, _plain_pack)
replace_in_packages(_split, _plain_unpack_into)
