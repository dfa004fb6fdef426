"""What the kernel of PyTorch's operators and the options' check remember from earlier calls."""

import chanwise
import chanwise.torch as cw
import pytest
import torch
from chanwise import _core
from torch.utils._python_dispatch import TorchDispatchMode


def test_a_call_is_translated_once_and_none_gets_the_recipe_of_another(monkeypatch):
    memory, w = torch.randn(200), torch.randn(3, 1, 2, 2)
    x = memory[:105].view(1, 3, 5, 7)
    calls = [
        (x, {}),
        (memory[1:106].view_as(x), {}),
        (x.mT.contiguous().mT, {}),
        (x, {"alpha": 1.5}),
        (x, {"activation": "relu"}),
        (x, {"padding": (0, 1)}),
        (x, {"padding": (1, 0)}),
        (x, {"bias": torch.ones(3)}),
        (x, {"residual": torch.ones(1, 3, 4, 6)}),
    ]
    wanted = [chanwise.depthwise_conv(image, w, **options) for image, options in calls]
    lines, make_problem = [], _core.make_problem
    monkeypatch.setattr(_core, "make_problem", lambda line, views: lines.append(line) or make_problem(line, views))
    for _ in range(2):
        for (image, options), y in zip(calls, wanted, strict=True):
            assert torch.equal(cw.depthwise_conv(image, w, **options), y)
        assert len(lines) == len(calls)


@pytest.mark.parametrize("good, bad", [(2, 2.0), ((2, 2), (2.0, 2))])
def test_an_option_that_only_equals_a_good_one_is_refused(good, bad):
    x, w = torch.ones(1, 1, 4, 4), torch.ones(1, 1, 2, 2)
    cw.depthwise_conv(x, w, stride=good)
    with pytest.raises(TypeError, match="stride"):
        cw.depthwise_conv(x, w, stride=bad)


def test_a_plain_backward_pass_makes_one_call_for_the_same_gradients(device):
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            names.append(function._opname)
            return function(*arguments, **keywords or {})

    shapes = (2, 3, 6, 5), (3, 1, 3, 3), (3,)  # of small integers, whose sums are exact in any order
    leaves = [torch.randint(-3, 4, shape, device=device).float().requires_grad_() for shape in shapes]
    y, names = cw.depthwise_conv(*leaves, activation="relu", alpha=0.5), []
    apart = torch.autograd.grad(y, leaves, y.detach(), create_graph=True)
    with Names():
        together = torch.autograd.grad(y, leaves, y.detach())
    assert [name for name in names if "depthwise" in name] == ["_depthwise_conv_gradients"]
    assert all(map(torch.equal, together, apart))
