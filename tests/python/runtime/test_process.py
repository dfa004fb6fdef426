"""What only a fresh process shows: the import, the log and the example."""

import re

import pytest
import torch
from support import ROOT, VECTOR, run_python

TWO_PROBLEMS = """
import numpy as np, chanwise
for size in (8, 8, 9):
    chanwise.depthwise_conv(np.ones((1, 2, size), "float32"), np.ones((2, 1, 3), "float32"), padding=1)
"""

OLDER_PYTORCH = """
import torch
torch.__version__ = type(torch.__version__)("2.9.1")
try:
    import chanwise.torch
except ImportError as error:
    print(error)
print(hasattr(torch.ops.chanwise, "_depthwise_conv"))
"""


def test_import_loads_no_framework_and_no_driver():
    result = run_python("-c", "import sys, chanwise; print(*sys.modules, open('/proc/self/maps').read())")
    assert "chanwise._core" in result.stdout.split()
    assert not {"torch", "cupy", "jax", "rich"} & set(result.stdout.split())
    assert not re.search("libcuda|libnvrtc", result.stdout)


def test_an_older_pytorch_is_refused_before_any_operator_is_defined():
    result = run_python("-c", OLDER_PYTORCH)
    assert result.stdout == "chanwise.torch needs PyTorch 2.11 or newer, but this is PyTorch 2.9.1\nFalse\n"


def test_the_log_has_one_line_for_each_new_problem():
    assert run_python("-c", TWO_PROBLEMS, CHANWISE_LOG="1").stderr.splitlines() == [
        f"chanwise: depthwise input=1x2x8 filter=3 padding=1 dtype=float32 -> {VECTOR}",
        f"chanwise: depthwise input=1x2x9 filter=3 padding=1 dtype=float32 -> {VECTOR}",
    ]
    assert run_python("-c", TWO_PROBLEMS, CHANWISE_LOG="").stderr == ""


def test_the_example_reaches_the_same_accuracy_with_and_without_chanwise():
    pytest.importorskip("sklearn")
    on_gpu = torch.cuda.is_available()
    result = run_python(ROOT / "examples/train_digits.py", *([] if on_gpu else ["--steps=4"]))
    assert result.returncode == 0, result.stderr
    stock, *ours = map(float, re.findall(r"accuracy +([\d.]+)%", result.stdout))
    if on_gpu:
        assert min(stock, *ours) > 97 and all(abs(stock - one) < 1.5 for one in ours)
        assert ("'banded'" in result.stdout) == (torch.cuda.get_device_capability() >= (8, 0))
    else:
        assert ours == [stock] * 2 and f"'{VECTOR}'" in result.stdout
