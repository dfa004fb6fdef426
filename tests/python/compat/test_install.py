"""chanwise.compat.install(), and the drop-in for depthwise_conv2d_implicit_gemm."""

import importlib
import importlib.metadata
import inspect
import pickle
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import chanwise.compat
import pytest
import torch
from chanwise.compat import causal_conv1d
from chanwise.compat.depthwise_conv2d_implicit_gemm import DepthWiseConv2dImplicitGEMM
from support import on_chanwise, run_python, table
from torch import nn

MODULES = [
    "alt_cuda_corr",
    "causal_conv1d.cpp_functions",
    "causal_conv1d.causal_conv1d_interface",
    "causal_conv1d.causal_conv1d_varlen",
    "causal_conv1d",
    "causal_conv1d_cuda",
    "corr_sampler",
    "depthwise_conv2d_implicit_gemm",
    "spatial_correlation_sampler.spatial_correlation_sampler",
]
FUNCTIONS = "def causal_conv1d_fn(): ...\ndef causal_conv1d_update(): ...\n"


@pytest.fixture
def local(tmp_path, monkeypatch):
    """Gives a function that puts modules first on the path, and undoes `install()` afterwards."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(causal_conv1d, "__path__", list(causal_conv1d.__path__))
    yield write
    for name, module in list(sys.modules.items()):
        if name.startswith("chanwise.compat"):
            vars(module).pop("__getattr__", None)
        elif name.startswith((*MODULES, "spatial_correlation_sampler", "correlation_package")):
            del sys.modules[name]


@pytest.mark.filterwarnings("error")
def test_the_original_names_lead_to_our_modules(local):
    local(
        {
            "causal_conv1d/__init__.py": "from unbuilt import causal_conv1d_fn, causal_conv1d_update",
            f"causal_conv1d_cuda{EXTENSION_SUFFIXES[0]}": b"\0causal_conv1d_fwd\0causal_conv1d_bwd\0",
            "depthwise_conv2d_implicit_gemm.py": "\ufeffimport unbuilt\r\nclass DepthWiseConv2dImplicitGEMM: ...\r\n",
        }
    )
    finders = len(sys.meta_path)
    for name in MODULES:
        chanwise.compat.install()
        module = importlib.import_module(name)
        assert module is importlib.import_module(f"chanwise.compat.{name}")
        assert module.__spec__.name == f"chanwise.compat.{name}" and not hasattr(module, "absent")
    assert len(sys.meta_path) == finders + 1
    with pytest.raises(ModuleNotFoundError, match=r"causal_conv1d\.absent"):
        importlib.import_module("causal_conv1d.absent")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("imported_first", [False, True])
@table(
    layer=("causal_conv1d", "class CausalConv1d: ..."),
    one_name=("causal_conv1d", "def causal_conv1d_fn(): ..."),
    no_definitions=(
        "causal_conv1d",
        "# causal_conv1d_fn\nclass Layer:\n    causal_conv1d_fn = causal_conv1d_update = 1",
    ),
    submodule=("causal_conv1d.cpp_functions", ""),
    kernels=("causal_conv1d_cuda", "def forward(): ..."),
    sampler=("spatial_correlation_sampler", ""),
    other_flownet=("correlation_package.correlation", "class ModuleCorrelation: ..."),
    other_layout=("correlation_package.modules.corr", "class Correlation: ..."),
)
def test_a_module_without_the_main_names_stays(local, row, imported_first):
    name, text = row
    local({f"{name.replace('.', '/')}.py": f"{text}\nown = True"})
    before = importlib.import_module(name) if imported_first else None
    chanwise.compat.install()
    assert importlib.import_module(name).own and before in (None, sys.modules[name])


@table(leftover="causal_conv1d/__pycache__/x.pyc", clone="causal_conv1d/setup.py")
def test_a_mere_folder_does_not_hide_the_drop_in(local, row):
    local({row: ""})
    chanwise.compat.install()
    assert importlib.import_module("causal_conv1d") is causal_conv1d


def test_an_error_in_a_module_of_the_program_is_its_own(local):
    local({"causal_conv1d.py": "def causal_conv1d_fn(:"})
    chanwise.compat.install()
    with pytest.raises(SyntaxError, match=r"causal_conv1d\.py"):
        importlib.import_module("causal_conv1d")


def test_what_a_copy_adds_to_the_original_is_still_there(local):
    local(
        {
            "causal_conv1d/__init__.py": FUNCTIONS + "from . import layers\nWIDTH = layers.WIDTH",
            "causal_conv1d/layers.py": "from . import causal_conv1d_fn\nWIDTH = 4",
            "causal_conv1d/tools.py": "own = True",
        }
    )
    chanwise.compat.install()
    from causal_conv1d import WIDTH, causal_conv1d_fn, layers

    assert WIDTH == 4 and causal_conv1d_fn is layers.causal_conv1d_fn is causal_conv1d.causal_conv1d_fn
    assert importlib.import_module("causal_conv1d.tools").own


def test_coming_after_an_original_warns_and_serves_later_imports(local):
    local({"causal_conv1d/__init__.py": FUNCTIONS, "causal_conv1d/cpp_functions.py": "own = True"})
    assert importlib.import_module("causal_conv1d.cpp_functions").own
    with pytest.warns(UserWarning, match="after the import of causal_conv1d,"):
        chanwise.compat.install()
    assert importlib.import_module("causal_conv1d.cpp_functions") is causal_conv1d.cpp_functions


def test_libraries_that_ask_for_the_release_find_it(local):
    installed = [distribution.name for distribution in importlib.metadata.distributions()]
    chanwise.compat.install()
    assert importlib.metadata.version("causal-conv1d") == importlib.import_module("causal_conv1d").__version__
    assert importlib.metadata.version("causal_conv1d") == "1.7.0"
    assert [distribution.name for distribution in importlib.metadata.distributions()] == installed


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


def test_a_layer_that_the_original_pickled_keeps_the_images_size():
    layer = DepthWiseConv2dImplicitGEMM(4, (5, 3))
    layer.padding = (0, 0)
    assert pickle.loads(pickle.dumps(layer))(torch.ones(1, 4, 6, 6)).shape == (1, 4, 6, 6)


def test_its_signatures():
    assert list(inspect.signature(DepthWiseConv2dImplicitGEMM).parameters) == ["channels", "kernel", "bias"]
    assert list(inspect.signature(DepthWiseConv2dImplicitGEMM.forward).parameters) == ["self", "x"]


@table(even=4, half_even=(3, 2), three_axes=(3, 3, 3))
def test_a_kernel_without_a_centre_is_refused(row):
    with pytest.raises(ValueError, match="kernel must be an odd number"):
        DepthWiseConv2dImplicitGEMM(4, row)
