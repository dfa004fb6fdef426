"""What a correlation is apart from its arrays, from the options of either convention."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from chanwise._options.geometry import PerAxis, integers, pair_of, positions
from chanwise._options.problem_line import Fields

KEYS = ("patch", "patch_dilation", "window", "stride", "dilation", "padding")


class Comparison(NamedTuple):
    pairs: Sequence[int]  # for each of the KEYS, the height's value and the width's
    difference: bool
    mean: bool

    def fields(self) -> Fields:
        lists = {key: tuple(self.pairs[2 * index : 2 * index + 2]) for index, key in enumerate(KEYS)}
        return {
            "": "correlation",
            **lists,
            "measure": "difference" if self.difference else "product",
            "mean": self.mean,
        }

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """(N, PH, PW, OH, OW) for images of shape (N, C, H, W)."""
        sizes = [positions(shape[2 + axis], *self.pairs[4 + axis :: 2]) for axis in (0, 1)]
        return (shape[0], self.pairs[0], self.pairs[1], sizes[0], sizes[1])

    def checked_output_shape(self, a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
        if len(a) != 4 or tuple(a) != tuple(b):
            raise ValueError(f"the images must have one shape, with 4 axes, but have {tuple(a)} and {tuple(b)}")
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

        `pad(image, before, after)` pads the last two axes with zeros. `stack` is the framework's.
        """
        patch, spacing, window, stride, dilation, padding = (self.pairs[at : at + 2] for at in range(0, 12, 2))
        lead = [(size - 1) // 2 * step for size, step in zip(patch, spacing, strict=True)]
        shape = self.output_shape(firsts[0].shape)
        before = [reach + max(amount, 0) for reach, amount in zip(lead, padding, strict=True)]
        after = [size // 2 * step + max(amount, 0) for size, step, amount in zip(patch, spacing, padding, strict=True)]
        extents = [size + 2 * amount for size, amount in zip(firsts[0].shape[2:], padding, strict=True)]
        terms = firsts[0].shape[1] * window[0] * window[1]

        def crop(images: Sequence[Any], shift: Sequence[int]) -> list[Any]:
            top, left = (start + max(-amount, 0) for start, amount in zip(shift, padding, strict=True))
            return [image[..., top : top + extents[0], left : left + extents[1]] for image in images]

        def summed_over_windows(pixels: Any) -> Any:
            corners = [
                (row * dilation[0], column * dilation[1]) for row in range(window[0]) for column in range(window[1])
            ]
            first, *others = (
                pixels[:, top :: stride[0], left :: stride[1]][:, : shape[3], : shape[4]] for top, left in corners
            )
            return sum(others, first)

        own, padded = (
            crop([pad(image, before, after) for image in firsts], lead),
            [pad(image, before, after) for image in seconds],
        )
        shifts = [(row * spacing[0], column * spacing[1]) for row in range(patch[0]) for column in range(patch[1])]
        entries = [summed_over_windows(measure(*own, *crop(padded, shift)).sum(1)) for shift in shifts]
        volume = stack(entries, 1).reshape(shape)
        return volume / max(terms, 1) if self.mean else volume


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


def _single(name: str, value: int, least: int) -> int:
    values = integers(name, value)
    if len(values) != 1 or values[0] < least:
        raise ValueError(f"{name} must be one integer of at least {least}, but is {value!r}")
    return values[0]
