"""The rows and the columns of the tables."""

from typing import NamedTuple

# Each column's key, and its title.
TRAINING = {
    "eager": "PyTorch",
    "compile": "`torch.compile`",
    "chanwise": "`cw.accelerate`",
    "compile+chanwise": "`torch.compile` with `cw.enable()`",
}
INFERENCE = {"eager": "PyTorch", "compile": "`torch.compile`", "chanwise": "`cw.fuse`"}
OPERATORS = {"eager": "PyTorch", "compile": "`torch.compile`", "chanwise": "chanwise"}
CONVOLUTIONS = {"eager": "PyTorch", "chanwise": "chanwise"}


class Network(NamedTuple):
    name: str
    timm_name: str | None  # timm has no RepLKNet
    batch: int  # in training


NETWORKS = (
    Network("MobileNetV2", "mobilenetv2_100", 256),
    Network("EfficientNet-B0", "efficientnet_b0", 256),
    Network("ConvNeXt-T", "convnext_tiny", 128),
    Network("RepLKNet-31B", None, 64),
)
INFERENCE_BATCH = 128

# Depthwise convolutions with "same" padding, by their problem lines.
LAYERS = {
    f"depthwise {fields} padding=same": network
    for network, fields in (
        ("MobileNet", "input=128x144x56x56 filter=3x3 dtype=bfloat16 layout=last"),
        ("EfficientNet", "input=128x240x28x28 filter=5x5 dtype=bfloat16 layout=last"),
        ("ConvNeXt", "input=128x96x56x56 filter=7x7 dtype=bfloat16 layout=last"),
        ("ConvNeXt", "input=128x96x56x56 filter=7x7 dtype=float32 layout=last"),
        ("UniRepLKNet", "input=128x192x28x28 filter=13x13 dtype=bfloat16 layout=last"),
        ("RepLKNet", "input=64x512x14x14 filter=27x27 dtype=bfloat16 layout=last"),
        ("RepLKNet", "input=64x128x56x56 filter=31x31 dtype=bfloat16"),
        ("RepLKNet", "input=64x128x56x56 filter=31x31 dtype=int8 bias=yes weight_scales=yes output_scale=1024"),
        ("RepLKNet, detection", "input=1x128x200x334 filter=31x31 dtype=float16"),
        ("SLaK", "input=64x124x56x56 filter=51x5 dtype=bfloat16"),
        ("Conformer", "input=64x512x1000 filter=31 dtype=bfloat16"),
        ("MedNeXt", "input=2x64x64x64x64 filter=5x5x5 dtype=float16"),
    )
}

# The other operators, by their titles. The line gives the sizes and the floor, and operators.py the calls.
_LAST = "dtype=bfloat16 layout=last"
OPERATOR_LINES = {
    "Batch norm and ReLU6": f"norm input=256x96x56x56 activation=relu6 {_LAST}",
    "Depthwise block, 3x3 with ReLU6": (
        f"depthwise_block input=128x144x56x56 filter=3x3 padding=1 before=relu6 after=relu6 convolved=yes {_LAST}"
    ),
    "Layer norm": f"layer_norm input=128x96x56x56 weight=yes bias=yes {_LAST}",
    "Squeeze-and-excitation's gate": f"gate input=256x96x56x56 gate=256x96x1x1 activation=sigmoid {_LAST}",
    "Causal convolution, width 4, SiLU": "causal input=8x4096x4096 filter=4 bias=yes activation=silu dtype=bfloat16",
    "Correlation, 9x9 patch": "correlation input=8x32x96x128 patch=9 dtype=float16",
    "`unfold`, 3x3": "sliding_window input=32x64x56x56 window=3 padding=1 innermost=positions dtype=float16",
    "`pad` by 3, reflect": "pad input=64x256x56x56 padding=0x0x3x3 mode=reflect dtype=float16",
    "Local-share convolution, 3x3 with 9 tiles": (
        "local_share input=64x128x24x24 outputs=128 filter=3 padding=1 tiles=3 dtype=float16 layout=last"
    ),
}

# Calls whose time is CPU overhead. Each is timed without and with its backward pass.
OVERHEAD = {
    "dense": "A dense convolution, under `enable()`",
    "depthwise": "A depthwise convolution, under `enable()`",
    "function": "The same through `cw.conv2d`",
}
