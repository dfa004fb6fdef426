"""Depthwise convolution and other window operators on NumPy and DLPack arrays. For autograd, see `chanwise.torch`."""

from pathlib import Path as _Path

from chanwise import _core, _wheels
from chanwise._arrays.batch_norm import batch_norm, batch_norm_grad
from chanwise._arrays.causal import causal_conv, causal_conv_grad, causal_conv_update
from chanwise._arrays.correlation import (
    correlation,
    correlation_grad,
    correlation_sample,
    correlation_sample_grad,
    group_correlation,
    group_correlation_grad,
)
from chanwise._arrays.dense_conv import fused_wgrad, local_share, local_share_grad_input, local_share_grad_weight
from chanwise._arrays.depthwise import depthwise_conv, depthwise_conv_grad_input, depthwise_conv_grad_weight
from chanwise._arrays.depthwise_block import depthwise_block, depthwise_block_grad
from chanwise._arrays.gate import gate, gate_grad, glu, glu_grad
from chanwise._arrays.layer_norm import layer_norm, layer_norm_grad
from chanwise._arrays.lookup import (
    correlation_lookup,
    correlation_lookup_grad,
    correlation_pyramid,
    volume_lookup,
    volume_lookup_grad,
)
from chanwise._arrays.pack import pack, pack_offsets, unpack, unpack_into
from chanwise._arrays.pad import pad, pad_grad
from chanwise._arrays.quantized_depthwise import quantized_depthwise
from chanwise._arrays.sliding_window import fold, sliding_window, sliding_window_transpose, unfold
from chanwise._tune import tune

__all__ = [
    "batch_norm",
    "batch_norm_grad",
    "causal_conv",
    "causal_conv_grad",
    "causal_conv_update",
    "correlation",
    "correlation_grad",
    "correlation_lookup",
    "correlation_lookup_grad",
    "correlation_pyramid",
    "correlation_sample",
    "correlation_sample_grad",
    "counters",
    "depthwise_block",
    "depthwise_block_grad",
    "depthwise_conv",
    "depthwise_conv_grad_input",
    "depthwise_conv_grad_weight",
    "fold",
    "fused_wgrad",
    "gate",
    "gate_grad",
    "get_include",
    "get_library_dir",
    "glu",
    "glu_grad",
    "group_correlation",
    "group_correlation_grad",
    "layer_norm",
    "layer_norm_grad",
    "local_share",
    "local_share_grad_input",
    "local_share_grad_weight",
    "pack",
    "pack_offsets",
    "pad",
    "pad_grad",
    "quantized_depthwise",
    "set_batch_invariant",
    "sliding_window",
    "sliding_window_transpose",
    "tune",
    "unfold",
    "unpack",
    "unpack_into",
    "volume_lookup",
    "volume_lookup_grad",
]

_wheels.add_wheel_folders()


def counters() -> dict[str, int]:
    """How often each algorithm has run in this process. Calls that fell back to PyTorch count under "torch"."""
    return _core.counters()


def get_include() -> str:
    """The folder that holds chanwise/chanwise.h, the C interface."""
    return str(_Path(_core.__file__).parent / "include")


def get_library_dir() -> str:
    """The folder that holds the shared libraries, and below it the files for pkg-config and CMake."""
    return str(_Path(_core.__file__).parent / "lib")


def set_batch_invariant(on: bool) -> None:
    """While on, an image's results have the same bits in a batch of any size. On a GPU that takes slower kernels.

    It holds for the whole process: for arrays, PyTorch and JAX, on every thread.
    """
    if not isinstance(on, bool):
        raise TypeError(f"on must be True or False, but is {on!r}")
    _core.set_batch_invariant(on)
