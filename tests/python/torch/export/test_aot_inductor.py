"""Packages from AOTInductor, which run our kernels without Python."""

import os
import re
import subprocess
from pathlib import Path

import chanwise
import chanwise.torch as cw
import pytest
import torch
from chanwise.compat.causal_conv1d import causal_conv1d_fn
from chanwise.compat.depthwise_conv2d_implicit_gemm import DepthWiseConv2dImplicitGEMM
from chanwise.compat.spatial_correlation_sampler import SpatialCorrelationSampler
from support import ROOT, counting, on_chanwise, run_python, table
from torch import nn
from torch._inductor.virtualized import V
from torch.export import Dim

RUN = torch.ops.chanwise._run.default
generator = torch.Generator().manual_seed(0)
W, BIAS, TAPS, SHARED = (torch.randn(s, generator=generator) for s in [(4, 1, 3, 3), (4,), (4, 3), (1, 1, 4, 3, 3, 2)])


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def traced_for_a_package(function, x):
    """What AOTInductor would go on to compile, with a dynamic batch and height."""
    program = torch.export.export(Calling(function), (x,), dynamic_shapes=[{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}])
    with V.set_aot_compilation(True):
        return program.run_decompositions({}).module()


def our_operators(module):
    return set(re.findall(r"torch\.ops\.chanwise\.(\w+)", module.code))


def decoding_step(x):
    state = x[..., :3].mean(2).clone()
    return cw.causal_conv_update(x[:, :, 0, 0], state, TAPS, BIAS, activation="silu"), state


@table(
    depthwise=lambda x: cw.depthwise_conv(x, W, BIAS, stride=2, padding="same", activation="relu6"),
    transposed=lambda x: cw.conv_transpose2d(x, W, stride=2, groups=4),
    int8=lambda x: cw.quantized_depthwise((9 * x).to(torch.int8), (9 * W).to(torch.int8), 0.1, 0.1, 0.3),
    int32_sums=lambda x: cw.quantized_depthwise((9 * x).to(torch.int8), (9 * W).to(torch.int8), None, None, None),
    int8_layer=lambda x: cw.quantized_conv2d((9 * x).to(torch.int8), (9 * W).to(torch.int8), 2, "same", dtype=x.dtype),
    causal=lambda x: cw.causal_conv(x[..., 0], TAPS, BIAS, activation="silu", return_final_states=True),
    decoding_step=decoding_step,
    correlation=lambda x: cw.correlation(x, x.flip(3), max_displacement=2, pad_size=2),
    lookup=lambda x: cw.correlation_lookup(x, x.flip(3), 3 * x[:, :2].abs(), levels=2, radius=1),
    volume_lookup=lambda x: cw.volume_lookup(x, x[:, :1].abs(), levels=2, radius=1),
    layer_norm=lambda x: cw.layer_norm(x, BIAS, BIAS),
    layer_norm_of_the_last_axis=lambda x: cw.layer_norm(x, dim=-1),
    gate=lambda x: cw.gate(BIAS[:, None, None], x, "sigmoid", residual=x),
    glu=lambda x: cw.glu(x, "gelu", dim=3),
    windows=lambda x: cw.sliding_window(x, 3),
    pad=lambda x: cw.pad(x, (1, 2, 2, 1), "reflect"),
    pad_by_a_size=lambda x: cw.pad(x, (0, 0, x.shape[2] % 4, x.shape[0])),
    fold=lambda x: cw.fold(cw.unfold(x, 2), x.shape[2:], 2),
    local_share=lambda x: cw.local_share(x, SHARED),
)
def test_an_operator_becomes_a_recipe_that_holds_for_other_sizes(row):
    module = traced_for_a_package(row, torch.randn(2, 4, 7, 6))
    assert our_operators(module) == {"_run"}
    for x in torch.randn(2, 4, 7, 6), torch.randn(5, 4, 11, 6):
        with on_chanwise():
            got = module(x)
        torch.testing.assert_close(got, row(x), rtol=0, atol=0)


def test_a_recipe_that_might_not_hold_for_other_sizes_gives_way_to_the_formula():
    def selected(x):
        return cw.layer_norm(x[x[:, 0, 0, 0] > 0], dim=-1)

    with pytest.warns(UserWarning, match="cannot package _layer_norm, as a size depends on the data"):
        module = traced_for_a_package(selected, torch.randn(4, 4, 7, 6))
    x = torch.randn(9, 4, 9, 6)
    assert not our_operators(module)
    torch.testing.assert_close(module(x), selected(x))


def test_a_pack_becomes_its_formula():
    def packed(x):
        return cw.pack([x.sum((0, 2)), W])

    module, x = traced_for_a_package(packed, torch.randn(2, 4, 7, 6)), torch.randn(5, 4, 9, 6)
    assert not our_operators(module) and torch.equal(module(x), packed(x))


def test_a_recipe_may_have_steps_and_temporaries():
    x, y = torch.randn(2, 4, 7, 6), torch.empty(2, 4, 3, 2)
    RUN([x, W], [y], "depthwise input@0 weight@1 output@3; depthwise activation=relu input@3 weight@1 output@2", None)
    assert torch.equal(y, cw.depthwise_conv(cw.depthwise_conv(x, W), W, activation="relu"))


