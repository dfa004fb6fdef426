"""Batch norm with a residual, a second normed branch and an activation. The backward pass needs only the inputs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.choices import check_choice
from chanwise.torch._ops.activations import CURVES, activate, times
from chanwise.torch._ops.batch_norm_operators import BACKWARD, FORWARD, INPUTS, RESIDUAL, SIDE, sum_dtype
from chanwise.torch._ops.decisions import remembered
from chanwise.torch._ops.jit_trace import is_exporting, is_tracing
from chanwise.torch._ops.operators import FLOATING, call_unrecorded, check_tensors, dispatch, has_kernels, library
from chanwise.torch._ops.transforms import is_transformed


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = "identity",
    residual: Tensor | None = None,
    branch: Sequence[Any] | None = None,
    return_mean: bool = False,
) -> Any:
    """activation(F.batch_norm(input, ...) + residual + F.batch_norm(*branch)), in one kernel each way.

    `branch` holds all eight arguments of a second norm. With `return_mean`, the result comes with its mean over the
    pixels, of shape (N, C, 1, ...).
    """
    main = input, running_mean, running_var, weight, bias, training, momentum, eps
    if activation not in ACTIVATIONS:
        check_choice("activation", activation, ACTIVATIONS)
    if residual is not None and not isinstance(residual, Tensor):
        check_tensors({"residual": residual})
    if branch is not None and (not isinstance(branch, tuple | list) or len(branch) != SIDE):
        raise TypeError(f"branch must be a tuple of the {SIDE} arguments of F.batch_norm")
    if is_recorded() or (running_mean is not None and _is_learnt(running_mean, running_var)):
        return _unfused(F.batch_norm(*main), activation, residual, branch, return_mean)
    if (residual is not None and not _is_like(residual, input)) or (branch is not None and not _joins(branch, main)):
        return _unfused(batch_norm(*main), activation, residual, branch, return_mean)

    arguments: tuple[Any, ...]
    updates = training is True and running_mean is not None
    if branch is None:
        operator, arguments = FORWARD[False, updates], (*main, residual, activation, return_mean)
    else:
        operator = FORWARD[True, updates or (branch[5] and branch[1] is not None)]
        arguments = *main, *branch, residual, activation, return_mean
    if torch.compiler.is_compiling() or type(input) is not Tensor or type(training) is not bool or input.is_meta:
        if kernels_take(*main):
            results = operator(*arguments) if torch.compiler.is_compiling() else _record(operator, arguments, True)
            return (results[0], results[1]) if return_mean else results[0]
    else:
        # The operator checks each set of shapes only once, and before it writes anything.
        try:
            return _record(operator, arguments, False)
        except (RuntimeError, ValueError):
            if kernels_take(*main):
                raise
    return _unfused(F.batch_norm(*main), activation, residual, branch, return_mean)


def _is_learnt(mean: Any, variance: Any) -> bool:
    return getattr(mean, "requires_grad", False) or getattr(variance, "requires_grad", False)


def arguments_of(norm: Any) -> tuple[Any, ...]:
    """What a norm layer passes to F.batch_norm after its input. As a call of the layer does, it counts the batch."""
    momentum, training, tracks = norm.momentum, norm.training, norm.track_running_stats
    if training and tracks and (batches := norm.num_batches_tracked) is not None:
        batches.add_(1)
        momentum = 1 / float(batches) if momentum is None else momentum
    mean, variance = (norm.running_mean, norm.running_var) if tracks or not training else (None, None)
    of_batch = training or (mean is None and variance is None)
    return mean, variance, norm.weight, norm.bias, of_batch, momentum or 0.0, norm.eps


def is_recorded() -> bool:
    """Whether a tracer or a transform is at work that should see PyTorch's own operations."""
    return is_transformed() or is_tracing() or is_exporting()


def kernels_take(
    x: Any, mean: Any, variance: Any, weight: Any, bias: Any, training: Any, momentum: Any, eps: Any
) -> bool:
    """All other arguments of a norm go to PyTorch, which computes the result or raises its own error."""
    if not (isinstance(momentum, (float, int)) and isinstance(eps, (float, int))):
        return False
    if not (0 < eps < 1e300 and -1e300 < momentum < 1e300 and _take_tensors(x, mean, variance, weight, bias, training)):
        return False
    return mean is None or not (mean.requires_grad or variance.requires_grad or mean is variance)


@remembered
def _take_tensors(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, training: Any) -> bool:
    if not (isinstance(x, Tensor) and has_kernels(x) and 2 <= x.ndim <= 5 and x.dtype in FLOATING):
        return False
    channels = x.shape[1]
    if not (isinstance(training, bool) and x.numel() > (channels if training else 0)):
        return False
    if (mean is None) != (variance is None) or (mean is None and not training):
        return False
    dtype, device, shape = None, x.device, (channels,)
    for vector in (mean, variance, weight, bias):
        if vector is not None:
            if not (isinstance(vector, Tensor) and vector.shape == shape and vector.device == device):
                return False
            if dtype is None:
                dtype = vector.dtype
            elif vector.dtype != dtype:
                return False
    return dtype is None or dtype == x.dtype or dtype == sum_dtype(x.dtype)


@remembered
def _is_like(other: Any, x: Tensor) -> bool:
    if not (isinstance(x, Tensor) and isinstance(other, Tensor) and has_kernels(other)):
        return False
    return other.shape == x.shape and other.dtype == x.dtype and other.device == x.device


def _joins(branch: Sequence[Any], main: Sequence[Any]) -> bool:
    # One norm on both sides updates its statistics twice, in order.
    shares = main[1] is not None and (branch[1] is main[1] or branch[2] is main[2])
    return _is_like(branch[0], main[0]) and kernels_take(*branch) and not shares


