"""Checks causal convolution on a GPU, then times it beside the time that its bytes take, and times a decoding step.

If fla-core is installed, flash-linear-attention is timed too. FLA_GLUON=1 selects its Gluon kernels.
"""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable

import chanwise
import torch
import torch.nn.functional as F
from chanwise.compat.causal_conv1d import causal_conv1d_update
from chanwise.compat.causal_conv1d.cpp_functions import causal_conv1d_bwd_function, causal_conv1d_fwd_function
from torch import Tensor

BATCH, CHANNELS, STEPS, TAPS = 8, 4096, 4096, 4


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def plain(signal: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    """`signal` starts with the history of the first output."""
    steps = signal.shape[2] - TAPS + 1
    return F.silu(sum((w[:, tap, None] * signal[..., tap : tap + steps] for tap in range(TAPS)), bias[:, None]))


def check(name: str, got: Tensor, want: Tensor) -> None:
    """Allows the rounding to bfloat16, and the documented error of a float32 sum as large as the largest result."""
    slack = 2**-19 * want.abs().max().item()
    torch.testing.assert_close(got.float(), want, rtol=2**-8, atol=slack, msg=lambda text: f"{name}: {text}")


def gpu_us(call: Callable[[], object], calls: int = 10) -> float:
    """Without host time, from replays of a CUDA graph."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    return wall_us(graph.replay, 3) / calls


def wall_us(call: Callable[[], object], calls: int) -> float:
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) / calls * 1e6


def convolution(layout: str, x: Tensor, dy: Tensor, w: Tensor, bias: Tensor) -> None:
    def forward() -> Tensor:
        return causal_conv1d_fwd_function(x, w, bias, None, None, None, True)

    def backward() -> tuple[Tensor | None, ...]:
        return causal_conv1d_bwd_function(x, w, bias, dy, None, None, None, None, False, True)

    leaves = [tensor.float().requires_grad_() for tensor in (x, w, bias)]
    y = plain(F.pad(leaves[0], (TAPS - 1, 0)), *leaves[1:])
    wanted = (y.detach(), *torch.autograd.grad(y, leaves, dy.float()))
    for name, got, want in zip(("y", "dx", "dw", "dbias"), (forward(), *backward()[:3]), wanted, strict=True):
        assert got is not None
        check(f"{name}, channels {layout}", got, want)

    target = torch.empty_like(x)
    tensor_us = gpu_us(lambda: target.copy_(x)) / 2
    for name, call, tensors in (("forward", forward, 2), ("backward", backward, 3)):
        print(f"channels {layout:5} {name:8} {gpu_us(call):6.1f} us, floor {tensors * tensor_us:6.1f}")


def flash_linear_attention(x: Tensor, dy: Tensor, w: Tensor, bias: Tensor) -> None:
    """It takes the channels last only."""
    from fla.modules.causal_conv1d import causal_conv1d_bwd, causal_conv1d_fwd

    options = {"weight": w, "bias": bias, "residual": None, "activation": "silu"}
    forward = gpu_us(lambda: causal_conv1d_fwd(x=x, **options))
    backward = gpu_us(lambda: causal_conv1d_bwd(x=x, dy=dy, dht=None, **options))
    print(f"flash-linear-attention  {forward:6.1f} us forward, {backward:.1f} backward")


def decoding(batch: int, w: Tensor, bias: Tensor) -> None:
    x, state = randn(batch, CHANNELS), randn(batch, CHANNELS, TAPS)

    def step() -> Tensor:
        return causal_conv1d_update(x, state, w, bias, "silu")

    signal = torch.cat([state[..., 1:], x[..., None]], 2).float()
    check("update", step(), plain(signal, w.float(), bias.float())[..., 0])
    check("state", state, signal)
    print(
        f"update, batch {batch:2}        {wall_us(step, 1000):6.1f} us with host time, {gpu_us(step, 100):.1f} without"
    )


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    print(f"{torch.cuda.get_device_name()}: {BATCH}x{CHANNELS}x{STEPS} bfloat16, {TAPS} taps, bias, SiLU")
    w, bias = randn(CHANNELS, TAPS), randn(CHANNELS)
    convolution("first", randn(BATCH, CHANNELS, STEPS), randn(BATCH, CHANNELS, STEPS), w, bias)
    convolution("last", randn(BATCH, STEPS, CHANNELS).mT, randn(BATCH, STEPS, CHANNELS).mT, w, bias)
    if importlib.util.find_spec("fla"):
        flash_linear_attention(randn(BATCH, STEPS, CHANNELS), randn(BATCH, STEPS, CHANNELS), w, bias)
    for batch in (1, 8, 64):
        decoding(batch, w, bias)
    print(chanwise.counters())


if __name__ == "__main__":
    main()
