"""Times the forward pass of the CPU's benchmark layers beside ONNX Runtime. Needs `pip install onnx onnxruntime`."""

import math
import os
import statistics
from collections.abc import Callable
from typing import Any

import chanwise
import numpy as np
import onnxruntime
from chanwise import _core
from chanwise._bench.cases import suite
from chanwise._bench.machines import wall_us
from chanwise._options.problem_line import views_of
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

CHAIN = 5


def onnx_call(x: NDArray[Any], w: NDArray[Any], layers: int) -> Callable[[], list[NDArray[Any]]]:
    """Filters `x` so many times in a row."""
    pads = [taps // 2 for taps in w.shape[2:]] * 2
    nodes = [helper.make_node("Conv", [f"x{i}", "w"], [f"x{i + 1}"], group=len(w), pads=pads) for i in range(layers)]
    first, last = (helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, x.shape) for i in (0, layers))
    graph = helper.make_graph(nodes, "chain", [first], [last], [numpy_helper.from_array(w, "w")])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x0": x})


def times_us(problem: _core.Problem) -> tuple[float, float, float]:
    """Ours; the peer's for one layer; and the peer's for each further layer, which needs no change of layout."""
    input, weight, random = views_of(problem)["input"], views_of(problem)["weight"], np.random.default_rng(0)
    x = random.standard_normal(input.shape, np.float32)
    w = random.standard_normal(weight.shape, np.float32) / math.prod(weight.shape[2:]) ** 0.5
    # An earlier layer's result is what a layer in a chain reads.
    laid = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if input.has_channels_last else x
    laid = chanwise.depthwise_conv(laid, np.ones((len(w), *[1] * (w.ndim - 1)), np.float32))
    y = chanwise.depthwise_conv(laid, w, padding="same")
    np.testing.assert_allclose(onnx_call(x, w, 1)()[0], y, atol=1e-4)
    ours = wall_us(lambda: chanwise.depthwise_conv(laid, w, padding="same", out=y))
    alone, chain = (wall_us(onnx_call(x, w, layers)) for layers in (1, CHAIN))
    return ours, alone, (chain - alone) / (CHAIN - 1)


def main() -> None:
    print(f"{f'ONNX Runtime {onnxruntime.__version__}, microseconds':80}{'chanwise':>10}{'alone':>10}{'chained':>10}")
    ratios = []
    for case in suite("layers", on_gpu=False):
        if case.name:
            ours, *theirs = times_us(case.problems[0])
            ratios.append([time / ours for time in theirs])
            print(f"{case.label:80}", *(f"{time:9.0f}" for time in (ours, *theirs)), flush=True)
    means = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
    print(f"{'geometric mean, theirs over ours':90}", *(f"{mean:9.2f}" for mean in means))
    print("ran:", chanwise.counters())


if __name__ == "__main__":
    main()
