"""Gives an operator derivatives of any order in both modes, and a rule for vmap.

They go on the operator itself, so that they also hold in compiled, exported and traced programs.
`torch.library.register_autograd` would not do: it has no forward mode, and fails under torch.func.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from chanwise import _core
from chanwise._arrays.libraries import PYTORCH
from chanwise.torch._ops.operators import AUTOCAST, call_directly, dispatch, library
from chanwise.torch._ops.recipe import problems_of

_AUTOGRAD = map(torch._C._dispatch_key_parse, ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"))
_AUTOGRAD_AND_AUTOCAST = functools.reduce(torch._C.DispatchKeySet.add, _AUTOGRAD, AUTOCAST)  # for one guard, not two


class Rules:
    """Describes an operator whose tensors come before its other arguments."""

    operator: ClassVar[Any]
    # The axis of each tensor and result along which the work is independent, unless it has just one. Indices have none.
    input_axes: ClassVar[tuple[int | None, ...]]
    output_axes: ClassVar[tuple[int, ...]]

    @classmethod
    def axes_of_results(cls, options: Sequence[Any]) -> Sequence[int]:
        return cls.output_axes

    @classmethod
    def keep(cls, ctx: Any, arguments: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        """Returns the tensors that the derivatives need, and notes the rest in `ctx`."""
        ctx.options = arguments[len(cls.input_axes) :]
        return arguments[: len(cls.input_axes)]

    @classmethod
    def vmap(cls, info: Any, mapped_axes: Sequence[Any], *arguments: Any) -> Any:
        """The results, and the mapped axis of each."""
        return _vmap(cls, info, mapped_axes, *arguments)

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Sequence[Tensor | None]:
        """From the gradients of the results, those of the first arguments."""
        raise NotImplementedError

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """From the tangents of the arguments, those of the results."""
        raise NotImplementedError


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_differentiated() -> bool:
    """In a backward pass, whether that may itself be differentiated or mapped."""
    return torch.is_grad_enabled() or is_transformed()


def is_final() -> bool:
    """Whether nothing will differentiate, map or compile a call, so that `compute` may make it."""
    return not (is_differentiated() or torch.compiler.is_compiling())


def register(rules: type[Rules]) -> Callable[..., Any]:
    """Returns a function that does what the operator does, with less work on the host."""
    operator, count, apply = rules.operator, len(rules.input_axes), _recorder(rules)

    def autograd_kernel(*arguments: Any) -> Any:
        if not torch._C._are_functorch_transforms_active():
            return apply(*arguments, None)
        with enable_single_level_autograd_function():
            return apply(*arguments, (torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()))

    library.impl(operator, autograd_kernel, "Autograd")
    torch.library.register_vmap(operator, rules.vmap, lib=library)

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or is_transformed():
            return operator(*arguments)
        if torch._C._is_tracing():
            return dispatch(operator, *arguments)
        # Plain eager calls skip the way out of the dispatcher to the kernel above, and back in.
        if torch.is_grad_enabled():
            tensors = [tensor for tensor in arguments[:count] if tensor is not None]
            # A wrapper that has outlived its transform hides whether the tensor inside requires a gradient.
            if any(map(is_functorch_wrapped_tensor, tensors)):
                return operator(*arguments)
            if torch._C._any_requires_grad(*tensors):
                return apply(*arguments, None)
        return compute(operator, arguments)

    return call


def compute(operator: Any, arguments: tuple[Any, ...]) -> Any:
    if not operator.written and (results := call_directly(operator, arguments)) is not NotImplemented:
        return results
    with torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD_AND_AUTOCAST):
        return dispatch(operator, *arguments)


def _compile_gradients(operator: Any, arguments: Sequence[Any], needed: Sequence[bool]) -> None:
    """A call with a new kernel will have new ones in its backward pass, which can be compiled until then."""
    if any(needed) and (gpu := arguments[0].device.index) is not None:
        for problem in problems_of(operator, arguments, gpu):
            _core.compile_gradients_ahead(problem, gpu, PYTORCH.allows_split(), needed[0], any(needed[1:2]))


def _recorder(rules: type[Rules]) -> Any:
    """Runs the operator and records it, at one level of torch.func. It takes one more argument, `modes`."""

    def forward(ctx: Any, *given: Any) -> Any:
        arguments, modes = given[:-1], given[-1]
        if modes is None:
            loaded = _core.kernels_loaded()
            results = compute(rules.operator, arguments)
            if _core.kernels_loaded() != loaded:
                _compile_gradients(rules.operator, arguments, ctx.needs_input_grad)
        else:  # A Function switches both modes off, but the outer levels have yet to record the call.
            with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
                results = compute(rules.operator, arguments)
        kept = rules.keep(ctx, arguments, results)
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)  # always, as a captured program enters forward mode unseen
        return results

    def backward(ctx: Any, *gradients: Any) -> Any:
        if torch._C._is_any_autocast_enabled():
            with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):  # the forward pass has settled the types
                results = rules.backward(ctx, ctx.saved_tensors, gradients)
        else:
            results = rules.backward(ctx, ctx.saved_tensors, gradients)
        return *results, *[None] * (len(ctx.needs_input_grad) - len(results))

    def jvp(ctx: Any, *tangents: Any) -> Any:
        # Left off, forward mode would give zeros for the outer one of two nested derivatives.
        with forward_ad._set_fwd_grad_enabled(True), torch._C._ExcludeDispatchKeyGuard(AUTOCAST):
            kept = [None if t is None else forward_ad.unpack_dual(t, level=0).primal for t in ctx.saved_tensors]
            return rules.jvp(ctx, kept, tangents)

    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
    # Unlike a Function, this makes no detour to torch.func, which has been here.
    function: Any = type(rules.operator._opname, (torch.autograd.function._SingleLevelFunction,), methods)
    return function.apply


def _vmap(rules: type[Rules], info: Any, mapped_axes: Sequence[Any], *arguments: Any) -> Any:
    """The mapped axis just makes more channels, or more images."""
    count, operator = info.batch_size, rules.operator
    tensors = list(zip(arguments, mapped_axes, rules.input_axes, strict=False))
    options = arguments[len(tensors) :]

    if any(mapped is not None and axis is None for _, mapped, axis in tensors):  # indices, which all channels share
        calls = [
            operator(*(t if mapped is None else t.select(mapped, index) for t, mapped, _ in tensors), *options)
            for index in range(count)
        ]
        return torch.stack(calls) if isinstance(calls[0], Tensor) else tuple(
            map(torch.stack, zip(*calls, strict=True))
        ), 0

    def merge(tensor: Tensor | None, mapped: int | None, axis: int | None) -> Tensor | None:
        if tensor is None or axis is None:
            return tensor
        if mapped is None:
            tensor, mapped = tensor.expand(count, *tensor.shape), 0
        axis = min(axis, tensor.ndim - 2)
        return tensor.movedim(mapped, axis).flatten(axis, axis + 1)

    def split(tensor: Tensor, axis: int) -> Tensor:
        axis = min(axis, tensor.ndim - 1)
        return torch.unflatten(tensor, axis, (count, tensor.shape[axis] // count)).movedim(axis, 0)

    results = operator(*(merge(*entry) for entry in tensors), *options)
    axes = rules.axes_of_results(options)
    return split(results, axes[0]) if isinstance(results, Tensor) else tuple(map(split, results, axes)), 0
