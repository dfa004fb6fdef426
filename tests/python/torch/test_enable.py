"""enable(), disable() and enabled()."""

import contextlib
import threading
import weakref
from functools import partial

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from support import (
    STOCK,
    VECTOR,
    assert_rounded_once,
    channels_last,
    counting,
    dense,
    every_third,
    middle_channels,
    needs_cuda,
    needs_tensor_cores,
    run_python,
    table,
    value_and_gradients,
)
from torch import nn


@contextlib.contextmanager
def enabled_and_counting():
    with cw.enabled(), counting() as calls:
        yield calls


def is_enabled():
    with counting() as calls:
        F.conv1d(torch.ones(1, 2, 3), torch.ones(2, 2, 1))
    return calls == {"torch": 1}


def strides_of(tensors):
    return [tensor.stride() for tensor in tensors]


def test_switching():
    cw.enable()
    cw.enable()
    with cw.enabled():
        assert is_enabled()
    assert is_enabled()
    cw.disable()
    cw.disable()
    assert not is_enabled()
    with pytest.raises(KeyError), cw.enabled():
        with cw.enabled():
            assert is_enabled()
        assert is_enabled()
        raise KeyError
    assert not is_enabled()


def test_blocks_that_overlap_stay_enabled_until_the_last_ends():
    first, second = cw.enabled(), cw.enabled()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert is_enabled()
    second.__exit__(None, None, None)
    assert not is_enabled()


def test_threads_may_switch_while_others_run_convolutions():
    x, w = torch.ones(2, 8, 16, 16), torch.ones(8, 1, 3, 3)
    sums = []

    def work():
        for _ in range(300):
            with cw.enabled():
                sums.append(F.conv2d(x, w, groups=8).amin() + F.conv2d(x, w.expand(8, 8, 3, 3)).amin())
            sums.append(9 * F.conv2d(x, w, groups=8).amin())

    threads = [threading.Thread(target=work) for _ in range(4)]
    with counting() as calls:
        [one.start() for one in threads], [one.join() for one in threads]
    assert sums == [81] * 2400 and not is_enabled()
    assert sum(calls.values()) - calls["torch"] >= 1200


def test_enabling_prints_nothing_and_the_process_may_end_enabled():
    result = run_python("-c", "import chanwise.torch as cw; cw.enable(); cw.disable(); cw.enable()")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("place_x", [dense, channels_last, every_third, middle_channels])
@pytest.mark.parametrize("place_w", [dense, channels_last])
def test_results_have_the_values_and_strides_of_stock(device, rank, place_x, place_w):
    random = partial(torch.randn, device=device)
    tensors = [place_x(random(2, 3, *[7] * rank)), place_w(random(6, 1, *[3] * rank)), random(6)]
    conv = partial(STOCK[rank], stride=2, padding=2, dilation=2, groups=3)
    dy = random(2, 6, *[4] * rank)
    with enabled_and_counting() as calls:
        results = value_and_gradients(conv, tensors, dy)
    assert sum(calls.values()) == 3 and "torch" not in calls
    assert_rounded_once(results, conv, tensors, dy)
    assert strides_of(results) == strides_of(value_and_gradients(conv, tensors, dy))


@pytest.mark.parametrize("place_x", [dense, channels_last])
@table(signal=(1, 2, dense), image=(2, 1, channels_last), multiplier=(2, 2, dense))
def test_transposed_results_have_the_values_and_strides_of_stock(device, place_x, row):
    rank, multiplier, place_w = row
    random = partial(torch.randn, device=device)
    tensors = [place_x(random(2, 3, *[5] * rank)), place_w(random(3, multiplier, *[3] * rank)), random(3 * multiplier)]
    conv = partial(getattr(F, f"conv_transpose{rank}d"), stride=2, padding=1, output_padding=1, groups=3)
    dy = random(2, 3 * multiplier, *[10] * rank)
    with enabled_and_counting() as calls:
        results = value_and_gradients(conv, tensors, dy)
    # A channels-last weight gradient does not keep a channel's filters apart, so it is PyTorch's.
    assert calls.get("torch", 0) == (rank == multiplier == 2 and place_x is channels_last)
    assert_rounded_once(results, conv, tensors, dy)
    assert strides_of(results) == strides_of(value_and_gradients(conv, tensors, dy))


