"""What to time: the built-in suites, and the problems that a line stands for."""

from dataclasses import dataclass

from chanwise import _core


@dataclass(frozen=True)
class Case:
    label: str
    problems: list[_core.Depthwise]  # its passes


def case_of(line: str, name: str = "") -> Case:
    """A line that names no pass stands for all three. Raises ValueError if it is not a valid problem."""
    if not isinstance(given := _core.parse_problem(line), _core.Depthwise):
        raise ValueError("only depthwise lines can be benchmarked")
    if given.which == _core.Pass.backward:
        raise ValueError("the two gradients are benchmarked singly, as pass=grad_input and pass=grad_weight")
    if _core.least_work(given)[1] == 0:
        raise ValueError("the problem has no products to time")
    passes = _core.parse_problems(line)
    problems = [one for one in passes if isinstance(one, _core.Depthwise) and one.which != _core.Pass.backward]
    return Case((f"{name}: " if name else "") + " ".join(line.split()[1:]), problems)


def suite(on_gpu: bool, quick: bool) -> list[Case]:
    return [
        case_of(f"depthwise {words} padding=same", name)
        for name, words, in_quick in (_GPU_LAYERS if on_gpu else _CPU_LAYERS)
        if in_quick or not quick
    ]


# The network, the layer, and whether the quick suite has it.
_GPU_LAYERS = (
    ("RepLKNet", "input=64x128x56x56 filter=31x31 dtype=bfloat16", False),
    ("RepLKNet", "input=64x256x28x28 filter=29x29 dtype=bfloat16", True),
    ("RepLKNet", "input=64x512x14x14 filter=27x27 dtype=bfloat16", False),
    ("RepLKNet", "input=64x1024x7x7 filter=13x13 dtype=bfloat16", False),
    ("RepLKNet", "input=64x512x14x14 filter=27x27 dtype=bfloat16 layout=last", False),
    ("RepLKNet", "input=2x128x256x256 filter=31x31 dtype=bfloat16", False),
    ("RepLKNet", "input=64x512x14x14 filter=27x27 dtype=float32", False),
    ("UniRepLKNet", "input=128x192x28x28 filter=13x13 dtype=bfloat16 layout=last", True),
    ("SLaK", "input=64x124x56x56 filter=51x5 dtype=bfloat16", False),
    ("ConvNeXt", "input=128x96x56x56 filter=7x7 dtype=bfloat16 layout=last", True),
    ("ConvNeXt", "input=128x96x56x56 filter=7x7 dtype=float32 layout=last", False),
    ("EfficientNet", "input=128x240x28x28 filter=5x5 dtype=bfloat16 layout=last", False),
    ("MobileNet", "input=128x144x56x56 filter=3x3 dtype=bfloat16 layout=last", False),
    ("DeepLab", "input=16x2048x33x33 filter=3x3 dilation=12 dtype=bfloat16 layout=last", False),
    ("Conformer", "input=64x512x1000 filter=31 dtype=bfloat16", False),
    ("MedNeXt", "input=2x64x64x64x64 filter=5x5x5 dtype=float16", False),
    *(("sweep", f"input=64x384x32x32 filter={taps}x{taps} dtype=bfloat16", False) for taps in (3, 7, 13, 21, 31)),
)

_CPU_LAYERS = (
    ("RepLKNet", "input=2x128x56x56 filter=31x31", False),
    ("RepLKNet", "input=2x256x28x28 filter=29x29", False),
    ("RepLKNet", "input=2x512x14x14 filter=27x27", True),
    ("UniRepLKNet", "input=4x192x28x28 filter=13x13 layout=last", True),
    ("SLaK", "input=2x124x56x56 filter=51x5", False),
    ("ConvNeXt", "input=8x96x56x56 filter=7x7 layout=last", True),
    ("EfficientNet", "input=8x240x28x28 filter=5x5 layout=last", False),
    ("MobileNet", "input=8x144x56x56 filter=3x3", False),
    ("MobileNet", "input=8x144x56x56 filter=3x3 layout=last", False),
    ("Conformer", "input=8x512x1000 filter=31", False),
    ("MedNeXt", "input=1x32x32x32x32 filter=5x5x5", False),
)
