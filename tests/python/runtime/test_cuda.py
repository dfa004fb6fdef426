"""Streams, graphs and sizes that only a GPU has."""

import sys
from functools import partial

import chanwise
import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from support import assert_rounded_once, needs_cuda, needs_tensor_cores, run_python, table, value_and_gradients

pytestmark = needs_cuda

OPTIONS = {"padding": 6, "groups": 8}
stock = partial(F.conv2d, **OPTIONS)


def operands():
    shapes = (16, 8, 20, 20), (8, 1, 13, 13), (8,), (16, 8, 20, 20)
    *tensors, dy = (torch.randn(shape, dtype=torch.float16, device="cuda") for shape in shapes)
    return tensors, dy


def replay_a_graph_whose_capture_was_the_first_call(route):
    tensors, dy = operands()
    graph = torch.cuda.CUDAGraph()
    with cw.enabled(), torch.cuda.graph(graph):
        results = value_and_gradients(stock if route == "enable" else partial(cw.conv2d, **OPTIONS), tensors, dy)
    assert sum(chanwise.counters().values()) == 3 and "torch" not in chanwise.counters()
    for tensor in (*tensors, dy):
        tensor.normal_()
    graph.replay()
    assert_rounded_once(results, stock, tensors, dy)


@pytest.mark.parametrize("route", ["conv2d", pytest.param("enable", marks=needs_tensor_cores)])
def test_graph_capture_from_a_cold_start(route, tmp_path):
    result = run_python(__file__, route, CHANWISE_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr


@table(conv2d=partial(cw.conv2d, **OPTIONS), enable=stock)
def test_work_waits_its_turn_on_a_side_stream(row):
    tensors, dy = operands()
    torch.cuda.synchronize()
    with cw.enabled(), torch.cuda.stream(torch.cuda.Stream()):
        late = [torch.zeros_like(tensor) for tensor in tensors]
        value_and_gradients(row, late, dy)  # loads the kernels, which may synchronise
        torch.cuda._sleep(200_000_000)
        torch._foreach_copy_(late, tensors)
        assert_rounded_once(value_and_gradients(row, late, dy), stock, tensors, dy)


def test_a_call_does_not_wait_for_the_gpu():
    tensors, dy = operands()
    step = partial(value_and_gradients, partial(cw.conv2d, **OPTIONS), tensors, dy)
    step()
    torch.cuda._sleep(1_000_000_000)
    asleep = torch.cuda.current_stream().record_event()
    step()
    assert not asleep.query()
    asleep.synchronize()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@table(conv2d=partial(cw.conv2d, **OPTIONS), enable=stock)
def test_a_gpu_that_is_not_the_current_one(row):
    tensors, dy = operands()
    tensors, dy = [tensor.to("cuda:1") for tensor in tensors], dy.to("cuda:1")
    with cw.enabled():
        assert_rounded_once(value_and_gradients(row, tensors, dy), stock, tensors, dy)


@table(conv2d=lambda x, w: cw.conv2d(x, w, groups=8), arrays=chanwise.depthwise_conv)
def test_operands_on_two_devices_are_refused(row):
    (x, w, _), _ = operands()
    with pytest.raises(ValueError, match=r"^w"):
        row(x, w.cpu())


@table(many_images=(1100, 8, 512, 512), one_image=(1, 1, 47000, 47000))
def test_more_than_2_to_the_31_elements(row):
    if torch.cuda.mem_get_info()[1] < 24e9:
        pytest.skip("needs 24 GB on the GPU")
    corner = (slice(-1, None), slice(None), slice(-8, None), slice(-8, None))
    random = partial(torch.randn, dtype=torch.float16, device="cuda")
    x, dy = (torch.zeros(row, dtype=torch.float16, device="cuda") for _ in range(2))
    x[corner], dy[corner], w = random(1, row[1], 8, 8), random(1, row[1], 8, 8), random(row[1], 1, 3, 3)
    y, dx, dw = value_and_gradients(partial(cw.conv2d, padding=1, groups=row[1]), [x, w], dy)
    small = partial(F.conv2d, padding=1, groups=row[1])
    assert_rounded_once([y[corner], dx[corner], dw], small, [x[corner], w], dy[corner])


def test_cupy_arrays_on_a_side_stream():
    cupy = pytest.importorskip("cupy")
    (x, w, bias), _ = operands()
    want = cw.conv2d(x.flip(3), w, bias, **OPTIONS).cpu()
    with cupy.cuda.Stream(non_blocking=True):
        x, w, bias = (cupy.asarray(tensor.cpu().numpy()) for tensor in (x, w, bias))
        y = chanwise.depthwise_conv(x[..., ::-1], w, bias, padding=6)
        assert isinstance(y, cupy.ndarray)
        torch.testing.assert_close(torch.from_numpy(y.get()), want, rtol=2e-3, atol=2e-3)


if __name__ == "__main__":
    replay_a_graph_whose_capture_was_the_first_call(*sys.argv[1:])
