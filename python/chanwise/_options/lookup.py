"""The options of the correlation lookups, and their formula in the operations of any array library."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from chanwise._options.geometry import integers
from chanwise._options.problem_line import Fields

MOST_LEVELS = 8
MOST_RADIUS = {False: 15, True: 511}  # by whether it is stereo


def checked_levels(levels: Any, name: str = "levels") -> int:
    return _within(name, levels, 1, MOST_LEVELS)


def checked_radius(radius: Any, stereo: bool) -> int:
    return _within("radius", radius, 0, MOST_RADIUS[stereo])


def _within(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, Sequence | bool):
        raise TypeError(f"{name} must be an integer, but is {value!r}")
    (number,) = integers(name, value)
    if not least <= number <= most:
        raise ValueError(f"{name} must be {least} to {most}, but is {number}")
    return number


def checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but is {value!r}")
    return value


def check_images(a: Sequence[int], b: Sequence[int], stereo: bool) -> None:
    """These and the next take shapes with the channels first."""
    for name, shape in (("a", a), ("b", b)):
        if len(shape) != 4:
            raise ValueError(f"{name} must be a batch of images, with 4 axes, but has {len(shape)}")
    for axis, what in enumerate(("batch size", "number of channels", "height in stereo")[: 2 + stereo]):
        if a[axis] != b[axis]:
            raise ValueError(f"a and b must have the same {what}, but have {a[axis]} and {b[axis]}")


def check_coords(coords: Sequence[int], image: Sequence[int], channels: Sequence[int] = (1, 2)) -> None:
    if len(coords) != 4 or coords[1] not in channels:
        wanted = " or ".join(map(str, channels))
        raise ValueError(f"coords must have 4 axes and {wanted} channels, but has the sizes {tuple(coords)}")
    if (coords[0], *coords[2:]) != (image[0], *image[-2:]):
        raise ValueError(
            f"coords must have the batch size, height and width {(image[0], *image[-2:])}, "
            f"but has {(coords[0], *coords[2:])}"
        )


def check_volume(volume: Sequence[int], coords: Sequence[int]) -> None:
    if len(volume) not in (4, 5):
        raise ValueError(f"volume must have 4 axes, or 5 with its groups, but has {len(volume)}")
    check_coords(coords, volume, (1,))


def is_stereo(coords: Sequence[int]) -> bool:
    return len(coords) > 1 and bool(coords[1] == 1)


def level_sizes(size: Sequence[Any], levels: int, stereo: bool) -> list[tuple[Any, Any]]:
    return [(size[0] if stereo else size[0] // 2**level, size[1] // 2**level) for level in range(levels)]


def positions_of(size: Sequence[int], levels: int, stereo: bool) -> int:
    return sum(height * width for height, width in level_sizes(size, levels, stereo))


def taps_of(radius: int, stereo: bool) -> int:
    return (2 * radius + 1) * (1 if stereo else 2 * radius + 1)


def pyramid_fields(levels: int, stereo: bool) -> Fields:
    return {"": "pyramid", "levels": levels, "stereo": stereo}


def lookup_fields(second: Sequence[int], levels: int, radius: int, normalize: bool, stereo: bool) -> Fields:
    own = {"": "lookup", "second": tuple(second), "radius": radius, "normalize": None if normalize else "no"}
    return pyramid_fields(levels, stereo) | own


def volume_fields(levels: int, radius: int) -> Fields:
    return {"": "volume_lookup", "levels": levels, "radius": radius}


class Formula(NamedTuple):
    """The lookups by way of the volume of all pairs, with the channels last and in float32 or wider.

    It serves exports, and the derivatives that have no kernel. So it slices no axis whose size may be a symbol. Its
    fields are what array libraries spell differently.
    """

    module: Any  # has where and floor
    arange: Callable[[Any, Any], Any]  # the integers below a number, on the device of an array
    select: Callable[[Any, int, Any], Any]  # a list of indices along an axis
    take: Callable[[Any, Any], Any]  # each line's own indices along the last axis
    merge: Callable[[Any, int], Any]  # the axes from this one on
    join: Callable[[Any, int], Any]  # arrays along an axis
    swap: Callable[[Any, int, int], Any]  # two axes
    cast: Callable[[Any, Any], Any]  # to the dtype of another array

    def halve(self, array: Any, axis: int) -> Any:
        even = 2 * self.arange(array.shape[axis] // 2, array)
        return (self.select(array, axis, even) + self.select(array, axis, even + 1)) / 2

    def lookup(
        self, a: Any, pyramid: Any, coords: Any, second: Sequence[Any], levels: int, radius: int, stereo: bool
    ) -> Any:
        """Without the division by the square root of the channels."""
        if not stereo:
            pairs = a @ self.swap(pyramid, 1, 2)[:, None]
            return self.merge(self._in_plane(pairs, coords, second, levels, radius), 3)
        rows, start = [], 0
        for height, width in level_sizes(second, levels, stereo):
            rows.append(start + width * self.arange(height, a)[:, None] + self.arange(width, a))
            start = start + height * width
        positions = self.join(rows, 1)
        features = self.select(pyramid, 1, self.merge(positions, 0)).reshape(a.shape[0], *positions.shape, a.shape[3])
        return self.merge(self._along_row(a @ self.swap(features, 2, 3), coords, second[1], levels, radius), 3)

    def volume_lookup(self, volume: Any, coords: Any, levels: int, radius: int) -> Any:
        """`volume` is (N, H, W, G, D), and `coords` (N, H, W, G, 1)."""
        pooled = [volume]
        for _ in range(1, levels):
            pooled.append(self.halve(pooled[-1], 4))
        taps = self._along_row(self.join(pooled, 4), coords, volume.shape[4], levels, radius)
        return self.merge(self.swap(taps, 3, 4), 3)

    def _along_row(self, volume: Any, x: Any, width: Any, levels: int, radius: int) -> Any:
        widths, columns, inside, right = self._corners(x, width, levels, radius, volume)
        corners = self._values(volume, widths.cumsum(0) - widths + columns, inside)
        return corners[..., :-1] * (1 - right) + corners[..., 1:] * right

    def _in_plane(self, volume: Any, coords: Any, size: Sequence[Any], levels: int, radius: int) -> Any:
        widths, columns, columns_inside, right = self._corners(coords[..., :1], size[1], levels, radius, volume)
        heights, rows, rows_inside, down = self._corners(coords[..., 1:], size[0], levels, radius, volume)
        row_starts = (widths * heights).cumsum(0) + widths * (rows - heights)
        inside = columns_inside[..., None] & rows_inside[..., None, :]
        corners = self._values(volume, columns[..., None] + row_starts[..., None, :], inside)
        between = corners[..., :-1] * (1 - down[..., None]) + corners[..., 1:] * down[..., None]
        return between[..., :-1, :] * (1 - right[..., None]) + between[..., 1:, :] * right[..., None]

    def _corners(self, coords: Any, size: Any, levels: int, radius: int, like: Any) -> tuple[Any, ...]:
        """On one axis, by level: its size, the corners' indices, whether those lie in it, and the taps' fraction."""
        blocks = 2 ** self.arange(levels, like)[:, None]
        coords = self.module.where(abs(coords) < 2.0**28, coords, -(2.0**28))[..., None] / self.cast(blocks, coords)
        whole = self.module.floor(coords)
        sizes = (0 * blocks + size) // blocks  # ONNX's exporter cannot divide a number by an array
        indices = self.cast(whole, blocks) + (self.arange(2 * radius + 2, like) - radius)
        return sizes, indices, (indices >= 0) & (indices < sizes), self.cast(coords - whole, like)

    def _values(self, volume: Any, places: Any, inside: Any) -> Any:
        indices = self.merge(self.module.where(inside, places, 0), volume.ndim - 1)
        return self.module.where(inside, self.take(volume, indices).reshape(places.shape), 0.0)
