"""A trace follows the sizes that options are computed from, or refuses the inputs that it does not fit."""

import io

import chanwise.torch as cw
import pytest
import torch
from support import needs_jit_trace, table

pytestmark = [
    needs_jit_trace,
    pytest.mark.filterwarnings("ignore:`torch.jit", "error::torch.jit.TracerWarning"),
]


def stored_trace(function, *inputs):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(function, inputs), file)
    file.seek(0)
    return torch.jit.load(file)


def filters(x):
    return x[0, :, None, :3, :3]


def nhwc(x):
    return x.movedim(1, 3)


def int8(x):
    return (4 * x).to(torch.int8)


def unpacked_into(x):
    first, second = torch.zeros_like(x[0]), torch.zeros_like(x[1:])
    cw.unpack_into(x.detach().flatten(), [first, second])
    return first + second


@table(
    fold=lambda x: cw.fold(cw.unfold(x, 2, stride=2), x.shape[2:], 2, stride=2),
    fold_of_one_image=lambda x: cw.fold(cw.unfold(x[0], 3, padding=1), (x.size(2), x.size(3)), 3, padding=1),
    rows=lambda x: cw.fold(cw.unfold(x, (1, x.size(3))), x.shape[2:], (1, x.size(3))),
    patches=lambda x: cw.unfold(x, x.size(2) // 2, stride=x.size(3) // 2, padding=x.size(0)),
    windows=lambda x: cw.sliding_window_transpose(cw.sliding_window(x, 2, stride=2), x.shape[2:], stride=2),
    pad_to_a_multiple=lambda x: cw.pad(x, (0, -x.size(3) % 5, x.size(2) // 2, 0), "reflect"),
    pad_of_every_axis=lambda x: cw.pad(x[0, 0], (0, x.size(2), 1, 7 - x.size(3)), value=2),
    pad_of_truths=lambda x: cw.pad(x > 0, (0, x.size(2)), value=1),
    unfolded_truths=lambda x: cw.unfold(x > 0, x.size(2) // 2),
    same_with_stride=lambda x: cw.depthwise_conv(x, filters(x), stride=3, padding="same"),
    padding=lambda x: cw.conv2d(x, filters(x), padding=(x.size(2) % 3, x.size(3) // 2), groups=x.size(1)),
    stride=lambda x: cw.depthwise_conv(x, filters(x), stride=x.size(2) // 2, padding=[(x.size(3) // 2, 0), 1]),
    output_padding=lambda x: cw.conv_transpose2d(x, filters(x), None, 3, 1, x.size(2) % 3, x.size(1)),
    int8=lambda x: cw.quantized_depthwise(int8(x), int8(filters(x)), 1, 1, 9, padding=x.size(2) // 2),
    correlation=lambda x: cw.correlation(x, x.cos(), max_displacement=x.size(2) // 2, pad_size=x.size(2) // 2),
    sampler=lambda x: cw.correlation_sample(x, x.cos(), patch_size=(3, x.size(3) - 1)),
    local_share=lambda x: cw.local_share(x, filters(x).movedim(1, 3)[None, None], x.size(2) // 2, x.size(0)),
    fused_wgrad=lambda x: cw.fused_wgrad(
        *(one.detach() for one in (nhwc(x), nhwc(x)[:, :1, :1], x[0, :, 0, 0], x[0, :, 1, 1])), x.shape[2:]
    ),
    unpack=lambda x: cw.unpack(cw.pack([x[0], 2 * x]), [x[0].shape, x.shape])[1],
    offsets=lambda x: cw.unpack(cw.pack([x], [x.size(2), x.size(2) + x.numel()]), [(x.size(2),), x.shape])[1],
    unpack_into=unpacked_into,
)
def test_options_follow_the_input(row, device):
    first, *others = (
        torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 4, 6), (2, 3, 6, 4), (3, 2, 8, 10))
    )
    program = stored_trace(row, first)
    for x in (first, *others, first):  # TorchScript optimises after its first runs
        result, want = program(x), row(x)
        torch.testing.assert_close(result, want)
        if want.requires_grad:
            torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (result, want)))


@table(
    groups=(lambda x: cw.conv1d(x, torch.ones(4, 1, 3), groups=4), (2, 2, 6), "two sizes to be equal"),
    layer=(cw.nn.DepthwiseConv1d(4, 3), (2, 2, 6), "two sizes to be equal, which were both 4"),
    same=(lambda x: cw.conv1d(x, torch.ones(4, 1, 3), None, x.size(0) - 1, "same", 1, 4), (3, 4, 6), "both 1"),
    padding=(lambda x: cw.depthwise_conv(x, torch.ones(4, 1, 3), padding=7 - x.size(2)), (2, 4, 8), "not negative"),
    value=(lambda x: cw.pad(x, (0, 1), value=x.size(2) / 7), (2, 4, 5), "an option to keep its value"),
    scale=(lambda x: cw.quantized_depthwise(int8(x), int8(x)[0, :, None], 1, 1, x.size(2)), (2, 4, 5), "value, 6"),
    offsets=(lambda x: cw.pack([x, x], [0, 48, 50, 98]), (2, 4, 5), "tensor 0 to fill the range"),
    shapes=(lambda x: cw.unpack(x.flatten(), [(8, 6)])[0], (2, 4, 7), "a buffer that ends with its last range"),
)
def test_an_input_that_does_not_fit_is_refused(row):
    function, shape, message = row
    program = stored_trace(function, x := torch.randn(2, 4, 6))
    for _ in range(3):
        torch.testing.assert_close(program(x), function(x))
    with pytest.raises(RuntimeError, match=rf"torch\.jit\.trace recorded: it needs .*{message}"):
        program(torch.randn(shape))


@pytest.mark.filterwarnings("ignore:.*quantized")
def test_a_quantized_tensor_keeps_its_scale():
    def quantized(scale, zero_point):
        return torch.quantize_per_tensor(torch.ones(2, 3), scale, zero_point, torch.quint8)

    program = stored_trace(lambda x: cw.pad(x, (1, 0)), quantized(0.1, 3))
    assert program(quantized(0.1, 3)).dequantize().tolist() == [[0, 1, 1, 1]] * 2
    for other, message in ((quantized(0.2, 3), "q_scale"), (quantized(0.1, 4), "q_zero_point")):
        with pytest.raises(RuntimeError, match=message):
            program(other)
