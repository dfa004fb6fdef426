"""What it takes to define a PyTorch operator, so that tracers and fake tensors see it, and to call one.

Saved programs name the operators. So a schema and its meaning must not change: add a new one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from chanwise import _core
from chanwise._arrays.call import is_channels_last
from chanwise._arrays.libraries import PYTORCH
from chanwise.torch._ops.aot_inductor import replace_in_packages, run_recipe
from chanwise.torch._ops.decompositions import FAKES, trace_decomposition
from chanwise.torch._ops.flops import register_flops
from chanwise.torch._ops.jit_trace import is_exporting_to_onnx, trace_operator
from chanwise.torch._ops.recipe import install_kernel

_Key: Any = torch._C.DispatchKey
AUTOCAST = torch._C.DispatchKeySet(_Key.AutocastCPU).add(_Key.AutocastCUDA)

MOST_AXES = 8  # of an operand
# The dtypes that the floating-point kernels take, with their names.
FLOATING = {getattr(torch, name): name for name in ("float16", "bfloat16", "float32", "float64")}
_WIDE = frozenset([torch.float64])
_NARROW = frozenset(FLOATING) - _WIDE

library: Any = torch.library.Library("chanwise", "DEF")

# A second pool would ignore torch.set_num_threads, and its idle threads would spin against PyTorch's.
_core.use_torch_threads()

if torch.version.hip is not None:  # its "cuda" devices are AMD cards
    _core.use_hip()


def _allow_direct_calls() -> bool:
    """Tells `_core.call_torch_kernel` which dispatch keys it may skip, and shows it how a tensor is laid out."""
    keys = "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "ADInplaceOrView"
    harmless = functools.reduce(torch._C.DispatchKeySet.add, map(torch._C._dispatch_key_parse, keys), AUTOCAST)
    sample = torch.empty(0, device="cpu")
    own_keys = torch._C._dispatch_keys(sample).raw_repr()
    return type(sample) is Tensor and _core.find_torch_internals(
        sample, sample._cdata, own_keys, torch.nn.Parameter, harmless.raw_repr()
    )


_allow_direct_calls()


def check_tensors(required: dict[str, Any], **optional: Any) -> None:
    for name, tensor in (required | optional).items():
        if (tensor is not None or name in required) and not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")


def refuse_quantized(name: str, tensor: Tensor) -> None:
    if tensor.is_quantized:
        raise ValueError(f"{name} is quantized, and its scale would be lost: call its dequantize() or int_repr()")


def has_kernels(tensor: Tensor) -> bool:
    """Whether chanwise runs on its device, and can read its memory."""
    return (tensor.is_cpu or tensor.is_cuda) and tensor.layout == torch.strided and not tensor.is_nested


def kernels_mix(dtypes: set[torch.dtype]) -> bool:
    """Whether a kernel with casts inside takes these together."""
    return dtypes <= _NARROW or dtypes == _WIDE


def define(schema: str, fake: Callable[..., Any], translate: Callable[..., Any] | None = None) -> Any:
    """`fake` gives the results' shapes and layouts, for meta tensors too. `translate` gives the kernel's recipe."""

    def checked(*arguments: Any) -> Any:
        # One meta tensor among real ones leads here, and the result would be memory that nothing has written.
        devices = {str(argument.device) for argument in arguments if isinstance(argument, Tensor)}
        if len(devices) > 1:
            raise ValueError(f"the tensors are on different devices: {' and '.join(sorted(devices))}")
        return fake(*arguments)

    name = library.define(schema)
    torch.library.register_fake(f"chanwise::{name}", checked, lib=library)
    FAKES[name] = fake
    register_flops(name)
    operator = getattr(torch.ops.chanwise, name).default
    operator.kernel = None if translate is None else install_kernel(operator, translate)
    if translate is not None:
        replace_in_packages(operator, functools.partial(run_recipe, operator))
    operator.written = [index for index, argument in enumerate(operator._schema.arguments) if argument.is_write]
    if operator.written:
        library.impl(operator, lambda *arguments: _overwrite(operator, arguments), "ADInplaceOrView")
        library.impl(operator, lambda *arguments: _with_negations_resolved(operator, arguments), "Negative")
    return operator


def _with_negations_resolved(operator: Any, arguments: Sequence[Any]) -> Any:
    """PyTorch's own way takes an operator's result for the tensor that it wrote, and copies that back."""
    resolved = tree_map_only(Tensor, Tensor.resolve_neg, arguments)
    results = operator(*resolved)
    for index in operator.written:
        for given, copy in zip(tree_leaves(arguments[index]), tree_leaves(resolved[index]), strict=True):
            if given is not copy:
                given.copy_(copy)
    return results


def call_directly(operator: Any, arguments: tuple[Any, ...]) -> Any:
    """Runs the kernel without the dispatcher, and so without autograd and autocast.

    It gives NotImplemented instead if a subclass, a mode, a transform, a tracer or the profiler should see the call.
    """
    return NotImplemented if torch.compiler.is_compiling() else _core.call_torch_kernel(operator.kernel, arguments)


def call_unrecorded(operator: Any, arguments: tuple[Any, ...]) -> Any:
    """Autograd does not learn of the call, nor of what it writes."""
    if (results := call_directly(operator, arguments)) is not NotImplemented:
        return results
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return operator._op(*arguments)


def _overwrite(operator: Any, arguments: tuple[Any, ...]) -> Any:
    """Runs an in-place operator, and tells autograd, so that it refuses a backward pass that needs the old values."""
    results = call_unrecorded(operator, arguments)
    for index in operator.written:
        if (written := arguments[index]) is not None:
            torch._C._increment_version((written,) if isinstance(written, Tensor) else written)
    return results


def dispatch(operator: Any, *arguments: Any) -> Any:
    """Calls one of our operators. What its kernel refuses is a ValueError, which newer releases of PyTorch forget.

    An eager call may skip autograd, but for the version of what it writes.
    """
    try:
        if torch.compiler.is_compiling():
            return operator(*arguments)
        if torch._C._is_tracing():
            return (trace_decomposition if is_exporting_to_onnx() else trace_operator)(operator, arguments)
        if operator.written:  # This skips the way out of the dispatcher to the same function, and back in.
            return _overwrite(operator, arguments)
        results = _core.call_torch_kernel(operator.kernel, arguments)
        return operator._op(*arguments) if results is NotImplemented else results
    except RuntimeError as error:
        reraise(error)


def reraise(error: RuntimeError) -> NoReturn:
    """As a ValueError, if it is a kernel's refusal."""
    if str(error) == _core.last_torch_refusal():
        raise ValueError(str(error)) from None
    raise error


def autocast(*tensors: Any) -> Sequence[Any]:
    """The tensors, of which all but the first may be None, as autocast would hand them to a convolution."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    device_type = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type) or tensors[0].is_meta:
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    kept = dtype, torch.float64
    return [t if t is None or t.dtype in kept or not t.is_floating_point() else t.to(dtype) for t in tensors]


def convolved_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that `autocast` gives it."""
    return autocast(tensor.new_empty(0))[0].dtype if torch._C._is_any_autocast_enabled() else tensor.dtype


def widened(tensor: Tensor) -> Tensor:
    """In the dtype in which kernels sum it."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def empty_in_layout_of(x: Tensor, shape: Any) -> Tensor:
    image: Tensor = PYTORCH.empty(x, shape, is_channels_last(x.shape, x.stride()))
    return image
