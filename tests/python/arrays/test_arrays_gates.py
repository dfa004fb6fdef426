"""The layer norm and the gates on NumPy arrays, against PyTorch."""

import chanwise
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import channels_last, on_chanwise, value_and_gradients


def assert_matches(results, stock, arrays, dy):
    wanted = value_and_gradients(stock, [torch.from_numpy(array) for array in arrays], torch.from_numpy(dy))
    for result, want in zip(results, wanted, strict=True):
        torch.testing.assert_close(torch.from_numpy(result), want)


def images(*channels):
    return [channels_last(torch.randn(2, count, 3, 5, dtype=torch.float64)).numpy() for count in channels]


def test_layer_norm():
    (x, dy), (weight, bias) = images(4, 4), torch.randn(2, 4, dtype=torch.float64).numpy()
    with on_chanwise(2):
        results = chanwise.layer_norm(x, weight, bias, 0.1), *chanwise.layer_norm_grad(dy, x, weight, 0.1)
    assert results[0].strides == results[1].strides == x.strides
    assert_matches(
        results,
        lambda x, *affine: F.layer_norm(x.movedim(1, -1), (4,), *affine, 0.1).movedim(-1, 1),
        (x, weight, bias),
        dy,
    )


def test_gate():
    b, dy, residual = images(4, 4, 4)
    a = residual[:, :, :1, :1]
    with on_chanwise(2):
        results = chanwise.gate(a, b, "silu", residual=residual), *chanwise.gate_grad(dy, a, b, "silu")
    assert_matches(results, lambda a, b: F.silu(a) * b + torch.from_numpy(residual), (a, b), dy)


def test_glu():
    x, dy = images(6, 3)
    assert_matches((chanwise.glu(x), chanwise.glu_grad(dy, x)), lambda x: F.glu(x, 1), (x,), dy)


def test_dtypes_may_differ():
    x, weight = np.array([[1, 3]], np.float16), np.array([2, 4], np.float32)
    assert chanwise.gate(weight[None], x).dtype == np.float32
    assert chanwise.gate(weight[None], x, out=np.empty_like(x)).tolist() == [[2, 12]]
    assert chanwise.layer_norm(x, weight, eps=0, out=np.empty((1, 2), np.float32)).tolist() == [[-2, 4]]
    assert [one.dtype for one in chanwise.layer_norm_grad(x, x, weight)] == [np.float16, np.float32, np.float32]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"gate \(3\) must have the size of input \(2x3\)", lambda x: chanwise.gate(x[0], x)),
        ("even number of channels", chanwise.glu),
        ("a batch axis and a channel axis", lambda x: chanwise.layer_norm(x[0])),
        (r"weight \(2\) must be 3", lambda x: chanwise.layer_norm(x, x[:, 0])),
        ("input must have a floating-point dtype", lambda x: chanwise.layer_norm(x.astype(np.int32))),
    ],
)
def test_bad_input_is_named(message, call):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 3)))
