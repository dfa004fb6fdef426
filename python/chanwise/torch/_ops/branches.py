"""Two normed depthwise convolutions of one tensor and their sum, as in RepLKNet, in one call each way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise._options.activations import Activation
from chanwise.torch._ops import depthwise
from chanwise.torch._ops.activations import activate
from chanwise.torch._ops.batch_norm import batch_norm, differentiable_gradients, is_recorded, kernels_take, plain_norm
from chanwise.torch._ops.branches_operators import BACKWARD, BRANCH, FORWARD, NORM
from chanwise.torch._ops.depthwise_block_operators import ABSENT, NO_NORM
from chanwise.torch._ops.operators import AUTOCAST, autocast, call_unrecorded, dispatch, library, reraise
from chanwise.torch._ops.transforms import is_transformed

# Among the forward operator's arguments: where each branch starts, and the tensors that have gradients.
_STARTS = 2 + NORM, 2 + NORM + BRANCH
_TRAINED = 0, 3, 4, *(start + at for start in _STARTS for at in (0, 1, 5, 6))


def depthwise_branches(
    x: Tensor,
    first_w: Tensor,
    first_bias: Tensor | None,
    second_w: Tensor,
    second_bias: Tensor | None,
    *,
    windows: Sequence[depthwise.Window],
    norms: Sequence[Sequence[Any]],
    before: Sequence[Any] | None = None,
    activation_before: Activation = "identity",
    activation: Activation = "identity",
    planar: bool = False,
) -> Any:
    """activation(sum of F.batch_norm(conv(u), *norm)), where u is x or activation_before(F.batch_norm(x, *before)).

    It runs in rewritten graphs, whose rule has checked that the convolutions have stride 1 and multiplier 1, and that
    the norms share no statistics. With `planar` the convolutions run channels-first, and the norms transpose.
    """
    source, *weights = autocast(x, first_w, first_bias, second_w, second_bias)
    every = norms if before is None else (before, *norms)
    if is_recorded() or not all(kernels_take(source, *norm) for norm in every):
        source = source if before is None else batch_norm(x, *before, activation=activation_before)
        a, b = (depthwise.convolve(source, *weights[2 * at :][:2], None, None, windows[at], "zeros") for at in (0, 1))
        return batch_norm(a, *norms[0], branch=(b, *norms[1]), activation=activation)
    operator = FORWARD[any(norm[4] and norm[0] is not None for norm in every)]
    branches = *weights[:2], windows[0], *norms[0], *weights[2:], windows[1], *norms[1]
    arguments = source, *(NO_NORM if before is None else (*before, activation_before)), *branches, activation, planar
    if torch.compiler.is_compiling():
        return operator(*arguments)[0]
    try:
        return _record(operator, arguments, False)
    except RuntimeError as error:
        reraise(error)


def _record(operator: Any, arguments: tuple[Any, ...], returns_all: bool) -> Any:
    return _apply((operator, arguments, returns_all), *[arguments[at] for at in _TRAINED])


class _Branches(torch.autograd.function._SingleLevelFunction):
    """After the call, it takes the tensors whose gradients the backward operator gives, in that order."""

    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Any) -> Any:
        operator, arguments, returns_all = call
        results = call_unrecorded(operator, arguments)
        ctx.save_for_backward(*tensors, *results[1:])
        # Of each norm, whether it is training and its eps.
        before, *sides = (arguments[end - 3 : end : 2] for end in (1 + NORM, *(at + BRANCH for at in _STARTS)))
        ctx.options = before, arguments[1 + NORM], sides, [arguments[at + 2] for at in _STARTS], arguments[-2]
        if not returns_all:
            return results[0]
        ctx.mark_non_differentiable(*(one for one in results[1:] if one is not None))
        return results

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *_: Any) -> Any:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if torch.is_grad_enabled() or is_transformed():
            with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):  # the forward pass has settled the types
                found = _differentiable_gradients(dy, saved, *ctx.options)
        else:
            before, opening, sides, windows, activation = ctx.options

            def parameter(at: int) -> Any:
                return saved[at] if needs[at] else saved[at + 1] if needs[at + 1] else None

            arguments = [dy, saved[0], *saved[11:13], parameter(1), before[0], opening]
            for side, (at, kept) in enumerate(((3, 13), (7, 15))):
                arguments += saved[at], windows[side], *needs[at : at + 2]
                arguments += *saved[kept : kept + 2], parameter(at + 2), sides[side][0]
            found = dispatch(BACKWARD, *arguments, activation, needs[0])
        return None, *[gradient if needed else None for gradient, needed in zip(found, needs, strict=True)]


_apply = _Branches.apply  # type: ignore[attr-defined]

for _operator in FORWARD.values():
    library.impl(_operator, lambda *arguments, operator=_operator: _record(operator, arguments, True), "Autograd")


def _differentiable_gradients(
    dy: Tensor, saved: Sequence[Any], before: Any, opening: Any, sides: Any, windows: Any, activation: Activation
) -> list[Any]:
    """The backward operator's results, in operations that have derivatives."""
    x, first, branches = saved[0], (*saved[:3], saved[12]), (saved[3:7], saved[7:11])
    source = x if opening == ABSENT else activate(opening, plain_norm(first, *before)[0]).to(x.dtype)
    forms, normed = [(None, None, window, "zeros") for window in windows], []
    for (w, bias, *parameters), form, moments in zip(branches, forms, saved[14::2], strict=True):
        normed += [depthwise.convolve(source, w, bias, *form), *parameters, moments]
    trainings, epsilons = zip(*sides, strict=True)
    of_sides = differentiable_gradients(dy, None, None, normed, activation, trainings, epsilons)
    gradients, changes = [], []
    for side, ((w, bias, _, _), form) in enumerate(zip(branches, forms, strict=True)):
        own, *of_norm = of_sides[3 * side : 3 * side + 3]
        gradients += [*depthwise.grad_weight(source, own, w, *form, bias is not None), *of_norm]
        changes.append(depthwise.grad_input(own, w, source, *form))
    change = changes[0] + changes[1]
    if opening == ABSENT:
        return [change, None, None, *gradients]
    return [*differentiable_gradients(change, None, None, first, opening, before[:1], before[1:])[:3], *gradients]
