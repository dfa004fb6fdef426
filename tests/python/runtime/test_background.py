"""Compiling in the background: what is compiled, and that it is safe at exit, at a fork and under Ctrl-C."""

import pytest
from support import needs_cuda, run_python

PRELUDE = """
import os, signal, sys, threading, time
from chanwise import _core

def layer(channels=32, which="forward"):
    shape = f"input=64x{channels}x56x56 filter=3x3 padding=1 layout=last dtype=bfloat16"
    return _core.parse_problem(f"depthwise {shape} pass={which}")

def queue_many():
    for channels in range(8, 800, 8):
        _core.compile_ahead(layer(channels), 0, False)
    time.sleep(0.1)

def cached():
    folder = os.path.join(os.environ["CHANWISE_CACHE_DIR"], "kernels")
    return [name for name in os.listdir(folder) if name.endswith(".kernel")] if os.path.isdir(folder) else []
"""


def compiled(result):
    assert result.returncode == 0, result.stderr
    return sorted(line.split()[2] for line in result.stderr.splitlines() if line.startswith("chanwise: compiled"))


@pytest.mark.parametrize(
    ("wanted", "which", "kernels"),
    [
        ("True, True", "backward", ["add_partial_sums", "direct_backward"]),
        ("True, False", "grad_input", ["direct_one_shot"]),
        ("False, True", "grad_weight", ["add_partial_sums", "direct_gradient"]),
    ],
)
def test_it_compiles_just_the_gradients_that_are_wanted_and_their_plan_finds_them(
    wanted, which, kernels, with_gpu, tmp_path
):
    script = f"""
_core.compile_gradients_ahead(layer(), 0, False, {wanted})
while len(cached()) < {len(kernels)}:
    time.sleep(0.05)
os.environ["CHANWISE_NO_COMPILE"] = "1"
_core.Plan(layer(which="{which}"), 0, "")
"""
    assert compiled(with_gpu(tmp_path, "-c", PRELUDE + script, CHANWISE_LOG="1")) == kernels


def test_a_failure_in_the_background_is_left_for_the_plan_to_report(with_gpu, tmp_path):
    script = "_core.compile_ahead(layer(), 0, False); time.sleep(0.1); _core.Plan(layer(), 0, '')"
    result = with_gpu(tmp_path, "-c", PRELUDE + script, CHANWISE_NO_COMPILE="1")
    assert result.returncode == 1 and "CHANWISE_NO_COMPILE forbids" in result.stderr


# Two cores leave nearly all of the hundred compiles in the queue, on any machine.
@pytest.mark.parametrize(
    "script",
    [
        "queue_many()",
        "thread = threading.Thread(target=queue_many); thread.start(); thread.join()",
        "queue_many(); import ctypes; ctypes.CDLL(None).exit(0)",
        """
queue_many()
if (child := os.fork()) == 0:
    _core.start_precompile(layer(), _core.describe_gpu(0), os.environ["CHANWISE_CACHE_DIR"]).new_kernels()
    sys.exit(7)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
_core.Plan(layer(792), 0, "")
""",
        """
heard = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: heard.append(number))
queue_many()
while not cached():
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.raise_signal(number)
        assert heard.pop() == number
    time.sleep(0.01)
""",
    ],
    ids=["exit", "queued_by_another_thread", "exit_without_python", "fork", "signals"],
)
def test_a_process_ends_cleanly_without_working_off_the_queue(script, with_gpu, tmp_path):
    on_two_cores = "os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])\n"
    result = with_gpu(tmp_path, "-c", PRELUDE + on_two_cores + script, CHANWISE_LOG="1")
    assert 0 < len(compiled(result)) < 50


@needs_cuda
@pytest.mark.parametrize("conv", ["F.conv2d", "cw.depthwise_conv"])
def test_a_forward_pass_starts_on_its_gradients_only_if_it_records_them_also_in_a_capture(conv, tmp_path):
    script = f"""
import torch, torch.nn.functional as F, chanwise.torch as cw
cw.enable()

def forward(channels):
    x = torch.ones(64, 56, 56, channels, device="cuda").movedim(3, 1).requires_grad_()
    w = torch.ones(channels, 1, 3, 3, device="cuda", requires_grad=True)
    return {conv}(x, w, padding=1, **({{"groups": channels}} if {conv} is F.conv2d else {{}}))

with torch.no_grad():
    forward(32)
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    forward(64)
deadline = time.time() + 30
while len(cached()) < 4 and time.time() < deadline:
    time.sleep(0.05)
"""
    result = run_python("-c", PRELUDE + script, CHANWISE_CACHE_DIR=str(tmp_path), CHANWISE_LOG="1")
    assert compiled(result) == ["add_partial_sums", "direct_backward", "direct_march", "direct_march"]
