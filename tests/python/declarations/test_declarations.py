"""The build needs no header of CUDA or XLA, as chanwise declares what it calls. Here the real ones check that."""

import subprocess
import sysconfig
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]


@pytest.mark.parametrize(
    ("name", "folder", "header"),
    [("cuda", "nvidia/cu13/include", "cuda.h"), ("xla", "jaxlib/include", "xla/ffi/api/c_api.h")],
)
def test_our_declarations_are_those_of_the_header(name, folder, header, tmp_path):
    headers = Path(sysconfig.get_path("purelib"), folder)
    if not (headers / header).exists():
        pytest.skip(f"needs {header}")
    folders = f"-isystem{headers}", f"-I{ROOT / 'src'}", f"-I{ROOT / 'adapters'}"
    subprocess.run(["c++", "-std=c++20", *folders, HERE / f"{name}.cpp", "-o", tmp_path / name], check=True)
    assert subprocess.run([tmp_path / name]).returncode == 0
