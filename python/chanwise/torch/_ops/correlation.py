"""Correlation in PyTorch.

The product is linear in either image, so its derivatives of any order run on the same two operators.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise._arrays.call import is_channels_last
from chanwise._options.correlation import Comparison, flownet, sampler, stereo
from chanwise._options.geometry import PerAxis
from chanwise.torch._ops.decompositions import decomposition
from chanwise.torch._ops.gather_formula import pad_ends
from chanwise.torch._ops.jit_trace import is_exporting_to_onnx, shape_of
from chanwise.torch._ops.operators import check_tensors, define, empty_in_layout_of
from chanwise.torch._ops.recipe import Buffer, Recipe
from chanwise.torch._ops.transforms import Rules, register


def correlation(
    a: Tensor,
    b: Tensor,
    kernel_size: int = 1,
    max_displacement: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    pad_size: int = 0,
    is_multiply: bool = True,
) -> Tensor:
    """FlowNet's cost volume, of shape (N, displacements, OH, OW). The options are those of `chanwise.correlation`."""
    return _correlate(a, b, flownet(kernel_size, max_displacement, stride1, stride2, pad_size, is_multiply)).flatten(
        1, 2
    )


def correlation_sample(
    a: Tensor,
    b: Tensor,
    kernel_size: PerAxis = 1,
    patch_size: PerAxis = 1,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    dilation_patch: PerAxis = 1,
) -> Tensor:
    """The cost volume of shape (N, PH, PW, OH, OW), with the options of `chanwise.correlation_sample`."""
    return _correlate(a, b, sampler(kernel_size, patch_size, stride, padding, dilation, dilation_patch))


def group_correlation(left: Tensor, right: Tensor, disparities: int, groups: int = 1, *, mean: bool = True) -> Tensor:
    """A stereo pair's contiguous (N, groups, disparities, H, W) volume. See `chanwise.group_correlation`."""
    check_tensors({"left": left, "right": right})
    comparison = stereo(disparities, groups, mean, is_symbolic=isinstance(disparities, torch.SymInt))
    # The features are small beside the volume, and the fastest kernel reads them by rows.
    return _correlate(left.contiguous(), right.contiguous(), comparison).contiguous()


def _correlate(a: Tensor, b: Tensor, comparison: Comparison) -> Tensor:
    check_tensors({"a": a, "b": b})
    comparison.checked_output_shape(shape_of(a), shape_of(b))
    # Autocast only reconciles the two types. Flow networks ask for float32 here by giving it.
    if a.dtype != b.dtype and torch.is_autocast_enabled("cuda" if a.is_cuda else "cpu"):
        dtype = torch.promote_types(a.dtype, b.dtype)
        a, b = a.to(dtype), b.to(dtype)
    y: Tensor = _forward(a, b, *comparison)
    return y


@decomposition("_correlation")
def plain_correlation(a: Tensor, b: Tensor, *options: Any) -> Tensor:
    comparison = Comparison(*options)
    if comparison.one_sided:
        return _plain_group_volume(a, b, comparison)
    measure: Any = (lambda a, b: (a - b).abs()) if comparison.difference else torch.mul
    volume: Tensor = comparison.by_definition(measure, [a], [b], _pad_pixels, torch.stack)
    return volume


def _plain_group_volume(left: Tensor, right: Tensor, comparison: Comparison) -> Tensor:
    """It has no loop over the disparities, whose number may follow the width."""
    disparities, groups = comparison.pairs[1], comparison.groups
    places = torch.arange(left.shape[3], device=left.device) - torch.arange(disparities, device=left.device)[:, None]
    products = left[:, :, :, None] * right[:, :, :, places.clamp(min=0)]
    terms = left.shape[1] // groups
    sums = products.reshape(left.shape[0], groups, terms, left.shape[2], disparities, left.shape[3]).sum(2)
    volume = sums.masked_fill(places < 0, 0).transpose(2, 3)
    return volume / (terms + (terms == 0)) if comparison.mean else volume


