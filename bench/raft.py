"""Times RAFT's correlation block on chanwise against torchvision's, and the whole of torchvision's RAFT.

    python bench/raft.py                     # the pyramid and 32 lookups, for each size and kind of flow
    python bench/raft.py --model 1080x1920   # the model, with random weights: its time, memory and flow

Times include the CPU overhead. If RAFT's extension alt_cuda_corr is installed, it is timed too.
"""

import argparse
import copy
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import chanwise.torch as cw
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.optical_flow import raft

CHANNELS = 256
# The batch, the images' size, the kind of flow, and whether there are gradients.
CASES = (
    (1, (440, 1024), "smooth", False),
    (1, (440, 1024), "random", False),
    (1, (1080, 1920), "smooth", False),
    (1, (1080, 1920), "random", False),
    (6, (368, 496), "smooth", True),
)
CPU_CASES = ((1, (440, 1024), "smooth", False), (1, (440, 1024), "random", False), (1, (368, 496), "smooth", True))

Block = Callable[[Tensor, Tensor], Callable[[Tensor], Tensor]]


def torchvisions(a: Tensor, b: Tensor) -> Any:
    block = raft.CorrBlock()
    block.build_pyramid(a, b)
    return block.index_pyramid


def extensions(a: Tensor, b: Tensor) -> Any:
    """The pooling and the changes of layout are made once, which RAFT's own use of it does not."""
    extension = importlib.import_module("alt_cuda_corr")
    first, *levels = (one.permute(0, 2, 3, 1).contiguous() for one in (a, *(F.avg_pool2d(b, 2**n) for n in range(4))))

    def look_up(coords: Tensor) -> Tensor:
        places = coords.permute(0, 2, 3, 1)[:, None].contiguous()
        parts = [extension.forward(first, level, places / 2**n, 4)[0][:, 0] for n, level in enumerate(levels)]
        return torch.cat(parts, 1) / CHANNELS**0.5

    return look_up


def coordinates(images: int, height: int, width: int, kind: str) -> Tensor:
    if kind == "random":
        return torch.rand(images, 2, height, width) * torch.tensor([width, height]).view(2, 1, 1)
    grid = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))
    return grid + F.interpolate(4 * torch.randn(images, 2, 4, 6), (height, width), mode="bicubic")


def milliseconds(run: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def iterate(block: Block, a: Tensor, b: Tensor, coords: list[Tensor], dy: Tensor | None) -> None:
    look_up = block(a, b)
    if dy is None:
        for places in coords:
            look_up(places)
    else:
        torch.autograd.grad([look_up(places) for places in coords], (a, b), [dy] * len(coords))


def time_blocks(options: argparse.Namespace) -> None:
    print(f"{'the pyramid and ' + str(options.lookups) + ' lookups, ms':44}chanwise  torchvision  share  alt_cuda_corr")
    on_gpu = options.device != "cpu"
    for images, size, kind, trains in CASES if on_gpu else CPU_CASES:
        height, width = (side // 8 for side in size)
        a, b = (torch.randn(images, CHANNELS, height, width, device=options.device, requires_grad=trains) for _ in "ab")
        coords = [coordinates(images, height, width, kind).to(options.device) for _ in range(options.lookups)]
        dy = torch.randn(images, 324, height, width, device=options.device) if trains else None
        has_extension = on_gpu and not trains and importlib.util.find_spec("alt_cuda_corr")
        with torch.no_grad():
            torch.testing.assert_close(cw.CorrBlock(a, b)(coords[0]), torchvisions(a, b)(coords[0]), atol=1e-3, rtol=0)
        ours, stock, *others = (
            milliseconds(functools.partial(iterate, block, a, b, coords, dy), options.repeats)
            for block in (cw.CorrBlock, torchvisions, *([extensions] if has_extension else []))
        )
        name = f"{images}x{size[0]}x{size[1]}, {kind}" + (", with gradients" if trains else "")
        print(f"{name:44}{ours:8.2f}{stock:13.2f}{ours / stock:7.2f}", *(f"{one:14.2f}" for one in others), flush=True)


@torch.no_grad()
def time_model(size: str, options: argparse.Namespace) -> None:
    height, width = map(int, size.split("x"))
    first = F.interpolate(torch.rand(1, 3, height // 8, width // 8, device=options.device) * 2 - 1, (height, width))
    images = first, first.roll((3, 5), (2, 3))
    stock = raft.raft_large().to(options.device).eval()
    ours = copy.deepcopy(stock)
    cw.accelerate(ours.corr_block)
    flows = []
    for name, model in (("chanwise", ours), ("torchvision", stock)):
        if first.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        try:
            elapsed = milliseconds(functools.partial(model, *images), options.repeats)
        except RuntimeError as error:
            if model is ours:
                raise
            print(f"{size} {name} fails: {error}", flush=True)  # Its volume may be too large to store or to index.
            return
        flows.append(model(*images)[-1])
        memory = f", {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB" if first.is_cuda else ""
        print(f"{size} {name}: {elapsed:.1f} ms{memory}", flush=True)
    print(f"flows of up to {flows[1].abs().max():.1f} pixels differ by up to {(flows[0] - flows[1]).abs().max():.2g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", nargs="+", default=[], metavar="HxW", help="time the whole model at these sizes")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--lookups", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    for size in options.model:
        time_model(size, options)
    if not options.model:
        time_blocks(options)


if __name__ == "__main__":
    main()
