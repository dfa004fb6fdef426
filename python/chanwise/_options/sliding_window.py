"""What sliding windows are apart from their arrays."""

from collections.abc import Sequence
from typing import NamedTuple

from chanwise._options.geometry import PerAxis, pair_of, positions
from chanwise._options.problem_line import Fields

# The axes of (N, C, OH, OW, WH, WW) as `unfold` lists them, and the other way round.
UNFOLDED = (0, 1, 4, 5, 2, 3)


class Steps(NamedTuple):
    """Each has a value for the height and one for the width."""

    stride: Sequence[int]
    dilation: Sequence[int]
    padding: Sequence[int]

    def fields(self, window: Sequence[int] = ()) -> Fields:
        return {
            "": "sliding_window",
            **{key: tuple(pair) for key, pair in (self._asdict() | {"window": window}).items()},
        }

    def grid(self, image: Sequence[int], window: Sequence[int]) -> tuple[int, int]:
        """How many windows there are down and across. The image's sizes may be symbols."""
        down, across = (positions(image[axis], window[axis], *(values[axis] for values in self)) for axis in (0, 1))
        return down, across

    def checked_grid(self, image: Sequence[int], window: Sequence[int]) -> tuple[int, int]:
        down, across = self.grid(image, window)
        if down < 1 or across < 1:
            raise ValueError(
                f"a window of {tuple(window)} with dilation {tuple(self.dilation)} does not fit "
                f"in an image of {tuple(image)} with padding {tuple(self.padding)}"
            )
        return down, across

    def check_windows(self, shape: Sequence[int], image: Sequence[int]) -> None:
        """`shape` is that of all the windows, with the channels first."""
        if len(shape) != 6:
            raise ValueError(f"the windows must have 6 axes, but have shape {tuple(shape)}")
        if (grid := self.checked_grid(image, shape[4:])) != tuple(shape[2:4]):
            raise ValueError(f"output_size {tuple(image)} has {grid} windows, but {tuple(shape[2:4])} were given")

    def check_unfolded(self, shape: Sequence[int], image: Sequence[int], window: Sequence[int]) -> None:
        down, across = self.checked_grid(image, window)
        if len(shape) != 3 or shape[1] % (window[0] * window[1]) != 0 or shape[2] != down * across:
            wanted = f"(batch, a multiple of {window[0] * window[1]}, {down * across})"
            raise ValueError(f"for this output_size and kernel_size the input must be {wanted}, but is {tuple(shape)}")


def sliding_steps(stride: PerAxis, padding: PerAxis, dilation: PerAxis) -> Steps:
    return Steps(pair_of("stride", stride, 1), pair_of("dilation", dilation, 1), pair_of("padding", padding, 0))
