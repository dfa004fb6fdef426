"""The layers of chanwise.torch.nn."""

import copy
import io
import pickle

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from support import needs_jit_trace, on_chanwise, table
from torch import nn


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("bias", [True, False])
def test_a_layer_starts_loads_and_trains_like_that_of_pytorch(rank, bias, device):
    options = {"stride": 2, "padding": 2, "dilation": 2, "bias": bias, "padding_mode": "reflect"}
    options |= {"device": device, "dtype": torch.float64}
    torch.manual_seed(1)
    stock = getattr(nn, f"Conv{rank}d")(3, 6, 3, groups=3, **options)
    torch.manual_seed(1)
    ours = getattr(cw.nn, f"DepthwiseConv{rank}d")(3, 3, multiplier=2, **options)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())

    x = torch.randn(2, 3, *[6] * rank, device=device, dtype=torch.float64)
    for source, target in ((stock, ours), (ours, stock)):
        source.reset_parameters()
        target.load_state_dict(source.state_dict())
        with on_chanwise(at_least=3):
            results = ours(x[0]), torch.autograd.grad(ours(x).square().sum(), list(ours.parameters()))
        want = stock(x[0]), torch.autograd.grad(stock(x).square().sum(), list(stock.parameters()))
        torch.testing.assert_close(results, want)


def fused_layer():
    return cw.nn.DepthwiseConv2d(3, (3, 5), padding="same", activation="relu", alpha=0.5, beta=2, gamma=-1)


def reloaded(layer, *_):
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    with torch.serialization.safe_globals([cw.nn.DepthwiseConv2d]):
        return torch.load(file)


@pytest.mark.filterwarnings("ignore:`torch.jit", "error::torch.jit.TracerWarning")
@table(
    eager=lambda layer, _: layer,
    copied=lambda layer, _: copy.deepcopy(layer),
    pickled=reloaded,
    compiled=lambda layer, _: torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"),
    exported=lambda layer, inputs: torch.export.export(layer, inputs).module(),
    traced=pytest.param(lambda *given: torch.jit.trace(*given), marks=needs_jit_trace),
)
@pytest.mark.parametrize("shape", [(2, 3, 6, 7), (3, 6, 7)], ids=["batch", "image"])
def test_the_fused_options(row, shape, device):
    layer, (x, z) = fused_layer().to(device), torch.randn(2, *shape, device=device)
    program = row(layer, (torch.zeros_like(x), torch.zeros_like(z)))
    with on_chanwise():
        y = program(x, z)
    torch.testing.assert_close(y, F.relu(F.conv2d(x, layer.weight / 2, 2 * layer.bias, padding="same", groups=3) - z))


def test_a_pickle_from_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cw.nn.DepthwiseConv2d, "_version", 2)
        newer = pickle.dumps(fused_layer())
    with pytest.raises(ValueError, match=r"saved in version 2 .* up to version 1"):
        pickle.loads(newer)


def test_repr_shows_what_is_not_the_default():
    layer = cw.nn.DepthwiseConv1d(4, 3, padding="same", activation="silu", bias=False)
    assert repr(layer) == "DepthwiseConv1d(4, kernel_size=(3,), padding='same', activation='silu', bias=False)"


@table(
    channels={"channels": 0},
    kernel_size={"kernel_size": (3, 3, 3)},
    multiplier={"multiplier": 1.5},
    stride={"stride": 0},
    padding={"padding": -1},
    padding_mode={"padding_mode": "edge"},
    activation={"activation": "swish"},
    alpha={"alpha": "1"},
)
def test_a_bad_option_is_named_when_the_layer_is_made(row):
    with pytest.raises((ValueError, TypeError), match=next(iter(row))):
        cw.nn.DepthwiseConv2d(**{"channels": 4, "kernel_size": 3} | row)


@table(half_the_channels=(1, 2, 5, 5), signal=(4, 5), volume=(1, 4, 4, 5, 5))
def test_a_wrong_input_is_refused(row):
    with pytest.raises(ValueError, match="input must have 4 channels, then 2 spatial axes"):
        cw.nn.DepthwiseConv2d(4, 3)(torch.ones(row))
