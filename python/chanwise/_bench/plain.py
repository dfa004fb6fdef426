"""The operators that are no convolution to PyTorch, as its users write them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chanwise._comparison import KEYS, Comparison
from chanwise._words import Words
from chanwise.torch._correlation import pad_pixels

Expression = Callable[..., Tensor]


def expression_of(words: Words, rank: int) -> Expression | None:
    """The forward pass, as a function of the operands that it reads."""
    if words[""] == "correlation":
        return _correlation(words)
    if words[""] == "pad":
        return _pad(words, rank)
    ends = _ends(words, 2)
    if any(before != after for before, after in ends):
        return None
    steps = _numbers(words, "dilation", 2), [before for before, _ in ends], _numbers(words, "stride", 2)
    return _windows(words, steps) if words[""] == "sliding_window" else _regions(words, steps)


def _numbers(words: Words, key: str, rank: int) -> list[int]:
    values = [int(value) for value in words.get(key, "0" if key == "padding" else "1").split("x")]
    return values * rank if len(values) == 1 else values


def _ends(words: Words, rank: int) -> list[tuple[int, int]]:
    ends = [
        (int(pair[0]), int(pair[-1])) for pair in (item.split(":") for item in words.get("padding", "0").split("x"))
    ]
    return ends * rank if len(ends) == 1 else ends


def _correlation(words: Words) -> Expression:
    comparison = Comparison(
        [value for key in KEYS for value in _numbers(words, key, 2)], "measure" in words, "mean" in words
    )
    measure: Any = (lambda a, b: (a - b).abs()) if comparison.difference else torch.mul
    return lambda a, b: comparison.by_definition(measure, [a], [b], pad_pixels, torch.stack)


def _pad(words: Words, rank: int) -> Expression | None:
    ends = _ends(words, rank)
    while len(ends) > 1 and ends[0] == (0, 0):
        del ends[0]
    if "mode" in words and not (len(ends) <= 3 and 1 <= rank - len(ends) <= 2):
        return None
    amounts = [amount for pair in reversed(ends) for amount in pair]
    return lambda x: F.pad(x, amounts, words.get("mode", "constant"), float(words.get("value", 0)))


def _windows(words: Words, steps: Any) -> Expression:
    window: Any = _numbers(words, "window", 2)
    if "innermost" in words:
        return lambda x: F.unfold(x, window, *steps)
    return lambda x: F.unfold(x, window, *steps).unflatten(1, (x.shape[1], -1)).mT.contiguous()


def _regions(words: Words, steps: Any) -> Expression | None:
    if words.keys() & {"multiplier", "bias", "residual", "activation", "alpha"}:
        return None
    window: Any = _numbers(words, "filter", 2)

    def convolve(x: Tensor, w: Tensor, input_labels: Tensor, output_labels: Tensor) -> Tensor:
        same = F.unfold(input_labels[:, None].float(), window, *steps) == output_labels.flatten(1)[:, None]
        taps = F.unfold(x, window, *steps).unflatten(1, (x.shape[1], -1))
        return (w.flatten(2) @ (taps * same[:, None])).squeeze(2)

    return convolve
