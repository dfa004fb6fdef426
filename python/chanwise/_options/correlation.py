"""What a correlation is apart from its arrays, from the options of either convention."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from chanwise._options.geometry import PerAxis, integers, pair_of, positions
from chanwise._options.problem_line import Fields

KEYS = ("patch", "patch_dilation", "window", "stride", "dilation", "padding")


class Comparison(NamedTuple):
    # For each of the KEYS, the height's value and the width's. A last pair may give `groups` and `one_sided`.
    pairs: Sequence[int]
    difference: bool
    mean: bool

    @property
    def groups(self) -> int:
        return self.pairs[12] if len(self.pairs) > 12 else 1

    @property
    def one_sided(self) -> bool:
        return len(self.pairs) > 12 and bool(self.pairs[13])

    @property
    def names(self) -> tuple[str, str]:
        """Of the two images, in messages."""
        return ("left", "right") if self.one_sided else ("a", "b")

    def fields(self) -> Fields:
        lists = {key: tuple(self.pairs[2 * index : 2 * index + 2]) for index, key in enumerate(KEYS)}
        return {
            "": "correlation",
            **lists,
            "measure": "difference" if self.difference else "product",
            "mean": self.mean,
            "groups": self.groups,
            "one_sided": self.one_sided,
        }

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """(N, groups * PH, PW, OH, OW) for images of shape (N, C, H, W)."""
        sizes = [positions(shape[2 + axis], *self.pairs[4 + axis : 12 : 2]) for axis in (0, 1)]
        return (shape[0], self.groups * self.pairs[0], self.pairs[1], sizes[0], sizes[1])

    def checked_output_shape(self, a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
        if len(a) != 4 or tuple(a) != tuple(b):
            raise ValueError(f"the images must have one shape, with 4 axes, but have {tuple(a)} and {tuple(b)}")
        if self.groups > 1 and a[1] % self.groups != 0:
            raise ValueError(f"groups must divide the {a[1]} channels, but is {self.groups}")
        shape = self.output_shape(a)
        if shape[3] < 1 or shape[4] < 1:
            raise ValueError(f"images of {a[2]}x{a[3]} pixels are too small for this window, displacement and padding")
        return shape

    def by_definition(
        self,
        measure: Callable[..., Any],
        firsts: Sequence[Any],
        seconds: Sequence[Any],
        pad: Callable[..., Any],
        stack: Callable[..., Any],
    ) -> Any:
        """The volume of `measure(*firsts, *seconds)`, in a framework's own operations, for what has no kernel.

        `pad(image, before, after)` pads the last two axes with zeros, or crops them by a negative amount. `stack` is
        the framework's. It takes a row of the patch at a time, so that a graph of it stays short. It is not for
        a stereo pair's volume.
        """
        patch, spacing, window, stride, dilation, padding = (self.pairs[at : at + 2] for at in range(0, 12, 2))

        def shifted(image: Any, places: Sequence[int], counts: Sequence[int], steps: Sequence[int]) -> Any:
            """What one of `counts` taps meets."""
            before = [-place * step for place, step in zip(places, steps, strict=True)]
            after = [(place + 1 - count) * step for place, count, step in zip(places, counts, steps, strict=True)]
            return pad(image, before, after)

        leads = [(size - 1) // 2 for size in patch]
        before = [padding[axis] + leads[axis] * spacing[axis] for axis in (0, 1)]
        after = [padding[axis] + (patch[axis] - 1 - leads[axis]) * spacing[axis] for axis in (0, 1)]
        own = [pad(image, padding, padding)[:, None] for image in firsts]
        columns = [
            stack([shifted(image, (0, column), (1, patch[1]), spacing) for column in range(patch[1])], 1)
            for image in (pad(one, before, after) for one in seconds)
        ]
        rows = ([shifted(image, (row, 0), (patch[0], 1), spacing) for image in columns] for row in range(patch[0]))
        pixels = stack([measure(*own, *row).sum(2) for row in rows], 1)
        first, *others = (shifted(pixels, tap, window, dilation) for tap in itertools.product(*map(range, window)))
        volume = sum(others, first)[:, :, :, :: stride[0], :: stride[1]]
        terms = firsts[0].shape[1] * window[0] * window[1]
        return volume / (max(terms, 1) if isinstance(terms, int) else terms) if self.mean else volume


def flownet(
    kernel_size: int, max_displacement: int, stride1: int, stride2: int, pad_size: int, is_multiply: bool
) -> Comparison:
    window, reach = _single("kernel_size", kernel_size, 1), _single("max_displacement", max_displacement, 0)
    if window % 2 == 0:
        raise ValueError(f"kernel_size must be odd, but is {kernel_size!r}")
    stride, spacing = _single("stride1", stride1, 1), _single("stride2", stride2, 1)
    values = 2 * (reach // spacing) + 1, spacing, window, stride, 1, _single("pad_size", pad_size, 0) - reach
    return Comparison([value for value in values for _ in range(2)], not is_multiply, True)


def sampler(
    kernel_size: PerAxis,
    patch_size: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    dilation_patch: PerAxis,
) -> Comparison:
    patch = pair_of("patch_size", patch_size, 1) + pair_of("dilation_patch", dilation_patch, 1)
    window = pair_of("kernel_size", kernel_size, 1) + pair_of("stride", stride, 1) + pair_of("dilation", dilation, 1)
    return Comparison(patch + window + pair_of("padding", padding, 0), False, False)


def stereo(disparities: int, groups: int, mean: bool, is_symbolic: bool = False) -> Comparison:
    """A check would fix symbolic disparities at their present value, so it is left to the kernel."""
    rows = [1, disparities if is_symbolic else _single("disparities", disparities, 1), *[1] * 8, 0, 0]
    return Comparison([*rows, _single("groups", groups, 1), 1], False, bool(mean))


def _single(name: str, value: int, least: int) -> int:
    values = integers(name, value)
    if len(values) != 1 or values[0] < least:
        raise ValueError(f"{name} must be one integer of at least {least}, but is {value!r}")
    return values[0]
