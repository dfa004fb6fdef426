"""Fuses many stock architectures on the CPU, and counts the batch norms after a convolution that no longer run.

    python bench/fuse_survey.py [NAME ...]
    python bench/fuse_survey.py --time mobileone_s0

The weights and the norms' statistics are random, and the images small. A difference is the largest one over all
outputs, as a share of that output's largest value. `--time` compares a timm model with timm's own reparameterisation
of it, by the CPU time of one thread.
"""

import argparse
import copy
import statistics
import time
import warnings
from collections.abc import Iterator
from typing import Any

import chanwise.torch as cw
import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

TIMM = """mobilenetv2_100 mobilenetv3_small_100 mobilenetv4_conv_small efficientnet_b0 tf_efficientnet_b0
tf_efficientnetv2_b0 tf_mobilenetv3_small_100 mixnet_s mnasnet_100 lcnet_050 ghostnet_100 repghostnet_050 rexnet_100
mobileone_s0 repvgg_a0 repvit_m0_9 fastvit_t8 mobilevit_xxs mobilevitv2_050 efficientvit_b0 resnet18 resnest14d
res2net50_26w_4s regnety_002 densenet121 dla34 hrnet_w18_small cspresnet50 ese_vovnet19b_dw legacy_xception inception_v3
hgnetv2_b0 starnet_s1 selecsls42b"""
TORCHVISION = """mobilenet_v2 mobilenet_v3_small efficientnet_b0 shufflenet_v2_x0_5 mnasnet0_5 regnet_y_400mf resnet18
googlenet vgg11_bn resnet18_fpn lraspp_mobilenet_v3_large"""
TRANSFORMERS = "MobileNetV1 MobileNetV2 MobileViT MobileViTV2 EfficientNet ResNet RegNet SwiftFormer"
NAMES = [*TIMM.split(), *(f"torchvision/{one}" for one in TORCHVISION.split())]
NAMES += [f"transformers/{one}" for one in TRANSFORMERS.split()]
SIDE = 96


def build(name: str) -> nn.Module:
    library, _, name = name.rpartition("/")
    if library == "transformers":
        options = (
            {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280} if name == "EfficientNet" else {}
        )
        model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**options))
    elif name == "resnet18_fpn":  # with FrozenBatchNorm2d
        model = torchvision.models.detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    elif library:
        options = (
            {"weights_backbone": None} if "lraspp" in name else {"init_weights": False} if "google" in name else {}
        )
        model = torchvision.models.get_model(name, **options)
    else:
        model = timm.create_model(name)
    for norm in norms_of(model):
        for tensor, middle in ((norm.weight, 1), (norm.bias, 0), (norm.running_var, 1), (norm.running_mean, 0)):
            nn.init.uniform_(tensor, middle - 0.2, middle + 0.2)
    return model.eval()


def norms_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if "running_var" in module._buffers]


class NormCounter(TorchFunctionMode):
    """Counts the norms that run, and those of them whose input a convolution gave. A frozen one is taken to be such."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.frozen = {id(norm.running_var) for norm in norms_of(model) if not isinstance(norm, nn.BatchNorm2d)}
        self.results: dict[int, tuple[Tensor, int]] = {}
        self.after_convolution = self.all = 0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        first = id(arguments[0]) if arguments else None
        if function is nn.functional.batch_norm:
            self.all += 1
            self.after_convolution += first in self.results and self.results[first][1] == arguments[0]._version
        elif first in self.frozen:
            self.all += 1
            self.after_convolution += 1
        result = function(*arguments, **(keywords or {}))
        if "conv" in getattr(function, "__name__", ""):
            self.results[id(result)] = result, result._version
        return result


def tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    else:
        for one in output.values() if isinstance(output, dict) else output:
            yield from tensors_in(one)


@torch.no_grad()
def survey(name: str) -> tuple[NormCounter, NormCounter, float]:
    """The norms that run before and after, and the difference."""
    model, x = build(name), torch.randn(1, 3, SIDE, SIDE)
    fused = cw.fuse(model)
    assert type(fused) is type(model)
    with NormCounter(model) as before:
        expected = list(tensors_in(model(x)))
    with NormCounter(fused) as after:
        found = list(tensors_in(fused(x)))
    pairs = list(zip(found, expected, strict=True))
    assert all((a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype) for a, b in pairs)
    return before, after, max(((a - b).abs().max() / b.abs().max()).item() for a, b in pairs)


@torch.no_grad()
def compare(name: str, batch: int) -> None:
    model, x = build(name), torch.randn(batch, 3, 224, 224)
    models = {
        "PyTorch": model,
        "timm": timm.utils.reparameterize_model(copy.deepcopy(model)),
        "fuse": cw.fuse(model, x),
    }
    times: dict[str, list[float]] = {who: [] for who in models}
    for _ in range(21):
        for who, one in models.items():
            start = time.process_time()
            one(x)
            times[who].append(time.process_time() - start)
    print(name, *(f"  {who} {1e3 * statistics.median(values):.1f} ms" for who, values in times.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", metavar="NAME", nargs="*", default=NAMES)
    parser.add_argument("--time", action="store_true", help="time them instead, at 224x224")
    parser.add_argument("--batch", type=int, default=1, help="images in a timed pass (%(default)s)")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)

    had = left = 0
    for name in options.names:
        if options.time:
            compare(name, options.batch)
            continue
        before, after, difference = survey(name)
        had, left = had + before.after_convolution, left + after.after_convolution
        counts = (
            f"{after.after_convolution:3} of {before.after_convolution:3} left ({after.all:3} of all {before.all:3})"
        )
        print(f"{name:40} {counts}   difference {difference:.0e}", flush=True)
    if had:
        print(f"{len(options.names)} models: {had - left} of {had} norms removed, {1 - left / had:.1%}")


if __name__ == "__main__":
    main()
