import os
import subprocess
from pathlib import Path

import pytest
import torch
from support import needs_cuda, run_python

# Before JAX starts: four CPU devices to shard over, and a GPU's memory left for the other tests too.
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def pytest_configure(config):
    """Parallel workers share the cores. Each keeps two threads, so that kernels still divide their work."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "2")
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    """PyTorch's default allows TF32, and with it our split products."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="session")
def with_gpu(tmp_path_factory):
    """Runs Python on a machine with one pretend card, and this cache."""
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("pretend_driver.cpp")
    subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    return lambda cache, *arguments, **environment: run_python(
        *arguments, LD_LIBRARY_PATH=str(folder), CHANWISE_CACHE_DIR=str(cache), **environment
    )
