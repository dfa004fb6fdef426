"""The layer of an int8 network. The C++ tests have its kernels' cases."""

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from support import on_chanwise, table
from torch.testing import assert_close


def integers(*shape, device="cpu"):
    return torch.randint(-128, 128, shape, dtype=torch.int8).to(device)


@pytest.mark.parametrize("groups", [1, 2, 24])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_the_sums_are_exact(mode, groups, device):
    x, w = integers(2, 24, 9, 8), integers(24, 24 // groups, 3, 2)
    x = x.contiguous(memory_format=torch.channels_last) if groups != 2 else x
    padded = F.pad(x.double(), (1, 2, 1, 1), "constant" if mode == "zeros" else mode)
    with on_chanwise():
        sums = cw.quantized_conv2d(
            x.to(device), w.to(device), (2, 1), [(1, 1), (1, 2)], (1, 2), padding_mode=mode, dtype=torch.int32
        )
    assert_close(sums.cpu(), F.conv2d(padded, w.double(), None, (2, 1), 0, (1, 2), groups).int(), rtol=0, atol=0)
    assert (sums.stride(1) == 1) == (groups != 2)


class Layer(torch.nn.Module):
    def __init__(self, device, dtype):
        super().__init__()
        self.w, self.zero_points, self.dtype = integers(6, 4, 3, 3, device=device), integers(8, device=device), dtype
        sizes = [[2**-10, 3], [2**-5, 0.25], [8, -20]]  # with which every step is exact
        self.affines = [torch.tensor(pair, device=device)[:, None].repeat(1, 6).float() for pair in sizes]

    def forward(self, x, residual):
        options = dict(zip(("affine", "rounded_affine", "output_affine"), self.affines, strict=True))
        options |= {"padding_values": self.zero_points, "activation": "relu6", "dtype": self.dtype}
        return cw.quantized_conv2d(x, self.w, padding="same", residual=residual, **options)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
def test_the_kernel_and_its_decomposition_follow_the_definition(dtype, device):
    layer, x = Layer(device, dtype), integers(2, 8, 5, 7, device=device)
    residual = integers(2, 6, 5, 7, device=device).half() / 64
    zero_points = layer.zero_points.double().view(8, 1, 1)
    v = F.conv2d(F.pad(x - zero_points, (1, 1, 1, 1)) + zero_points, layer.w.double(), groups=2)
    v = F.relu6((v / 1024 + 3).round().clamp(-128, 127) / 32 + 0.25 + residual) * 8 - 20
    expected = (v.round() if dtype == torch.int8 else v).to(dtype)
    assert_close(layer(x, residual), expected, rtol=0, atol=0)
    program = torch.export.export(layer, (x, residual)).run_decompositions()
    assert "chanwise" not in program.graph_module.code
    assert_close(program.module()(x, residual), expected, rtol=0, atol=0)


@table(
    axes=({"w": integers(4, 4, 3)}, "must both have 4 axes"),
    groups=({"w": integers(4, 3, 1, 1)}, "does not divide the input's 4 channels"),
    weight=({"w": torch.ones(4, 4, 1, 1)}, "weight has dtype float32, but must have int8"),
    result=({"dtype": torch.float64}, "dtype must be one of"),
    affine=({"affine": torch.ones(4)}, "affine"),
    bare_sums=({"dtype": torch.int32, "activation": "relu"}, "an int32 output takes no"),
    padding=({"padding_mode": "reflect", "padding_values": integers(4)}, "need padding_mode zeros"),
)
def test_a_mistake_is_a_clear_error(row):
    arguments, words = row
    with pytest.raises(ValueError, match=words):
        cw.quantized_conv2d(**{"x": integers(1, 4, 5, 5), "w": integers(4, 4, 1, 1)} | arguments)
