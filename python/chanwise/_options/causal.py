"""The options of causal convolution, for every framework."""

from typing import Any

from chanwise._options.geometry import per_axis


def check_dilation(value: Any) -> int:
    """Takes an integer, or a sequence of one as in nn.Conv1d."""
    (dilation,) = per_axis("dilation", value, 1)
    if not 1 <= dilation <= 2**30:
        raise ValueError(f"dilation must be from 1 to 2^30, but is {value!r}")
    return dilation
