"""What a depthwise convolution is apart from its arrays, and the checks of the options that say so."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from chanwise import _core
from chanwise._choices import check_choice
from chanwise._geometry import Padding, PerAxis, integers, window_of

Mode: TypeAlias = Literal["correlation", "convolution"]
PaddingMode: TypeAlias = Literal["zeros", "reflect", "replicate", "circular"]

MODES, PADDING_MODES = get_args(Mode), get_args(PaddingMode)


class Form(NamedTuple):
    """The options that all three passes share."""

    window: _core.Window
    mode: _core.Mode
    padding_mode: _core.PaddingMode
    output_padding: Sequence[int] | None  # None unless it is transposed

    def output_shape(self, input_shape: Sequence[int], weight_shape: Sequence[int]) -> tuple[int, ...]:
        if self.output_padding is None:
            return _core.depthwise_output_shape(input_shape, weight_shape, self.window)
        return _core.depthwise_transposed_output_shape(input_shape, weight_shape, self.window, self.output_padding)

    def problem(
        self,
        which: _core.Pass,
        operands: Sequence[Any],
        epilogue: _core.Epilogue | None = None,
        quantization: _core.Quantization | None = None,
    ) -> _core.Depthwise:
        """`operands` are those of the plan, in its order. All but the first three may be None."""
        x, w, y, bias, residual, _, _, input_labels, output_labels = operands
        if quantization is None and x.view.dtype is _core.DType.int8:
            raise ValueError("input must have a floating-point dtype; for int8 there is quantized_depthwise")
        return _core.Depthwise(
            which,
            x.view,
            w.view,
            y.view,
            None if bias is None else bias.view,
            self.window,
            self.mode,
            self.padding_mode,
            self.output_padding is not None,
            None if residual is None else residual.view,
            epilogue or _core.Epilogue(),
            None if input_labels is None else _core.Regions(input_labels.view, output_labels.view),
            quantization or _core.Quantization(),
        )


def form_of(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    mode: Mode,
    padding_mode: PaddingMode,
    transposed: bool,
    output_padding: PerAxis,
) -> Form:
    return Form(
        window_of(input_shape, weight_shape, stride, padding, dilation),
        _core.Mode[check_choice("mode", mode, MODES)],
        _core.PaddingMode[check_choice("padding_mode", padding_mode, PADDING_MODES)],
        output_padding_of(transposed, output_padding, padding),
    )


def labels_of(regions: Any) -> dict[str, Any]:
    """The two label maps by name. Both are None if `regions` is."""
    if regions is None:
        return {"input_labels": None, "output_labels": None}
    if not isinstance(regions, tuple | list) or len(regions) != 2 or regions[0] is None or regions[1] is None:
        raise TypeError("regions must be a pair: the labels of the input, and those of the output")
    return {"input_labels": regions[0], "output_labels": regions[1]}


def scales_of(alpha: float, beta: float, gamma: float) -> tuple[float, float, float]:
    return _scale_of("alpha", alpha), _scale_of("beta", beta), _scale_of("gamma", gamma)


def _scale_of(name: str, value: float) -> float:
    """A tensor is refused, since it would get no gradient."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    return float(value)


def output_padding_of(transposed: bool, output_padding: PerAxis, padding: Padding) -> list[int] | None:
    """None unless `transposed`."""
    extras = integers("output_padding", output_padding)
    if not transposed and any(extras):
        raise ValueError("output_padding needs transposed=True")
    if transposed and isinstance(padding, str) and padding == "same":
        raise ValueError('a transposed convolution needs its padding in numbers, not "same"')
    return extras if transposed else None
