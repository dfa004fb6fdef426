"""Correlation in PyTorch, on arrays, and through its drop-ins."""

import inspect
from functools import partial

import chanwise
import chanwise.torch as cw
import numpy as np
import pytest
import torch
from chanwise.compat.correlation_package.correlation import Correlation, CorrelationFunction
from chanwise.compat.mmcv import ops as mmcv_ops
from chanwise.compat.spatial_correlation_sampler import SpatialCorrelationSampler, spatial_correlation_sample
from chanwise.compat.spatial_correlation_sampler.spatial_correlation_sampler import SpatialCorrelationSamplerFunction
from definitions import flownet_correlation, group_volume, sampled_correlation
from support import (
    ROOT,
    VECTOR,
    assert_rounded_once,
    broadcast,
    channels_last,
    counting,
    dense,
    every_third,
    needs_cuda,
    needs_tensor_cores,
    on_chanwise,
    run_python,
    table,
    value_and_gradients,
)


def images(device, shape=(2, 11, 9, 14), dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=device) for _ in range(2)]


def test_known_answers(device):
    ones = partial(torch.ones, device=device)
    centre = torch.zeros(1, 1, 3, 3, device=device)
    centre[..., 1, 1] = 1
    assert cw.correlation(centre, torch.arange(1.0, 10, device=device).view_as(centre)).tolist() == [
        [[[k]] for k in range(1, 10)]
    ]
    assert cw.correlation_sample(ones(1, 1, 3, 3), ones(1, 1, 3, 3), kernel_size=3).item() == 9
    assert cw.correlation(ones(1, 1, 3, 3), ones(1, 1, 3, 3), kernel_size=3, max_displacement=0).item() == 1
    assert cw.correlation_sample(ones(1, 1, 10, 10), ones(1, 1, 10, 10), patch_size=4).shape == (1, 4, 4, 10, 10)
    assert cw.correlation_sample(*[ones(1, 4096, 2, 2, dtype=torch.float16)] * 2).unique().tolist() == [4096]
    counts = torch.tensor([1.0, 1, 2, 1, 1], device=device)
    _, da, db = value_and_gradients(
        partial(cw.correlation_sample, kernel_size=3, stride=2), [ones(1, 1, 5, 5)] * 2, ones(1, 1, 1, 2, 2)
    )
    assert torch.equal(da[0, 0], counts.outer(counts)) and torch.equal(da, db)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@table(
    pwc=(dense, {"patch_size": 9}),
    even_dilated_patch=(channels_last, {"patch_size": (4, 6), "dilation_patch": (2, 3)}),
    window=(every_third, {"patch_size": 3, "kernel_size": (2, 3), "stride": (1, 2), "padding": (2, 1), "dilation": 2}),
    broadcast=(broadcast, {"patch_size": (1, 5)}),
)
def test_the_samplers_convention(row, dtype, device):
    place, options = row
    tensors, stock = list(map(place, images(device, dtype=dtype))), partial(sampled_correlation, **options)
    dy = torch.randn(stock(*images("cpu")).shape, dtype=dtype, device=device)
    with on_chanwise(at_least=2):
        results = value_and_gradients(partial(cw.correlation_sample, **options), tensors, dy)
    assert_rounded_once(results, stock, tensors, dy)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@table(
    gwcnet=(dense, (2, 24, 5, 28), {"disparities": 12, "groups": 3}),
    summed=(channels_last, (2, 24, 3, 15), {"disparities": 7, "groups": 2, "mean": False}),
    wider_than_the_image=(every_third, (1, 5, 4, 8), {"disparities": 19}),
)
def test_group_volumes(row, dtype, device):
    place, shape, options = row
    tensors, stock = list(map(place, images(device, shape, dtype))), partial(group_volume, **options)
    dy = torch.randn(stock(*images("cpu", shape)).shape, dtype=dtype, device=device)
    with on_chanwise(at_least=2):
        results = value_and_gradients(partial(cw.group_correlation, **options), tensors, dy)
    assert results[0].is_contiguous()
    assert_rounded_once(results, stock, tensors, dy)


def test_a_group_volume_is_zero_left_of_the_disparity_whatever_the_features(device):
    left, right = [torch.full((1, 4, 1, 8), torch.nan, device=device)] * 2
    is_zero = torch.arange(8) < torch.arange(5)[:, None]
    assert torch.equal((cw.group_correlation(left, right, 5, 2) == 0).cpu(), is_zero[:, None].expand(1, 2, 5, 1, 8))


