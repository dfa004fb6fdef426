"""Times what `chanwise bench` has no row for, on a GPU and in float16.

Ordinary cuDNN convolutions of the sizes in the suites "local_share" and "fused_wgrad", and a training step of
NormReluConv2d beside that of the three modules, with the memory that each holds after its forward pass.
"""

import copy
import time

import chanwise.torch as cw
import torch
from chanwise._bench.cases import suite
from chanwise._bench.peer import gpu_us
from chanwise._options.problem_line import fields_of
from torch import Tensor, nn

ROTATIONS = 4


def layer_of(fields: dict[str, str]) -> tuple[list[Tensor], nn.Conv2d]:
    shape = [int(size) for size in fields["input"].split("x")]
    layout = torch.channels_last if "layout" in fields else torch.contiguous_format
    taps, stride, padding = (
        int(fields.get(key, usual).split("x")[0]) for key, usual in (("filter", ""), ("stride", "1"), ("padding", "0"))
    )
    conv = nn.Conv2d(shape[1], int(fields["outputs"]), taps, stride, padding, bias=False, device="cuda")
    xs = [
        torch.randn(shape, dtype=torch.float16, device="cuda").contiguous(memory_format=layout)
        for _ in range(ROTATIONS)
    ]
    return xs, conv.to(memory_format=layout)  # type: ignore[call-overload]


def ordinary_us(xs: list[Tensor], conv: nn.Conv2d) -> list[float]:
    """Of the forward pass and the two gradients."""
    w, window = conv.weight.detach().half(), (conv.stride, conv.padding, conv.dilation, False, (0, 0), 1)
    dys = [torch.ops.aten.convolution(x, w, None, *window) for x in xs]

    def call(turn: int, which: int) -> object:
        if which == 0:
            return torch.ops.aten.convolution(xs[turn], w, None, *window)
        return torch.ops.aten.convolution_backward(
            dys[turn], xs[turn], w, None, *window, (which == 1, which == 2, False)
        )

    return [gpu_us(lambda turn, which=which: call(turn, which), ROTATIONS) for which in range(3)]  # type: ignore[misc]


def step_of(module: nn.Module, xs: list[Tensor]) -> tuple[float, float, float]:
    """A step's time on the GPU and with its host time, and what its forward pass keeps, in sizes of the input."""
    leaves = [x.detach().requires_grad_() for x in xs]

    def forward(turn: int) -> Tensor:
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            y: Tensor = module(leaves[turn])
        return y

    dy = torch.randn_like(forward(0))
    before = torch.cuda.memory_allocated()
    y = forward(0)
    kept = (torch.cuda.memory_allocated() - before - y.nbytes) / xs[0].nbytes
    del y

    def step(turn: int) -> object:
        return torch.autograd.grad(forward(turn), (leaves[turn], *module.parameters()), dy)

    def eager_us(calls: int = 40) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in range(calls):
            step(call % ROTATIONS)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls * 1e6

    eager = min(eager_us() for _ in range(4))
    return gpu_us(step, ROTATIONS), eager, kept


def main() -> None:
    torch.backends.cudnn.benchmark = True
    for case in suite("local_share", True) + suite("fused_wgrad", True):
        fields = fields_of(case.problems[0])
        xs, conv = layer_of(fields)
        print(case.label)
        print("  ordinary: forward {:.1f}, grad_input {:.1f}, grad_weight {:.1f} us".format(*ordinary_us(xs, conv)))
        if fields[""] == "fused_wgrad":
            plain = nn.Sequential(nn.BatchNorm2d(conv.in_channels, device="cuda"), nn.ReLU(inplace=True), conv)
            block = cw.nn.NormReluConv2d.from_modules(*copy.deepcopy(plain)[::2])
            for name, module in (("three modules", plain), ("NormReluConv2d", block)):
                print(
                    "  {}: {:.1f} us a step, {:.1f} in an eager loop, keeps {:.2f} inputs".format(
                        name, *step_of(module, xs)
                    )
                )


if __name__ == "__main__":
    with torch.cuda.stream(torch.cuda.Stream()):  # gradients run on the stream that is captured
        main()
