"""Real architectures give the same outputs, gradients and running statistics with and without `accelerate`.

Without a GPU only a few run, unless CHANWISE_TEST_ALL_MODELS=1.
"""

import copy
import math
import os

import chanwise.torch as cw
import pytest
import torch
from rewritten import assert_alike, at_any_size, observe, shaken
from support import channels_last, counting

USUAL = ["mobilenetv3_small_050", "convnext_atto", "starnet_s050"]
OTHERS = """
    convnextv2_atto edgenext_xx_small efficientnet_b0 efficientvit_b0 fastvit_t8 focalnet_tiny_srf ghostnetv2_100
    hgnetv2_b0 inception_next_atto lcnet_050 legacy_xception mambaout_femto mixnet_s mnasnet_050 mobilenetv1_100
    mobilenetv2_100 mobilenetv4_conv_small mobileone_s0 mobilevit_xxs mobilevitv2_050 pvt_v2_b0 regnety_002
    repghostnet_050 repvit_m0_9 resnet18 rexnet_100 tf_efficientnetv2_b0
""".split()  # noqa: SIM905
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
takes_long = pytest.mark.skipif(DEVICE == "cpu" and not os.environ.get("CHANWISE_TEST_ALL_MODELS"), reason="takes long")


@at_any_size()
def check(model, *inputs, tolerance=1e-9):
    """Returns the calls of our kernels in a forward pass, and the kinds of its fused blocks."""
    # On a GPU, PyTorch's hardswish is no float64 reference: its factor of a sixth is a float32.
    device = "cpu" if any(isinstance(one, torch.nn.Hardswish) for one in model.modules()) else DEVICE
    model, inputs = shaken(model).to(device, torch.float64).train(), [one.to(device) for one in inputs]
    twin = cw.accelerate(copy.deepcopy(model))
    assert_alike(observe(twin, twin, inputs), observe(model, model, inputs), tolerance)
    inputs = [one.clone().requires_grad_(one.is_floating_point()) for one in inputs]
    activities = [torch.profiler.ProfilerActivity.CPU]
    with counting() as calls, torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        twin(*inputs)
    shapes = [(one.name, one.input_shapes) for one in profile.events() if one.input_shapes]
    large = [(name, sizes) for name, sizes in shapes if name.startswith("aten::") and math.prod(sizes[0]) >= 1024]
    assert not [one for one in large if one[0] in ("aten::batch_norm", "aten::layer_norm", "aten::glu")]
    assert not [one for one in large if one[0] == "aten::convolution" and one[1][1][1] == 1]
    assert calls and "torch" not in calls
    return calls, [row.kind for row in cw.explain(twin) if row.reason is None]


def blocks_in(calls):
    return sum(count for name, count in calls.items() if name.startswith("block_"))


@pytest.mark.parametrize("name", [*USUAL, *(pytest.param(name, marks=takes_long) for name in OTHERS)])
def test_timm(name):
    model = pytest.importorskip("timm").create_model(name, num_classes=10).to(memory_format=torch.channels_last)
    calls, _ = check(model, channels_last(torch.randn(4, 3, 64, 64, dtype=torch.float64)))
    if name.startswith(("mobilenet", "efficientnet", "lcnet", "mnasnet", "rexnet", "starnet")):
        assert blocks_in(calls) == sum(getattr(one, "groups", 1) > 1 for one in model.modules()), calls


def test_conformer():
    model = pytest.importorskip("torchaudio").models.Conformer(32, 2, 64, 2, 15, dropout=0.1)
    calls, _ = check(model, torch.randn(3, 40, 32, dtype=torch.float64), torch.tensor([40, 25, 33]))
    assert blocks_in(calls) == 2


@pytest.mark.parametrize("use_cache", [False, True])
def test_lfm2(use_cache):
    transformers = pytest.importorskip("transformers")
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    layers = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "block_multiple_of": 8}
    model = transformers.Lfm2Model(transformers.Lfm2Config(**heads, **layers, **sizes, use_cache=use_cache))
    _, kinds = check(model, torch.randint(50, (2, 40)), tolerance=16 * 2**-23)  # its norms compute in float32
    # The cache reads the product of the first gate too.
    assert kinds.count("causal depthwise + " + "input gate + " * (not use_cache) + "output gate") == 2
