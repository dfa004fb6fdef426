"""cw.profile"""

import copy
import pickle
import threading

import chanwise.torch as cw
import pytest
import torch
from chanwise import _core
from chanwise.compat.depthwise_conv2d_implicit_gemm import DepthWiseConv2dImplicitGEMM
from torch import nn


def network():
    def layer(**options):
        return nn.Conv2d(8, 8, 5, padding=2, groups=8, **options)

    return nn.Sequential(nn.Conv2d(3, 8, 1), layer(), nn.BatchNorm2d(8), nn.Dropout(), layer(), layer(stride=2))


def test_it_times_each_kind_of_layer_once_and_changes_nothing(device, capsys):
    model, x = network().to(device), torch.randn(2, 3, 12, 12, device=device)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with cw.enabled():
        rows = cw.profile(model, x)
        assert _core.has_torch_override()
    assert [(row.layer, row.layers) for row in rows] == [("1", 2)] * 3 + [("5", 1)] * 3
    assert all(min(row.time_us, row.floor_us, row.torch_us) > 0 for row in rows)
    table = capsys.readouterr().out
    assert all(words in table for words in ("1 and 1 more", "grad_weight", "PyTorch", "floor", "all layers"))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random) and all(one.grad is None for one in model.parameters())


def test_it_follows_the_models_mode_and_the_callers_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        rows = cw.profile(network().to(device).eval(), (torch.randn(1, 3, 8, 8, device=device),))
    assert len(rows) == 2 and all("dtype=bfloat16" in row.problem and "pass=" not in row.problem for row in rows)
    assert not _core.has_torch_override()


def test_it_sees_our_own_layers(device):
    fused = cw.nn.DepthwiseConv2d(4, 3, 2, "same", padding_mode="reflect", activation="relu", multiplier=2)
    model = nn.DataParallel(nn.Sequential(DepthWiseConv2dImplicitGEMM(4, 5), fused).to(device))
    rows = cw.profile(model, torch.randn(1, 4, 8, 8, device=device))
    assert [row.layer for row in rows] == ["0"] * 3 + ["1"] * 3
    assert rows[0].problem == "depthwise input=1x4x8x8 filter=5x5 padding=2 dtype=float32" and rows[0].torch_us > 0
    assert {"padding=0:1", "padding_mode=reflect", "multiplier=2", "activation=relu"} <= set(rows[3].problem.split())


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_it_sees_regions(dtype, device):
    class Masked(nn.Module):
        def forward(self, x, labels):
            return cw.depthwise_conv(x, x.new_ones(4, 1, 3, 3), padding=1, regions=(labels, labels))

    labels = torch.zeros(1, 8, 8, dtype=getattr(torch, dtype), device=device)
    rows = cw.profile(Masked(), (torch.randn(1, 4, 8, 8, device=device), labels))
    assert len(rows) == 3 and all(f"labels={dtype}" in row.problem.split() for row in rows)


def test_a_model_that_works_in_place_leaves_the_example(device):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3, groups=4)).to(device).eval()
    x = -torch.ones(1, 4, 8, 8, device=device).to(memory_format=torch.channels_last)
    (row,) = cw.profile(model, x)
    assert (x == -1).all() and "layout=last" in row.problem


def test_a_model_without_such_layers(capsys):
    assert cw.profile(nn.Conv1d(2, 2, 3), torch.ones(1, 2, 5)) == []
    assert "no depthwise convolution" in capsys.readouterr().out
    with pytest.raises(TypeError, match=r"^model must be"):
        cw.profile(torch.relu, torch.ones(1))


def test_it_times_the_whole_step_in_three_ways(device, capsys):
    model, x = network().to(device), torch.randn(4, 3, 32, 32, device=device)
    steps = cw.profile(model, x).steps
    assert list(steps) == ["PyTorch", "enable()", "accelerate()"]
    assert all(step.time_us > 0 and (device == "cpu" or step.peak_bytes > x.nbytes) for step in steps.values())
    assert "forward and backward" in capsys.readouterr().out and cw.explain(model) == []


def test_a_closure_does_not_let_the_copy_change_the_model():
    class Closed(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm2d(3)
            self.call = lambda x: self.norm(x)

        def forward(self, x):
            return self.call(x)

    model = Closed()
    model.norm.weight.grad = torch.ones(3)
    state, mean = copy.deepcopy(model.state_dict()), model.norm.running_mean
    assert len(cw.profile(model, torch.randn(2, 3, 4, 4)).steps) == 3
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.norm.running_mean is mean and model.norm.bias.grad is None and (model.norm.weight.grad == 1).all()


class Unique:
    def __reduce__(self):
        raise pickle.PicklingError


@pytest.mark.parametrize("obstacle", [threading.Lock, Unique])
def test_a_model_that_cannot_be_copied_still_gets_its_layers_timed(obstacle, capsys):
    model = network().eval()
    model.obstacle = obstacle()
    rows = cw.profile(model, torch.randn(1, 3, 8, 8))
    assert len(rows) == 2 and rows.steps == {} and "cannot be copied" in capsys.readouterr().out
