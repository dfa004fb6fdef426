"""What to time: the built-in suites, and the problems that a line stands for."""

from collections.abc import Iterable
from dataclasses import dataclass

from chanwise import _core
from chanwise._options.problem_line import fields_of, line_of, pass_of
from chanwise._problem_list import ProblemList

SUITES = (
    "layers",
    "quick",
    "large",
    "small",
    "1d",
    "3d",
    "sweep",
    "uneven",
    "causal",
    "int8",
    "regions",
    "correlation",
    "lookup",
    "windows",
    "pad",
    "local_share",
    "fused_wgrad",
)
_OTHER_SUITES = SUITES[SUITES.index("uneven") :]


@dataclass(frozen=True)
class Case:
    problems: ProblemList  # its passes
    name: str = ""
    count: int | None = None  # how often a model has it

    @property
    def label(self) -> str:
        fields = line_of({key: value for key, value in fields_of(self.problems[0]).items() if key != "pass"})
        name = self.name + (f" and {self.count - 1} more" if self.count and self.count > 1 else "")
        return (f"{name}: " if name else "") + fields.removeprefix("depthwise ")


def cases_of(problems: Iterable[_core.Problem]) -> list[Case]:
    """Neighbours that are passes of one layer make one case. Beside the single gradients, the joint one is left out."""
    cases: list[Case] = []
    for problem in problems:
        passes = list(map(pass_of, cases[-1].problems)) if cases else []
        if not cases or pass_of(problem) in (*passes, "forward") or _layer(problem) != _layer(cases[-1].problems[0]):
            cases.append(Case(ProblemList([_core.problem_line(problem)])))
        elif pass_of(problem) != "backward" or not {"grad_input", "grad_weight"} <= set(passes):
            cases[-1].problems.lines.append(_core.problem_line(problem))
    return cases


def _layer(problem: _core.Problem) -> dict[str, str]:
    """The fields that all its passes have."""
    own = (
        "pass",
        "bias",
        "residual",
        "activation",
        "derivative",
        "alpha",
        "beta",
        "gamma",
        "grad_first",
        "grad_second",
        "grad_pyramid",
        "grad_volume",
    )
    return {key: value for key, value in fields_of(problem).items() if key.partition(".")[0] not in own}


def passes_of(line: str) -> ProblemList:
    return cases_of(_core.parse_problems(line))[0].problems


def suite(name: str, on_gpu: bool) -> list[Case]:
    """The suite "layers" has the plain depthwise convolutions."""
    return [
        Case(passes_of(f"depthwise {fields} padding=same" if fields.startswith("input=") else fields), network)
        for suites, network, fields in (_GPU_LAYERS if on_gpu else _CPU_LAYERS)
        if name in suites.split() or (name == "layers" and suites not in _OTHER_SUITES)
    ]


_INT8 = "bias=yes weight_scales=yes output_scale=1024 dtype=int8"

