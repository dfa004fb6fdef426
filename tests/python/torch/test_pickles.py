"""The names that pickles hold. Files that users have saved stop loading if one of them moves."""

import pickle
import pickletools

import chanwise.torch as cw
import torch
from chanwise.torch.quantization import FloatConv, Int8Conv, Observer, QatConv
from small_layers import Branches, dw_bn
from support import table
from torch import nn

HOOK = "chanwise.torch.quantization._models._check_layers"
STEPS = {f"chanwise.torch.quantization._observer.{name}" for name in ("_begin_step", "_end_step")}
LAYOUT = {f"chanwise.torch._stored.{name}" for name in ("Layout", "Part", "Norm", "upgrade_state")}
SHORTCUT = {f"chanwise.torch._rewrite.shortcut.{name}" for name in ("Shortcut", "_replica_of", "_scriptable")}
FOLDED, ADOPTED, ZEROS = (f"chanwise.torch._rewrite.stand_ins.{name}" for name in ("Folded", "Adopted", "Zeros"))
FLOAT, QAT, INT8, OBSERVER = (
    f"chanwise.torch.quantization.{name}" for name in ("FloatConv", "QatConv", "Int8Conv", "Observer")
)


def network():
    return nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1))


def trained():
    prepared = cw.prepare_qat(network())
    prepared(torch.randn(2, 4, 6, 6))
    return prepared


def float_layer():
    return FloatConv(cw.nn.DepthwiseConv2d(4, 3, padding_mode="reflect"), nn.BatchNorm2d(4))


def paths_in(data):
    texts = (value for _, value, _ in pickletools.genops(data) if isinstance(value, str))
    return {text.replace(" ", ".") for text in texts if "chanwise" in text}


@table(
    fused=(lambda: cw.fuse(network()), {*LAYOUT, *SHORTCUT, FOLDED}),
    merged=(lambda: cw.fuse(Branches([dw_bn(), dw_bn()])), {*LAYOUT, *SHORTCUT, FOLDED, ZEROS}),
    qat=(trained, {*LAYOUT, *STEPS, HOOK, ADOPTED, FOLDED, QAT, OBSERVER}),
    int8=(lambda: cw.convert(trained()), {*LAYOUT, *SHORTCUT, HOOK, FOLDED, INT8}),
    depthwise_1d=(lambda: cw.nn.DepthwiseConv1d(4, 3), {"chanwise.torch.nn.DepthwiseConv1d"}),
    depthwise_2d=(lambda: cw.nn.DepthwiseConv2d(4, 3), {"chanwise.torch.nn.DepthwiseConv2d"}),
    depthwise_3d=(lambda: cw.nn.DepthwiseConv3d(4, 3), {"chanwise.torch.nn.DepthwiseConv3d"}),
    local_share=(lambda: cw.nn.LocalShare2d(4, 4, 3), {"chanwise.torch.nn.LocalShare2d"}),
    batch_norm_act=(lambda: cw.nn.BatchNormAct(4), {"chanwise.torch.nn.BatchNormAct"}),
    depthwise_block=(lambda: cw.nn.DepthwiseBlock(nn.Conv2d(4, 4, 3, groups=4)), {"chanwise.torch.nn.DepthwiseBlock"}),
    layer_norm=(lambda: cw.nn.LayerNorm(4), {"chanwise.torch.nn.LayerNorm"}),
    norm_relu_conv=(lambda: cw.nn.NormReluConv2d(4, 4, 3), {"chanwise.torch.nn.NormReluConv2d"}),
    float_layer=(float_layer, {FLOAT}),
    qat_layer=(lambda: QatConv(float_layer()), {QAT, OBSERVER}),
    int8_layer=(lambda: Int8Conv(QatConv(float_layer())), {INT8}),
    observer=(lambda: Observer("min_max", "cpu"), {OBSERVER}),
)
def test_the_paths_in_a_pickle(row):
    module = row[0]()
    data = pickle.dumps(module, protocol=2)  # that of torch.save, which keeps a module and a name in one text
    assert paths_in(data) == row[1]
    torch.testing.assert_close(pickle.loads(data).state_dict(), module.state_dict(), rtol=0, atol=0, equal_nan=True)


def test_a_pickle_without_a_padding_mode_loads_as_zeros():
    layer = float_layer()
    del layer.padding_mode
    assert pickle.loads(pickle.dumps(layer)).padding_mode == "zeros"


def test_a_pickled_block_without_gates_has_none():
    block, x = cw.nn.DepthwiseBlock(nn.Conv2d(4, 4, 3, groups=4), activation="relu"), torch.randn(2, 4, 6, 6)
    del block.gate_before, block.gate
    torch.testing.assert_close(pickle.loads(pickle.dumps(block))(x), block.conv(x).relu())
