"""chanwise.compat.install(), and the drop-in for depthwise_conv2d_implicit_gemm."""

import importlib
import inspect
import sys

import chanwise.compat
import pytest
import torch
from chanwise.compat.depthwise_conv2d_implicit_gemm import DepthWiseConv2dImplicitGEMM
from support import on_chanwise, run_python, table
from torch import nn

MODULES = [
    "causal_conv1d.cpp_functions",
    "causal_conv1d.causal_conv1d_interface",
    "causal_conv1d.causal_conv1d_varlen",
    "causal_conv1d",
    "depthwise_conv2d_implicit_gemm",
]


@pytest.fixture
def local_copies(tmp_path, monkeypatch):
    """Puts other modules of the same names first on the path, and undoes `install()` afterwards."""
    (tmp_path / "causal_conv1d").mkdir()
    for name in ("causal_conv1d/__init__", "causal_conv1d/extra", "depthwise_conv2d_implicit_gemm"):
        (tmp_path / f"{name}.py").write_text("local = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in MODULES:
        sys.modules.pop(name, None)


@pytest.mark.filterwarnings("error")
def test_the_original_names_lead_to_our_modules(local_copies):
    finders = len(sys.meta_path)
    for name in MODULES:
        chanwise.compat.install()
        module = importlib.import_module(name)
        assert module is importlib.import_module(f"chanwise.compat.{name}")
        assert module.__spec__.name == f"chanwise.compat.{name}"
    assert len(sys.meta_path) == finders + 1
    with pytest.raises(ModuleNotFoundError, match=r"causal_conv1d\.extra"):
        importlib.import_module("causal_conv1d.extra")


def test_coming_after_an_original_warns_and_serves_later_imports(local_copies):
    assert importlib.import_module("causal_conv1d.extra").local
    with pytest.warns(UserWarning, match="after the import of causal_conv1d,"):
        chanwise.compat.install()
    assert importlib.import_module("causal_conv1d").__name__ == "chanwise.compat.causal_conv1d"


def test_installing_and_finding_import_no_framework():
    script = """
import importlib.util, sys, chanwise.compat
chanwise.compat.install()
assert importlib.util.find_spec("causal_conv1d") and not importlib.util.find_spec("_install")
assert "torch" not in sys.modules
"""
    result = run_python("-c", script)
    assert (result.returncode, result.stderr) == (0, "")


@table(square=(7, (3, 3), False), tall=((31, 5), (15, 2), True))
def test_the_large_filter_layer_is_a_padded_conv2d(row, device):
    kernel, padding, bias = row
    torch.manual_seed(1)
    ours = DepthWiseConv2dImplicitGEMM(4, kernel, bias).to(device, torch.float64)
    torch.manual_seed(1)
    stock = nn.Conv2d(4, 4, kernel, padding=padding, groups=4, bias=bias).to(device, torch.float64)
    assert isinstance(ours, nn.Conv2d) and ours.padding == padding
    x = torch.randn(2, 4, 9, 8, dtype=torch.float64, device=device, requires_grad=True)

    def step(layer):
        y = layer(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    with on_chanwise(at_least=3):
        results = step(ours)
    torch.testing.assert_close(results, step(stock))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_under_autocast_it_computes_in_the_type_of_its_input(dtype, device):
    layer, x = DepthWiseConv2dImplicitGEMM(4, 5, True).to(device), torch.randn(2, 4, 6, 6, device=device, dtype=dtype)
    with torch.autocast(device, torch.bfloat16), on_chanwise():
        y = layer(x)
    assert torch.autograd.grad(y.sum(), layer.weight)[0].dtype == torch.float32
    assert y.dtype == dtype and torch.equal(y, layer.to(dtype)(x))


def test_its_signatures():
    assert list(inspect.signature(DepthWiseConv2dImplicitGEMM).parameters) == ["channels", "kernel", "bias"]
    assert list(inspect.signature(DepthWiseConv2dImplicitGEMM.forward).parameters) == ["self", "x"]


@table(even=4, half_even=(3, 2), three_axes=(3, 3, 3))
def test_a_kernel_without_a_centre_is_refused(row):
    with pytest.raises(ValueError, match="kernel must be an odd number"):
        DepthWiseConv2dImplicitGEMM(4, row)