# Detection, segmentation, serving and audio: tiny batches, odd or large planes, few channels.
_UNEVEN_LAYERS = (
    ("RepLKNet, COCO", "input=1x128x200x334 filter=31x31 dtype=float16"),
    ("RepLKNet, COCO", "input=2x512x50x84 filter=27x27 dtype=bfloat16 layout=last"),
    ("RepLKNet, ADE20K", "input=3x256x65x65 filter=29x29 dtype=bfloat16"),
    ("UniRepLKNet, COCO", "input=1x384x50x83 filter=13x13 dtype=float16 layout=last"),
    ("SLaK, ADE20K", "input=3x124x129x129 filter=5x51 dtype=bfloat16"),
    ("SegNeXt", "input=1x64x256x512 filter=21x1 dtype=float16 layout=last"),
    ("SegNeXt", "input=3x160x33x65 filter=1x21 dtype=float16"),
    ("VAN", "input=3x128x101x167 filter=7x7 dilation=3 dtype=bfloat16"),
    ("ConvMixer", "input=3x768x37x37 filter=9x9 dtype=bfloat16 layout=last"),
    ("SSIM", "input=1x3x1080x1920 filter=11x11"),
    ("Gaussian blur", "input=3x3x721x1281 filter=23x23 layout=last"),
    ("ConvNeXt, COCO", "input=1x96x200x334 filter=7x7 dtype=bfloat16 layout=last"),
    ("ConvNeXt, ADE20K", "input=3x384x41x41 filter=7x7 dtype=float16"),
    ("RTMDet", "input=1x128x160x160 filter=5x5 dtype=float16 layout=last"),
    ("EfficientDet", "input=3x88x97x97 filter=3x3 dtype=float16 layout=last"),
    ("EfficientNet-B4", "input=3x192x95x95 filter=5x5 stride=2 dtype=bfloat16"),
    ("DeepLab", "input=1x728x65x129 filter=3x3 dilation=2 dtype=float16"),
    ("ShuffleNetV2", "input=3x58x135x241 filter=3x3 stride=2 dtype=float16 layout=last"),
    ("MobileNetV3, video", "input=1x16x540x960 filter=3x3 dtype=float16 layout=last"),
    ("Restormer", "input=1x254x481x321 filter=3x3"),
    ("Conformer", "input=3x256x1499 filter=31 dtype=float16 layout=last"),
    ("QuartzNet", "input=1x512x3001 filter=75 dtype=float16"),
    ("Conv-TasNet", "input=3x512x3999 filter=3 dilation=128"),
    ("X3D", "input=3x54x13x91x91 filter=3x3x3 stride=1x2x2 dtype=float16 layout=last"),
    ("3D UX-Net", "input=1x48x49x49x49 filter=7x7x7 dtype=bfloat16"),
)

