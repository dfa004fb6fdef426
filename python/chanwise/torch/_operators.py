"""The three passes, and the int8 form, as PyTorch operators, so that tracers and fake tensors see them.

Each takes its tensors, the window and the form; a pass also the two label maps or None. The third tensor of a gradient
is the one whose gradient it computes, and only its shape and layout are read. The kernels are in
python/bindings/torch/depthwise.cpp.

Saved programs name the operators, here and in the other modules. So a schema and its meaning must not change: add a
new one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._call import is_channels_last
from chanwise._libraries import PYTORCH

# Per spatial axis: the stride, the dilation, the padding before, the padding after and the output padding.
Window = list[int]

# As every padding of a window, this asks for "same", which the kernel works out from the sizes that it meets.
SAME = -1

# The form is the name of a padding mode or this, which goes only with zero padding.
TRANSPOSED = "transposed"

_Key: Any = torch._C.DispatchKey
AUTOCAST = torch._C.DispatchKeySet(_Key.AutocastCPU).add(_Key.AutocastCUDA)

library: Any = torch.library.Library("chanwise", "DEF")

# A second pool would ignore torch.set_num_threads, and its idle threads would spin against PyTorch's.
_core.use_torch_threads()

if torch.version.hip is not None:  # its "cuda" devices are AMD cards
    _core.use_hip()


def check_tensors(required: dict[str, Any], **optional: Any) -> None:
    for name, tensor in (required | optional).items():
        if not isinstance(tensor, Tensor) and (tensor is not None or name in required):
            raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")


def has_kernels(tensor: Tensor) -> bool:
    """Whether chanwise runs on its device, and can read its memory."""
    return (tensor.is_cpu or tensor.is_cuda) and tensor.layout == torch.strided


def define(schema: str, fake: Callable[..., Any]) -> Any:
    """`fake` gives the results' shapes and layouts, for meta tensors too."""

    def checked(*arguments: Any) -> Any:
        # One meta tensor among real ones leads here, and the result would be memory that nothing has written.
        devices = {str(argument.device) for argument in arguments if isinstance(argument, Tensor)}
        if len(devices) > 1:
            raise ValueError(f"the tensors are on different devices: {' and '.join(sorted(devices))}")
        return fake(*arguments)

    name = library.define(schema)
    torch.library.register_fake(f"chanwise::{name}", checked, lib=library)
    return getattr(torch.ops.chanwise, name).default


def dispatch(operator: Any, *arguments: Any) -> Any:
    """Calls one of our operators. What its kernel refuses is a ValueError, which newer releases of PyTorch forget."""
    try:
        return operator(*arguments)
    except RuntimeError as error:
        if str(error) == _core.last_torch_refusal():
            raise ValueError(str(error)) from None
        raise


def autocast(*tensors: Any) -> Sequence[Any]:
    """The tensors, of which all but the first may be None, as autocast would hand them to a convolution."""
    device_type = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type) or tensors[0].is_meta:
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return [t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]


def _forward_under_autocast(*arguments: Any) -> Any:
    """For a program that was exported or traced without autocast, and then runs with it."""
    tensors = autocast(*arguments[:4])
    with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):
        return forward(*tensors, *arguments[4:])


def empty_in_layout_of(x: Tensor, shape: Any) -> Tensor:
    image: Tensor = PYTORCH.empty(x, shape, is_channels_last(x.shape, x.stride()))
    return image


def _fake_forward(x: Tensor, w: Tensor, *others: Any) -> Tensor:
    """Works out the shape in Python, because sizes may be symbols."""
    window, form = others[4:6]
    shape = [x.shape[0], w.shape[0]]
    for axis in range(2, x.ndim):
        stride, dilation, before, after, extra = window[5 * (axis - 2) :][:5]
        shrinkage = dilation * (w.shape[axis] - 1) - before - after
        if form == TRANSPOSED:
            shape.append((x.shape[axis] - 1) * stride + shrinkage + extra + 1)
        elif before == SAME:
            shape.append((x.shape[axis] + stride - 1) // stride)
        else:
            shape.append((x.shape[axis] - 1 - shrinkage) // stride + 1)
    return empty_in_layout_of(x, shape)


def _fake_quantized(x: Tensor, w: Tensor, *others: Any) -> Tensor:
    gives_sums = others[-1]
    return _fake_forward(x, w, None, *others).to(torch.int32 if gives_sums else torch.int8)


def _fake_grad_input(dy: Tensor, w: Tensor, x: Tensor, *_: Any) -> Tensor:
    return empty_in_layout_of(x, x.shape)


def _fake_grad_weight(x: Tensor, dy: Tensor, w: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    with_bias = others[-1]
    return torch.empty_like(w), w.new_empty(w.shape[0] if with_bias else 0)


_FORM = "Tensor? input_labels, Tensor? output_labels, SymInt[] window, str form"

forward = define(
    f"_depthwise_conv(Tensor x, Tensor w, Tensor? bias, Tensor? residual, {_FORM}, "
    "str activation, float alpha, float beta, float gamma, bool derivative) -> Tensor",
    _fake_forward,
)
quantized = define(
    "_quantized_depthwise(Tensor x, Tensor w, Tensor? bias, Tensor? residual, Tensor? w_scales, "
    "SymInt[] window, str form, str activation, float x_scale, float w_scale, float residual_scale, "
    "float y_scale, bool gives_sums) -> Tensor",
    _fake_quantized,
)
grad_input = define(
    f"_depthwise_conv_grad_input(Tensor dy, Tensor w, Tensor x, {_FORM}) -> Tensor",
    _fake_grad_input,
)
grad_weight = define(
    f"_depthwise_conv_grad_weight(Tensor x, Tensor dy, Tensor w, {_FORM}, bool with_bias) -> (Tensor, Tensor)",
    _fake_grad_weight,
)
library.impl(forward, _forward_under_autocast, "AutocastCPU")
library.impl(forward, _forward_under_autocast, "AutocastCUDA")
_core.install_torch_depthwise_kernels()
