"""The operators for JAX, with the channels last. They work under jit, grad, jvp, vmap and sharding."""

import jax

if jax.__version_info__ < (0, 9):
    raise ImportError(f"chanwise.jax needs JAX 0.9 or newer, and so Python 3.11, but this is JAX {jax.__version__}")

from chanwise.jax._batch_norm import batch_norm
from chanwise.jax._causal import causal_conv, causal_conv_update
from chanwise.jax._correlation import correlation, correlation_sample, group_correlation
from chanwise.jax._dense_conv import fused_wgrad, local_share
from chanwise.jax._depthwise import depthwise_conv, quantized_depthwise
from chanwise.jax._depthwise_block import depthwise_block
from chanwise.jax._gate import gate, glu
from chanwise.jax._gather import fold, pad, sliding_window, sliding_window_transpose, unfold
from chanwise.jax._layer_norm import layer_norm
from chanwise.jax._lookup import correlation_lookup, correlation_pyramid, volume_lookup

__all__ = [
    "batch_norm",
    "causal_conv",
    "causal_conv_update",
    "correlation",
    "correlation_lookup",
    "correlation_pyramid",
    "correlation_sample",
    "depthwise_block",
    "depthwise_conv",
    "fold",
    "fused_wgrad",
    "gate",
    "glu",
    "group_correlation",
    "layer_norm",
    "local_share",
    "pad",
    "quantized_depthwise",
    "sliding_window",
    "sliding_window_transpose",
    "unfold",
    "volume_lookup",
]
