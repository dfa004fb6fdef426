"""A long life and a hostile one: many shapes, many threads, no memory, a bad cache, and Ctrl-C.

tests/cpp/kernel_cache_test.cpp has the other faults of the disk, and tuner_test.cpp those of the tuning file.
"""

from concurrent.futures import ThreadPoolExecutor

import chanwise
import chanwise.torch as cw
import pytest
import torch
from support import needs_cuda, on_chanwise, run_python, table

LINE = "depthwise pass=forward input=2x8x99 filter=4 dtype=float16"

PRELUDE = """
import ctypes, os, resource, signal, sys, threading, time
import chanwise, numpy as np
from chanwise import _core

def state():
    class State(ctypes.Structure):
        _fields_ = [(name, ctypes.c_int64) for name in ("most_allocations", "allocations", "libraries")]
        _fields_ += [("launches", ctypes.c_int64 * 9), ("early_launches", ctypes.c_int64)]
    return State.in_dll(ctypes.CDLL("libcuda.so.1"), "pretend_state")

def memory_bytes(field):
    return int(open("/proc/self/statm").read().split()[field]) * resource.getpagesize()
"""


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


# Each shape comes twice in a row, so that half of the calls find their plan. The plan cache is full after a tenth.
@table(
    cpu="""
x, w = np.ones((40, 2, 1300), "float32"), np.ones((2, 1, 3), "float32")
def call(batch, steps):
    chanwise.depthwise_conv(x[:batch, :, : steps // 16 + 3], w, alpha=steps)
""",
    pretend_gpu="""
def call(batch, steps):
    problem = _core.parse_problem(f"depthwise input={batch}x64x{8 * steps + 64} filter=4 padding=3:0 dtype=float16")
    _core.Plan(problem, 0, "streaming").run([1 << 40, 2 << 40, 3 << 40], 0, 0)
""",
)
def test_host_memory_stays_flat_over_100_000_calls(row, with_gpu, tmp_path):
    loop = """
for index in range(100_000):
    call(index // 2 % 40 + 1, index // 80)
    if index in (30_000, 99_999):
        print(memory_bytes(1))
print(sum(chanwise.counters().values()), state().libraries, state().allocations)
"""
    early, late, calls, kernels, allocations = map(
        int, succeeded(with_gpu(tmp_path, "-c", PRELUDE + row + loop)).split()
    )
    assert (calls, allocations) == (100_000, 0) and kernels <= 12
    assert late - early < 2**20  # 15 bytes a call


