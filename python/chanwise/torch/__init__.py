"""chanwise in PyTorch: `enable()` for whole models, and stand-ins for the convolutions of torch.nn.functional."""

from chanwise.torch import nn
from chanwise.torch._causal import causal_conv
from chanwise.torch._functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    depthwise_conv,
)
from chanwise.torch._override import disable, enable, enabled
from chanwise.torch._profile import profile

__all__ = [
    "causal_conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "depthwise_conv",
    "disable",
    "enable",
    "enabled",
    "nn",
    "profile",
]
