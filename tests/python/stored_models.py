"""The models whose files are in stored/. Version 0.1 wrote those, and `main` here its rewritten.pt.xz."""

import io
import lzma
import warnings
from pathlib import Path

import chanwise.torch as cw
import torch
import torch.nn.functional as F
from chanwise.torch import quantization
from small_layers import Branches, C, Net, bn, dw, dw_bn, pointwise, trained
from torch import nn

STORED = Path(__file__).with_name("stored")


def plain_network():
    return nn.Sequential(
        *(nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8), nn.ReLU6()),
        *(nn.Conv2d(8, 8, 3, padding=1, groups=8, padding_mode="reflect"), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 5, padding=2, groups=8), nn.BatchNorm2d(8), nn.ReLU6(), nn.Conv2d(8, 4, 1)),
    ).eval()


def dense_bn(taps):
    return nn.Sequential(nn.Conv2d(C, C, taps, padding=taps // 2, bias=False), bn())


def branched():
    def body(m, x):
        x = torch.relu(m.wide(x) + m.narrow(x))
        return torch.relu(m.large(x) + m.small(x))

    return Net(body, wide=dense_bn(3), narrow=dense_bn(1), large=dw_bn(5), small=dw_bn()).eval()


def layers():
    return nn.Sequential(
        cw.nn.DepthwiseConv2d(4, 3, padding="same", activation="silu"),
        cw.nn.LocalShare2d(4, 4, 3, padding=1),
        cw.nn.NormReluConv2d(4, 4, 3),
    ).eval()


def block():
    return nn.Sequential(dw_bn(bias=False), nn.ReLU(), pointwise(), bn())


def untraced(m, x):
    return m.norm(m.conv(m.block(x))).relu() if x.ndim == 4 else x


def flagged(m, x):
    y = m.a(x)
    if m.is_on:
        y = m.norm(y + m.b(x))
    return y.relu()


def aliased(m, x):
    y = alias = m.block(x)
    alias *= 2
    return y


def with_norm_act():
    from timm.layers import BatchNormAct2d

    return nn.Sequential(dw(bias=False), BatchNormAct2d(C, act_layer=nn.PReLU), pointwise(), BatchNormAct2d(C))


MODELS = {
    "untraced": lambda: Net(untraced, block=block(), conv=dw(bias=False), norm=bn()),
    "untraced_inside": lambda: nn.Sequential(block(), Net(untraced, block=block(), conv=dw(), norm=bn())),
    "mobileone": lambda: nn.Sequential(
        *(Branches([dw_bn(1), dw_bn(), dw_bn(), bn()]), nn.ReLU()),
        *(Branches([dense_bn(1), dense_bn(3), bn()]), nn.ReLU()),
    ),
    "crossed": lambda: nn.Sequential(Branches([dw_bn((3, 1)), dw_bn((1, 3)), dw_bn(3, dilation=2)]), bn()),
    "residual": lambda: Net(lambda m, x: F.relu(m.conv(m.mix(x)) + x), mix=pointwise(), conv=dw_bn(bias=False)),
    "identity": lambda: Net(lambda m, x: x + m.conv(x), conv=dw()),
    "norm_of_identity": lambda: Net(lambda m, x: m.norm(m.a(x) + m.b(x) + x), a=dw_bn(), b=dw(1), norm=bn()),
    "norm_before": lambda: nn.Sequential(bn(), nn.Conv2d(C, C, 1, bias=False), nn.ReLU(), dw(bias=False), nn.ReLU()),
    "flagged": lambda: Net(flagged, a=dw_bn(5), b=dw(bias=False), norm=bn(), is_on=True),
    "conditional": lambda: Net(
        lambda m, x: m.norm(m.conv(x)) if m.is_on else m.conv(x), conv=dw(bias=False), norm=bn(), is_on=True
    ),
    "shared_block": lambda: Net(lambda m, x: m.block(m.block(x)), block=block()),
    "shared_conv": lambda: Net(lambda m, x: m.b(m.conv(m.a(m.conv(x)).relu())), conv=dw(), a=bn(), b=bn()),
    "weight_read": lambda: Net(lambda m, x: m.norm(m.conv(x)) * m.conv.weight.abs().sum(), conv=dw(), norm=bn()),
    "separable": lambda: nn.Sequential(nn.Sequential(dw(), pointwise()), bn(), nn.Hardswish()),
    "unused_head": lambda: Net(lambda m, x: m.block(x), block=block(), head=nn.Sequential(pointwise(), bn())),
    "aliased": lambda: Net(aliased, block=block()),
    "norm_act": with_norm_act,
}
FORMS = [(name, form) for name in MODELS for form in ("fused", "prepared", "int8", "fused_prepared", "fused_int8")]
PICKLED = ("untraced", "aliased")


def model(name):
    return trained(MODELS[name](), dtype=torch.float32)


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    x, saved = torch.randn(2, C, 5, 5), {}
    for name, form in FORMS:
        result = cw.fuse(model(name)) if "fused" in form else model(name)
        if form != "fused":
            result = cw.prepare_qat(result).eval()
            with quantization.calibrating(result):
                result(x)
        result = cw.convert(result) if "int8" in form else result
        saved[f"{name} {form}"] = {"state": result.state_dict(), "output": result(x).detach()}
        if name in PICKLED and form == "fused":
            torch.save(result, file := io.BytesIO())
            saved[f"{name} {form}"]["pickle"] = file.getvalue()
    torch.save({"input": x} | saved, file := io.BytesIO())
    (STORED / "rewritten.pt.xz").write_bytes(lzma.compress(file.getvalue()))
