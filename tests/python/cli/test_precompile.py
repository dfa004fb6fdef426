"""`chanwise precompile`, and what a machine with a GPU makes of its folder."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from chanwise import _core
from chanwise.cli import main
from support import table

LINE = "depthwise pass=forward input=64x128x56x56 filter=31x31 padding=same dtype=bfloat16"
OTHER = "depthwise pass=forward input=2x8x99 filter=4 dtype=float16"

PLAN = """
import sys
from chanwise import _core
for line in sys.argv[1:]:
    print(_core.Plan(_core.parse_problem(line), 0, "").algorithm)
print("libnvrtc" in open("/proc/self/maps").read())
"""

# The system kills the process once it has written 1,000 bytes of a file.
DOOMED = """
import resource, signal
from chanwise import _core
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
"""


def new_kernels(capsys, *arguments):
    assert main(["precompile", "--json", *map(str, arguments)]) == 0
    return [json.loads(line)["new_kernels"] for line in capsys.readouterr().out.splitlines()]


def test_a_folder_serves_without_loading_nvrtc(with_gpu, tmp_path):
    assert with_gpu(tmp_path / "unused", "-m", "chanwise", "precompile", "--output", tmp_path, LINE).returncode == 0
    result = with_gpu(tmp_path, "-c", PLAN, LINE)
    assert (result.stdout.split(), result.stderr) == (["banded", "False"], "")


def test_a_folder_for_a_named_card_serves_its_sibling_and_other_sizes(with_gpu, tmp_path, capsys):
    assert new_kernels(capsys, "--card", "H100", "--output", tmp_path, LINE) == [1]
    assert new_kernels(capsys, "--card", "h100", "--output", tmp_path, LINE) == [0]
    lines = [LINE.replace("64x128x56", sizes) for sizes in ("64x128x56", "16x32x56", "17x40x40", "200x24x56")]
    result = with_gpu(tmp_path, "-c", PLAN, *lines, CHANWISE_NO_COMPILE="1")
    assert result.stdout.split()[:-1] == ["banded"] * 4, result.stderr
    # With a compiler, some of them would have had a kernel of their own.
    assert "compiled" in with_gpu(tmp_path, "-c", PLAN, *lines, CHANWISE_LOG="1").stderr


def test_the_switch_makes_a_compile_an_error_that_names_the_remedy(with_gpu, tmp_path, capsys):
    new_kernels(capsys, "--card", "t4", "--output", tmp_path, OTHER)  # of no use to this card
    refused = with_gpu(tmp_path, "-c", PLAN, OTHER, CHANWISE_NO_COMPILE="1")
    assert "CHANWISE_NO_COMPILE forbids" in refused.stderr
    assert 'chanwise precompile "depthwise input=2x8x99 filter=4 dtype=float16"' in refused.stderr
    # What an ordinary run has left in the cache will do too.
    assert with_gpu(tmp_path, "-c", PLAN, OTHER, CHANWISE_NO_COMPILE="0").returncode == 0
    assert with_gpu(tmp_path, "-c", PLAN, OTHER, CHANWISE_NO_COMPILE="1").returncode == 0


def test_sixteen_cold_starts_share_a_folder_while_others_are_killed_mid_write(with_gpu, tmp_path):
    unwritten = OTHER.replace("filter=4", "filter=3")  # kills those that come too late to write the shared kernel
    commands = [("-c", DOOMED + PLAN, OTHER, unwritten)] * 4 + [("-c", PLAN, OTHER)] * 16
    with ThreadPoolExecutor(len(commands)) as pool:
        results = list(pool.map(lambda command: with_gpu(tmp_path, *command), commands))
    assert [(result.returncode, result.stderr) for result in results] == [(-signal.SIGXFSZ, "")] * 4 + [(0, "")] * 16
    assert [file.stat().st_size for file in tmp_path.glob("kernels/*.kernel.*")] == [1000] * 4
    # What was written whole serves, and what was not is compiled again.
    assert with_gpu(tmp_path, "-c", PLAN, OTHER, CHANWISE_NO_COMPILE="1").returncode == 0
    assert "compiled" in with_gpu(tmp_path, "-c", PLAN, unwritten, CHANWISE_LOG="1").stderr


def test_float32_gets_the_kernels_of_both_modes(tmp_path, capsys):
    line = "depthwise pass=forward input=64x128x14x14 filter=13x13 padding=same"
    assert new_kernels(capsys, "--card", "a100", "--output", tmp_path, line) == [2]


@table(a_file=("file", "cannot store"), below_a_file=("file/kernels", "cannot store"))
def test_a_folder_that_cannot_be_written_is_an_error(row, tmp_path, capsys):
    output, message = row
    (tmp_path / "file").touch()
    assert main(["precompile", "--card", "h100", "--output", str(tmp_path / output), OTHER]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.skipif(_core.gpu_count() > 0, reason="needs a machine without a GPU")
def test_without_a_gpu_a_card_must_be_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["precompile", OTHER])
    assert "--card" in capsys.readouterr().err


def test_doctor_and_explain_see_the_card(with_gpu, tmp_path):
    doctor = with_gpu(tmp_path, "-m", "chanwise", "doctor", "--json")
    findings = {one["subject"]: one for one in map(json.loads, doctor.stdout.splitlines())}
    assert doctor.returncode == 0 and findings["GPU 0"]["detail"] == "Pretend H100, sm_90"
    assert findings["driver"]["status"] == findings["NVRTC"]["status"] == "ok"
    explained = json.loads(with_gpu(tmp_path, "-m", "chanwise", "explain", "--json", LINE).stdout)
    assert (explained["device"], explained["candidates"][0]["algorithm"]) == ("Pretend H100", "banded")