@pytest.mark.parametrize("is_multiply", [True, False])
@table(
    flownet_c={"max_displacement": 6, "stride2": 2, "pad_size": 6},
    less_padding={"max_displacement": 3, "stride2": 2, "pad_size": 1, "kernel_size": 3},
    more_padding={"max_displacement": 1, "stride1": 3, "pad_size": 4, "kernel_size": 5},
)
def test_flownets_convention(row, is_multiply, device):
    options, tensors = row | {"is_multiply": is_multiply}, images(device)
    dy = torch.randn_like(flownet_correlation(*tensors, **options))
    with on_chanwise(at_least=2):
        results = value_and_gradients(partial(cw.correlation, **options), tensors, dy)
    torch.testing.assert_close(results, value_and_gradients(partial(flownet_correlation, **options), tensors, dy))
    tangents = [
        torch.func.jvp(partial(f, **options), tuple(tensors), tuple(tensors[::-1]))[1]
        for f in (cw.correlation, flownet_correlation)
    ]
    torch.testing.assert_close(*tangents)


def test_equal_pixels_have_no_slope(device):
    a, _ = images(device)
    _, da, db = value_and_gradients(partial(cw.correlation, max_displacement=0, is_multiply=False), [a, a], a[:, :1])
    assert not da.any() and not db.any()


def test_only_the_gradient_that_is_needed_is_computed(device):
    a, b = images(device)
    wanted = (torch.autograd.grad(f(a, b.requires_grad_()).sum(), b) for f in (cw.correlation, flownet_correlation))
    torch.testing.assert_close(*wanted)
    assert (
        torch.ops.chanwise._correlation_grad(a, b, a[:, :1, None], [*[1] * 10, 0, 0], False, False, False, True)[
            0
        ].numel()
        == 0
    )


def test_results_take_the_layout_of_the_images_and_autocast_only_reconciles_types(device):
    a, b = map(channels_last, images(device, dtype=torch.float32))
    with torch.autocast(device, torch.bfloat16):
        y = cw.correlation(a, b.bfloat16())
    assert y.dtype == torch.float32 and y.is_contiguous(memory_format=torch.channels_last)


@needs_tensor_cores
@table(
    float16=(torch.float16, False, "banded"),
    split=(torch.float32, True, "banded_split"),
    exact=(torch.float32, False, "direct"),
)
def test_products_run_on_tensor_cores_where_they_may(row, monkeypatch):
    dtype, tf32, algorithm = row
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    a, b = images("cuda", (4, 256, 48, 64), dtype)
    with counting() as calls:
        y = cw.correlation(a.requires_grad_(), b.requires_grad_(), 1, 20, 1, 2, 20)
        y.backward(torch.ones_like(y))
    assert calls == {algorithm: 2}


@needs_cuda
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[1] < 24e9:
        pytest.skip("needs 24 GB on the GPU")
    a = torch.zeros(2100, 1, 128, 128, dtype=torch.float16, device="cuda")
    a[-1].normal_()
    torch.testing.assert_close(
        cw.correlation_sample(a, a, patch_size=9)[-1:], sampled_correlation(a[-1:], a[-1:], patch_size=9)
    )


@table(
    flownet=("correlation", {"max_displacement": 2, "is_multiply": False}),
    sampler=("correlation_sample", {"patch_size": (2, 3)}),
    stereo=("group_correlation", {"disparities": 5, "groups": 11}),
)
@pytest.mark.parametrize("place", [dense, channels_last])
def test_arrays_give_what_pytorch_does(row, place):
    name, options = row
    tensors, function = list(map(place, images("cpu"))), partial(getattr(cw, name), **options)
    dy = torch.randn_like(function(*tensors))
    a, b = (tensor.numpy() for tensor in tensors)
    out = np.empty_like(a), np.empty_like(b)
    with counting() as calls:
        y = getattr(chanwise, name)(a, b, **options)
        da, db = getattr(chanwise, f"{name}_grad")(dy.numpy(), a, b, **options, out=out)
    assert calls == {VECTOR: 2} and da is out[0] and db is out[1]
    torch.testing.assert_close(list(map(torch.from_numpy, (y, da, db))), value_and_gradients(function, tensors, dy))


