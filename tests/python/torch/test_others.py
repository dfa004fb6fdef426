"""Samples and models that others wrote, with and without chanwise. No weights are fetched."""

import copy
from functools import partial

import chanwise.torch as cw
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchaudio
from support import VECTOR, counting, on_chanwise, operator_info, run_python, value_and_gradients

CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]


def depthwise_samples(name, device):
    """PyTorch has few, so each of its other samples also gives one: the same options, with a group for each channel."""
    rank = int(name[-2])
    for sample in operator_info(name).reference_inputs(device, torch.float64):
        x, (w, *bias) = sample.input, sample.args
        channels = x.shape[-rank - 1]
        if sample.kwargs.get("groups", 1) != channels:
            w = torch.randn(*((channels, 2) if "transpose" in name else (2 * channels, 1)), *w.shape[2:]).to(x)
            bias = [None if one is None else torch.randn(2 * channels).to(x) for one in bias]
        yield [x, w, *(one for one in bias if one is not None)], sample.kwargs | {"groups": channels}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_pytorchs_own_samples(name, device):
    samples = list(depthwise_samples(name, device))
    assert len(samples) >= 4
    for tensors, options in samples:
        ours, stock = (partial(getattr(module, name), **options) for module in (cw, F))
        dy = torch.randn_like(stock(*tensors))
        want = value_and_gradients(stock, tensors, dy)
        with on_chanwise(at_least=2):
            torch.testing.assert_close(value_and_gradients(ours, tensors, dy), want)
        with cw.enabled(), counting() as calls:
            torch.testing.assert_close(value_and_gradients(stock, tensors, dy), want)
        left_to_pytorch = np.any(np.greater_equal(options.get("output_padding", 0), options.get("stride", 1)))
        if device == "cpu":  # on a GPU, some forms have no fast kernel
            assert calls.keys() == {"torch" if left_to_pytorch else VECTOR}, options


def depthwise_layers(model):
    return sum(getattr(module, "groups", 0) == getattr(module, "in_channels", 1) > 1 for module in model.modules())


def assert_trains_alike(model, run):
    """Ours is in float32. Against stock PyTorch in float64, it may be off four times as far as stock in float32 is."""

    def step(model):
        torch.manual_seed(1)
        y = run(model, next(model.parameters()).dtype)
        gradients = torch.autograd.grad((y * y.detach().cos()).sum(), list(model.parameters()), materialize_grads=True)
        return y.double(), torch.cat([gradient.flatten() for gradient in gradients]).double()

    exact, stock = step(copy.deepcopy(model).double()), step(model)
    with cw.enabled(), counting() as calls:
        ours = step(model)
    assert sum(calls.values()) - calls.get("torch", 0) >= 2 * depthwise_layers(model) > 0, calls
    for result, other, want in zip(ours, stock, exact, strict=True):
        assert (result - want).norm() <= 4 * (other - want).norm() + 2**-22 * want.norm()


@pytest.mark.parametrize(
    "name",
    [
        "convnext_atto",
        "edgenext_xx_small",
        "efficientvit_b0",
        "fastvit_t8",
        "ghostnet_050",
        "inception_next_atto",
        "mixnet_s",
        "mobilenetv2_050",
        "mobilenetv3_small_050",
        "mobilevit_xxs",
        "tf_efficientnet_lite0",
    ],
)
def test_a_timm_model(name, device):
    model, x = timm.create_model(name, num_classes=10).to(device).eval(), torch.randn(2, 3, 64, 64, device=device)
    assert_trains_alike(model, lambda model, dtype: model(x.to(dtype)))


def test_a_conformer(device):
    model = torchaudio.models.Conformer(32, 4, 64, num_layers=2, depthwise_conv_kernel_size=31).to(device)
    x, lengths = torch.randn(2, 50, 32, device=device), torch.tensor([50, 37], device=device)
    assert_trains_alike(model, lambda model, dtype: model(x.to(dtype), lengths)[0])


MAMBA = """
import sys, chanwise, torch
from transformers import MambaConfig, MambaForCausalLM

torch.manual_seed(0)
config = MambaConfig(vocab_size=64, hidden_size=32, num_hidden_layers=2, state_size=4)
model, tokens = MambaForCausalLM(config).to(sys.argv[2]), torch.randint(1, 64, (2, 19)).to(sys.argv[2])
output = model(tokens, labels=tokens)
gradients = torch.autograd.grad(output.loss, list(model.parameters()))
trained = chanwise.counters()
options = dict(max_new_tokens=5, min_new_tokens=5, return_dict_in_generate=True, output_logits=True)
decoded = model.eval().generate(tokens, **options)
torch.save(([output.logits, gradients, decoded.logits], trained, chanwise.counters()), sys.argv[1])
"""


def test_an_unedited_mamba_finds_our_causal_conv1d(tmp_path, device):
    def run(preamble):
        result = run_python("-c", preamble + MAMBA, tmp_path / "results", device, HF_HUB_OFFLINE="1")
        assert result.returncode == 0, result.stderr
        return torch.load(tmp_path / "results")

    want, _, stock_calls = run("")
    results, trained, decoded = run("import chanwise.compat; chanwise.compat.install()")
    torch.testing.assert_close(results, want, rtol=1e-4, atol=1e-5)
    # Each of two layers has a forward and a backward pass, then the prompt and four more steps.
    assert (stock_calls, sum(trained.values()), sum(decoded.values())) == ({}, 2 * 2, 2 * (2 + 5))
