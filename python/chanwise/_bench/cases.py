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
    problems = [problem for problem in _core.parse_problems(line) if isinstance(problem, _core.Depthwise)]
    return Case((f"{name}: " if name else "") + " ".join(line.split()[1:]), problems)


def suite(on_gpu: bool, quick: bool) -> list[Case]:
    dtype = "bfloat16" if on_gpu else "float32"
    return [
        case_of(f"depthwise {words} padding=same dtype={dtype}", name)
        for name, words, in_quick in (_GPU_LAYERS if on_gpu else _CPU_LAYERS)
        if in_quick or not quick
    ]


# The network, the layer, and whether the quick suite has it.
_GPU_LAYERS = (
    ("RepLKNet", "input=64x128x56x56 filter=31x31", False),
    ("RepLKNet", "input=64x256x28x28 filter=29x29", True),
    ("RepLKNet", "input=64x512x14x14 filter=27x27", True),
    ("RepLKNet", "input=64x1024x7x7 filter=13x13", False),
    ("RepLKNet", "input=64x128x56x56 filter=31x31 layout=last", False),
    ("RepLKNet", "input=64x512x14x14 filter=27x27 layout=last", False),
    ("RepLKNet", "input=2x128x256x256 filter=31x31", False),
    ("UniRepLKNet", "input=128x384x14x14 filter=13x13", False),
    ("UniRepLKNet", "input=128x192x28x28 filter=13x13 layout=last", True),
    ("SLaK", "input=64x124x56x56 filter=51x5", False),
    ("SLaK", "input=64x124x56x56 filter=5x51", False),
    *(
        ("sweep", f"input=64x384x32x32 filter={taps}x{taps} layout={layout}", False)
        for layout in ("first", "last")
        for taps in (9, 13, 21, 31)
    ),
    ("sweep", "input=64x384x64x64 filter=31x31 stride=2", False),
)

# The same layers with few images and channels.
_CPU_LAYERS = (
    ("RepLKNet", "input=2x8x56x56 filter=31x31", False),
    ("RepLKNet", "input=2x16x28x28 filter=29x29", True),
    ("RepLKNet", "input=2x32x14x14 filter=27x27", True),
    ("RepLKNet", "input=2x64x7x7 filter=13x13", False),
    ("RepLKNet", "input=2x32x14x14 filter=27x27 layout=last", False),
    ("UniRepLKNet", "input=2x16x28x28 filter=13x13 layout=last", True),
    ("SLaK", "input=2x8x56x56 filter=51x5", False),
    ("SLaK", "input=2x8x56x56 filter=5x51", False),
    *(("sweep", f"input=2x16x32x32 filter={taps}x{taps}", False) for taps in (9, 13, 21, 31)),
)
