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

    It serves exports, and the derivatives that have no kernel. Its fields are what array libraries spell differently.
    """

    module: Any  # has where, floor and concatenate
    take: Callable[[Any, Any], Any]  # along the last axis
    extend: Callable[[Any], Any]  # by a zero along the last axis, so that even an empty level has an element to take
    indices: Callable[[Any, int], Any]  # whole numbers, as integers with 0 to count - 1 added along a new axis
    cast: Callable[[Any, Any], Any]  # to the dtype of another array

    def lookup(
        self, a: Any, pyramid: Any, coords: Any, second: Sequence[Any], levels: int, radius: int, stereo: bool
    ) -> Any:
        """Without the division by the square root of the channels."""
        results, start = [], 0
        for level, (height, width) in enumerate(level_sizes(second, levels, stereo)):
            features, start = pyramid[:, start : start + height * width], start + height * width
            x = coords[..., 0] / 2**level
            if stereo:
                rows = features.reshape(a.shape[0], height, width, a.shape[3])
                results.append(self._along_row(a @ self.extend(rows.swapaxes(2, 3)), x, width, radius))
                continue
            pairs = a.reshape(a.shape[0], a.shape[1] * a.shape[2], a.shape[3]) @ self.extend(features.swapaxes(1, 2))
            volume = pairs.reshape(a.shape[0], a.shape[1], a.shape[2], height * width + 1)
            results.append(self._in_plane(volume, x, coords[..., 1] / 2**level, (height, width), radius))
        return self.module.concatenate(results, -1)

    def volume_lookup(self, volume: Any, coords: Any, levels: int, radius: int) -> Any:
        """`volume` is (N, H, W, G, D), and `coords` (N, H, W, G)."""
        results = []
        for level in range(levels):
            depth = volume.shape[4]
            results.append(_merge_last(self._along_row(self.extend(volume), coords / 2**level, depth, radius)))
            volume = (volume[..., 0 : depth // 2 * 2 : 2] + volume[..., 1::2]) / 2
        return self.module.concatenate(results, -1)

    def _along_row(self, volume: Any, x: Any, width: Any, radius: int) -> Any:
        columns, inside, fraction = self._corners(x, width, radius, volume)
        corners = self.module.where(inside, self.take(volume, columns), 0.0)
        return corners[..., :-1] * (1 - fraction) + corners[..., 1:] * fraction

    def _in_plane(self, volume: Any, x: Any, y: Any, size: tuple[Any, Any], radius: int) -> Any:
        columns, columns_inside, right = self._corners(x, size[1], radius, volume)
        rows, rows_inside, down = self._corners(y, size[0], radius, volume)
        inside = columns_inside[..., None] & rows_inside[..., None, :]
        places = self.module.where(inside, columns[..., None] + rows[..., None, :] * size[1], 0)
        corners = self.module.where(inside, self.take(volume, _merge_last(places)).reshape(places.shape), 0.0)
        between = corners[..., :-1] * (1 - down[..., None]) + corners[..., 1:] * down[..., None]
        return _merge_last(between[..., :-1, :] * (1 - right[..., None]) + between[..., 1:, :] * right[..., None])

    def _corners(self, coords: Any, size: Any, radius: int, like: Any) -> tuple[Any, Any, Any]:
        """On one axis: their indices, whether those are in the image, and the taps' fraction."""
        coords = self.module.where(abs(coords) < 2.0**28, coords, -(2.0**28))
        whole = self.module.floor(coords)
        indices = self.indices(whole, 2 * radius + 2) - radius
        inside = (indices >= 0) & (indices < size)
        return self.module.where(inside, indices, 0), inside, self.cast(coords - whole, like)[..., None]


def _merge_last(array: Any) -> Any:
    """Of five axes."""
    return array.reshape(array.shape[0], array.shape[1], array.shape[2], array.shape[3] * array.shape[4])
