"""Fast depthwise convolutions on NumPy and DLPack arrays. For autograd and whole models, see `chanwise.torch`."""

from chanwise import _core, _nvrtc
from chanwise._causal import causal_conv, causal_conv_grad, causal_conv_update
from chanwise._depthwise import depthwise_conv, depthwise_conv_grad_input, depthwise_conv_grad_weight
from chanwise._tune import tune

__all__ = [
    "causal_conv",
    "causal_conv_grad",
    "causal_conv_update",
    "counters",
    "depthwise_conv",
    "depthwise_conv_grad_input",
    "depthwise_conv_grad_weight",
    "tune",
]

_nvrtc.add_wheel_folders()


def counters() -> dict[str, int]:
    """How often each algorithm has run in this process. Calls handed back to PyTorch count under "torch"."""
    return _core.counters()
