"""chanwise in PyTorch: `accelerate()` for whole models, and each operator as a function with autograd."""

import torch

if torch.__version__ < "2.11.0.dev0":
    raise ImportError(f"chanwise.torch needs PyTorch 2.11 or newer, but this is PyTorch {torch.__version__}")

from chanwise._arrays.pack import pack_offsets
from chanwise.torch import nn, quantization
from chanwise.torch._accelerate.explain import explain
from chanwise.torch._accelerate.model import accelerate
from chanwise.torch._distributed import all_reduce_gradients, broadcast_parameters
from chanwise.torch._ops import causal_aliases as _causal_aliases  # noqa: F401 (It defines operators.)
from chanwise.torch._ops import causal_formula as _causal_formula  # noqa: F401 (It decomposes them.)
from chanwise.torch._ops.batch_norm import batch_norm
from chanwise.torch._ops.causal import causal_conv, gated_causal_conv
from chanwise.torch._ops.causal_update import causal_conv_update
from chanwise.torch._ops.correlation import correlation, correlation_sample, group_correlation
from chanwise.torch._ops.dense_conv import fused_wgrad, local_share
from chanwise.torch._ops.depthwise_block import depthwise_block
from chanwise.torch._ops.depthwise_functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    depthwise_conv,
)
from chanwise.torch._ops.gate import gate, glu
from chanwise.torch._ops.gather_functional import fold, pad, sliding_window, sliding_window_transpose, unfold
from chanwise.torch._ops.layer_norm import layer_norm
from chanwise.torch._ops.lookup_functional import CorrBlock, correlation_lookup, correlation_pyramid, volume_lookup
from chanwise.torch._ops.pack import pack, unpack, unpack_into
from chanwise.torch._ops.quantized_conv import quantized_conv2d
from chanwise.torch._ops.quantized_depthwise import quantized_depthwise
from chanwise.torch._override import disable, enable, enabled
from chanwise.torch._plain.model import plain
from chanwise.torch._profile import profile
from chanwise.torch._rewrite.filter import merge_branches
from chanwise.torch._rewrite.folding import fold_batch_norm
from chanwise.torch._rewrite.fuse import fuse
from chanwise.torch.quantization import convert, prepare_qat

__all__ = [
    "CorrBlock",
    "accelerate",
    "all_reduce_gradients",
    "batch_norm",
    "broadcast_parameters",
    "causal_conv",
    "causal_conv_update",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "correlation",
    "correlation_lookup",
    "correlation_pyramid",
    "correlation_sample",
    "depthwise_block",
    "depthwise_conv",
    "disable",
    "enable",
    "enabled",
    "explain",
    "fold",
    "fold_batch_norm",
    "fuse",
    "fused_wgrad",
    "gate",
    "gated_causal_conv",
    "glu",
    "group_correlation",
    "layer_norm",
    "local_share",
    "merge_branches",
    "nn",
    "pack",
    "pack_offsets",
    "pad",
    "plain",
    "prepare_qat",
    "profile",
    "quantization",
    "quantized_conv2d",
    "quantized_depthwise",
    "sliding_window",
    "sliding_window_transpose",
    "unfold",
    "unpack",
    "unpack_into",
    "volume_lookup",
]
