"""The functions of `chanwise` itself, on the arrays of several libraries."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import chanwise
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import STOCK, OnlyDLPack, channels_last, counting, needs_jit_trace, table, value_and_gradients
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor


def small_integers(*shape, dtype=np.float32):
    """Every type holds their sums exactly, so results can be compared for equality."""
    return torch.randint(-2, 3, shape).numpy().astype(dtype)


def three_passes(x, w, bias, dy, **options):
    return [
        chanwise.depthwise_conv(x, w, bias, **options),
        chanwise.depthwise_conv_grad_input(dy, w, x.shape, **options),
        *chanwise.depthwise_conv_grad_weight(x, dy, w.shape, with_bias=True, **options),
    ]


def example(dtype=np.float32):
    """x, w, bias and dy of an unpadded convolution."""
    return [small_integers(*shape, dtype=dtype) for shape in ((2, 3, 5, 6), (6, 1, 2, 3), (6,), (2, 6, 4, 4))]


def assert_all_equal(results, wants):
    for result, want in zip(results, wants, strict=True):
        np.testing.assert_array_equal(np.asarray(result).astype(np.float64), want)


# Per axis: taps, stride, dilation, padding before and after, and by how much the input exceeds the filter's span.
AXIS = st.tuples(*(st.integers(least, 3) for least in (1, 1, 1, 0, 0, 0)))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(AXIS, min_size=1, max_size=3), st.integers(1, 2), st.sampled_from(["correlation", "convolution"]))
def test_any_window_agrees_with_pytorch(axes, multiplier, mode):
    taps, stride, dilation, before, after, _ = zip(*axes, strict=True)
    sizes = [step * (count - 1) + 1 + excess for count, _, step, _, _, excess in axes]
    padding = list(zip(before, after, strict=True))

    def stock(x, w, bias):
        x = F.pad(x, [end for pair in reversed(padding) for end in pair])
        w = w.flip(tuple(range(2, w.ndim))) if mode == "convolution" else w
        return STOCK[len(axes)](x, w, bias, stride, 0, dilation, 2)

    arrays = [small_integers(*shape) for shape in ((2, 2, *sizes), (2 * multiplier, 1, *taps), (2 * multiplier,))]
    tensors = [torch.from_numpy(array).double() for array in arrays]
    dy = small_integers(*stock(*tensors).shape)
    results = three_passes(*arrays, dy, stride=stride, padding=padding, dilation=dilation, mode=mode)
    assert_all_equal(results, value_and_gradients(stock, tensors, torch.from_numpy(dy).double()))


@table(
    integer=({"padding": np.int64(1)}, [(1, 1), (1, 1)]),
    mixed=({"padding": (2, (0, 1))}, [(2, 2), (0, 1)]),
    valid=({"padding": "valid"}, [(0, 0), (0, 0)]),
    same=({"padding": "same"}, [(0, 1), (1, 1)]),
    same_with_stride=({"padding": "same", "stride": 2}, [(0, 1), (0, 1)]),
)
def test_forms_of_padding(row):
    options, pairs = row
    x, w, _, _ = example()
    want = chanwise.depthwise_conv(np.pad(x, [(0, 0), (0, 0), *pairs]), w, **options | {"padding": 0})
    np.testing.assert_array_equal(chanwise.depthwise_conv(x, w, **options), want, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_results_have_the_dtype_of_the_operands(dtype):
    arrays = example(np.float64)
    results = three_passes(*(array.astype(dtype) for array in arrays))
    assert {result.dtype for result in results} == {np.dtype(dtype)}
    assert_all_equal(results, three_passes(*arrays))


def unaligned(array):
    return np.frombuffer(b"?" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@table(
    reversed=np.flip,
    fortran=np.asfortranarray,
    read_only_broadcast=lambda array: np.broadcast_to(array[:1], array.shape),
    unaligned=unaligned,
)
def test_any_view_is_valid_input(row):
    views = [row(array) for array in example()]
    assert_all_equal(three_passes(*views), three_passes(*(view.copy() for view in views)))


def test_results_take_the_layout_of_the_first_array():
    x, w, bias, dy = example()
    x, dy = (channels_last(torch.from_numpy(array)).numpy() for array in (x, dy))
    y, dx, dw, _ = three_passes(x, w, bias, dy)
    assert (y.strides, dx.strides, dw.strides) == (dy.strides, x.strides, w.strides)


def test_out_may_be_any_view_and_nothing_else_is_written():
    x, w, bias, dy = example()
    wants = three_passes(x, w, bias, dy)
    frames = [np.full((*want.shape, 2), 7, np.float32) for want in wants]
    y, dx, dw, dbias = outs = [frame[::-1, ..., 0] for frame in frames]
    assert chanwise.depthwise_conv(x, w, bias, out=y) is y
    assert chanwise.depthwise_conv_grad_input(dy, w, x.shape, out=dx) is dx
    assert chanwise.depthwise_conv_grad_weight(x, dy, w.shape, with_bias=True, out=(dw, dbias))[1] is dbias
    assert_all_equal(outs, wants)
    assert all((frame[..., 1] == 7).all() for frame in frames)
    np.testing.assert_array_equal(chanwise.depthwise_conv_grad_weight(x, dy, w.shape), dw)


def test_pytorch_tensors(device):
    arrays = example()
    results = three_passes(*(torch.from_numpy(array).to(device, torch.bfloat16) for array in arrays))
    assert {(result.dtype, result.device.type) for result in results} == {(torch.bfloat16, device)}
    assert_all_equal([result.float().cpu() for result in results], three_passes(*arrays))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays(dtype):
    jnp = pytest.importorskip("jax.numpy")
    arrays = example()
    x, w, bias, dy = (jnp.asarray(array, dtype) for array in arrays)
    results = three_passes(x, w, bias, dy)
    assert {(type(result), result.dtype) for result in results} == {(type(x), x.dtype)}
    assert_all_equal(results, three_passes(*arrays))
    with pytest.raises(ValueError, match="out is read-only"):
        chanwise.depthwise_conv(x, w, out=dy)


def test_an_unknown_library_needs_out(device):
    arrays = example()
    x, w, bias, out = (OnlyDLPack(torch.tensor(array, device=device)) for array in arrays)
    chanwise.depthwise_conv(x, w, bias, out=out)
    np.testing.assert_array_equal(out.tensor.cpu(), three_passes(*arrays)[0])
    with pytest.raises(TypeError, match="out"):
        chanwise.depthwise_conv(x, w)


def test_autograd_learns_of_a_write_to_a_tensor():
    leaf, out = torch.ones(1, 2, 3, requires_grad=True), torch.ones(1, 2, 3)
    loss = (leaf * out).sum()
    chanwise.depthwise_conv(torch.ones(1, 2, 5), torch.ones(2, 1, 3), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def with_tangent(function, x):
    with torch.autograd.forward_ad.dual_level():
        return function(torch.autograd.forward_ad.make_dual(x, x))


@table(
    wrapper=lambda function, x: function(TwoTensor(x, x.clone())[1:]),
    tangent=with_tangent,
    fx=lambda function, x: make_fx(function)(x),
    jit=pytest.param(lambda function, x: torch.jit.trace(function, x), marks=needs_jit_trace),
)
def test_a_tensor_that_pytorch_is_watching_is_refused(row):
    with pytest.raises(ValueError, match=r"^x is traced, wrapped or has a tangent"):
        row(lambda x: chanwise.depthwise_conv(x, torch.ones(2, 1, 3)), torch.ones(2, 2, 5))


def test_torch_compile_and_inference_mode_leave_the_array_functions_alone():
    x, w = torch.ones(1, 2, 5), torch.ones(2, 1, 3)
    assert (torch.compile(lambda x: chanwise.depthwise_conv(x, w) + 1, backend="eager")(x) == 4).all()
    with torch.inference_mode():
        assert (chanwise.depthwise_conv(x.clone(), w, out=torch.empty(1, 2, 3)) == 3).all()


def test_threads_share_plans_and_counters():
    arrays = example()
    with counting() as calls, ThreadPoolExecutor(4) as pool:
        rounds = list(pool.map(lambda _: three_passes(*arrays, algorithm="reference"), range(40)))
    assert calls == {"reference": 120}
    for results in rounds:
        assert_all_equal(results, rounds[0])


zeros = partial(np.zeros, dtype=np.float32)


@table(
    list=(TypeError, "^x must be a NumPy array", {"x": [[[1.0]]]}),
    truths=(ValueError, "^x must have dtype", {"x": np.zeros((1, 2, 5), bool)}),
    indices=(ValueError, "^input must have a floating-point dtype", {"x": np.zeros((1, 2, 5), np.int32)}),
    objects=(ValueError, "^x cannot be shared", {"x": np.zeros((1, 2, 5), object)}),
    byte_order=(ValueError, "^x cannot be shared", {"x": np.zeros((1, 2, 5), np.dtype("f4").newbyteorder())}),
    rank=(ValueError, "^input", {"x": zeros((2, 5))}),
    two_libraries=(TypeError, "^w must come from the same", {"w": torch.zeros(2, 1, 3)}),
    needs_gradient=(ValueError, "^x requires a gradient", {"x": torch.zeros(1, 2, 5, requires_grad=True)}),
    weight_shape=(ValueError, "^weight", {"w": zeros((3, 1, 3))}),
    bias_dtype=(ValueError, "^bias", {"bias": np.zeros(2)}),
    stride=(ValueError, "^stride", {"stride": 0}),
    huge_stride=(ValueError, "^stride", {"stride": 2**70}),
    dilation=(TypeError, "^dilation", {"dilation": 2.0}),
    padding_field=(ValueError, "^padding", {"padding": "causal"}),
    padding_triple=(ValueError, "^padding", {"padding": [(1, 2, 3)]}),
    padding_count=(ValueError, "^padding", {"padding": (2, 0)}),
    mode=(ValueError, "^mode", {"mode": "flipped"}),
    algorithm=(ValueError, "fastest", {"algorithm": "fastest"}),
    out_shape=(ValueError, "^out must have shape", {"out": zeros((1, 2, 4))}),
    out_read_only=(ValueError, "^out is read-only", {"out": np.broadcast_to(zeros(1), (1, 2, 3))}),
)
def test_errors_name_the_argument_and_write_nothing(row):
    error, message, changes = row
    out = np.ones((1, 2, 3), np.float32)
    with pytest.raises(error, match=message):
        chanwise.depthwise_conv(**{"x": zeros((1, 2, 5)), "w": zeros((2, 1, 3)), "out": out} | changes)
    assert (out == 1).all()


def test_out_cannot_be_the_input():
    x = zeros((1, 2, 5))
    with pytest.raises(ValueError, match="share memory"):
        chanwise.depthwise_conv(x, zeros((2, 1, 3)), padding=1, out=x)


def test_a_gradient_of_the_wrong_shape_is_refused():
    x, w, _, dy = example()
    with pytest.raises(ValueError, match=r"^dy must have the shape"):
        chanwise.depthwise_conv_grad_input(dy, w, x.shape, padding=1)
    with pytest.raises(ValueError, match=r"^dy must have the shape"):
        chanwise.depthwise_conv_grad_weight(x, dy[:1], w.shape)