def _pad_pixels(image: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """A crop is a view, but not for the ONNX exporter, which takes a slice's size to depend on the data."""
    if max(*before, *after) > 0 or is_exporting_to_onnx():
        return pad_ends(image, before, after)
    return image[..., -before[0] : after[0] or None, -before[1] : after[1] or None]


def _fake_forward(a: Tensor, b: Tensor, *comparison: Any) -> Tensor:
    order = (0, 3, 4, 1, 2) if is_channels_last(a.shape, a.stride()) else (0, 1, 2, 3, 4)
    return torch.empty_permuted(Comparison(*comparison).output_shape(a.shape), order, dtype=a.dtype, device=a.device)


def _fake_gradients(a: Tensor, b: Tensor, dy: Tensor, *options: Any) -> tuple[Tensor, ...]:
    wanted = zip((a, b), options[-2:], strict=True)
    return tuple(empty_in_layout_of(image, image.shape) if asked else image.new_empty(0) for image, asked in wanted)


def _translate_forward(recipe: Recipe, a: Buffer, b: Buffer, *comparison: Any) -> list[Buffer]:
    return [recipe.run(Comparison(*comparison).fields(), first=a, second=b)["output"]]


def _translate_gradients(recipe: Recipe, a: Buffer, b: Buffer, dy: Buffer, *options: Any) -> list[Buffer]:
    *comparison, of_a, of_b = options
    da, db = recipe.new_like(a, None if of_a else (0,)), recipe.new_like(b, None if of_b else (0,))
    if of_a or of_b:
        gradients = {"grad_first": da if of_a else None, "grad_second": db if of_b else None}
        recipe.run(Comparison(*comparison).fields(), first=a, second=b, output=dy, **gradients)
    return [da, db]


def _change(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, comparison: Comparison) -> Any:
    """How the volume changes if the images change so."""
    if not comparison.difference:
        return _forward(of_a, b, *comparison) + _forward(a, of_b, *comparison)
    wide = [tensor.to(torch.promote_types(a.dtype, torch.float32)) for tensor in (a, of_a, b, of_b)]
    return comparison.by_definition(
        lambda a, da, b, db: (a - b).sign() * (da - db), wide[:2], wide[2:], _pad_pixels, torch.stack
    ).to(a.dtype)


class _Forward(Rules):
    operator = define(
        "_correlation(Tensor a, Tensor b, SymInt[] pairs, bool difference, bool mean) -> Tensor",
        _fake_forward,
        _translate_forward,
    )
    input_axes, output_axes = (0, 0), (0,)

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        needs = ctx.needs_input_grad[:2]
        return _only(needs, _gradients(*kept, *gradients, *ctx.options, *needs))

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return _change(kept[0], kept[1], tangents[0], tangents[1], Comparison(*ctx.options))


class _Gradients(Rules):
    """A gradient that was not asked for is empty."""

    operator = define(
        "_correlation_grad(Tensor a, Tensor b, Tensor dy, SymInt[] pairs, bool difference, bool mean, bool of_a, "
        "bool of_b) -> (Tensor, Tensor)",
        _fake_gradients,
        _translate_gradients,
    )
    input_axes, output_axes = (0, 0, 0), (0, 0)

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        (a, b, dy), comparison, needs = kept, Comparison(*ctx.options[:3]), ctx.needs_input_grad
        dda, ddb = (
            given if asked else torch.zeros_like(a) for given, asked in zip(gradients, ctx.options[3:], strict=True)
        )
        ddy = _change(a, b, dda, ddb, comparison) if needs[2] else None
        if comparison.difference:
            return None, None, ddy
        return *_only(needs[:2], _gradients(dda, ddb, dy, *comparison, *needs[:2])), ddy

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (a, b, dy), (a_tangent, b_tangent, dy_tangent) = kept, tangents[:3]
        changes = _gradients(a, b, dy_tangent, *ctx.options)
        if Comparison(*ctx.options[:3]).difference:
            return changes
        return tuple(map(torch.add, changes, _gradients(a_tangent, b_tangent, dy, *ctx.options)))


def _only(needs: Sequence[bool], gradients: Sequence[Tensor]) -> list[Tensor | None]:
    return [gradient if needed else None for gradient, needed in zip(gradients, needs, strict=True)]


_forward = register(_Forward)
_gradients = register(_Gradients)