def _unfused(y: Tensor, activation: Activation, residual: Any, branch: Sequence[Any] | None, return_mean: bool) -> Any:
    if residual is not None:
        y = y + residual
    if branch is not None:
        y = y + batch_norm(*branch)
    y = activate(activation, y)
    if not return_mean:
        return y
    return y, y.mean(tuple(range(2, y.ndim)), keepdim=True) if y.ndim > 2 else y.clone()


def _record(operator: Any, arguments: tuple[Any, ...], returns_all: bool) -> Any:
    """Runs the operator under autograd. Unless `returns_all`, it returns only what `batch_norm` does."""
    call = operator, arguments, returns_all
    if len(arguments) < 2 * SIDE:
        return _apply(call, arguments[0], arguments[3], arguments[4], arguments[-3])
    return _apply(call, arguments[0], *arguments[3:5], arguments[SIDE], *arguments[SIDE + 3 : SIDE + 5], arguments[-3])


class _BatchNorm(torch.autograd.function._SingleLevelFunction):
    """After the call, it takes the tensors whose gradients the backward operator gives, in that order."""

    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Any) -> Any:
        operator, arguments, returns_all = call
        # Like PyTorch's norm, it leaves the versions of the running statistics alone. That one saves them for its
        # backward pass, which would otherwise fail if the layer ran again before it.
        results = call_unrecorded(operator, arguments)
        activation, gives_mean = arguments[-2:]
        kept = tensors if activation != "identity" else (*tensors[:-1], None)  # the residual
        ctx.save_for_backward(*kept, *results[2:])
        ctx.options = activation, gives_mean, arguments[5::SIDE], arguments[7::SIDE]
        if returns_all:
            ctx.mark_non_differentiable(*results[2:])
            return results
        return results[:2] if gives_mean else results[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *others: Tensor) -> Any:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        activation, gives_mean, trainings, epsilons = ctx.options
        dmean, has_branch = others[0] if gives_mean else None, len(trainings) > 1
        if torch.is_grad_enabled() or is_transformed():
            norms = (*saved[:3], saved[7], *saved[3:6], saved[8]) if has_branch else (*saved[:3], saved[4])
            residual = saved[3 * len(trainings)]
            found = differentiable_gradients(dy, dmean, residual, norms, activation, trainings, epsilons)
        else:
            passes_through = activation == "identity" and dmean is None
            wanted = INPUTS * (needs[1] or (has_branch and needs[4])) + RESIDUAL * (needs[-1] and not passes_through)
            parameter = saved[1] if needs[2] else saved[2] if needs[3] else None
            if has_branch:
                other = saved[3], saved[8], saved[4] if needs[5] else saved[5] if needs[6] else None, trainings[1]
                arguments: Any = saved[6], saved[0], saved[7], parameter, trainings[0], *other
            else:
                arguments = saved[3], saved[0], saved[4], parameter, trainings[0]
            found = dispatch(BACKWARD[has_branch], dy, dmean, *arguments, activation, wanted)
            if passes_through and needs[-1]:
                found = [*found[:-1], dy]
        return None, *[gradient if needed else None for gradient, needed in zip(found, needs[1:], strict=True)]


_apply = _BatchNorm.apply  # type: ignore[attr-defined]

for _operator in FORWARD.values():
    library.impl(_operator, lambda *arguments, operator=_operator: _record(operator, arguments, True), "Autograd")


def plain_norm(saved: Sequence[Any], training: bool, eps: float) -> tuple[Tensor, ...]:
    """A norm's result again, for differentiating; the same before the weight and the bias; and its scale."""
    x, weight, bias, moments = saved
    shape = -1, *[1] * (x.ndim - 2)
    if training:
        variance, mean = torch.var_mean(x.to(moments.dtype), (0, *range(2, x.ndim)), correction=0, keepdim=True)
        inverse = (variance + eps).rsqrt()
    else:
        mean, inverse = moments[0].view(shape), moments[1].view(shape)
    normal, gain = (x - mean) * inverse, 1 if weight is None else weight.reshape(shape)
    return normal * gain + (0 if bias is None else bias.reshape(shape)), normal, gain * inverse


def differentiable_gradients(
    dy: Tensor,
    dmean: Tensor | None,
    residual: Tensor | None,
    saved: Sequence[Any],
    activation: Activation,
    trainings: Sequence[bool],
    epsilons: Sequence[float],
) -> list[Tensor]:
    """The backward operator's results in PyTorch's operations, from each norm's input, weight, bias and moments."""
    wide, axes, shape = sum_dtype(dy.dtype), (0, *range(2, dy.ndim)), (-1, *[1] * (dy.ndim - 2))
    argument: Any = 0 if residual is None else residual.to(wide)
    sides = []
    for side, (training, eps) in enumerate(zip(trainings, epsilons, strict=True)):
        normed, normal, scale = plain_norm(saved[4 * side : 4 * side + 4], training, eps)
        argument = argument + normed
        sides.append((normal, scale, training))
    change = dy.to(wide) if dmean is None else dy + dmean.to(wide) / dy.shape[2:].numel()
    change = change if activation == "identity" else times(change, CURVES[activation].slope, argument)
    count, dbias, gradients = dy.numel() // dy.shape[1], change.sum(axes), []
    for normal, scale, training in sides:
        dweight = (change * normal).sum(axes)
        share = (dbias.view(shape) + normal * dweight.view(shape)) / count if training else 0
        gradients += [((change - share) * scale).to(dy.dtype), dweight, dbias]
    return [*gradients, change.to(dy.dtype)]