# The suites that have it, the network, and the layer.
_GPU_LAYERS = (
    *(("uneven", *layer) for layer in _UNEVEN_LAYERS),
    ("large", "RepLKNet", "input=64x128x56x56 filter=31x31 dtype=bfloat16"),
    ("large quick", "RepLKNet", "input=64x256x28x28 filter=29x29 dtype=bfloat16"),
    ("large", "RepLKNet", "input=64x512x14x14 filter=27x27 dtype=bfloat16"),
    ("large", "RepLKNet", "input=64x1024x7x7 filter=13x13 dtype=bfloat16"),
    ("large", "RepLKNet", "input=64x512x14x14 filter=27x27 dtype=bfloat16 layout=last"),
    ("large", "RepLKNet", "input=2x128x256x256 filter=31x31 dtype=bfloat16"),
    ("large", "RepLKNet", "input=64x512x14x14 filter=27x27 dtype=float32"),
    ("large quick", "UniRepLKNet", "input=128x192x28x28 filter=13x13 dtype=bfloat16 layout=last"),
    ("large", "SLaK", "input=64x124x56x56 filter=51x5 dtype=bfloat16"),
    ("small quick", "ConvNeXt", "input=128x96x56x56 filter=7x7 dtype=bfloat16 layout=last"),
    ("small", "ConvNeXt", "input=128x96x56x56 filter=7x7 dtype=float32 layout=last"),
    ("small", "EfficientNet", "input=128x240x28x28 filter=5x5 dtype=bfloat16 layout=last"),
    ("small", "MobileNet", "input=128x144x56x56 filter=3x3 dtype=bfloat16 layout=last"),
    ("small", "DeepLab", "input=16x2048x33x33 filter=3x3 dilation=12 dtype=bfloat16 layout=last"),
    ("1d", "Conformer", "input=64x512x1000 filter=31 dtype=bfloat16"),
    ("3d", "MedNeXt", "input=2x64x64x64x64 filter=5x5x5 dtype=float16"),
    *(("sweep", "", f"input=64x384x32x32 filter={taps}x{taps} dtype=bfloat16") for taps in (3, 7, 13, 21, 31)),
    ("causal", "Mamba", "causal input=8x4096x4096 filter=4 bias=yes activation=silu dtype=bfloat16"),
    ("causal", "Mamba-2", "causal input=8x4096x4096 filter=4 bias=yes activation=silu dtype=bfloat16 layout=last"),
    ("causal", "Mamba", "causal_update input=64x4096x1 filter=4 slots=4 bias=yes activation=silu dtype=bfloat16"),
    ("int8", "RepLKNet", f"input=64x128x56x56 filter=31x31 {_INT8}"),
    ("int8", "RepLKNet", f"input=64x512x14x14 filter=27x27 {_INT8}"),
    ("int8", "ConvNeXt", f"input=128x96x56x56 filter=7x7 {_INT8} layout=last"),
    ("int8", "MobileNet", f"input=128x144x56x56 filter=3x3 {_INT8} layout=last"),
    ("regions", "", "input=64x128x56x56 filter=3x3 labels=int32 dtype=float16"),
    ("regions", "", "input=64x128x56x56 filter=7x7 labels=uint8 dtype=float16 layout=last"),
    ("regions", "", "input=64x384x32x32 filter=13x13 labels=int32"),
    ("regions", "", "input=64x384x32x32 filter=31x31 labels=uint8"),
    *(
        ("correlation", network, f"correlation {fields} dtype={dtype}")
        for dtype in ("float16", "float32")
        for network, fields in (
            ("FlowNetC", "input=4x256x48x64 patch=21 patch_dilation=2"),
            ("PWC-Net", "input=8x32x96x128 patch=9"),
            ("PWC-Net", "input=8x96x24x32 patch=9"),
            ("", "input=2x256x256x256 patch=7"),
            ("GwcNet", "input=2x320x64x128 groups=40 patch=1x48 one_sided=yes mean=yes"),
            ("IGEV", "input=4x96x80x184 groups=8 patch=1x48 one_sided=yes mean=yes"),
        )
    ),
    ("lookup", "RAFT, Sintel", "lookup input=1x256x55x128 layout=last"),
    ("lookup", "RAFT, 1080p", "lookup input=1x256x135x240 layout=last"),
    ("lookup", "RAFT, 1080p", "lookup input=1x256x135x240 dtype=float16 layout=last"),
    ("lookup", "RAFT, training", "lookup input=6x256x46x62 layout=last"),
    ("lookup", "RAFT-Stereo", "lookup input=1x256x136x240 stereo=yes dtype=float16 layout=last"),
    ("lookup", "IGEV", "volume_lookup input=1x8x48x136x240 levels=2"),
    ("windows", "", "sliding_window input=32x64x56x56 window=3 padding=1 innermost=positions dtype=float16"),
    ("windows", "", "sliding_window input=32x64x56x56 window=3 padding=2 dilation=2 innermost=positions dtype=float16"),
    ("windows", "", "sliding_window input=16x32x56x56 window=7 padding=3 innermost=positions dtype=float16"),
    ("windows", "", "sliding_window input=32x64x56x56 window=3 padding=1 dtype=float16"),
    ("windows", "", "sliding_window input=32x64x56x56 window=3 padding=1 dtype=float16 layout=last"),
    ("pad", "", "pad input=64x256x56x56 padding=0x0x1x1 dtype=float16"),
    ("pad", "", "pad input=64x256x56x56 padding=0x0x3x3 mode=reflect dtype=float16"),
    ("pad", "", "pad input=64x256x56x56 padding=0x0x1x1 mode=replicate dtype=float16 layout=last"),
    ("pad", "", "pad input=4x3x2160x3840 padding=0x0x5x5 mode=circular"),
    *(
        ("local_share", "", f"local_share {fields} tiles=3 dtype=float16 layout={layout}")
        for layout in ("first", "last")
        for fields in (
            "input=64x128x24x24 outputs=128 filter=1",
            "input=64x128x24x24 outputs=128 filter=3 padding=1",
            "input=64x256x12x12 outputs=512 filter=3 stride=2 padding=1",
            "input=64x1024x3x3 outputs=1024 filter=3 padding=1",
            "input=64x256x48x48 outputs=256 filter=5 padding=2",
            "input=64x128x24x24 outputs=128 filter=7 padding=3",
        )
    ),
    *(
        ("fused_wgrad", "ResNet-50", f"fused_wgrad {fields} dtype=float16 layout=last")
        for fields in (
            "input=128x64x56x56 outputs=64 filter=3 padding=1",
            "input=128x64x56x56 outputs=256 filter=1",
            "input=128x128x28x28 outputs=128 filter=3 padding=1",
            "input=128x256x14x14 outputs=256 filter=3 padding=1",
            "input=128x512x7x7 outputs=2048 filter=1",
        )
    ),
)

