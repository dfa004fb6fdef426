"""`chanwise bench`, on the GPU if there is one."""

import json
import re
import sys

import pytest
from chanwise import _core
from chanwise._bench import cases, plot
from chanwise.cli import main
from support import run_instead, run_python, table

LINE = "depthwise input=2x5x9x12 filter=4x3 padding=same"


def passes_in(output):
    """The passes that have an algorithm and a time."""
    return re.findall(r" (forward|grad_input|grad_weight|backward) +[a-z]\w+ +[\d.]+ ", output)


def test_the_quick_suite_is_compared_with_pytorch(capsys):
    assert main(["bench", "--quick"]) == 0
    output = capsys.readouterr().out
    assert passes_in(output) == ["forward", "grad_input", "grad_weight"] * 3
    assert re.search(r"geometric mean( +[\d.]+x?){5}", output)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_suites_parse(on_gpu):
    assert all(cases.suite(name, on_gpu) for name in cases.SUITES)
    assert {len(case.problems) for case in cases.suite("layers", on_gpu)} == {3}


@pytest.mark.parametrize("card_name", [card.name for card in _core.known_cards()])
def test_no_benchmark_falls_to_the_general_kernels(card_name):
    (card,) = (card for card in _core.known_cards() if card.name == card_name)
    problems = [problem for name in cases.SUITES for case in cases.suite(name, True) for problem in case.problems]
    slow = [problem for problem in problems if _core.explain(problem, card, False)[0].algorithm == "general"]
    assert not list(map(_core.problem_line, slow))


@table(
    options=(f"{LINE} stride=2 multiplier=2 bias=yes mode=convolution dtype=bfloat16 layout=last", 3),
    one_pass=("depthwise pass=grad_weight input=3x2x40 filter=4 padding=3:0 dtype=float16", 1),
    volume=("depthwise input=1x2x4x5x6 filter=2x3x2 dilation=1x1x2 dtype=float64", 3),
    fused=(f"{LINE} padding_mode=reflect residual=yes activation=sigmoid alpha=-0.1", 3),
    transposed=("depthwise input=2x5x9 filter=4 stride=2 transposed=yes output_padding=1 multiplier=2 bias=yes", 3),
    broadcast_view=(f"{LINE} input.strides=0,-108,12,-1 input.alignment=4", 2),
    joint_pass=(f"{LINE} pass=backward bias=yes", 1),
    causal=("causal input=4x5x40 filter=4 bias=yes initial_states=yes final_states=yes activation=silu", 2),
    decoding=("causal_update input=4x5x1 filter=4 slots=4 rows=6", 1),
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


def test_a_wrong_result_fails(capsys, monkeypatch):
    run_instead(monkeypatch, LINE, f"{LINE} alpha=1.001")
    assert main(["bench", LINE]) == 1
    output = capsys.readouterr()
    assert passes_in(output.out) == ["grad_input", "grad_weight"] and "WRONG" in output.out
    assert "wrong result" in output.err


@table(
    unknown_key=(f"{LINE} strdie=2", "strdie"),
    unknown_value=(f"{LINE} dtype=half", "half"),
    nothing_to_do=("depthwise input=0x2x8 filter=3", "nothing to time"),
)
def test_a_mistyped_line_exits_with_2(row):
    line, word = row
    result = run_python("-m", "chanwise", "bench", line)
    assert result.returncode == 2 and word in result.stderr and "Traceback" not in result.stderr


def test_a_file_gives_json_and_a_plot(tmp_path, capsys, monkeypatch):
    lines = [f"depthwise pass=forward input=2x8x16x16 filter={taps}x{taps} padding=same" for taps in (7, 3)]
    (tmp_path / "layers.txt").write_text("\n".join(lines))
    figures, usual = [], plot.figure_of
    monkeypatch.setattr(plot, "figure_of", lambda *arguments: figures.append(usual(*arguments)) or figures[0])
    assert main(["bench", "--json", "--file", str(tmp_path / "layers.txt"), "--plot", str(tmp_path / "a.PNG")]) == 0
    large, small = map(json.loads, capsys.readouterr().out.splitlines())
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")
    assert {line.get_label(): line.get_xydata().tolist() for line in figures[0].axes[0].lines} == {
        label: [[9, small[key]], [49, large[key]]]
        for label, key in (("chanwise", "time_us"), ("floor", "floor_us"), ("PyTorch", "torch_us"))
    }


def test_the_layers_of_a_timm_model(capsys):
    assert main(["bench", "--json", "--model", "timm:convnext_atto", "--batch", "2", "--dtype", "float16"]) == 0
    results = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [result["count"] for result in results[::3]] == [2, 2, 6, 2]
    assert results[0]["name"] == "stages.0.blocks.0.conv_dw"
    assert results[0]["problem"] == "depthwise input=2x40x56x56 filter=7x7 padding=3 bias=yes dtype=float16 layout=last"


@table(
    other_source=(["--model", "convnext_atto"], "timm:NAME"),
    mistyped_model=(["--model", "timm:convnxt_atto"], "it has convnext_atto"),
    dense_model=(["--model", "timm:resnet10t"], "no depthwise convolution"),
    option_of_a_model=([LINE, "--batch", "2"], "go with --model"),
    picture_type=(["--plot", "sweep.txt"], ".png"),
    picture_folder=(["--plot", "absent/sweep.png"], "does not exist"),
)
def test_a_wrong_option_exits_with_2(row, capsys):
    arguments, message = row
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err
