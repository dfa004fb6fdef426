"""PyTorch's time for the same problems."""

import contextlib
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from chanwise import _core
from chanwise._bench import lookup
from chanwise._bench.machines import Rates, calls_per_graph, wall_us
from chanwise._bench.plain import expression_of, regrouped_filters
from chanwise._options.problem_line import Fields, axis_values, fields_of, padding_pairs, views_of

# Beyond this the CPU overhead of a call is negligible, and a graph of many would only lengthen the benchmark.
_LONG_US = 2000

# Which operands of a plain expression each pass differentiates by.
_LEAVES = {
    "forward": slice(0),
    "backward": slice(2),
    **dict.fromkeys(("grad_input", "grad_first"), slice(1)),
    **dict.fromkeys(("grad_weight", "grad_second"), slice(1, 2)),
}

_FUSED = {"residual", "activation", "derivative", "alpha", "beta", "gamma"}

Call = Callable[[int], object]


class Peer:
    def __init__(self, gpu: int | None) -> None:
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self.name = f"PyTorch {torch.__version__}"

    def is_usable(self) -> bool:
        return self._device.type == "cpu" or torch.cuda.is_available()

    def rates(self) -> Rates:
        """Of a GPU. An elementwise kernel streams faster than the driver copies, so a copy's time would be no floor."""
        side = 8192
        dtype = torch.bfloat16 if torch.cuda.get_device_capability(self._device) >= (8, 0) else torch.float16
        matrix = torch.randn(side, side, dtype=dtype, device=self._device)
        source, target = torch.randn(2, 1 << 27, dtype=torch.float32, device=self._device)
        with torch.cuda.device(self._device):
            streamed = 2 * source.nbytes / gpu_us(lambda _: torch.neg(source, out=target), 1)
            return Rates(streamed, side**3 / gpu_us(lambda _: matrix @ matrix, 1), "16-bit, measured with PyTorch")

    def time_us(self, problem: _core.Problem, rotations: int) -> float | None:
        """On a GPU, the faster of cuDNN in benchmark mode and PyTorch's own kernels. None if it has no plain way."""
        fields, views = fields_of(problem), views_of(problem)
        if fields[""].endswith("lookup"):
            return self._turns_us(lambda: lookup.turn_of(fields, views, self._device), 1)
        if fields[""] != "depthwise" or "labels" in fields:
            return self._plain_us(fields, views, rotations)
        if fields["dtype"] == "int8":
            return self._quantized_us(fields, views)
        lopsided = "transposed" in fields and ":" in fields.get("padding", "")
        if fields.keys() & _FUSED or fields.get("bias") == "full" or "padding_mode" in fields or lopsided:
            return None
        call = self._call_for(fields, views, rotations)
        if self._device.type == "cpu":
            return wall_us(lambda: call(0))
        times = []
        for use_cudnn in (True, False):
            with torch.cuda.device(self._device), _benchmarking(use_cudnn):
                times.append(gpu_us(call, rotations))
        return min(times)

    def _quantized_us(self, fields: Fields, views: dict[str, _core.View]) -> float | None:
        """Of its default engine, which runs on the CPU and takes unsigned inputs."""
        input, weight, filters = views["input"], views["weight"], views["weight"].shape[0]
        is_plain = "padding_mode" not in fields and "transposed" not in fields and ":" not in fields.get("padding", "")
        if self._device.type != "cpu" or len(input.shape) != 4 or not is_plain:
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that quantised tensors are deprecated
            x = torch.quantize_per_tensor(self._random(input, input.shape).float(), 1.0, 128, torch.quint8)
            w = torch.quantize_per_channel(
                torch.randn(weight.shape),
                torch.ones(filters),
                torch.zeros(filters, dtype=torch.int64),
                0,
                torch.qint8,
            )
        window = (axis_values(fields, key, 2) for key in ("stride", "padding", "dilation"))
        packed = torch.ops.quantized.conv2d_prepack(w, None, *window, x.shape[1])
        return wall_us(lambda: torch.ops.quantized.conv2d(x, packed, 1.0, 128))

    def _plain_us(self, fields: Fields, views: dict[str, _core.View], rotations: int) -> float | None:
        reads_output = fields[""] == "fused_wgrad"
        views = {
            name: view for name, view in views.items() if (name != "output" or reads_output) and "grad" not in name
        }
        first = next(iter(views.values()))
        if (
            fields[""].startswith(("causal", "pyramid"))
            or "int" in first.dtype.name
            or (forward := expression_of(fields, len(first.shape))) is None
        ):
            return None
        leaves = _LEAVES[fields.get("pass", "forward")]

        def turn() -> Callable[[], object]:
            tensors = [self._random(view, view.shape) for view in views.values()]
            if fields[""] == "local_share":
                tensors[1] = regrouped_filters(tensors[1], "layout" in fields)
            wanted = [tensor.requires_grad_() for tensor in tensors[leaves]]
            if not wanted:
                return lambda: forward(*tensors)
            dy = torch.randn_like(y := forward(*tensors))
            return lambda: torch.autograd.grad(y, wanted, dy, retain_graph=True)

        return self._turns_us(turn, rotations)

    def _turns_us(self, turn: Callable[[], Callable[[], object]], rotations: int) -> float | None:
        """`turn` makes a call with operands of its own."""
        if self._device.type == "cpu":
            return wall_us(turn())
        # Gradients run on the stream of their forward pass, which must be the one that is captured.
        with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.Stream()), _benchmarking(True):
            try:
                turns = [turn() for _ in range(min(rotations, 4))]
                return gpu_us(lambda number: turns[number % len(turns)](), rotations)
            except torch.OutOfMemoryError:
                return None

    def _call_for(self, fields: Fields, views: dict[str, _core.View], rotations: int) -> Call:
        input, weight, output, which = views["input"], views["weight"], views["output"], fields.get("pass")
        rank, transposed = len(input.shape) - 2, "transposed" in fields
        # PyTorch pads both ends alike. It gets any excess for free, as part of the input.
        ends = padding_pairs(fields, rank)
        sizes = [size + abs(after - before) for size, (before, after) in zip(input.shape[2:], ends, strict=True)]
        groups, padding = input.shape[1], [min(pair) for pair in ends]
        stride, dilation, extra = (axis_values(fields, key, rank) for key in ("stride", "dilation", "output_padding"))
        options = stride, padding, dilation, transposed, extra, groups

        xs = [self._random(input, (*input.shape[:2], *sizes)) for _ in range(rotations)]
        w = self._random(weight, weight.shape)
        filters = w.shape[:1]
        if transposed:
            w = w.reshape(groups, -1, *w.shape[2:])
        bias = self._random(views["bias"], filters) if "bias" in views else None
        if which is None:
            return lambda turn: torch.ops.aten.convolution(xs[turn], w, bias, *options)

        dys = [self._random(output, output.shape) for _ in range(rotations)]
        mask = [which != "grad_weight", which != "grad_input", bias is not None]
        return lambda turn: torch.ops.aten.convolution_backward(dys[turn], xs[turn], w, filters, *options, mask)

    def _random(self, view: _core.View, shape: Sequence[int]) -> torch.Tensor:
        dtype = getattr(torch, view.dtype.name)
        tensor = torch.randn(shape, device=self._device).to(dtype if dtype.is_floating_point else torch.int8).to(dtype)
        if view.has_channels_last:
            return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        return tensor


@contextlib.contextmanager
def _benchmarking(use_cudnn: bool) -> Iterator[None]:
    """Not cudnn.flags(), which would also reset the user's choice of precision."""
    cudnn = torch.backends.cudnn
    before = cudnn.enabled, cudnn.benchmark
    cudnn.enabled, cudnn.benchmark = use_cudnn, True
    try:
        yield
    finally:
        cudnn.enabled, cudnn.benchmark = before


def gpu_us(call: Call, rotations: int) -> float:
    call(0)
    if (once := _events_us(lambda: call(0))) > _LONG_US:
        return once
    calls = calls_per_graph(rotations)
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.current_stream()
    # Nothing can be captured on the default stream, and that of torch.cuda.graph may be another GPU's.
    with torch.cuda.graph(graph, stream=torch.cuda.Stream() if stream == torch.cuda.default_stream() else stream):
        # Holding on to the results makes them rotate too.
        results = [call(number % rotations) for number in range(calls)]
    del results
    return statistics.median(_events_us(graph.replay) for _ in range(5)) / calls


def _events_us(call: Callable[[], object]) -> float:
    event: Any = torch.cuda.Event
    start, stop = event(enable_timing=True), event(enable_timing=True)
    start.record()
    call()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) * 1e3
