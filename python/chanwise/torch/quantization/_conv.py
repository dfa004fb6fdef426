"""What the three forms of a quantisable convolution share: its options, and how they are saved."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from chanwise._options.activations import Activation
from chanwise._options.depthwise import PaddingMode
from chanwise._options.geometry import Padding, PerAxis
from chanwise.torch._ops.activations import activate
from chanwise.torch._ops.depthwise import Window
from chanwise.torch._ops.depthwise_formula import convolution
from chanwise.torch._ops.depthwise_functional import depthwise_conv
from chanwise.torch._ops.jit_trace import shape_of, sizes_of
from chanwise.torch._ops.operators import check_tensors
from chanwise.torch._ops.options import window_of
from chanwise.torch.quantization._float32 import KeepsFloat32
from chanwise.torch.quantization._rounding import along_filters

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")  # a state dict holds the index
_NUMBERS = ("version", "padding_mode", "round_all")  # attributes, which a state dict may lack


class Options(NamedTuple):
    name: str
    stride: tuple[int, ...]
    padding: Padding  # "same" or a (before, after) pair for each axis, unless the layer is depthwise
    dilation: tuple[int, ...]
    groups: int
    padding_mode: PaddingMode
    activation: Activation
    transposed: bool = False  # only if it is depthwise. Its weight then has the shape that it would have otherwise.
    output_padding: PerAxis = 0


class Conv(KeepsFloat32):
    weight: Tensor
    bias: Tensor | None
    name: str
    stride: tuple[int, ...]
    padding: Any
    dilation: tuple[int, ...]
    groups: int
    activation: Activation
    # These are for a pickle that has none.
    padding_mode: PaddingMode = "zeros"
    transposed: bool = False
    output_padding: PerAxis = 0

    def __init__(self, options: "Options | Conv") -> None:
        super().__init__()
        for name in Options._fields:
            setattr(self, name, getattr(options, name))

    @property
    def is_depthwise(self) -> bool:
        return shape_of(self.weight)[1] == 1

    @property
    def _channels(self) -> int:
        """Of the input."""
        return shape_of(self.weight)[1] * self.groups

    @property
    def _taps(self) -> tuple[int, ...]:
        return sizes_of(self.weight)[2:]

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """The residual is added before the activation. The batch axis is optional."""
        check_tensors({"input": input}, residual=residual)
        rank, channels = self.weight.ndim - 2, self._channels
        if input.ndim - rank not in (1, 2) or shape_of(input)[-rank - 1] != channels:
            raise self._error(f"takes {channels} channels, then {rank} spatial axes, but got {tuple(input.shape)}")
        if not input.is_floating_point():
            raise self._error(f"takes floats, but got {input.dtype}")
        if input.ndim == rank + 2:
            return self._run(input, residual)
        return self._run(input[None], None if residual is None else residual[None]).squeeze(0)

    def extra_repr(self) -> str:
        options = (f"{name}={getattr(self, name)!r}" for name in Options._fields[1 : None if self.transposed else -2])
        return ", ".join([f"weight={tuple(self.weight.shape)}", *options])

    def _run(self, x: Tensor, residual: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None = None,
        activation: Activation = "identity",
    ) -> Tensor:
        """In floating point."""
        if self.is_depthwise:
            return depthwise_conv(x, weight, bias, residual=residual, activation=activation, **self._window())
        y = convolution(x, weight, bias, self._flat_window(), self.padding_mode, self.groups)
        return finish(y, residual, activation)

    def _flat_window(self) -> Window:
        return window_of(self.weight.ndim - 2, self.stride, self.padding, self.dilation, self.output_padding)

    def _window(self) -> dict[str, Any]:
        names = ("stride", "padding", "dilation", "padding_mode", *("transposed", "output_padding") * self.transposed)
        return {name: getattr(self, name) for name in names}

    def _along_inputs(self, values: Tensor) -> Tensor:
        """For each weight, the value of the input channel that it multiplies, in a shape that broadcasts."""
        filters, depth, *taps = shape_of(self.weight)
        by_group = values.view(self.groups, 1, depth).expand(-1, filters // self.groups, -1)
        return by_group.reshape(filters, depth, *[1] * len(taps))

    def _real_weight(self, steps: Tensor, w_scale: Tensor, x_scale: Tensor) -> Tensor:
        """`steps * w_scale` is the weight for an input in units of `x_scale`."""
        return (steps * along_filters(w_scale, steps)).div_(self._along_inputs(x_scale))

    def _split_activation(self, rounds_output: bool) -> tuple[Activation, Activation]:
        """What runs before the output is rounded, and what runs after. A clamp comes last, so that its bounds hold."""
        is_before = not rounds_output or self.activation == "hswish"
        return (self.activation, "identity") if is_before else ("identity", self.activation)

    def _error(self, fault: str) -> ValueError:
        return ValueError(f"layer {self.name!r} {fault}" if self.name else f"the layer {fault}")

    def _saved_numbers(self) -> dict[str, Tensor]:
        """The attributes that a state dict holds. They are tensors, as the tools for state dicts expect."""
        numbers = {"version": self._version, "padding_mode": _PADDING_MODES.index(self.padding_mode)}
        return {name: torch.tensor(number, device="cpu") for name, number in numbers.items()}

    def _checked(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes that the layer's own part of a state dict sets. Raises unless all of it can be loaded."""
        if (version := round(float(saved.get("version", 1)))) > self._version:
            raise self._error(
                f"was saved in version {version} of its format, "
                f"and this chanwise reads up to version {self._version}: upgrade chanwise"
            )
        if not 0 <= (mode := round(float(saved.get("padding_mode", 0)))) < len(_PADDING_MODES):
            raise self._error(f"was saved with the unknown padding mode {mode}")
        for name, tensor in self._wanted(saved).items():
            if (found := _kind_of(saved.get(name))) != (wanted := _kind_of(tensor)):
                raise self._error(f"needs its {name} as {wanted}, but the state dict has {found}")
        return {"padding_mode": _PADDING_MODES[mode]}

    def _wanted(self, saved: Mapping[str, Any]) -> dict[str, Tensor | None]:
        """Tensors of the types and shapes that `saved` must have."""
        return {name: tensor for name, tensor in self.state_dict().items() if "." not in name and name not in _NUMBERS}

    def _upgraded(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The layer's part of a state dict, in the present format."""
        return saved

    def _adapt_to(self, saved: Mapping[str, Any]) -> None:
        """Makes the buffers that `saved` will fill."""

    def _part_of(self, state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """Empty if a partial state dict leaves the whole layer out."""
        saved = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if self.transposed and isinstance(weight := saved.get("weight"), Tensor) and weight.ndim > 2:
            saved["weight"] = weight.flatten(0, 1).unsqueeze(1)  # as it may be that of nn.ConvTranspose*d
        return self._upgraded(saved) if any("." not in key for key in saved) else {}

    def _read_state(self, state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """`_checked` for the layer at `prefix`."""
        return self._checked(saved) if (saved := self._part_of(state, prefix)) else {}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: number for name, number in self._saved_numbers().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        if saved := self._part_of(state_dict, prefix):
            vars(self).update(self._checked(saved))
            self._adapt_to(saved)
        numbers = self._saved_numbers()
        tensors = {prefix + name: value for name, value in saved.items() if name not in numbers}
        super()._load_from_state_dict(tensors, prefix, *others)


def finish(y: Tensor, residual: Tensor | None, activation: Activation, inplace: bool = False) -> Tensor:
    return activate(activation, y if residual is None else y + residual, inplace)


def _kind_of(value: Any) -> str:
    if not isinstance(value, Tensor):
        return "none" if value is None else f"a {type(value).__name__}"
    return f"{'floats' if value.is_floating_point() else value.dtype} of shape {tuple(value.shape)}"
