"""Times the parameter pack on 1,000 tensors of mixed sizes, on the GPU if there is one.

First beside PyTorch's own flatten, with the host's time. Then at 100 MB beside a plain copy, where a GPU replays a
graph so that the host does not count.
"""

import random
from collections.abc import Callable

import chanwise.torch as cw
import torch
from chanwise._bench.machines import wall_us
from chanwise._bench.peer import gpu_us
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COUNT = 1000


def tensors_of(total_bytes: int, dtype: torch.dtype, grain: int) -> list[Tensor]:
    """Sizes spread evenly over four orders of magnitude, in multiples of `grain` elements."""
    draw = random.Random(0)
    shares = [10 ** draw.uniform(0, 4) for _ in range(COUNT)]
    grains = total_bytes / dtype.itemsize / grain / sum(shares)
    return [torch.randn(max(round(share * grains), 1) * grain, dtype=dtype, device=DEVICE) for share in shares]


def with_host_us(call: Callable[[], object]) -> float:
    def finished() -> None:
        call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    finished()
    return wall_us(finished)


def device_us(call: Callable[[], object]) -> float:
    return gpu_us(lambda _: call(), 1) if DEVICE == "cuda" else wall_us(call)


def checked_pack(tensors: list[Tensor]) -> Tensor:
    buffer = cw.pack(tensors)
    copies = [torch.empty_like(tensor) for tensor in tensors]
    cw.unpack_into(buffer, copies)
    if not (torch.equal(buffer, torch.cat(tensors)) and torch.equal(buffer, torch.cat(copies))):
        raise SystemExit("the pack is wrong")
    return buffer


def report(name: str, ours_us: float, theirs_us: float) -> None:
    print(f"{name:<36}{ours_us:>10.1f}{theirs_us:>10.1f}{ours_us / theirs_us:>8.2f}")


def against_pytorch(megabytes: int) -> None:
    tensors = tensors_of(megabytes * 10**6, torch.float32, 1)
    buffer = checked_pack(tensors)
    report(
        f"concat {megabytes} MB",
        with_host_us(lambda: cw.pack(tensors)),
        with_host_us(lambda: _flatten_dense_tensors(tensors)),
    )
    report(
        f"split {megabytes} MB",
        with_host_us(lambda: cw.unpack_into(buffer, tensors)),
        with_host_us(lambda: torch._foreach_copy_(tensors, _unflatten_dense_tensors(buffer, tensors))),
    )


def against_a_copy(name: str, dtype: torch.dtype, grain: int) -> None:
    tensors = tensors_of(10**8, dtype, grain)
    buffer = checked_pack(tensors)
    target = torch.empty_like(buffer)
    # On the CPU, the first touch of a new result costs more than the copy, so each side must pay it or neither.
    report(f"concat {name}", device_us(lambda: cw.pack(tensors)), device_us(buffer.clone))
    report(f"split {name}", device_us(lambda: cw.unpack_into(buffer, tensors)), device_us(lambda: target.copy_(buffer)))


@torch.no_grad()
def main() -> None:
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else f"CPU, {torch.get_num_threads()} threads")
    print(f"{'us, with the host':<36}{'chanwise':>10}{'PyTorch':>10}{'ratio':>8}")
    for megabytes in (4, 100):
        against_pytorch(megabytes)
    print(f"{'us, 100 MB on the device':<36}{'chanwise':>10}{'copy':>10}{'ratio':>8}")
    against_a_copy("float32, aligned", torch.float32, 4)
    against_a_copy("float32, misaligned", torch.float32, 1)
    against_a_copy("bfloat16, misaligned", torch.bfloat16, 1)


if __name__ == "__main__":
    main()
