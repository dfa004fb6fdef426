"""The parameter pack on tensors. Packing and unpacking are each other's gradient.

The kernels are in python/bindings/torch/pack.cpp, and check each tensor: a loop here would cost more than the copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._pack import check_list, check_shapes
from chanwise.torch._jit_trace import is_exporting
from chanwise.torch._operators import check_tensors, define, dispatch
from chanwise.torch._transforms import is_transformed

Offsets = Sequence[int] | None


def pack(tensors: Sequence[Tensor], offsets: Offsets = None) -> Tensor:
    """One flat buffer with the tensors at `offsets` and zeros between them, or else back to back."""
    check_list("tensors", tensors)
    _refuse_export(tensors)
    buffer: Tensor = _Pack.apply(offsets, *tensors) if _is_recorded(tensors) else _run(_concat, tensors, offsets)  # type: ignore[no-untyped-call]
    return buffer


def unpack(buffer: Tensor, shapes: Sequence[Sequence[int]], offsets: Offsets = None) -> list[Tensor]:
    """The reverse of `pack`: a copy of each range, in its own shape."""
    check_tensors({"buffer": buffer})
    check_shapes(shapes)
    _refuse_export([buffer])
    return list(_Unpack.apply(buffer, shapes, offsets))  # type: ignore[no-untyped-call]


def unpack_into(buffer: Tensor, tensors: Sequence[Tensor], offsets: Offsets = None) -> None:
    """Overwrites each tensor with its range of the buffer. It has no gradient."""
    check_tensors({"buffer": buffer})
    check_list("tensors", tensors)
    if _is_recorded((buffer, *tensors)):
        raise ValueError("unpack_into has no gradient: call it under torch.no_grad(), or use unpack")
    _run(_split, buffer, tensors, offsets)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(tensors)


def _is_recorded(tensors: Sequence[Tensor]) -> bool:
    if torch.compiler.is_compiling():
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return is_transformed() or (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors))


def _refuse_export(tensors: Sequence[Tensor]) -> None:
    if is_exporting() and _is_recorded(tensors):
        raise NotImplementedError("an exported pack would lose its gradient: export it under torch.no_grad()")


def _run(operator: Any, *arguments: Any) -> Any:
    """The list of tensors is the last argument but one."""
    try:
        return dispatch(operator, *arguments)
    except RuntimeError:
        check_tensors({f"tensor {index}": tensor for index, tensor in enumerate(arguments[-2])})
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
