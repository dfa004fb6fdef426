"""The layers that the tests of fusing and folding build their models from, and how they compare two models."""

import copy

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

C = 4


class Net(nn.Module):
    """Its forward is `body(self, x)`."""

    def __init__(self, body, **attributes):
        super().__init__()
        self.body = body
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.body(self, x)


class Branches(nn.ModuleList):
    def forward(self, x):
        out = self[0](x)
        for branch in list(self)[1:]:
            out += branch(x)
        return out


class Side(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def dw(taps=3, stride=1, padding=None, dilation=1, kind=nn.Conv2d, **options):
    return kind(C, C, taps, stride, "same" if padding is None else padding, dilation, groups=C, **options)


def bn(channels=C, **options):
    return nn.BatchNorm2d(channels, **options)


def dw_bn(*arguments, **options):
    return nn.Sequential(dw(*arguments, **options), bn())


def trained(model, device="cpu", dtype=torch.float64):
    for norm in model.modules():
        if isinstance(norm, _BatchNorm):
            for tensor in (norm.weight, norm.running_var):
                if tensor is not None:
                    nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (norm.bias, norm.running_mean):
                if tensor is not None:
                    nn.init.normal_(tensor, std=0.3)
    return model.to(device, dtype).eval()


def image(device="cpu", shape=(2, C, 9, 8)):
    return torch.randn(shape, dtype=torch.float64, device=device)


@torch.no_grad()
def assert_same(fused, model, *inputs):
    """Also compares what becomes of the inputs."""
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    torch.testing.assert_close((fused(*ours), ours), (model(*theirs), theirs), rtol=1e-10, atol=1e-10)


class _Steps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        name = operator.__name__.partition(".")[0].strip("_")
        if name == "depthwise_conv":
            size = "x".join(map(str, arguments[1].shape[2:])) + "+" * (arguments[3] is not None)
            self.steps.append(size if arguments[8] == "identity" else f"{size} {arguments[8]}")
        elif not operator.is_view and "empty" not in name:
            self.steps.append(
                {"convolution": "conv", "native_batch_norm": "norm", "cudnn_batch_norm": "norm"}.get(name, name)
            )
        return operator(*arguments, **(keywords or {}))


@torch.no_grad()
def steps(model, *inputs):
    """The operators of a call. One of our convolutions shows as its size, a + for a residual, and its activation."""
    model(*copy.deepcopy(inputs))
    inputs = copy.deepcopy(inputs)
    with _Steps() as mode:
        model(*inputs)
    return mode.steps


def pointwise(inputs=C, outputs=C):
    return nn.Conv2d(inputs, outputs, 1)


def hooked(layer):
    layer.register_forward_hook(lambda _, __, y: y.abs())
    return layer