@table(
    dx=((True, False, False), 1, 0),
    dw=((False, True, False), 1, 0),
    dw_and_dbias=((False, True, True), 1, 0),
    dx_and_dbias=((True, False, True), 1, 1),
    nothing=((False, False, False), 0, 0),
)
def test_backward_computes_what_the_mask_asks(row, device):
    mask, taken, handed_back = row
    dy, x, w = (torch.randn(s, dtype=torch.float64, device=device) for s in ((2, 3, 4, 4), (2, 3, 6, 6), (3, 1, 3, 3)))
    backward = partial(torch.ops.aten.convolution_backward, dy, x, w, [3], [1], [0], [1], False, [0], 3)
    with enabled_and_counting() as calls:
        gradients = backward(mask)
    assert calls.pop("torch", 0) == handed_back and sum(calls.values()) == taken
    for wanted, got, want in zip(mask, gradients, backward([True] * 3), strict=True):
        torch.testing.assert_close(got, want if wanted else None)


@table(
    dense=lambda: nn.Conv2d(4, 6, 3),
    grouped=lambda: nn.Conv2d(4, 6, 3, groups=2, bias=False),
    transposed=lambda: nn.ConvTranspose2d(4, 4, 3, stride=2, output_padding=1, groups=2),
)
def test_other_convolutions_are_handed_back(row, device):
    layer = row().to(device, torch.float64)
    x = torch.randn(2, 4, 6, 6, dtype=torch.float64, device=device, requires_grad=True)

    def step():
        y = layer(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    with enabled_and_counting() as calls:
        results = step()
    assert calls == {"torch": 2}
    torch.testing.assert_close(results, step())


def test_a_problem_without_a_fast_kernel_is_handed_back():
    """Only the reference takes such a stride."""
    with cw.enabled(), counting() as calls:
        nn.Conv1d(3, 3, 2, stride=2**21, groups=3).double()(torch.randn(1, 3, 16).double()).sum().backward()
    assert calls == {"torch": 2}


def test_a_call_that_conv2d_hands_back_counts_once():
    with cw.enabled(), counting() as calls:
        cw.conv2d(torch.ones(1, 2, 3, 3), torch.ones(2, 2, 1, 1))
    assert calls == {"torch": 1}


@table(
    large_filter=lambda x, w: F.conv2d(x[..., :2], w, groups=3),
    zero_stride=lambda x, w: F.conv2d(x, w, stride=0, groups=3),
    wrong_groups=lambda x, w: F.conv2d(x, w, groups=2),
    short_bias=lambda x, w: F.conv2d(x, w, w.new_zeros(2), groups=3),
    mixed_dtypes=lambda x, w: F.conv2d(x, w.double(), groups=3),
    no_such_kernel=lambda x, w: F.conv2d(x.bool(), w.bool(), groups=3),
    backward=lambda x, w: torch.nn.grad.conv2d_input(x.shape, w, x, padding=-1, groups=3),
)
def test_an_invalid_call_raises_the_error_of_pytorch(row, device, capfd):
    x, w = torch.ones(1, 3, 5, 5, device=device), torch.ones(3, 1, 3, 3, device=device)
    with pytest.raises(RuntimeError) as stock:
        row(x, w)
    with enabled_and_counting(), pytest.raises(RuntimeError) as ours:
        row(x, w)
    assert (ours.type, str(ours.value), capfd.readouterr().err) == (stock.type, str(stock.value), "")


@table(
    dense=lambda x, w: F.conv2d(x, w.expand(8, 8, 3, 3), padding=2**20),
    depthwise=lambda x, w: F.conv2d(x, w, padding=2**20, groups=8),
    our_function=lambda x, w: cw.conv2d(x, w, padding=2**20, groups=8),
)
def test_running_out_of_memory_raises_the_error_of_pytorch(row, device):
    with pytest.raises(RuntimeError) as stock:
        torch.empty(2**48, device=device)
    with cw.enabled(), pytest.raises(RuntimeError, match=r"(?i)tried to allocate") as ours:
        row(torch.ones(1, 8, 4, 4, device=device), torch.ones(8, 1, 3, 3, device=device))
    assert ours.type is stock.type


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_an_empty_batch_has_gradients(kind, groups, device):
    layer = kind(4, 4, 3, groups=groups).to(device)
    with cw.enabled():
        layer(torch.ones(0, 4, 7, 7, device=device)).sum().backward()
    assert layer.bias.grad.tolist() == [0] * 4 and not layer.weight.grad.any()


@table(
    stft=((2, 1, 48000), (1026, 1, 1024), 256, dense, False),
    resampling=((2, 1, 44100), (160, 1, 475), 441, dense, False),
    few_patches=((8, 1, 224, 224), (6, 1, 16, 16), 16, dense, False),
    grey_patches=((8, 1, 224, 224), (96, 1, 4, 4), 4, dense, False),
    bank_for_each_colour=((2, 3, 64, 64), (96, 1, 7, 7), 1, dense, False),
    half_a_vector=((8, 8, 112, 112), (8, 1, 3, 3), 1, channels_last, False),
    blur=((1, 1, 512, 512), (1, 1, 9, 9), 1, dense, True),
    wavelets=((2, 3, 128, 128), (12, 1, 2, 2), 2, dense, True),
    mobile=((8, 96, 56, 56), (96, 1, 3, 3), 1, channels_last, True),
)
def test_the_cpu_leaves_to_pytorch_what_that_does_faster(row):
    shape, filters, stride, place, is_ours = row
    with cw.enabled(), counting() as calls:
        STOCK[len(shape) - 2](place(torch.ones(shape)), torch.ones(filters), stride=stride, groups=shape[1])
    assert calls == {VECTOR if is_ours else "torch": 1}


@pytest.mark.parametrize("groups", [1, 3, 2], ids=["handed_back", "taken", "invalid"])
def test_no_tensor_outlives_its_call(groups):
    shapes = (1, 3, 5), (3, 1 if groups > 1 else 3, 2), (3,)
    tensors = [torch.randn(shape) for shape in shapes]
    with enabled_and_counting(), contextlib.suppress(RuntimeError):
        tensors += value_and_gradients(partial(F.conv1d, groups=groups), tensors, torch.randn(1, 3, 4))
    assert len(tensors) == (3 if groups == 2 else 7)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del tensors
    assert all(storage() is None for storage in storages)


def test_autocast_and_inference_mode(device):
    layer, x = nn.Conv2d(3, 3, 5, groups=3).to(device), torch.randn(2, 3, 8, 8, device=device)
    with torch.inference_mode(), torch.autocast(device, torch.float16):
        with enabled_and_counting() as calls:
            y = layer(x)
        assert torch.equal(y, cw.conv2d(x, layer.weight, layer.bias, groups=3))
    assert y.dtype == torch.float16
    assert sum(calls.values()) == 1 and "torch" not in calls


@needs_tensor_cores
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("cudnn", [True, False], ids=["cudnn", "native"])
def test_a_large_filter_layer_runs_on_tensor_cores(dtype, layout, cudnn):
    layer = nn.Conv2d(32, 32, 13, padding=6, groups=32).to("cuda", dtype, memory_format=layout)
    x, dy = (torch.randn(16, 32, 28, 28).to("cuda", dtype, memory_format=layout) for _ in range(2))

    def step():
        y = layer(x.requires_grad_())
        return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], dy)]

    with torch.backends.cudnn.flags(enabled=cudnn):
        with cw.enabled(), counting() as calls:
            results = step()
        assert strides_of(results) == strides_of(step())
    assert calls == {"banded": 3}
    assert_rounded_once(results, partial(F.conv2d, padding=6, groups=32), [x, *layer.parameters()], dy)


