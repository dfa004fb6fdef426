"""The operators of the correlation lookups.

A lookup is linear in each image, and between two whole numbers in each coordinate, on every level. So its derivatives
of any order run on the same two operators: a slope is the difference of the values at a cell's ends.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._arrays.call import is_channels_last
from chanwise._options import lookup as options
from chanwise._options.problem_line import Fields
from chanwise.torch._ops.decompositions import decomposition
from chanwise.torch._ops.operators import define, empty_in_layout_of, widened
from chanwise.torch._ops.recipe import Buffer, Recipe
from chanwise.torch._ops.transforms import Rules, register

_FORMULA = options.Formula(
    torch,
    arange=lambda count, like: torch.arange(count, device=like.device),
    select=torch.index_select,
    take=lambda tensor, indices: tensor.gather(tensor.ndim - 1, indices),
    merge=torch.flatten,
    # Not their aliases, which the legacy ONNX exporter does not know inside the autograd.Function of RAFT's code.
    join=torch.cat,
    swap=torch.transpose,
    cast=lambda tensor, like: tensor.to(like.dtype),
)


@decomposition("_correlation_pyramid")
def plain_pyramid(b: Tensor, levels: int, stereo: bool) -> Tensor:
    pooled = [widened(b)]
    for _ in range(1, levels):
        image = _FORMULA.halve(pooled[-1], 3)  # avg_pool2d would refuse to make an empty level
        pooled.append(image if stereo else _FORMULA.halve(image, 2))
    return torch.cat([level.flatten(2) for level in pooled], 2).to(b.dtype)


@decomposition("_correlation_lookup")
def plain_lookup(
    a: Tensor,
    pyramid: Tensor,
    coords: Tensor,
    second: Sequence[int],
    levels: int,
    radius: int,
    normalize: bool,
    stereo: bool,
    channels_last: bool,
    widens: bool,
) -> Tensor:
    first, pooled, places = (widened(one).permute(0, *range(2, one.ndim), 1) for one in (a, pyramid, coords))
    y: Tensor = _FORMULA.lookup(first, pooled, places, second, levels, radius, stereo).permute(0, 3, 1, 2)
    y = y / a.shape[1] ** 0.5 if normalize else y
    return y if widens else y.to(a.dtype)


@decomposition("_volume_lookup")
def plain_volume_lookup(volume: Tensor, coords: Tensor, levels: int, radius: int) -> Tensor:
    places = widened(coords).permute(0, 2, 3, 1).expand(-1, -1, -1, volume.shape[1])[..., None]
    y: Tensor = _FORMULA.volume_lookup(widened(volume).permute(0, 3, 4, 1, 2), places, levels, radius)
    return y.permute(0, 3, 1, 2).to(volume.dtype)


def _empty(like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    order = (0, *range(2, len(shape)), 1) if channels_last else tuple(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=dtype or like.dtype, device=like.device)


class _Pyramid(Rules):
    operator = define(
        "_correlation_pyramid(Tensor b, int levels, bool stereo) -> Tensor",
        lambda b, levels, stereo: _empty(b, (*b.shape[:2], options.positions_of(b.shape[2:], levels, stereo)), True),
        lambda recipe, b, *others: [recipe.run(options.pyramid_fields(*others), input=b)["output"]],
    )
    input_axes, output_axes = (0,), (0,)

    @classmethod
    def keep(cls, ctx: Any, arguments: Sequence[Any], results: Any) -> Sequence[Tensor]:
        b, *ctx.options = arguments
        ctx.image = b.shape[2:], is_channels_last(b.shape, b.stride())
        return ()

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        return [_unpool(gradients[0], *ctx.image, *ctx.options)]

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return pool(tangents[0], *ctx.options)


def _translate_unpool(
    recipe: Recipe, dy: Buffer, size: Sequence[int], channels_last: bool, *others: Any
) -> list[Buffer]:
    db = recipe.new(_core.View.dense(dy.view.dtype, (*dy.view.shape[:2], *size), channels_last))
    recipe.run(options.pyramid_fields(*others) | {"pass": "backward"}, input=db, output=dy)
    return [db]


class _PyramidGradient(Rules):
    operator = define(
        "_correlation_pyramid_grad(Tensor dy, SymInt[] size, bool channels_last, int levels, bool stereo) -> Tensor",
        lambda dy, size, channels_last, *_: _empty(dy, (*dy.shape[:2], *size), channels_last),
        _translate_unpool,
    )
    input_axes, output_axes = (0,), (0,)

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        return [pool(gradients[0], *ctx.options[2:])]

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return _unpool(tangents[0], *ctx.options)


def _total(terms: Sequence[Any]) -> Tensor:
    total: Tensor = sum(terms[1:], terms[0])
    return total


def _cell_ends(coords: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """The coordinates moved down and up to whole numbers on one axis, and a mask of that axis."""
    moved = (torch.arange(coords.shape[1], device=coords.device) == axis)[:, None, None]
    low = torch.where(moved, coords.floor(), coords)
    return low, low + moved, moved


def _rules_for(
    sampling: Any, differentiating: Any, count: int
) -> tuple[Callable[..., Tensor], Callable[..., tuple[Tensor, ...]]]:
    """Registers two operators. The first takes `count` tensors, of which the last is the coordinates. The second takes
    the result's gradient after those, and at its end whether each one's gradient is wanted. One that is not is empty.
    """

    def change(tensors: Sequence[Tensor], tangents: Sequence[Tensor], settings: Sequence[Any]) -> Tensor:
        """Of the result, in float32 or wider."""
        (*images, coords), (*of_images, of_coords) = map(widened, tensors), map(widened, tangents)
        terms = [run(*images[:at], one, *images[at + 1 :], coords, *settings) for at, one in enumerate(of_images)]
        for axis in range(coords.shape[1]):
            low, high = (run(*images, end, *settings) for end in _cell_ends(coords, axis)[:2])
            terms.append((high - low) * of_coords[:, axis, None])
        return _total(terms)

    def change_of_gradients(kept: Sequence[Tensor], tangents: Sequence[Tensor], settings: Sequence[Any]) -> Any:
        """For a fixed gradient of the result. It is a product with the Hessian, so it serves both modes."""
        (*images, coords, dy), (*of_images, of_coords) = map(widened, kept), map(widened, tangents)
        terms = []
        for at, one in enumerate(of_images):
            others = [index != at for index in range(count)]
            found = run_backward(*images[:at], one, *images[at + 1 :], coords, dy, *settings, *others)
            terms.append([*found[:at], 0, *found[at + 1 :]])
        for axis in range(coords.shape[1]):
            *ends, moved = _cell_ends(coords, axis)
            weighted = (dy * of_coords[:, axis, None]).to(dy.dtype)
            low, high = (run_backward(*images, end, weighted, *settings, *[True] * count) for end in ends)
            *slopes, across = map(torch.sub, high, low)
            terms.append([*slopes, across.masked_fill(moved, 0)])
        return [_total(parts).to(like.dtype) for *parts, like in zip(*terms, kept[:count], strict=True)]

    class Gradients(Rules):
        operator = differentiating
        input_axes, output_axes = (0,) * (count + 1), (0,) * count

        @staticmethod
        def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
            settings, wanted = ctx.options[:-count], ctx.options[-count:]
            given = [gradients[at] if asked else torch.zeros_like(kept[at]) for at, asked in enumerate(wanted)]
            return *change_of_gradients(kept, given, settings), change(kept[:count], given, settings).to(kept[-1].dtype)

        @staticmethod
        def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
            settings, wanted = ctx.options[:-count], ctx.options[-count:]
            of_dy = run_backward(*kept[:count], tangents[count], *ctx.options)
            others = change_of_gradients(kept, tangents[:count], settings)
            return tuple(of_dy[at] + others[at] if asked else of_dy[at] for at, asked in enumerate(wanted))

    class Forward(Rules):
        operator = sampling
        input_axes, output_axes = (0,) * count, (0,)

        @classmethod
        def keep(cls, ctx: Any, arguments: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
            ctx.dtype = results.dtype
            return super().keep(ctx, arguments, results)

        @staticmethod
        def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
            needs = ctx.needs_input_grad[:count]
            found = run_backward(*kept, *gradients, *ctx.options, *needs)
            return [one if needed else None for one, needed in zip(found, needs, strict=True)]

        @staticmethod
        def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
            return change(kept, tangents[:count], ctx.options).to(ctx.dtype)

    run, run_backward = register(Forward), register(Gradients)
    return run, run_backward


def _run_backward(
    recipe: Recipe, fields: Fields, dy: Buffer, wanted: Sequence[bool], **operands: tuple[Buffer, _core.View]
) -> list[Buffer]:
    """Each operand comes with the view of its gradient."""
    gradients = {
        f"grad_{name}": recipe.new(view) if asked else recipe.new_like(given, (0,))
        for (name, (given, view)), asked in zip(operands.items(), wanted, strict=True)
    }
    if written := {name: one for (name, one), asked in zip(gradients.items(), wanted, strict=True) if asked}:
        recipe.run(fields, output=dy, **{name: given for name, (given, _) in operands.items()}, **written)
    return list(gradients.values())


def _dense(like: Buffer, channels_last: bool) -> tuple[Buffer, _core.View]:
    return like, _core.View.dense(like.view.dtype, like.view.shape, channels_last)


def _fake_lookup(a: Tensor, pyramid: Tensor, coords: Tensor, *settings: Any) -> Tensor:
    _, levels, radius, _, stereo, channels_last, widens = settings
    shape = (a.shape[0], levels * options.taps_of(radius, stereo), *a.shape[2:])
    return _empty(a, shape, channels_last, torch.float32 if widens else None)


def _translate_lookup(recipe: Recipe, a: Buffer, pyramid: Buffer, coords: Buffer, *settings: Any) -> list[Buffer]:
    _, levels, radius, _, stereo, channels_last, widens = settings
    shape = (a.view.shape[0], levels * options.taps_of(radius, stereo), *a.view.shape[2:])
    y = recipe.new(_core.View.dense(_core.DType.float32 if widens else a.view.dtype, shape, channels_last))
    recipe.run(options.lookup_fields(*settings[:5]), first=a, pyramid=pyramid, coords=coords, output=y)
    return [y]


def _fake_lookup_gradients(a: Tensor, pyramid: Tensor, coords: Tensor, dy: Tensor, *settings: Any) -> Any:
    all_three = (
        empty_in_layout_of(a, a.shape),
        _empty(pyramid, pyramid.shape, True),
        _empty(coords, coords.shape, False),
    )
    return tuple(one if asked else one.new_empty(0) for one, asked in zip(all_three, settings[-3:], strict=True))


def _translate_lookup_gradients(
    recipe: Recipe, a: Buffer, pyramid: Buffer, coords: Buffer, dy: Buffer, *settings: Any
) -> list[Buffer]:
    return _run_backward(
        recipe,
        options.lookup_fields(*settings[:5]),
        dy,
        settings[-3:],
        first=_dense(a, a.view.has_channels_last),
        pyramid=_dense(pyramid, True),
        coords=_dense(coords, False),
    )


def _order_of_volume(strides: Sequence[int]) -> tuple[int, ...]:
    """In memory, of its gradient. The order is its own inverse."""
    return (0, 3, 4, 1, 2) if strides[2] == 1 else (0, 1, 2, 3, 4)


def _fake_volume_lookup(volume: Tensor, coords: Tensor, levels: int, radius: int) -> Tensor:
    return volume.new_empty(volume.shape[0], levels * volume.shape[1] * (2 * radius + 1), *volume.shape[3:])


def _translate_volume_lookup(recipe: Recipe, volume: Buffer, coords: Buffer, *settings: int) -> list[Buffer]:
    return [recipe.run(options.volume_fields(*settings), volume=volume, coords=coords)["output"]]


def _fake_volume_gradients(volume: Tensor, coords: Tensor, dy: Tensor, *settings: Any) -> Any:
    order = _order_of_volume(volume.stride())
    both = torch.empty_permuted(volume.shape, order, dtype=dy.dtype, device=dy.device), coords.new_empty(coords.shape)
    return tuple(one if asked else one.new_empty(0) for one, asked in zip(both, settings[2:], strict=True))


def _translate_volume_gradients(recipe: Recipe, volume: Buffer, coords: Buffer, dy: Buffer, *settings: Any) -> Any:
    order = _order_of_volume(volume.view.strides)
    view = _core.View.dense(volume.view.dtype, [volume.view.shape[axis] for axis in order]).transposed(order)
    fields = options.volume_fields(*settings[:2])
    return _run_backward(recipe, fields, dy, settings[2:], volume=(volume, view), coords=_dense(coords, False))


_SETTINGS = "SymInt[] second, int levels, int radius, bool normalize, bool stereo, bool channels_last, bool widens"

pool = register(_Pyramid)
_unpool = register(_PyramidGradient)
look_up, lookup_gradients = _rules_for(
    define(
        f"_correlation_lookup(Tensor a, Tensor pyramid, Tensor coords, {_SETTINGS}) -> Tensor",
        _fake_lookup,
        _translate_lookup,
    ),
    define(
        f"_correlation_lookup_grad(Tensor a, Tensor pyramid, Tensor coords, Tensor dy, {_SETTINGS}, bool of_a, "
        "bool of_pyramid, bool of_coords) -> (Tensor, Tensor, Tensor)",
        _fake_lookup_gradients,
        _translate_lookup_gradients,
    ),
    3,
)
sample_volume, volume_gradients = _rules_for(
    define(
        "_volume_lookup(Tensor volume, Tensor coords, int levels, int radius) -> Tensor",
        _fake_volume_lookup,
        _translate_volume_lookup,
    ),
    define(
        "_volume_lookup_grad(Tensor volume, Tensor coords, Tensor dy, int levels, int radius, bool of_volume, "
        "bool of_coords) -> (Tensor, Tensor)",
        _fake_volume_gradients,
        _translate_volume_gradients,
    ),
    2,
)
