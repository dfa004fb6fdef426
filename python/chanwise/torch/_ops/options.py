"""From the options that callers write to the arguments of the depthwise operators."""

from typing import Any

from torch import Tensor

from chanwise._options.activations import ACTIVATIONS
from chanwise._options.choices import check_choice
from chanwise._options.depthwise import MODES, PADDING_MODES, output_padding_of, scales_of
from chanwise._options.geometry import is_plain, padding_ends, per_axis
from chanwise.torch._ops.decisions import remembered
from chanwise.torch._ops.depthwise import SAME, TRANSPOSED, Window
from chanwise.torch._ops.jit_trace import TracedSize, require


def check_choices(padding_mode: str, activation: str, mode: str = "correlation") -> None:
    check_choice("mode", mode, MODES)
    check_choice("padding_mode", padding_mode, PADDING_MODES)
    check_choice("activation", activation, ACTIVATIONS)


def mirrored(w: Tensor, mode: str) -> Tensor:
    return w.flip(list(range(2, w.ndim))) if mode == "convolution" else w


@remembered
def forward_options(mode: str, activation: str, alpha: float, beta: float, gamma: float, *geometry: Any) -> Any:
    """The forward operator's arguments after its tensors."""
    x_ndim, w_ndim, stride, padding, dilation, padding_mode, transposed, output_padding = geometry
    check_choices(padding_mode, activation, mode)
    if not (3 <= x_ndim == w_ndim <= 5):
        raise ValueError(f"x and w must both have 3, 4 or 5 axes, but have {x_ndim} and {w_ndim}")
    if transposed and padding_mode != "zeros":
        raise ValueError("a transposed convolution takes only padding_mode zeros")
    window = window_of(
        x_ndim - 2, stride, padding, dilation, output_padding_of(transposed, output_padding, padding) or 0
    )
    return window, TRANSPOSED if transposed else padding_mode, activation, *scales_of(alpha, beta, gamma), False


def window_of(rank: int, stride: Any, padding: Any, dilation: Any, output_padding: Any) -> Window:
    window = [0] * (5 * rank)
    window[0::5] = per_axis("stride", stride, rank)
    window[1::5] = per_axis("dilation", dilation, rank)
    window[2::5], window[3::5] = _ends_of(padding, rank)
    window[4::5] = per_axis("output_padding", output_padding, rank)
    return window


def _ends_of(padding: Any, rank: int) -> tuple[list[int], list[int]]:
    if is_plain(padding, rank):
        return padding, padding
    if (ends := padding_ends(padding)) is None:
        return [SAME] * rank, [SAME] * rank
    befores, afters = per_axis("padding", ends[0], rank), per_axis("padding", ends[1], rank)
    if min(befores + afters) < 0:
        raise ValueError(f"padding must not be negative, but is {padding!r}")
    for amount in befores + afters:
        if isinstance(amount, TracedSize):  # a later input must not turn it into SAME
            require(amount.tensor >= 0, "a padding that is not negative")
    return befores, afters