@needs_cuda
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_small_filter_gets_all_its_gradients_from_one_call(layout):
    layer = nn.Conv2d(64, 64, 3, padding=1, groups=64).to("cuda", memory_format=layout)
    x, dy = (torch.randn(16, 64, 56, 56).to("cuda", memory_format=layout) for _ in range(2))
    y = layer(x.requires_grad_())
    with cw.enabled(), counting() as calls:
        gradients = torch.autograd.grad(y, [x, *layer.parameters()], dy)
    assert calls == {"direct": 1}
    assert strides_of(gradients) == strides_of([x, *layer.parameters()])
    assert_rounded_once([y, *gradients], partial(F.conv2d, padding=1, groups=64), [x, *layer.parameters()], dy)


@needs_tensor_cores
@pytest.mark.parametrize("route", [cw.conv2d, F.conv2d], ids=["conv2d", "enable"])
def test_float32_is_split_only_while_pytorch_allows_tf32(route, monkeypatch):
    x, w = torch.randn(32, 64, 28, 28, device="cuda"), torch.randn(64, 1, 21, 21, device="cuda")
    options = {"padding": 10, "groups": 64}
    want, magnitude = (F.conv2d(a.double(), b.double(), **options) for a, b in ((x, w), (x.abs(), w.abs())))
    for allowed, algorithm, share in ((True, "banded_split", 2**-15), (False, "direct", 2**-19)):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        with cw.enabled(), counting() as calls:
            y = route(x, w, **options)
        assert calls == {algorithm: 1}
        assert ((y - want).abs() <= share * magnitude).all()


