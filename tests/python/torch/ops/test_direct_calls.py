"""Eager calls skip PyTorch's dispatcher, unless something there should see them."""

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from chanwise.torch._ops.batch_norm_operators import FORWARD
from chanwise.torch._ops.operators import call_directly
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

NORM = FORWARD[False, False]


def arguments_for(x, weight=None, eps=1e-5):
    return x, None, None, weight, None, True, 0.1, eps, None, "relu", False


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_plain_tensors_and_parameters_get_the_dispatchers_results(device, mode):
    with mode():
        arguments = arguments_for(
            torch.randn(2, 3, 4, device=device), torch.nn.Parameter(torch.randn(3, device=device))
        )
        y, mean, moments = call_directly(NORM, arguments)
        expected = NORM(*arguments)
    assert torch.equal(y, expected[0]) and mean is None and torch.equal(moments, expected[2])
    assert type(y) is torch.Tensor and y._use_count() == 1 and y.is_inference() == expected[0].is_inference()


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.as_subclass(Subclass),
        torch._neg_view,
        torch._to_functional_tensor,
        torch.Tensor.to_sparse,
        torch.Tensor.to_mkldnn,
        lambda x: x.to("meta"),
        lambda x: torch._efficientzerotensor(x.shape),
        lambda x: 1.0,
    ],
)
def test_other_tensors_are_left_to_the_dispatcher(change):
    x, weight = torch.randn(2, 3, 4), torch.randn(3)
    assert call_directly(NORM, arguments_for(change(x), weight)) is NotImplemented
    assert call_directly(NORM, arguments_for(x, change(weight))) is NotImplemented


def test_odd_options_are_left_to_the_dispatcher():
    x = torch.randn(2, 3, 4)
    for arguments in arguments_for(x, eps=torch.tensor(1e-5)), arguments_for(x, eps="small"), arguments_for(x)[:-1]:
        assert call_directly(NORM, arguments) is NotImplemented


@pytest.mark.parametrize("base", [TorchFunctionMode, TorchDispatchMode])
def test_modes_see_the_operator(base):
    seen = []

    def record(self, function, types, args=(), kwargs=None):
        seen.append(str(function))
        return function(*args, **kwargs or {})

    hook = "__torch_function__" if base is TorchFunctionMode else "__torch_dispatch__"
    x, w = torch.randn(2, 3, 4, 4), torch.randn(3, 1, 3, 3)
    with type("Recorder", (base,), {hook: record})():
        y = cw.depthwise_conv(x, w)
    assert "chanwise._depthwise_conv.default" in seen
    torch.testing.assert_close(y, F.conv2d(x, w, groups=3))


def test_the_profiler_sees_the_operator():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        cw.depthwise_conv(torch.randn(2, 3, 4, 4), torch.randn(3, 1, 3, 3))
    assert "chanwise::_depthwise_conv" in {event.name for event in profile.events()}


def test_errors_keep_their_types_and_messages():
    with pytest.raises(ValueError, match="weight: the dtype must be"):
        call_directly(NORM, arguments_for(torch.randn(2, 3, 4), torch.ones(3, dtype=torch.complex64)))
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        cw.depthwise_conv(torch.randn(()).expand(1 << 20, 3, 1 << 14, 1 << 14), torch.randn(3, 1, 1, 1))