_CPU_LAYERS = (
    *(("uneven", *layer) for layer in _UNEVEN_LAYERS),
    ("large", "RepLKNet", "input=2x128x56x56 filter=31x31"),
    ("large", "RepLKNet", "input=2x256x28x28 filter=29x29"),
    ("large quick", "RepLKNet", "input=2x512x14x14 filter=27x27"),
    ("large quick", "UniRepLKNet", "input=4x192x28x28 filter=13x13 layout=last"),
    ("large", "SLaK", "input=2x124x56x56 filter=51x5"),
    ("small quick", "ConvNeXt", "input=8x96x56x56 filter=7x7 layout=last"),
    ("small", "EfficientNet", "input=8x240x28x28 filter=5x5 layout=last"),
    ("small", "MobileNet", "input=8x144x56x56 filter=3x3"),
    ("small", "MobileNet", "input=8x144x56x56 filter=3x3 layout=last"),
    ("1d", "Conformer", "input=8x512x1000 filter=31"),
    ("3d", "MedNeXt", "input=1x32x32x32x32 filter=5x5x5"),
    *(("sweep", "", f"input=2x96x32x32 filter={taps}x{taps}") for taps in (3, 7, 13, 21, 31)),
    ("causal", "Mamba", "causal input=2x1536x1024 filter=4 bias=yes activation=silu"),
    ("causal", "Mamba-2", "causal input=2x1536x1024 filter=4 bias=yes activation=silu layout=last"),
    ("causal", "Mamba", "causal_update input=8x1536x1 filter=4 slots=4 bias=yes activation=silu"),
    ("int8", "MobileNet", f"input=8x144x56x56 filter=3x3 {_INT8} layout=last"),
    ("int8", "EfficientNet", f"input=8x240x28x28 filter=5x5 {_INT8} layout=last"),
    ("int8", "ConvNeXt", f"input=8x96x56x56 filter=7x7 {_INT8} layout=last"),
    ("int8", "UniRepLKNet", f"input=4x192x28x28 filter=13x13 {_INT8} layout=last"),
    ("int8", "RepLKNet", f"input=2x512x14x14 filter=27x27 {_INT8}"),
    ("regions", "", "input=4x64x56x56 filter=3x3 labels=int32"),
    ("regions", "", "input=2x96x32x32 filter=13x13 labels=uint8 layout=last"),
    ("correlation", "FlowNetC", "correlation input=1x256x48x64 patch=21 patch_dilation=2"),
    ("correlation", "PWC-Net", "correlation input=2x32x96x128 patch=9"),
    ("correlation", "PWC-Net", "correlation input=2x96x24x32 patch=9 layout=last"),
    ("correlation", "IGEV", "correlation input=1x96x80x184 groups=8 patch=1x48 one_sided=yes mean=yes"),
    ("correlation", "", "correlation input=1x64x64x64 patch=7 window=3 padding=1 measure=difference"),
    ("lookup", "RAFT", "lookup input=1x256x46x62 layout=last"),
    ("lookup", "RAFT-Stereo", "lookup input=1x256x48x96 stereo=yes layout=last"),
    ("lookup", "IGEV", "volume_lookup input=1x8x48x48x96 levels=2"),
    ("windows", "", "sliding_window input=4x64x56x56 window=3 padding=1 innermost=positions"),
    ("windows", "", "sliding_window input=1x32x56x56 window=7 padding=3 stride=2 innermost=positions"),
    ("windows", "", "sliding_window input=4x64x56x56 window=3 padding=1"),
    ("pad", "", "pad input=8x64x56x56 padding=0x0x1x1"),
    ("pad", "", "pad input=8x64x56x56 padding=0x0x3x3 mode=reflect"),
    ("pad", "", "pad input=8x64x56x56 padding=0x0x1x1 mode=replicate layout=last"),
    ("pad", "", "pad input=1x3x720x1280 padding=0x0x5x5 mode=circular"),
    ("local_share", "", "local_share input=8x128x24x24 outputs=128 filter=3 padding=1 tiles=3"),
    ("local_share", "", "local_share input=16x256x12x12 outputs=512 filter=3 stride=2 padding=1 tiles=3 layout=last"),
    ("fused_wgrad", "ResNet-50", "fused_wgrad input=8x64x56x56 outputs=64 filter=3 padding=1 layout=last"),
    ("fused_wgrad", "ResNet-50", "fused_wgrad input=8x512x7x7 outputs=2048 filter=1 layout=last"),
)
