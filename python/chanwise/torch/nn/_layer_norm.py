"""Layer norm over the channels as a layer."""

import torch
from torch import Tensor

from chanwise.torch._ops.layer_norm import layer_norm
from chanwise.torch.nn._layer import Layer, counts


class LayerNorm(Layer):
    """Normalizes the axis `dim`, the channels by default. It has the parameters of `nn.LayerNorm`. See `layer_norm`."""

    def __init__(
        self,
        channels: int,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dim: int = 1,
        output_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`dtype` is that of the parameters."""
        super().__init__()
        (self.channels,) = counts("channels", channels, 1)
        self.eps, self.dim, self.output_dtype = eps, dim, output_dtype
        self.weight: Tensor | None
        self.bias: Tensor | None
        for name, wanted in (("weight", elementwise_affine), ("bias", elementwise_affine and bias)):
            values = torch.empty(self.channels, device=device, dtype=dtype)
            self.register_parameter(name, torch.nn.Parameter(values) if wanted else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The weight becomes one, and the bias zero."""
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.weight, self.bias, self.eps, dim=self.dim, dtype=self.output_dtype)

    def extra_repr(self) -> str:
        parameters = f"elementwise_affine={self.weight is not None}, bias={self.bias is not None}"
        return f"{self.channels}, eps={self.eps}, {parameters}, dim={self.dim}, output_dtype={self.output_dtype}"
