"""`chanwise bench`, on the GPU if there is one."""

import re
import sys

import numpy as np
import pytest
from chanwise import _core
from chanwise._bench import cases, measure
from chanwise.cli import main
from support import run_python, table

LINE = "depthwise input=2x5x9x12 filter=4x3 padding=same"


def passes_in(output):
    """The passes that have an algorithm and a time."""
    return re.findall(r" (forward|grad_input|grad_weight) +[a-z]\w+ +[\d.]+ ", output)


def test_the_quick_suite_is_compared_with_pytorch(capsys):
    assert main(["bench", "--quick"]) == 0
    output = capsys.readouterr().out
    assert passes_in(output) == ["forward", "grad_input", "grad_weight"] * 3
    assert re.search(r"geometric mean( +[\d.]+x?){5}", output)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_suites_parse(on_gpu):
    assert {len(case.problems) for case in cases.suite(on_gpu, quick=False)} == {3}


@table(
    options=(f"{LINE} stride=2 multiplier=2 bias=yes mode=convolution dtype=bfloat16 layout=last", 3),
    one_pass=("depthwise pass=grad_weight input=3x2x40 filter=4 padding=3:0 dtype=float16", 1),
    volume=("depthwise input=1x2x4x5x6 filter=2x3x2 dilation=1x1x2 dtype=float64", 3),
    fused=(f"{LINE} padding_mode=reflect residual=yes activation=sigmoid alpha=-0.1", 3),
    transposed=("depthwise input=2x5x9 filter=4 stride=2 transposed=yes output_padding=1 multiplier=2 bias=yes", 3),
    broadcast_view=(f"{LINE} input.strides=0,-108,12,-1 input.alignment=4", 2),
)
def test_a_problem_line(row, capsys):
    line, passes = row
    assert main(["bench", line]) == 0
    assert len(passes_in(capsys.readouterr().out)) == passes


def test_pytorch_is_optional(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["bench", LINE]) == 0
    output = capsys.readouterr().out
    assert len(passes_in(output)) == 3 and "PyTorch" not in output


@pytest.mark.parametrize("error", [1e-3, np.nan])
def test_a_wrong_result_fails(error, capsys, monkeypatch):
    is_right = measure.is_right

    def with_last_element_spoilt(problem, operands):
        if problem.which is _core.Pass.forward:
            operands[2].memory[-1] += error
        return is_right(problem, operands)

    monkeypatch.setattr(measure, "is_right", with_last_element_spoilt)
    assert main(["bench", LINE]) == 1
    output = capsys.readouterr()
    assert passes_in(output.out) == ["grad_input", "grad_weight"] and "WRONG" in output.out
    assert "wrong result" in output.err


@table(
    unknown_key=(f"{LINE} strdie=2", "strdie"),
    unknown_value=(f"{LINE} dtype=half", "half"),
    joint_pass=(f"{LINE} pass=backward", "singly"),
    nothing_to_do=("depthwise input=0x2x8 filter=3", "no products"),
)
def test_a_mistyped_line_exits_with_2(row):
    line, word = row
    result = run_python("-m", "chanwise", "bench", line)
    assert result.returncode == 2 and word in result.stderr and "Traceback" not in result.stderr
