"""Batch norm with a residual and an activation as one layer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.choices import check_choice
from chanwise.torch._ops.batch_norm import arguments_of, batch_norm
from chanwise.torch.nn._layer import Layer, counts


class BatchNormAct(Layer):
    """activation(norm(input) + residual), for inputs of two to five axes. It has the state dict of `nn.BatchNorm2d`.

    It is no subclass of PyTorch's norms, as tools that replace or fold those would drop the activation.
    """

    _version = 2  # as PyTorch's, which reads it in a state dict

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        activation: Activation = "relu",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("activation", activation, ACTIVATIONS)
        (self.num_features,) = counts("num_features", num_features, 1)
        self.eps, self.momentum, self.affine, self.track_running_stats = eps, momentum, affine, track_running_stats
        self.activation = activation
        norm = torch.nn.BatchNorm1d(self.num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self._parameters.update(norm._parameters)
        self._buffers.update(norm._buffers)

    reset_running_stats: Any = _BatchNorm.reset_running_stats
    reset_parameters: Any = _BatchNorm.reset_parameters

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        y: Tensor = batch_norm(input, *arguments_of(self), activation=self.activation, residual=residual)
        return y

    def extra_repr(self) -> str:
        options = "eps", "momentum", "affine", "track_running_stats", "activation"
        return ", ".join([str(self.num_features), *(f"{name}={getattr(self, name)!r}" for name in options)])
