"""RAFT's correlation lookup and its gradients, on the arrays of any library."""

from typing import Any

from chanwise import _core
from chanwise._arrays.call import Array, Call, Regrouped, Result
from chanwise._options import lookup as options
from chanwise._options.problem_line import Fields

_UNGROUPED = ((0,), (2,), (3,), (4,))  # a volume that has no axis of groups


def correlation_pyramid(
    b: Array, levels: int = 4, *, stereo: bool = False, out: Array | None = None, algorithm: str | None = None
) -> Array:
    """The levels of `b` that `correlation_lookup` samples, as one array of shape (N, C, pixels of all levels)."""
    call = Call("b", b)
    fields = options.pyramid_fields(options.checked_levels(levels), options.checked_flag("stereo", stereo))
    pyramid: Array = call.run(fields, {"input": call.first}, [Result("output", True)], out, algorithm)[0]
    return pyramid


def correlation_lookup(
    a: Array,
    b: Array,
    coords: Array,
    levels: int = 4,
    radius: int = 4,
    *,
    normalize: bool = True,
    pyramid: Array | None = None,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """RAFT's lookup: the products of each pixel of `a` with a window around its `coords` in each level of `b`.

    Args:
        a: The first image's features, of shape (N, C, H, W), with any strides.
        b: The second's, of shape (N, C, H2, W2) and the same dtype.
        coords: Places in `b`, of shape (N, 2, H, W) with x first. With one channel it is the stereo lookup, along rows.
        levels: Level l is `b` averaged over blocks of 2**l pixels a side.
        radius: A window has n = 2 * radius + 1 taps a side, which are sampled bilinearly, with zeros outside.
        normalize: Whether to divide by the square root of C.
        pyramid: `correlation_pyramid(b, levels)`, so that many lookups pool `b` only once.
        out: An array to write the result to. It may be float32 if the features have 16 bits.
        algorithm: The name of an algorithm to use in place of the one that chanwise would choose.

    Returns:
        `out`, or a new array of shape (N, levels * n * n, H, W) in the layout of `a`. The x offset varies slower than
        the y offset. In stereo it has levels * n channels.
    """
    call = Call("a", a)
    fields, operands = _problem(call, b, coords, levels, radius, normalize, pyramid)
    fields["output.dtype"] = call.dtype_name_of("out", out)
    y: Array = call.run(fields, operands, [Result("output", call.channels_last)], out, algorithm)[0]
    return y


def correlation_lookup_grad(
    dy: Array,
    a: Array,
    b: Array,
    coords: Array,
    levels: int = 4,
    radius: int = 4,
    *,
    normalize: bool = True,
    pyramid: Array | None = None,
    algorithm: str | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients of `correlation_lookup` for `a`, `b` and `coords`, given the gradient `dy` of its result."""
    call = Call("a", a)
    fields, operands = _problem(call, b, coords, levels, radius, normalize, pyramid)
    results = [Result("grad_first", call.channels_last), Result("grad_pyramid", True), Result("grad_coords")]
    wanted = {result.name: True for result in results}
    da, of_levels, dcoords = call.run(
        fields | wanted, operands | {"output": call.read("dy", dy)}, results, None, algorithm
    )

    second, unpool = call.read("b", b).view, Call("dy", of_levels)
    backward = options.pyramid_fields(fields["levels"], fields["stereo"]) | {"pass": "backward"}
    result = Result("input", second.has_channels_last, second.shape)
    return da, unpool.run(backward, {"output": unpool.first}, [result], None, None)[0], dcoords


def _problem(
    call: Call, b: Any, coords: Any, levels: int, radius: int, normalize: bool, pyramid: Any
) -> tuple[Fields, dict[str, _core.Array]]:
    first, second, places = call.first.view, call.read("b", b).view, call.read("coords", coords)
    stereo = options.is_stereo(places.view.shape)
    options.check_images(first.shape, second.shape, stereo)
    options.check_coords(places.view.shape, first.shape)
    if second.dtype != first.dtype:
        raise ValueError(f"b must have the dtype of a, {first.dtype.name}, but has {second.dtype.name}")
    levels, radius = options.checked_levels(levels), options.checked_radius(radius, stereo)
    fields = options.lookup_fields(
        second.shape[2:], levels, radius, options.checked_flag("normalize", normalize), stereo
    )
    pooled = call.read("pyramid", correlation_pyramid(b, levels, stereo=stereo) if pyramid is None else pyramid)
    return fields, {"first": call.first, "pyramid": pooled, "coords": places}


def volume_lookup(
    volume: Array,
    coords: Array,
    levels: int = 4,
    radius: int = 4,
    *,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The stereo lookup in a stored `volume` of shape (N, D, H, W) or (N, G, D, H, W), with any strides.

    `coords`, of shape (N, 1, H, W), are places along D, and level l averages runs of 2**l there. The result is
    (N, levels * G * (2 * radius + 1), H, W).
    """
    call = Call("volume", volume)
    fields, operands = _volume_problem(call, coords, levels, radius)
    y: Array = call.run(fields, operands, [Result("output")], out, algorithm)[0]
    return y


def volume_lookup_grad(
    dy: Array,
    volume: Array,
    coords: Array,
    levels: int = 4,
    radius: int = 4,
    *,
    out: tuple[Array, Array] | None = None,
    algorithm: str | None = None,
) -> tuple[Array, Array]:
    """The gradients of `volume_lookup` for `volume` and `coords`, given the gradient `dy` of its result."""
    call = Call("volume", volume)
    fields, operands = _volume_problem(call, coords, levels, radius)
    fields |= {"grad_volume": True, "grad_coords": True}
    results = [
        Result("grad_volume", groups=_UNGROUPED if len(call.first.view.shape) == 4 else None),
        Result("grad_coords"),
    ]
    dvolume, dcoords = call.run(fields, operands | {"output": call.read("dy", dy)}, results, out, algorithm)
    return dvolume, dcoords


def _volume_problem(call: Call, coords: Any, levels: int, radius: int) -> tuple[Fields, dict[str, Any]]:
    view, places = call.first.view, call.read("coords", coords)
    options.check_volume(view.shape, places.view.shape)
    volume = Regrouped(view.with_axis(1) if len(view.shape) == 4 else view, call.first.address)
    fields = options.volume_fields(options.checked_levels(levels), options.checked_radius(radius, True))
    return fields, {"volume": volume, "coords": places}