@needs_tensor_cores
def test_nvidias_variable_turns_the_split_off():
    script = """
import torch, chanwise, chanwise.torch as cw
cw.conv2d(torch.ones(32, 64, 28, 28).cuda(), torch.ones(64, 1, 21, 21).cuda(), padding=10, groups=64)
print(*chanwise.counters())
"""
    assert [run_python("-c", script, NVIDIA_TF32_OVERRIDE=value).stdout for value in "01"] == [
        "direct\n",
        "banded_split\n",
    ]


@needs_cuda
@table(no_compiler={"CHANWISE_NO_COMPILE": "1"}, no_such_card={"CHANWISE_IMITATE": "b200"})
def test_without_kernels_it_warns_once_and_hands_back(row, tmp_path):
    script = """
import torch, chanwise, chanwise.torch as cw
cw.enable()
for size in 8, 8, 9:
    layer = torch.nn.Conv2d(8, 8, 3, groups=8).cuda()
    layer(torch.ones(2, 8, size, size, device="cuda", requires_grad=True)).sum().backward()
    assert (layer.weight.grad == 2 * (size - 2) ** 2).all()
print(chanwise.counters())
"""
    result = run_python("-c", script, CHANWISE_CACHE_DIR=str(tmp_path), **row)
    assert (result.stdout, result.stderr.count("chanwise: warning")) == ("{'torch': 6}\n", 1), result.stderr


def test_mask_rcnn_trains_on_an_image_with_no_objects(tmp_path):
    (tmp_path / "train.py").write_text("""
import torch, torchvision
from torchvision.models.detection import MaskRCNN, rpn
from torchvision.ops import MultiScaleRoIAlign
import chanwise

backbone = torchvision.models.mobilenet_v2().features[:5]
backbone.out_channels = 32
pool = lambda size: MultiScaleRoIAlign(["0"], size, 2)
model = MaskRCNN(backbone, 2, 64, 64, rpn_anchor_generator=rpn.AnchorGenerator(((16,),), ((1.0,),)),
                 box_roi_pool=pool(2), mask_roi_pool=pool(4)).train()
nothing = dict(boxes=torch.zeros(0, 4), labels=torch.zeros(0).long(), masks=torch.zeros(0, 64, 64).byte())
sum(model([torch.rand(3, 64, 64)], [nothing]).values()).backward()
assert all(one.grad.isfinite().all() for one in model.parameters())
print(*sorted(chanwise.counters()))
""")
    result = run_python("-m", "chanwise", "run", tmp_path / "train.py")
    assert result.stdout.split() == ["torch", VECTOR], result.stderr