@needs_cuda
def test_gpu_memory_stays_flat_over_100_000_calls():
    x, w = torch.ones(40, 64, 2000, device="cuda"), torch.ones(64, 1, 4, device="cuda")
    held = []
    for calls in (30_000, 70_000):
        for index in range(calls):
            part = x[: index % 40 + 1, :, : 4 * (index // 40 % 499) + 4]
            chanwise.depthwise_conv_grad_weight(part, part, w.shape, padding=[(3, 0)])
        held.append((torch.cuda.memory_allocated(), -torch.cuda.mem_get_info()[0]))
    assert held[1] <= held[0]


def test_eight_threads_on_their_own_streams_get_their_own_results(device):
    def gradients(x, w):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            leaves = [x.to(device).requires_grad_(), w.to(device).requires_grad_()]
            y = cw.depthwise_conv(*leaves, padding="same")
            return [one.cpu() for one in (y, *torch.autograd.grad(y, leaves, y))]

    xs = [torch.randn(9, 8, 21, 20 + index % 3) for index in range(64)]
    ws = [torch.randn(8, 1, 3, 11 + 2 * (index % 2)) for index in range(64)]
    with on_chanwise(3 * 64), ThreadPoolExecutor(8) as pool:
        together = list(pool.map(gradients, xs, ws))
    torch.testing.assert_close(together, list(map(gradients, xs, ws)), rtol=0, atol=0)


@pytest.mark.parametrize(("card", "early"), [("", 1), ("a100", 0)])
def test_a_kernel_is_launched_early_only_if_it_was_compiled_to_wait(card, early, with_gpu, tmp_path):
    script = f"""
_core.Plan(_core.parse_problem("{LINE}"), 0, "general").run([1 << 40, 2 << 40, 3 << 40], 0, 0)
print(state().early_launches)
"""
    assert int(succeeded(with_gpu(tmp_path, "-c", PRELUDE + script, CHANWISE_IMITATE=card))) == early


def test_eight_threads_that_start_cold_compile_once_and_launch_on_their_own_streams(with_gpu, tmp_path):
    script = f"""
def work(stream):
    for _ in range(100 * stream):
        _core.Plan(_core.parse_problem("{LINE}"), 0, "").run([1 << 40, 2 << 40, 3 << 40], 0, stream)
threads = [threading.Thread(target=work, args=[stream]) for stream in range(1, 9)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(state().libraries, *state().launches)
"""
    result = with_gpu(tmp_path, "-c", PRELUDE + script, CHANWISE_LOG="1")
    assert list(map(int, succeeded(result).split())) == [1, *range(0, 900, 100)]
    assert result.stderr.count("compiled") == 1


def test_no_memory_on_the_cpu_is_an_error_from_which_a_program_recovers():
    script = """
x, w = np.ones((1, 16, 900, 900), "float32"), np.ones((16, 1, 3, 3), "float32")
out = np.zeros((1, 16, 100, 100), "float32")
usual = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (memory_bytes(0) + 2**21, usual[1]))
try:
    chanwise.depthwise_conv(x, w, dilation=400, out=out)
except MemoryError:
    print("refused", out.any())
resource.setrlimit(resource.RLIMIT_AS, usual)
print((chanwise.depthwise_conv(x, w, dilation=400, out=out) == 9).all())
"""
    assert succeeded(run_python("-c", PRELUDE + script, OMP_NUM_THREADS="1")).split() == ["refused", "False", "True"]


@needs_cuda
def test_no_memory_for_a_workspace_is_an_error_from_which_a_program_recovers():
    x = torch.ones(64, 2, 56, 56, device="cuda")
    dw = torch.zeros(2, 1, 9, 9, device="cuda")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(torch.OutOfMemoryError):  # which has no spare block
            chanwise.depthwise_conv_grad_weight(x, x, dw.shape, padding=4, out=dw)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not dw.any()
    assert chanwise.depthwise_conv_grad_weight(x, x, dw.shape, padding=4, out=dw)[0, 0, 4, 4] == 64 * 56 * 56


def test_a_cache_of_rubbish_or_none_costs_only_a_compile(with_gpu, tmp_path):
    def plan(cache):
        script = f'print(_core.Plan(_core.parse_problem("{LINE}"), 0, "").algorithm)'
        result = with_gpu(cache, "-c", PRELUDE + script, CHANWISE_LOG="1")
        return succeeded(result), result.stderr.count("compiled "), result.stderr.count("warning")

    algorithm, *_ = plan(tmp_path)
    (entry,) = tmp_path.glob("kernels/*")
    entry.write_bytes(entry.read_bytes()[:-9] + bytes(range(9)))
    assert [plan(tmp_path), plan(tmp_path)] == [(algorithm, 1, 0), (algorithm, 0, 0)]
    assert plan(entry / "below_a_file") == (algorithm, 2, 1)  # the warning speaks of compiled kernels too


def test_tuning_that_is_interrupted_or_runs_out_of_memory_keeps_what_was_saved(with_gpu, tmp_path):
    def tune(before, *batches):
        lines = [f"pad pass=forward input={batch}x8x16 padding=0x0x8" for batch in batches]
        script = f"{before}\nfrom chanwise.cli import main\nprint(main(['tune', *{lines}]), state().allocations)"
        result = with_gpu(tmp_path, "-c", PRELUDE + script)
        (file,) = tmp_path.glob("tuning/*")
        return succeeded(result).split()[-2:], result.stderr, file.read_text().splitlines()

    *ending, first = tune("", 1)
    assert ending == [["0", "0"], ""] and len(first) == 3

    status, message, saved = tune("state().most_allocations = 3", 2)
    assert (status, saved) == (["1", "0"], first) and "memory" in message

    interrupt = """
def interrupt():
    while state().launches[0] < 200:
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt, daemon=True).start()
"""
    status, message, saved = tune(interrupt, *range(2, 2000))
    assert (status, message) == (["130", "0"], "chanwise: interrupted\n")
    assert set(first) < set(saved) and len(saved) < 2000
