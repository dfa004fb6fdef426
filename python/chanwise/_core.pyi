"""The extension module, built from python/bindings. Pointers and streams are integers; a `gpu` of None is the CPU."""

import enum
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias, overload

# arrays.cpp

class DType(enum.Enum):
    float16 = 0
    bfloat16 = 1
    float32 = 2
    float64 = 3
    int32 = 4
    int8 = 5
    uint8 = 6
    int16 = 7
    uint16 = 8
    uint32 = 9
    int64 = 10
    uint64 = 11

class View:
    @property
    def dtype(self) -> DType: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def alignment(self) -> int: ...
    def with_axis(self, axis: int, /) -> View: ...  # a new one, of size 1
    def split_axis(self, axis: int, sizes: Sequence[int], /) -> View: ...
    def transposed(self, axes: Sequence[int], /) -> View: ...

class Array:
    @property
    def view(self) -> View: ...
    @property
    def gpu(self) -> int | None: ...
    @property
    def address(self) -> int: ...

def borrow(name: str, source: object, written: bool, bfloat16_bits: bool = False) -> Array: ...

# depthwise.cpp

class Pass(enum.Enum):
    forward = 0
    grad_input = 1
    grad_weight = 2
    backward = 3

class Mode(enum.Enum):
    correlation = 0
    convolution = 1

class PaddingMode(enum.Enum):
    zeros = 0
    reflect = 1
    replicate = 2
    circular = 3

class Activation(enum.Enum):
    identity = 0
    relu = 1
    sigmoid = 2
    hswish = 3
    silu = 4

class Epilogue:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self, activation: Activation, alpha: float, beta: float, gamma: float, derivative: bool, /
    ) -> None: ...

class Window:
    def __init__(
        self, stride: Sequence[int], dilation: Sequence[int], pad_before: Sequence[int], pad_after: Sequence[int], /
    ) -> None: ...
    @property
    def stride(self) -> tuple[int, ...]: ...
    @property
    def dilation(self) -> tuple[int, ...]: ...
    @property
    def pad_before(self) -> tuple[int, ...]: ...
    @property
    def pad_after(self) -> tuple[int, ...]: ...

class Regions:
    def __init__(self, input: View, output: View, /) -> None: ...

class Quantization:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self, input: float, weight: float, residual: float, output: float, weight_scales: View | None
    ) -> None: ...

class Depthwise:
    def __init__(
        self,
        which: Pass,
        input: View,
        weight: View,
        output: View,
        bias: View | None,
        window: Window,
        mode: Mode,
        padding_mode: PaddingMode,
        transposed: bool,
        residual: View | None,
        epilogue: Epilogue,
        regions: Regions | None,
        quantization: Quantization,
    ) -> None: ...
    @property
    def which(self) -> Pass: ...
    @property
    def input(self) -> View: ...
    @property
    def weight(self) -> View: ...
    @property
    def output(self) -> View: ...
    @property
    def bias(self) -> View | None: ...
    @property
    def window(self) -> Window: ...
    @property
    def padding_mode(self) -> PaddingMode: ...
    @property
    def transposed(self) -> bool: ...
    @property
    def regions(self) -> Regions | None: ...
    @property
    def output_padding(self) -> tuple[int, ...]: ...
    @property
    def is_fused(self) -> bool: ...

def depthwise_output_shape(input: Sequence[int], weight: Sequence[int], window: Window, /) -> tuple[int, ...]: ...
def depthwise_transposed_output_shape(
    input: Sequence[int], weight: Sequence[int], window: Window, output_padding: Sequence[int], /
) -> tuple[int, ...]: ...
def with_same_padding(input: Sequence[int], weight: Sequence[int], window: Window, /) -> Window: ...

# causal.cpp

class CausalGradients:
    def __init__(self, input: View, weight: View, bias: View | None, initial_states: View | None, /) -> None: ...

# Both take the fields of their structs in chanwise/causal.h.
class Causal:
    def __init__(self, *fields: View | CausalGradients | Activation | None) -> None: ...

class CausalUpdate:
    def __init__(self, *fields: View | Activation | None) -> None: ...

def install_torch_causal_kernels() -> None: ...

# correlation.cpp

class Correlation:
    def __init__(
        self,
        first: View,
        second: View,
        output: View,
        first_gradient: View | None,
        second_gradient: View | None,
        pairs: Sequence[int],
        difference: bool,
        mean: bool,
        /,
    ) -> None: ...

def install_torch_correlation_kernels() -> None: ...

# remap.cpp

class SlidingWindow:
    def __init__(self, backward: bool, input: View, output: View, window: Window, /) -> None: ...

class Pad:
    def __init__(
        self,
        backward: bool,
        input: View,
        output: View,
        before: Sequence[int],
        after: Sequence[int],
        mode: PaddingMode,
        value: float,
        /,
    ) -> None: ...

