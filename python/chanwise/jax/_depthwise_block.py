"""A depthwise convolution between two batch norms, as three calls, each of which has all its derivatives."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.choices import check_choice
from chanwise._options.depthwise_block import norms_of
from chanwise._options.geometry import Padding, PerAxis
from chanwise.jax._activations import activate
from chanwise.jax._arguments import floating
from chanwise.jax._batch_norm import batch_norm
from chanwise.jax._depthwise import depthwise_conv


def depthwise_block(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: Padding | Literal["SAME", "VALID"] = 0,
    dilation: PerAxis = 1,
    *,
    before: Sequence[Any] | None = None,
    activation_before: Activation = "identity",
    after: Sequence[Any] | None = None,
    activation: Activation = "identity",
) -> tuple[jax.Array, Any, Any]:
    """`chanwise.depthwise_block`, with the shapes of `depthwise_conv`.

    Returns the result, and for each norm a pair of its new running mean and variance, or None if it is absent.
    """
    norms = norms_of(before, after)
    check_choice("activation_before", activation_before, ACTIVATIONS)
    check_choice("activation", activation, ACTIVATIONS)

    def normed(y: jax.Array, side: str, name: Activation) -> tuple[jax.Array, Any]:
        if side not in norms:
            return activate(name, y), None
        y, mean, variance = batch_norm(y, *norms[side], activation=name)
        return y, (mean, variance)

    y, first = normed(floating("x", x), "before", activation_before)
    y, second = normed(
        depthwise_conv(y, w, bias, stride=stride, padding=padding, dilation=dilation), "after", activation
    )
    return y, first, second
