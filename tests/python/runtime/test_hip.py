"""The HIP runtime, on a pretend library with two cards. What compiles needs ROCM_PATH, which `make test-hip` sets."""

import importlib.util
import json
import os
import subprocess
from pathlib import Path

import pytest
from chanwise import _core
from chanwise.cli import main
from support import ROOT, TESTS, run_python, table

needs_rocm = pytest.mark.skipif("ROCM_PATH" not in os.environ, reason="needs ROCM_PATH")
LINE = "depthwise pass=forward input=2x8x99 filter=4 dtype=float16"

PRELUDE = f"""
import ctypes, chanwise, numpy as np, pytest
from chanwise import _core

problem = _core.parse_problem("{LINE}")

class Array:
    "Host memory that claims to be on a card, by DLPack's numbers for its kind."
    def __init__(self, shape, kind, index):
        self.values, self.device = np.zeros(shape, np.float32), (kind, index)
    def __dlpack__(self, **options):
        capsule = self.values.__dlpack__()
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_int * 2).from_address(tensor + 8)[:] = self.device
        return capsule

def current_card():
    card = ctypes.c_int()
    ctypes.CDLL("libamdhip64.so.7").hipGetDevice(ctypes.byref(card))
    return card.value
"""


def build(source, library, *options):
    subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", *options, TESTS / source, "-o", library], check=True)
    return str(library.parent)


@pytest.fixture(scope="module")
def hip_folder(tmp_path_factory):
    # Triton comes with PyTorch, and has a copy of HIP's headers.
    if (triton := importlib.util.find_spec("triton")) is None:
        pytest.skip("needs Triton")
    headers = Path(triton.origin).parent / "backends/amd/include"
    library = tmp_path_factory.mktemp("hip") / "libamdhip64.so.7"
    return build("pretend_hip.cpp", library, f"-isystem{headers}", f"-I{ROOT / 'src'}")