def pad_output_shape(input: Sequence[int], before: Sequence[int], after: Sequence[int], /) -> tuple[int, ...]: ...
def install_torch_remap_kernels() -> None: ...

# mixing.cpp

class LocalShare:
    def __init__(self, which: Pass, input: View, weight: View, output: View, window: Window, mode: Mode, /) -> None: ...

class FusedWgrad:
    def __init__(
        self,
        input: View,
        weight: View,
        output: View,
        scale: View,
        bias: View,
        previous: View | None,
        window: Window,
        alpha: float,
        beta: float,
        /,
    ) -> None: ...

def local_share_output_shape(input: Sequence[int], weight: Sequence[int], window: Window, /) -> tuple[int, ...]: ...
def install_torch_mixing_kernels() -> None: ...
def install_torch_norm_relu_kernels() -> None: ...

# pack.cpp

class PackPlan:
    def __init__(
        self, element_bytes: int, counts: Sequence[int], offsets: Sequence[int] | None, gpu: int | None, splits: bool
    ) -> None: ...
    @property
    def size(self) -> int: ...
    @property
    def workspace_bytes(self) -> int: ...
    def run(self, addresses: Sequence[int], workspace: int, stream: int, /) -> None: ...  # the buffer's comes first

def pack_offsets(element_bytes: int, counts: Sequence[int], alignment: int, /) -> list[int]: ...
def is_contiguous(view: View, /) -> bool: ...
def install_torch_pack_kernels() -> None: ...

# plan.cpp

Problem: TypeAlias = Depthwise | Causal | CausalUpdate | Correlation | SlidingWindow | Pad | LocalShare | FusedWgrad

class Plan:
    def __init__(self, problem: Problem, gpu: int | None, algorithm: str, allow_split: bool = False) -> None: ...
    @property
    def algorithm(self) -> str: ...
    @property
    def workspace_bytes(self) -> int: ...
    def run(self, addresses: Sequence[int], workspace: int, stream: int, /) -> None: ...

class Candidate:
    @property
    def algorithm(self) -> str: ...
    @property
    def refusal(self) -> str: ...
    @property
    def estimate_us(self) -> float: ...
    @property
    def workspace_bytes(self) -> int: ...

def explain(problem: Problem, card: Gpu | None, allow_split: bool) -> list[Candidate]: ...
def precompile(problem: Problem, card: Gpu, folder: Path, /) -> int: ...  # the number of new kernels
def parse_problem(line: str, /) -> Problem: ...
def problem_line(problem: Problem, /) -> str: ...
def operands(problem: Problem, /) -> dict[int, tuple[str, View, bool]]: ...  # by slot: name, view, whether written
def least_work(problem: Problem, /) -> tuple[float, float]: ...  # bytes, multiply-adds
def counters() -> dict[str, int]: ...
def count_hand_back() -> None: ...

# tune.cpp

def parse_problems(text: str, /) -> list[Problem]: ...
def used_problems(gpu: int | None) -> list[Problem]: ...
def tuning_file(gpu: int, /) -> Path: ...
def tune(problem: Problem, gpu: int, /) -> tuple[str, str, float, float]: ...  # the fields of chanwise::Tuned

# cuda.cpp

class Gpu:
    @property
    def name(self) -> str: ...
    @property
    def architecture(self) -> int: ...
    @property
    def multiprocessors(self) -> int: ...
    @property
    def cycles_per_us(self) -> float: ...

class GpuMemory:
    def __init__(self, gpu: int, size: int, /) -> None: ...
    @property
    def address(self) -> int: ...
    def upload(self, host_address: int, /) -> None: ...
    def download(self, host_address: int, /) -> None: ...

def add_nvrtc_folder(folder: bytes, /) -> None: ...
def find_nvrtc(architecture: int, /) -> tuple[str, Path]: ...  # its version and its file
def cache_folder() -> Path | None: ...
def driver_major_version() -> int | None: ...
def known_cards() -> list[Gpu]: ...
def gpu_count() -> int: ...
def describe_gpu(gpu: int, /) -> Gpu: ...
def synchronize(gpu: int, /) -> None: ...
def copy_async(to: int, source: int, size: int, stream: int, /) -> None: ...
def time_us(gpu: int, calls: int, enqueue: Callable[[int, int], None], /) -> float: ...

# jax/handlers.cpp

def xla_handlers() -> dict[str, object]: ...  # capsules, by platform

# torch/override.cpp

def install_torch_depthwise_kernels() -> None: ...
def last_torch_refusal() -> str: ...
def use_torch_threads() -> None: ...
def install_torch_override() -> None: ...
def remove_torch_override() -> None: ...
def has_torch_override() -> bool: ...
def take_slow_problems(take: bool, /) -> None: ...
