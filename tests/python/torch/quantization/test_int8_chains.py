"""Converted layers that run as one kernel each, and hand int8 to each other."""

import copy

import pytest
import torch
import torch.nn.functional as F
from chanwise.torch.quantization import Int8Conv, convert
from quantizing import (
    assert_agrees,
    assert_near_float,
    assert_same,
    calibrated,
    either_rounding,
    images,
    layers,
    norm,
)
from support import VECTOR, counting, table
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


def test_a_timm_model_runs_each_layer_as_one_kernel():
    timm = pytest.importorskip("timm")
    model, x = timm.create_model("mobilenetv2_035").eval(), torch.randn(2, 3, 32, 32)
    converted = convert(calibrated(model, x))
    assert len(layers(converted, Int8Conv)) == len(layers(model, nn.Conv2d))
    with counting() as calls, torch.no_grad():
        assert converted(x).isfinite().all()
    assert calls == {VECTOR: len(layers(model, nn.Conv2d))}


class Block(nn.Module):
    def __init__(self, activation, rank, padding_mode):
        super().__init__()
        conv, kind = (nn.Conv1d, nn.BatchNorm1d) if rank == 1 else (nn.Conv2d, nn.BatchNorm2d)
        options = {"padding": 1, "padding_mode": padding_mode}
        self.layers = nn.Sequential(
            *(conv(4, 12, 3, groups=2, **options), norm(kind, 12), activation()),
            *(conv(12, 12, 3, groups=12, **options), norm(kind, 12), activation()),
            *(conv(12, 4, 1), norm(kind)),
        )

    def forward(self, x, other=None):
        return F.gelu((x if other is None else other) + self.layers(x))


class Layers(TorchDispatchMode):
    """Notes the dtypes that each call of the int8 kernels takes and gives, and what else runs."""

    def __init__(self):
        super().__init__()
        self.dtypes, self.others = [], set()

    def __torch_dispatch__(self, operator, types, arguments, options=None):
        result = operator(*arguments, **options or {})
        if operator.namespace == "chanwise":
            self.dtypes.append("".join("f" if one.is_floating_point() else "i" for one in (arguments[0], result)))
        elif not operator.is_view:
            self.others.add(operator._opname)
        return result


@either_rounding
@table(
    relu6=(nn.ReLU6, 2, "zeros", torch.channels_last),
    silu=(nn.SiLU, 2, "reflect", torch.contiguous_format),
    hswish=(nn.Hardswish, 2, "circular", torch.channels_last),
    one_dimension=(nn.ReLU, 1, "replicate", torch.contiguous_format),
)
def test_a_layer_hands_int8_to_the_next(row, round_all, device):
    *options, layout = row
    model, x = Block(*options).to(device).eval(), images(device).contiguous(memory_format=layout)
    x = x if options[1] == 2 else x.flatten(2)
    converted = convert(calibrated(model, x, round_all=round_all))
    expected = converted(x)  # With gradients on, each layer runs alone.
    with torch.no_grad():
        converted(x)
        with Layers() as seen:
            y = converted(x)
    again = ["ii"] * (2 if options[0] is nn.Hardswish else 0)  # which is rounded, and then moves to the next grid
    assert seen.dtypes == (["fi", "ii", "ii", *again, "if"] if round_all else ["fi", "if", "ff"]) and not seen.others
    assert y.stride() == expected.stride()
    assert_agrees(y, expected)
    assert_near_float(y, model(x))


@torch.no_grad()
def test_a_chain_follows_later_changes(device):
    model, x = Block(nn.ReLU, 2, "zeros").to(device).eval(), images(device)
    converted, other = (convert(calibrated(model, size * x)) for size in (1, 5))
    converted(x)
    converted.load_state_dict(other.state_dict())
    assert_same(converted(x), other(x))
    converted.layers[3].x_scale *= 2
    assert_same(converted(x), copy.deepcopy(converted)(x))
    assert not converted(x).equal(other(x))

    seen = []
    for residual in (x[:, :, :1], x.double(), 1.5):  # which no kernel takes
        assert_agrees(other(x, residual), F.gelu(residual + other.layers(x)))
    other.layers[0].register_forward_hook(lambda _, inputs, y: seen.append(y.dtype))
    other(x)
    assert seen == [torch.float32]


@torch.no_grad()
def test_a_chain_keeps_its_tensors_while_other_models_change(device):
    """A CUDA graph holds their addresses."""
    model, x = Block(nn.ReLU, 2, "zeros").to(device).eval(), images(device)
    converted = convert(prepared := calibrated(model, x))
    converted(x)
    convert(prepared).to("meta")
    converted.to(device)
    with Layers() as seen:
        converted(x)
    assert not seen.others


@torch.inference_mode()
def test_a_chain_follows_a_reader_whose_tensors_have_no_version():
    model, x = Block(nn.ReLU, 2, "zeros").eval(), images()
    converted, other = (convert(calibrated(model, size * x)) for size in (1, 5))
    converted(x)
    converted.layers[3].load_state_dict(other.layers[3].state_dict())
    assert_same(converted(x), copy.deepcopy(converted)(x))
