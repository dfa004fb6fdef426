"""Contexts, streams and graphs of the caller's, beyond PyTorch's usual ones."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import chanwise
import chanwise.torch as cw
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from chanwise import _core
from support import OnlyDLPack, needs_cuda, run_python, table

pytestmark = needs_cuda

# Its sums are split among blocks, so it needs a workspace.
SHAPE, FILTERS = (64, 2, 56, 56), (2, 1, 9, 9)
weight_gradient = partial(chanwise.depthwise_conv_grad_weight, weight_shape=FILTERS, padding=4)
CENTRE, PIXELS = (0, 0, 4, 4), 64 * 56 * 56


def foreign_gradient(x, dw):
    weight_gradient(OnlyDLPack(x), OnlyDLPack(x), out=OnlyDLPack(dw))
    return dw


@contextlib.contextmanager
def green_context():
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    context = contexts.GreenContext.create(num_sms=32, device_id=0)
    torch.cuda.synchronize()
    context.set_context()
    try:
        yield
    finally:
        torch.cuda.synchronize()
        context.pop_context()


@table(
    function=lambda x, dw: cw.conv2d(x, torch.ones_like(dw), groups=2).amin() * (PIXELS / 81),
    enable=lambda x, dw: F.conv2d(x, torch.ones_like(dw), groups=2).amin() * (PIXELS / 81),
    arrays=lambda x, dw: weight_gradient(x, x)[CENTRE],
    foreign=lambda x, dw: foreign_gradient(x, dw)[CENTRE],
)
def test_work_waits_its_turn_in_a_green_context(row):
    x, dw = torch.zeros(SHAPE, device="cuda"), torch.zeros(FILTERS, device="cuda")
    with cw.enabled(), green_context():
        row(x, dw)
        torch.cuda._sleep(200_000_000)
        assert row(x.add_(1), dw).item() == pytest.approx(PIXELS)


def test_a_foreign_array_waits_for_no_other_stream():
    x, dw = torch.ones(SHAPE, device="cuda"), torch.zeros(FILTERS, device="cuda")
    foreign_gradient(x, dw).zero_()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(4_000_000_000)
        asleep = torch.cuda.current_stream().record_event()
    assert foreign_gradient(x, dw)[CENTRE].item() == PIXELS and not asleep.query()
    asleep.synchronize()


def disturb_a_capture():
    x, dw = torch.ones(SHAPE, device="cuda"), torch.zeros(FILTERS, device="cuda")
    total, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as other, torch.cuda.graph(graph):
        total += 1
        other.submit(foreign_gradient, x, dw).result()
        assert other.submit(chanwise.tune).result()
        total += 1
    graph.replay()
    assert total.item() == 2 and dw[CENTRE].item() == PIXELS


def test_foreign_arrays_and_tuning_do_not_spoil_the_capture_of_another_thread(tmp_path):
    result = run_python(__file__, CHANWISE_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr


@table(
    weight_gradient=lambda x: weight_gradient(x, x),
    pack=lambda x: chanwise.pack(list(x.reshape(512, -1))),
)
def test_a_graph_of_cupy_keeps_its_workspace_to_itself(row):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        x = cupy.ones(SHAPE, "float32")
        stream.begin_capture()
        captured = row(x)
        graph = stream.end_capture()
        bystanders = [cupy.zeros(512 << size, "uint8") for size in range(14) for _ in range(4)]
        for _ in range(2):
            x += 1
            graph.launch()
            assert cupy.array_equal(captured, row(x)) and not any(one.any() for one in bystanders)


def test_managed_memory_runs_on_the_card_that_it_was_allocated_for():
    cupy = pytest.importorskip("cupy")
    last = cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(last), cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        x = cupy.ones(SHAPE, "float32")
        assert _core.borrow("x", x, False).gpu == last
        assert weight_gradient(x, x)[CENTRE] == PIXELS
        assert not np.any(weight_gradient(x[:0], x[:0]).get())


if __name__ == "__main__":
    disturb_a_capture()
