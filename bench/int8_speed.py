"""Times converted networks beside their fused floating-point forms, under `cw.enable()`.

    python bench/int8_speed.py          # float32 at batch 4, as the process's CPU time on one thread
    python bench/int8_speed.py --gpu    # float16 at batch 128, on the wall clock

A time is the median of several rounds, in each of which all forms take their turn. Weights are random.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import chanwise.torch as cw
import timm
import torch
from chanwise.torch import quantization
from torch import Tensor, nn

NAMES = ["mobilenetv2_100", "efficientnet_b0"]


def forms_of(name: str, images: Tensor) -> list[nn.Module]:
    """The fused model, the converted one, and that with `round_all`."""
    model = timm.create_model(name).to(
        images.device, memory_format=torch.contiguous_format if images.is_contiguous() else torch.channels_last
    )
    few = images[:2].float()
    torch.optim.swa_utils.update_bn([few], model)  # or the values would fade from layer to layer
    forms = [cw.fuse(model.eval())]
    for round_all in (False, True):
        prepared = cw.prepare_qat(model, round_all=round_all)
        with quantization.calibrating(prepared):
            prepared(few)
        forms.append(cw.convert(prepared))
    return [form.to(images.dtype) for form in forms]


def on_gpu() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def milliseconds(model: nn.Module, images: Tensor, clock: Callable[[], float], calls: int) -> float:
    start = clock()
    for _ in range(calls):
        model(images)
    return (clock() - start) * 1000 / calls


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--channels-first", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    device, dtype, batch = ("cuda", torch.float16, 128) if arguments.gpu else ("cpu", torch.float32, 4)
    clock, calls = (on_gpu, 10) if arguments.gpu else (time.process_time, 1)
    layout = torch.contiguous_format if arguments.channels_first else torch.channels_last
    torch.set_num_threads(1)
    cw.enable()
    images = torch.randn(batch, 3, 224, 224, device=device, dtype=dtype).contiguous(memory_format=layout)

    print("| Model | `fuse`, ms | `convert`, ms | Ratio | With `round_all`, ms | Ratio |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name in arguments.names:
        forms = forms_of(name, images)
        rounds = [[milliseconds(form, images, clock, calls) for form in forms] for _ in range(1 + arguments.rounds)]
        fused, *others = map(statistics.median, zip(*rounds[1:], strict=True))
        cells = "".join(f" {one:.3g} | {one / fused:.2f} |" for one in others)
        print(f"| `{name}` | {fused:.3g} |{cells}", flush=True)


if __name__ == "__main__":
    main()