@table(
    even_window=(lambda m, a, b: m.correlation(a, b, kernel_size=2), "kernel_size must be odd"),
    no_stride=(lambda m, a, b: m.correlation(a, b, stride2=0), "stride2"),
    negative_padding=(lambda m, a, b: m.correlation_sample(a, b, padding=-1), "padding must be at least 0"),
    three_values=(lambda m, a, b: m.correlation_sample(a, b, patch_size=(1, 2, 3)), "patch_size"),
    small_images=(lambda m, a, b: m.correlation(a, b, max_displacement=5), "too small"),
    uneven_groups=(lambda m, a, b: m.group_correlation(a, b, 4, 3), "groups must divide the 11 channels"),
    no_disparities=(lambda m, a, b: m.group_correlation(a, b, 0), "disparities"),
    two_shapes=(lambda m, a, b: m.correlation(a, b[:1]), "one shape"),
    two_dtypes=(lambda m, a, b: m.correlation(a, b.float()), "second has dtype float32"),
    integers=(lambda m, a, b: m.correlation(a.int(), b.int()), "floating-point"),
)
@pytest.mark.parametrize("module", [cw, chanwise])
def test_bad_arguments(row, module):
    call, message = row
    with pytest.raises(ValueError, match=message):
        call(module, *images("cpu"))


def test_the_drop_ins(device):
    a, b = images(device)
    sampled = sampled_correlation(a, b, 3, 5, 2, 1, 1, 2)
    torch.testing.assert_close(spatial_correlation_sample(a, b, 3, 5, 2, 1, 1, 2), sampled)
    torch.testing.assert_close(SpatialCorrelationSampler(3, 5, 2, 1, 1, 2)(input1=a, input2=b), sampled)
    torch.testing.assert_close(mmcv_ops.Correlation(3, 2, 2, 1, 1, 2)(a, b), sampled)
    torch.testing.assert_close(SpatialCorrelationSamplerFunction.apply(a, b, 3, 5, 2, 1, 1, 2), sampled)
    torch.testing.assert_close(
        mmcv_ops.correlation.CorrelationFunction.apply(a, b), sampled_correlation(a, b, 1, 3, 1, 1)
    )
    flownet = flownet_correlation(a, b, 1, 20, 1, 2, 20)
    torch.testing.assert_close(Correlation(20, 1, 20, 1, 2, 0)(a, b), flownet)
    torch.testing.assert_close(CorrelationFunction.apply(a, b, 20, 1), flownet)
    assert (
        list(inspect.signature(Correlation).parameters)
        == list(inspect.signature(CorrelationFunction.apply).parameters)[2:]
    )
    with pytest.raises(ValueError, match="kernel_size"):
        Correlation()


@table(sampler=SpatialCorrelationSampler(1, 3), mmcv=mmcv_ops.Correlation(), flownet=Correlation(2, 1, 2))
def test_a_drop_ins_volume_is_contiguous_as_the_originals_is(row, device):
    assert row(*map(channels_last, images(device))).is_contiguous()


def test_install_replaces_a_programs_own_copy_and_one_module_of_mmcv(tmp_path):
    broken = "import an_extension_that_did_not_build\nclass Correlation: ..."
    for name, text in {
        "networks/FlowNetC.py": "from .correlation_package.correlation import Correlation",
        "networks/correlation_package/correlation.py": broken,
        "mmcv/__init__.py": "imread = None",
        "mmcv/ops/__init__.py": "from .correlation import Correlation",
        "mmcv/ops/correlation.py": broken,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "main.py").write_text(
        "import mmcv.ops, networks.FlowNetC as net, spatial_correlation_sampler as sampler\n"
        "print(mmcv.imread, mmcv.ops.Correlation.__module__, net.Correlation.__module__, sampler.__name__)"
    )
    result = run_python("-m", "chanwise", "run", tmp_path / "main.py")
    ours = ["mmcv.ops.correlation", "correlation_package.correlation", "spatial_correlation_sampler"]
    assert result.stdout.split() == ["None", *(f"chanwise.compat.{name}" for name in ours)], result.stderr


def test_the_example_recovers_the_shift(tmp_path):
    result = run_python(ROOT / "examples/optical_flow.py", "--shift", "-5", "3", tmp_path / "flow.png")
    assert "found (-5, 3)" in result.stdout and (tmp_path / "flow.png").stat().st_size > 0, result.stderr
