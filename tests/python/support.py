"""What the tests share: a second opinion in float64, awkward views, and the counters."""

import contextlib
import os
import platform
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import chanwise
import pytest
import torch
import torch.nn.functional as F
from chanwise import _core

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parents[1]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_tensor_cores = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0), reason="needs an sm_80 GPU or newer"
)
needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch no longer has it")
STOCK = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def _widest_vectors() -> str:
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if platform.machine() != "x86_64" or not {"avx2", "fma"} <= flags:
        return "vector_baseline"
    return "vector_avx512" if {"avx512f", "avx512vl", "avx512bw", "avx512dq"} <= flags else "vector_avx2"


VECTOR = _widest_vectors()  # the algorithm that this CPU should run


def table(**rows):
    """Runs a test once for each row, which it takes as `row`."""
    return pytest.mark.parametrize("row", rows.values(), ids=rows.keys())


@contextlib.contextmanager
def counting():
    """Yields a dict that, after the block, holds the calls made in it."""
    calls, before = {}, Counter(chanwise.counters())
    yield calls
    calls.update(Counter(chanwise.counters()) - before)


@contextlib.contextmanager
def on_chanwise(at_least=1):
    """Asserts that the block ran that many of our kernels, and handed nothing back to PyTorch."""
    with counting() as calls:
        yield
    assert "torch" not in calls and sum(calls.values()) >= at_least, calls


class OnlyDLPack:
    """An array of a library that chanwise does not know."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


def run_python(*arguments, **environment):
    """A test file that is run as a script finds the shared modules too."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)]))
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path} | environment, capture_output=True, text=True, timeout=600
    )


def operator_info(name, variant=""):
    """PyTorch's own description of a function of torch.nn.functional, which has samples."""
    with mock.patch("torch.backends.disable_global_flags"):  # or no later test could set one
        from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (one for one in op_db if (one.name, one.variant_test_name) == (f"nn.functional.{name}", variant))
    return info


def value_and_gradients(function, tensors, dy):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


def assert_rounded_once(results, stock, tensors, dy):
    """Compares the output and gradients with those of `stock` in float64 on the CPU.

    An element may be off by its own rounding, and by 16 roundings of the sum of its terms' magnitudes.
    """
    wide = [tensor.detach().cpu().double().contiguous() for tensor in (*tensors, dy)]
    exact = value_and_gradients(stock, wide[:-1], wide[-1])
    magnitudes = value_and_gradients(stock, [tensor.abs() for tensor in wide[:-1]], wide[-1].abs())
    own = torch.finfo(dy.dtype)
    summing = 16 * torch.finfo(torch.promote_types(dy.dtype, torch.float32)).eps
    for name, result, want, magnitude in zip(("y", "dx", "dw", "dbias"), results, exact, magnitudes, strict=False):
        assert (result.shape, result.dtype, result.device) == (want.shape, dy.dtype, dy.device), name
        got, finite = result.cpu().double(), want.isfinite()
        torch.testing.assert_close(got[~finite], want[~finite], equal_nan=True)
        excess = (got - want).abs() - own.eps * (want.abs() + own.tiny) - summing * magnitude
        assert (excess[finite] <= 0).all(), f"{name} is off by {excess[finite].max()} beyond its bound"


# Each of these gives a tensor's values another place in memory. The gaps hold NaN, which a stray read spreads.


def dense(tensor):
    return tensor


def channels_last(tensor):
    order = (0, *range(2, tensor.ndim), 1)
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def every_third(tensor):
    strides = [3 * stride for stride in tensor.stride()]
    return tensor.new_full((3 * tensor.numel() + 2,), torch.nan).as_strided(tensor.shape, strides, 2).copy_(tensor)


def one_element_in(tensor):
    return F.pad(tensor.flatten(), (1, 1), value=torch.nan)[1:-1].view(tensor.shape)


def middle_channels(tensor):
    """One of the parts that a fused projection is split into."""
    gap = torch.full_like(tensor, torch.nan)
    return channels_last(torch.cat([gap, tensor, gap], 1)).chunk(3, 1)[1]


def broadcast(tensor):
    return tensor[:1].expand(tensor.shape)


def with_element(value, *index):
    def place(tensor):
        tensor[index] = value
        return tensor

    return place


def run_instead(monkeypatch, line, other):
    """Makes the commands plan the other problem in place of this one, so that its results are wrong."""
    usual, asked = _core.Plan, _core.problem_line(_core.parse_problem(line))

    def plan(problem, *options):
        return usual(_core.parse_problem(other) if _core.problem_line(problem) == asked else problem, *options)

    monkeypatch.setattr(_core, "Plan", plan)
