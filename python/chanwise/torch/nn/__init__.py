"""The operators as layers."""

from chanwise.torch.nn._batch_norm import BatchNormAct
from chanwise.torch.nn._depthwise import DepthwiseConv1d, DepthwiseConv2d, DepthwiseConv3d
from chanwise.torch.nn._depthwise_block import DepthwiseBlock
from chanwise.torch.nn._layer_norm import LayerNorm
from chanwise.torch.nn._local_share import LocalShare2d
from chanwise.torch.nn._norm_relu_conv import NormReluConv2d

__all__ = [
    "BatchNormAct",
    "DepthwiseBlock",
    "DepthwiseConv1d",
    "DepthwiseConv2d",
    "DepthwiseConv3d",
    "LayerNorm",
    "LocalShare2d",
    "NormReluConv2d",
]

# Pickles name the layers by this module, whichever file holds them.
for _name in __all__:
    globals()[_name].__module__ = __name__
