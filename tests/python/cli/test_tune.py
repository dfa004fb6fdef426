"""`chanwise tune` and `chanwise.tune`. tests/cpp/tuner_test.cpp covers the choice and the file."""

import json

import chanwise
import pytest
from chanwise import _core
from chanwise.cli import main
from support import needs_tensor_cores, run_python, table

LINE = "depthwise pass=grad_input input=16x8x16x16 filter=13x13 padding=6 dtype=float16"


@table(
    windows=f"\ufeff# layers\r\n\r\n{LINE}\r\n".encode(),
    latin_1_comment=f"{LINE} # größer".encode("latin-1"),
    log=f"step 1\rchanwise: {LINE} -> banded\nchanwise: compiled banded_filter in 0.50 s\n".encode(),
)
def test_files_as_they_are_saved(row, tmp_path, capsys):
    (tmp_path / "layers.txt").write_bytes(row)
    assert main(["tune", "--dry-run", LINE, "--file", str(tmp_path / "layers.txt")]) == 0
    assert capsys.readouterr().out == LINE + "\n"


@table(
    mistyped=(f"{LINE}\n{LINE} strid=2\n".encode(), "layers.txt: line 2: 'strid=2': unknown key"),
    empty=(b"# nothing yet\n", "no problem was given"),
    utf_16=(LINE.encode("utf-16"), "not UTF-8"),
)
def test_a_bad_file_is_a_usage_error(row, tmp_path, capsys):
    content, message = row
    (tmp_path / "layers.txt").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "--file", str(tmp_path / "layers.txt")])
    assert message in capsys.readouterr().err


@pytest.mark.skipif(_core.gpu_count() > 0, reason="needs a machine without a GPU")
def test_tuning_says_that_it_needs_a_gpu(capsys):
    assert main(["tune", LINE]) == 1
    assert "needs a GPU" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="needs a GPU"):
        chanwise.tune([LINE])


@needs_tensor_cores
def test_the_command_and_the_function_add_to_one_file(tmp_path):
    command = run_python("-m", "chanwise", "tune", "--json", LINE, CHANWISE_CACHE_DIR=str(tmp_path))
    assert (command.returncode, command.stderr) == (0, "")
    tuned = json.loads(command.stdout)
    assert tuned["problem"] == LINE and 0 < tuned["time_us"] <= tuned["untuned_us"]

    script = """
import chanwise, torch
x, w = torch.randn(16, 8, 16, 16).half().cuda(), torch.randn(8, 1, 13, 13).half().cuda()
before = chanwise.depthwise_conv(x, w, padding=6)
assert len(chanwise.tune()) == 1
torch.testing.assert_close(chanwise.depthwise_conv(x, w, padding=6), before, rtol=2e-3, atol=1e-3)
"""
    program = run_python("-c", script, CHANWISE_CACHE_DIR=str(tmp_path))
    assert program.returncode == 0, program.stderr
    (file,) = (tmp_path / "tuning").iterdir()
    assert f"{LINE} -> {tuned['algorithm']} [{tuned['schedule']}]" in file.read_text()
    assert file.read_text().count(" -> ") == 2