@pytest.fixture
def on_amd(hip_folder, tmp_path):
    """Runs Python, which must succeed, where CUDA has no card."""

    def run(*arguments, **environment):
        usual = {"LD_LIBRARY_PATH": hip_folder, "CHANWISE_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
        result = run_python(*arguments, **usual | environment)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return run


def launches(result):
    return [line.split()[1:] for line in result.stderr.splitlines() if line.startswith("launch ")]


def findings(result):
    return {one["subject"]: one for one in map(json.loads, result.stdout.splitlines())}


@table(
    mi250=("mi250", "bfloat16", True),
    mi250_float16=("mi250", "float16", False),
    mi300x=("mi300x", "float16", True),
    rx7900=("rx7900", "bfloat16", False),
)
def test_explain_takes_the_matrix_cores_that_a_card_has(row, capsys):
    card, dtype, has_them = row
    lines = [
        f"depthwise pass=forward input=64x128x56x56 filter=31x31 padding=same dtype={dtype}",
        f"fused_wgrad input=128x128x28x28 outputs=128 filter=3 padding=1 dtype={dtype} layout=last",
        f"correlation pass=forward input=8x32x96x128 patch=9 dtype={dtype}",
    ]
    assert main(["explain", "--json", "--split", "--card", card, *lines]) == 0
    chosen = [json.loads(line)["candidates"][0]["algorithm"] for line in capsys.readouterr().out.splitlines()]
    assert chosen == (["banded", "gemm", "direct"] if has_them else ["direct"] * 3)


def test_cards_are_described_and_a_bad_index_is_named(on_amd):
    script = """
cards = [_core.describe_gpu(index) for index in range(_core.gpu_count())]
print([(card.name, card.target, card.multiprocessors, card.cycles_per_us) for card in cards])
with pytest.raises(RuntimeError, match="no HIP device 2.*HIP_VISIBLE_DEVICES"):
    _core.Plan(problem, 2, "")
"""
    described = on_amd("-c", PRELUDE + script).stdout.strip()
    assert described == str([("Pretend AMD", target, 104, 1700.0) for target in ("gfx90a", "gfx1100")])


def test_memory_copies_and_timing_leave_the_current_card_alone(on_amd):
    script = """
given, back = np.arange(9.0), np.zeros(9)
first, second = _core.GpuMemory(1, given.nbytes), _core.GpuMemory(1, given.nbytes)
ctypes.memmove(first.address, given.ctypes.data, given.nbytes)
_core.copy_async(second.address, first.address, given.nbytes, 0)
ctypes.memmove(back.ctypes.data, second.address, given.nbytes)
cropped = _core.parse_problem("pad input=9 padding=-9:0")  # its operands go there and back, but it needs no kernel
assert not _core.Calls(_core.Trial(cropped), _core.Plan(cropped, 1, ""), 1).check().fault
with pytest.raises(ZeroDivisionError):
    _core.time_us(1, 1, lambda call, stream: 1 / 0)
with pytest.raises(RuntimeError, match="hipMallocAsync failed.*hipErrorOutOfMemory. Free some"):
    _core.GpuMemory(1, 1 << 40)
us = _core.time_us(1, 4, lambda call, stream: _core.copy_async(second.address, first.address, 8, stream))
print(back.sum(), us, current_card())
"""
    assert on_amd("-c", PRELUDE + script).stdout.split() == ["36.0", "250.0", "0"]


def test_with_both_makers_cuda_is_used_unless_hip_is_asked_for(on_amd, hip_folder, tmp_path):
    both = f"{hip_folder}:{build('pretend_driver.cpp', tmp_path / 'libcuda.so.1')}"

    def card_after(code, **environment):
        script = f"{PRELUDE}{code}\nprint(_core.describe_gpu(0).target)"
        return on_amd("-c", script, LD_LIBRARY_PATH=both, **environment).stdout.strip()

    mixing = """
_core.borrow("x", Array(4, 10, 0), False)
with pytest.raises(ValueError, match="both NVIDIA and AMD"):
    _core.borrow("x", Array(4, 2, 0), False)
"""
    assert card_after("") == "sm_90"
    assert card_after("", CHANWISE_PLATFORM="hip") == "gfx90a"
    assert card_after(mixing) == "gfx90a"
    assert card_after("import torch; torch.version.hip = '7.1'; import chanwise.torch") == "gfx90a"


def test_a_library_that_cannot_be_loaded_is_named(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libamdhip64.so.7").touch()
    result = run_python("-m", "chanwise", "doctor", "--json", ROCM_PATH=str(tmp_path), CHANWISE_PLATFORM="hip")
    detail = findings(result)["driver"]["detail"]
    if "was not found" not in detail:
        pytest.skip("needs a machine without HIP")
    assert f"({tmp_path}/lib/libamdhip64.so.7: " in detail


@needs_rocm
def test_each_card_loads_its_own_code_and_launches_on_the_given_stream(on_amd):
    script = """
for card in 1, 0, 1:
    _core.Plan(problem, card, "general").run([0x1000, 0x2000, 0x3000], 0, 0x70 + card)
    print(current_card())
"""
    result = on_amd("-c", PRELUDE + script, CHANWISE_LOG="1")
    assert [one[1:] for one in launches(result)] == [[f"card={n}", f"stream=0x7{n}", "first=0x1000"] for n in (1, 0, 1)]
    assert result.stdout.split() == ["0"] * 3 and result.stderr.count("compiled general") == 2
    assert len(launches(on_amd("-c", PRELUDE + script, CHANWISE_NO_COMPILE="1"))) == 3


@needs_rocm
def test_matrix_cores_that_fail_their_test_give_one_warning_and_direct(on_amd, tmp_path):
    line = "fused_wgrad input=64x64x28x28 outputs=64 filter=3 dtype=bfloat16 layout=last"
    on_amd("-m", "chanwise", "precompile", "--card", "mi250", "--output", tmp_path, line)
    script = PRELUDE + f"for name in '', 'direct': print(_core.Plan(_core.parse_problem('{line}'), 0, name).algorithm)"
    right = on_amd("-c", script, CHANWISE_NO_COMPILE="1")
    assert right.stdout.split() == ["gemm", "direct"] and not right.stderr
    wrong = on_amd("-c", script, CHANWISE_NO_COMPILE="1", PRETEND_WRONG_PRODUCTS="1")
    assert wrong.stdout.split() == ["direct", "direct"] and wrong.stderr.count("disagreed") == 1
    assert "have not passed their test" in on_amd("-m", "chanwise", "doctor", PRETEND_WRONG_PRODUCTS="1").stdout


@needs_rocm
def test_a_first_call_may_be_captured(on_amd):
    script = """
run = lambda call, stream: _core.Plan(problem, 1, "general").run([0x1000, 0x2000, 0x3000], 0, stream)
print(_core.time_us(1, 2, run))
"""
    assert on_amd("-c", PRELUDE + script).stdout.strip() == "250.0"


@needs_rocm
def test_rocm_arrays_run_on_their_card(on_amd):
    script = """
x, w, y = (Array(shape, 10, 1) for shape in ((1, 2, 9), (2, 1, 3), (1, 2, 7)))
chanwise.depthwise_conv(x, w, out=y)
print(hex(x.values.ctypes.data))
"""
    result = on_amd("-c", PRELUDE + script)
    ((_, card, _, first),) = launches(result)
    assert (card, first) == ("card=1", f"first={result.stdout.strip()}")


@needs_rocm
def test_a_precompiled_folder_serves_without_loading_hiprtc(on_amd, tmp_path):
    made = on_amd("-m", "chanwise", "precompile", "--json", "--card", "mi250", "--output", tmp_path, LINE)
    assert json.loads(made.stdout)["architecture"] == "gfx90a"
    script = '_core.Plan(problem, 0, ""); print("libhiprtc" in open("/proc/self/maps").read())'
    assert on_amd("-c", PRELUDE + script).stdout.strip() == "False"


@needs_rocm
def test_check_finds_that_the_card_computes_nothing(hip_folder, tmp_path):
    environment = {"LD_LIBRARY_PATH": hip_folder, "CHANWISE_CACHE_DIR": str(tmp_path), "CHANWISE_PLATFORM": "hip"}
    result = run_python("-m", "chanwise", "check", LINE, **environment)
    assert result.returncode == 1 and "Pretend AMD: 0 of 3 results are right" in result.stdout, result.stderr


@needs_rocm
def test_doctor_says_what_has_not_been_run(on_amd):
    found = findings(on_amd("-m", "chanwise", "doctor", "--json"))
    assert "gfx90a; compiled and emulated, not yet run on AMD hardware" in found["GPU 0"]["detail"]
    assert found["driver"]["detail"].startswith("HIP") and found["hipRTC"]["status"] == "ok"


@needs_rocm
@pytest.mark.skipif(os.path.exists("/dev/kfd") or _core.gpu_count() > 0, reason="needs a machine without a GPU")
def test_the_real_library_has_every_call_and_tells_why_there_is_no_card():
    # It may need the C++ library that lies beside it.
    result = run_python("-m", "chanwise", "doctor", "--json", LD_LIBRARY_PATH=f"{os.environ['ROCM_PATH']}/lib")
    driver = findings(result)["driver"]
    assert driver["status"] == "absent" and "hipErrorNoDevice. Check that rocminfo" in driver["detail"]
