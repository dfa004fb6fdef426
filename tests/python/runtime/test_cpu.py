"""The CPU's vector kernels from Python: what reaches them, and how they treat threads and processes."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

import chanwise
import chanwise.torch as cw
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    STOCK,
    VECTOR,
    assert_rounded_once,
    channels_last,
    counting,
    dense,
    run_python,
    table,
    value_and_gradients,
)
from torch import Tensor


@pytest.fixture(autouse=True)
def restored_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("place", [dense, channels_last])
@table(signal=((70,), 31, 1), large=((14, 15), 13, 1), strided=((19, 20), 3, 2), volume=((5, 6, 7), 5, 1))
def test_enable_takes_cpu_tensors(
    row: tuple[tuple[int, ...], int, int], place: Callable[[Tensor], Tensor], dtype: torch.dtype
) -> None:
    size, taps, stride = row
    random = partial(torch.randn, dtype=dtype)
    tensors = [place(random(2, 19, *size)), random(19, 1, *[taps] * len(size)), random(19)]
    conv = partial(STOCK[len(size)], stride=stride, padding=taps // 2, groups=19)
    dy = place(random(2, 19, *[-(-side // stride) for side in size]))
    with cw.enabled(), counting() as calls:
        results = value_and_gradients(conv, tensors, dy)
    assert calls == {VECTOR: 3}
    assert_rounded_once(results, conv, tensors, dy)


@table(one_image=((1, 3, 200, 200), dense), channels_last=((4, 40, 56, 56), channels_last))
def test_any_number_of_threads_gives_the_same_bits(row: tuple[tuple[int, ...], Callable[[Tensor], Tensor]]) -> None:
    shape, place = row
    tensors = [place(torch.randn(shape)), torch.randn(shape[1], 1, 7, 7), torch.randn(shape[1])]
    dy = place(torch.randn(shape))
    results = []
    with cw.enabled(), counting() as calls:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(value_and_gradients(partial(F.conv2d, padding=3, groups=shape[1]), tensors, dy))
    assert calls == {VECTOR: 9}
    for other in results[1:]:
        assert all(map(torch.equal, other, results[0]))


def nanoseconds_by_thread() -> dict[int, int]:
    # Linux numbers the CPU clock of each thread after its id.
    return {thread: time.clock_gettime_ns(~thread << 3 | 6) for thread in map(int, os.listdir("/proc/self/task"))}


@pytest.mark.parametrize("conv", [F.conv2d, cw.conv2d], ids=["enable", "conv2d"])
@pytest.mark.parametrize("threads", [1, 3])
def test_the_work_goes_to_as_many_threads_as_pytorch_has(threads: int, conv: Callable[..., Tensor]) -> None:
    x, w = torch.ones(4, 64, 96, 96), torch.ones(64, 1, 63, 63)
    torch.set_num_threads(threads)
    with cw.enabled(), counting() as calls:
        conv(x, w, padding=31, groups=64)  # Meanwhile the threads that are no longer needed stop spinning.
        before = nanoseconds_by_thread()
        conv(x, w, padding=31, groups=64)
        spent = [now - before.get(thread, 0) for thread, now in nanoseconds_by_thread().items()]
    assert calls == {VECTOR: 2}
    assert sum(own > sum(spent) / 20 for own in spent) == threads


@table(
    numpy=lambda x, w: chanwise.depthwise_conv(x.numpy(), w.numpy(), padding=31, out=np.empty(x.shape, "float32")),
    conv2d=lambda x, w: cw.conv2d(x, w, padding=31, groups=64),
    enable=lambda x, w: F.conv2d(x, w, padding=31, groups=64),
)
def test_other_python_threads_run_during_a_call(row: Callable[[Tensor, Tensor], object]) -> None:
    x, w = torch.ones(2, 64, 96, 96), torch.ones(64, 1, 63, 63)

    def call() -> None:
        torch.set_num_threads(1)
        row(x, w)

    worker = threading.Thread(target=call)
    with cw.enabled(), counting() as calls:
        ticks = [time.perf_counter()]
        worker.start()
        while worker.is_alive():
            time.sleep(0.001)
            ticks.append(time.perf_counter())
    assert calls == {VECTOR: 1}
    # A kernel that held the GIL would leave one gap about as long as the call.
    assert np.diff(ticks).max() < (ticks[-1] - ticks[0]) / 2


# Each parent has run a kernel on several threads before it forks. The alarm ends a child that waits for them.
DATA_LOADER = """
import signal, chanwise, chanwise.torch as cw, torch
x, w = torch.randn(4, 32, 40, 40), torch.randn(32, 1, 9, 9)

def in_worker(_):
    signal.alarm(60)
    torch.set_num_threads(2)
    return torch.conv2d(x, w, groups=32).numpy(), chanwise.counters()

cw.enable()
torch.set_num_threads(2)
want = torch.conv2d(x, w, groups=32)
((got, calls),) = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=in_worker, multiprocessing_context="fork")
print((got == want.numpy()).all(), calls)
"""

PLAIN_FORK = """
import os, signal, chanwise, numpy as np
x, w = np.random.rand(4, 32, 40, 40), np.random.rand(32, 1, 9, 9)
want = chanwise.depthwise_conv(x, w)
if os.fork() == 0:
    signal.alarm(60)
    print((chanwise.depthwise_conv(x, w) == want).all(), chanwise.counters())
else:
    os.wait()
"""


@table(data_loader=DATA_LOADER, numpy=PLAIN_FORK)
def test_a_forked_child_can_call(row: str) -> None:
    result = run_python("-c", row, OMP_NUM_THREADS="2")
    assert result.stdout == f"True {{'{VECTOR}': 2}}\n", result.stderr
