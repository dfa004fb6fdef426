"""What all commands share, and `check`, `explain` and `doctor`."""

import json
import re
import shlex

import pytest
from chanwise import _core
from chanwise._cli import check
from chanwise.cli import main
from support import VECTOR, run_instead, table

LINE = "depthwise pass=forward input=2x5x9x12 filter=4x3 padding=same"
WITH_LINES = ["bench", "check", "explain", "tune", "precompile"]


def results_of(capsys, *arguments, status=0):
    assert main([*arguments, "--json"]) == status
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def usage_error(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    return capsys.readouterr().err


@pytest.mark.parametrize("command", [*WITH_LINES, "doctor", "run"])
def test_help_has_examples_whose_lines_parse(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    examples = re.findall(rf"^  chanwise {command}\b.*", capsys.readouterr().out.split("examples:")[1], re.MULTILINE)
    assert examples
    for word in shlex.split(" ".join(examples)):
        assert not word.startswith("depthwise") or _core.parse_problems(word)


@pytest.mark.parametrize("command", WITH_LINES)
@table(
    key_whose_absence_is_an_error_too=("depthwise input=1x2x4 filter=9 Paddng=same", "Paddng=same"),
    required_key=("depthwise inptu=1x2x4 filter=3", "inptu=1x2x4"),
    value=("causal input=1x2x4   filter=3 dtype=half", "dtype=half"),
    invalid_value=("depthwise input=1x2x4 stride=0 filter=3", "stride=0"),
    operator=("deptwise input=1x2x4 filter=3", "deptwise"),
    space=("depthwise input=1x2x4 filter = 3", "filter"),
)
def test_a_mistyped_line_is_shown_with_the_word_marked(command, row, capsys):
    line, word = row
    *_, shown, marks = usage_error(capsys, command, line).splitlines()
    assert "".join(letter for letter, mark in zip(shown, marks, strict=False) if mark == "^") == word


def test_a_mistake_in_a_file_is_shown_with_its_line(tmp_path, capsys):
    (tmp_path / "layers.txt").write_bytes(f"{LINE}\r\n\r\n{LINE} strid=2\r\n".encode())
    message, shown, marks = usage_error(capsys, "check", "--file", str(tmp_path / "layers.txt")).splitlines()
    assert "layers.txt: line 3: 'strid=2'" in message and shown[marks.index("^") :] == "strid=2"


@table(
    no_file=(["check", "--file", "absent.txt"], "absent.txt"),
    no_problem=(["explain"], "no problem was given"),
    empty_line=(["check", ""], "no problem was given"),
    no_gpu=(["explain", "--gpu", "99", LINE], "there is no GPU 99"),
    unknown_card=(["explain", "--card", "h1000", LINE], "h100"),
    stray_bytes=(["explain", f"{LINE} \udcff=1"], "unknown key"),
)
def test_other_usage_errors(row, capsys):
    arguments, message = row
    assert message in usage_error(capsys, *arguments)


def test_check_passes_on_its_own_problems(capsys):
    results = results_of(capsys, "check")
    assert all(result["right"] for result in results)
    assert {result["problem"].split()[0] for result in results} == {
        "depthwise",
        "causal",
        "causal_update",
        "correlation",
        "pyramid",
        "lookup",
        "volume_lookup",
        "sliding_window",
        "pad",
        "local_share",
        "fused_wgrad",
        "norm",
        "depthwise_block",
        "layer_norm",
        "gate",
        "glu",
        "quantized_conv",
    }


def test_the_problems_of_check_reach_every_algorithm_of_a_gpu(capsys):
    explained = results_of(capsys, "explain", "--card", "h100", "--split", check._PROBLEMS)
    offers = [(one["problem"].split()[0], offer) for one in explained for offer in one["candidates"]]
    accepting = {(operator, offer["algorithm"]) for operator, offer in offers if "refusal" not in offer}
    assert accepting == {(operator, offer["algorithm"]) for operator, offer in offers}


@table(
    empty="depthwise input=0x2x8 filter=3 bias=yes",
    one_tap="causal input=2x3x5 filter=1 initial_states=yes final_states=yes",
    packed="causal input=1x3x50 filter=4 sequences=5 initial_states=yes dtype=float16 weight.dtype=float32",
    derivative="depthwise input=2x3x9 filter=3 activation=silu derivative=yes bias=full beta=-2",
    cancelling="fused_wgrad input=1x16x12x52 outputs=16 filter=1x1 dilation=2x9 layout=last",
    cancelling_in_float64="fused_wgrad input=1x17x48x5 outputs=12 filter=1x1 dtype=float64",
    near_a_tie="fused_wgrad input=3x32x3x1 outputs=17 filter=5x5 padding=2 alpha=0.5 beta=2 dtype=float16 layout=last",
    overflow="depthwise input=2x2x9x9 filter=3x3 alpha=30000 dtype=float16",
)
def test_check_takes_any_problem(row, capsys):
    assert VECTOR in {result["algorithm"] for result in results_of(capsys, "check", "--cpu", row)}


def test_check_reports_a_wrong_result(capsys, monkeypatch):
    run_instead(monkeypatch, LINE, f"{LINE} mode=convolution")
    results = results_of(capsys, "check", LINE, status=1)
    assert {result["right"] for result in results} == {False}
    assert main(["check", LINE]) == 1
    assert re.search(r"WRONG .*\n +output element \d+ is .*, not ", capsys.readouterr().out)


def test_check_passes_on_random_problems_that_the_seed_decides(capsys):
    def problems(count, seed):
        results = results_of(capsys, "check", "--random", str(count), "--seed", str(seed))
        return list(dict.fromkeys(result["problem"] for result in results))

    many = problems(200, 4)
    assert len(many) > 180 and problems(2, 4) == many[:2] != problems(2, 6)


@pytest.mark.parametrize("option", ["--seed=5", "--random=0"])
def test_check_refuses_to_check_no_random_problem(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", option])
    assert "a count of at least 1" in capsys.readouterr().err


@table(
    line=(f"{LINE} stride={'0' * 5000}1", "a problem line may have 4096 bytes"),
    rank=("pad input=1x1x1x1x1x1x1x1x1", "there may be 8 axes"),
    filter=(f"depthwise input=1x1x{2**25} filter={2**24 + 1}", "may have 16777216 taps"),
    causal_filter=(f"causal input=1x1x9 filter={2**24 + 1}", "may have 16777216 taps"),
    patch=(f"correlation input=1x1x9x9 patch={2**24 + 1}", "may have 16777216 taps"),
    elements=(f"pad input={2**30}x{2**30}x2", "the limit is 2^60"),
    stride=(f"{LINE} stride={2**60 + 1}", "the limit is 2^60"),
    endless_file=("--file=/dev/zero", "not UTF-8"),
)
def test_input_past_a_limit_is_refused(row, capsys):
    argument, message = row
    with pytest.raises(SystemExit, match="2"):
        main(["explain", "--cpu", argument])
    printed = capsys.readouterr().err
    assert message in printed and len(printed) < 500


def test_a_list_may_have_64_mib_and_a_log_any_length_of_line(tmp_path, capsys):
    log = f"chanwise: {LINE} -> direct\n".ljust(64 << 20, "x")
    (tmp_path / "log.txt").write_text(log)
    assert len(results_of(capsys, "explain", "--cpu", "--file", str(tmp_path / "log.txt"))) == 1
    (tmp_path / "log.txt").write_text(log + "x")
    with pytest.raises(SystemExit, match="2"):
        main(["explain", "--cpu", "--file", str(tmp_path / "log.txt")])
    assert "log.txt: a list of problems may have 64 MiB" in capsys.readouterr().err


def test_explain_gives_an_estimate_or_a_refusal_for_each_algorithm(capsys):
    line = "depthwise pass=forward input=64x128x56x56 filter=31x31 padding=same"
    (exact,), (split,) = (results_of(capsys, "explain", "--card", "a100", line, *more) for more in ([], ["--split"]))
    assert [one["candidates"][0]["algorithm"] for one in (exact, split)] == ["direct", "banded_split"]
    assert {"algorithm": "banded", "refusal": "needs float16, bfloat16 or int8"} in exact["candidates"]
    assert main(["explain", "--cpu", line]) == 0
    assert re.search(rf"\* {VECTOR} +[\d,.]+ us", capsys.readouterr().out)


def test_doctor_names_the_cpu_target_and_what_to_do(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("CHANWISE_CACHE_DIR", str(tmp_path / "cache"))
    findings = {one["subject"]: one for one in results_of(capsys, "doctor")}
    assert VECTOR in findings["CPU"]["detail"] and str(tmp_path) in findings["cache"]["detail"]
    assert _core.gpu_count() > 0 or "Install the driver" in findings["driver"]["detail"]
    assert list(tmp_path.iterdir()) == []

    (tmp_path / "cache").touch()
    (broken,) = (one for one in results_of(capsys, "doctor", status=1) if one["status"] == "broken")
    assert broken["subject"] == "cache" and "Set CHANWISE_CACHE_DIR" in broken["detail"]