@table(
    unknown_operator=("blur input@0 output@2", "starts with its operator"),
    no_number=("depthwise input@x weight@1 output@2", "not a whole number"),
    unwritten_temporary=("depthwise filter=3x3 input@0 weight@7 output@2", "weight is missing"),
    no_result=("depthwise input@0 weight@1", "output is missing"),
    result_among_the_inputs=("gate input@0 gate@0 output@0", "must be among the outputs"),
    repeated_axis=("depthwise input@0:0,1,2,2 weight@1 output@2", "input has other axes"),
    absent_axis=("depthwise input@0:0,1,2,3,4 weight@1 output@2", "input has other axes"),
    wrong_size=("depthwise stride=2 input@0 weight@1 output@2", "output"),
)
def test_a_bad_recipe_raises_and_writes_nothing(row):
    x, y = torch.ones(2, 4, 7, 6), torch.zeros(2, 4, 5, 4)
    with pytest.raises((ValueError, RuntimeError), match=row[1]):
        RUN([x, W], [y], row[0], None)
    assert x.eq(1).all() and not y.any()


class Network(nn.Module):
    """A fused layer, an int8 one, three drop-ins, a stock depthwise layer, and an option that is a dynamic size."""

    def __init__(self):
        super().__init__()

        def block():
            return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(8), nn.ReLU()).eval()

        prepared = cw.prepare_qat(block())
        with cw.quantization.calibrating(prepared):
            prepared(torch.randn(4, 8, 12, 12))
        self.int8, self.fused = cw.convert(prepared), cw.fuse(block())
        self.large, self.stock = DepthWiseConv2dImplicitGEMM(8, 7), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.sampler, self.taps = SpatialCorrelationSampler(patch_size=3), nn.Parameter(torch.randn(8, 4))

    def forward(self, x):
        y = self.stock(self.large(self.fused(self.int8(x))))
        padded = cw.pad(y, (0, x.shape[0], 0, 0), value=1.0)
        return padded, self.sampler(x, y), causal_conv1d_fn(y.flatten(2), self.taps, activation="silu")


def image_of(batch, device):
    """The example program's."""
    image = torch.arange(batch * 8 * 12 * 12, dtype=torch.float64).sin().view(batch, 8, 12, 12)
    return image.to(device, torch.float32, memory_format=torch.channels_last)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """examples/libtorch. scripts/test-install.sh builds it with CMake too."""
    libtorch, ours = Path(torch.__file__).parent, chanwise.get_library_dir()
    path = tmp_path_factory.mktemp("libtorch") / "run_package"
    command = ["c++", "-std=c++20", ROOT / "examples/libtorch/run_package.cpp", "-o", path, "-Wl,--no-as-needed"]
    command += [f"-isystem{libtorch}/include", f"-I{chanwise.get_include()}"]
    command += [flag for folder in (libtorch / "lib", ours) for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")]
    subprocess.run([*command, "-ltorch", "-ltorch_cpu", "-lc10", "-lchanwise_torch"], check=True)
    return path


@torch.no_grad()
def test_a_package_runs_our_kernels_from_cpp_and_from_python_at_any_batch_size(program, device, tmp_path):
    torch.manual_seed(0)
    model = Network().to(device, memory_format=torch.channels_last).eval()
    exported = torch.export.export(model, (image_of(2, device),), dynamic_shapes=[{0: Dim.DYNAMIC}])
    package = torch._inductor.aoti_compile_and_package(
        exported,
        package_path=str(tmp_path / "model.pt2"),
        inductor_configs={"aot_inductor.precompile_headers": False},  # which pays only from the second package on
    )
    loaded = torch._inductor.aoti_load_package(package)
    for batch in 1, 5:
        with cw.enabled(), counting() as calls:
            wanted = model(image_of(batch, device))
        assert sum(calls.values()) == 8 and "torch" not in calls
        with on_chanwise(at_least=6):
            torch.testing.assert_close(loaded(image_of(batch, device)), wanted, rtol=1e-3, atol=1e-3)

        exact = os.environ | {"NVIDIA_TF32_OVERRIDE": "0"}  # as these tests are, where libtorch allows TF32
        command = [program, package, *map(str, (batch, 8, 12, 12))]
        ran = subprocess.run(command, env=exact, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        *outputs, counters = ran.stdout.splitlines()
        assert counters == "counters: " + " ".join(f"{name}={count}" for name, count in sorted(calls.items()))
        numbers = [float(number) for line in outputs for number in re.findall(r" (-?\d[^,]*)", line)]
        assert numbers == pytest.approx([float(f(y)) for y in wanted for f in (torch.sum, torch.norm)], rel=1e-3)


def test_the_library_and_the_python_package_may_share_a_process():
    script = f"""
import torch
torch.ops.load_library("{chanwise.get_library_dir()}/libchanwise_torch.so")
import chanwise.torch as cw
x, w, y = torch.randn(1, 2, 5, 5), torch.randn(2, 1, 3, 3), torch.empty(1, 2, 3, 3)
torch.ops.chanwise._run([x, w], [y], "depthwise input@0 weight@1 output@2", None)
assert torch.equal(y, cw.depthwise_conv(x, w))
"""
    ran = run_python("-c", script)
    assert (ran.returncode, ran.stderr) == (0, "")
