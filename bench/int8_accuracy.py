"""Measures how far int8 moves the logits of pretrained networks, after calibration alone.

    python bench/int8_accuracy.py --trials 10

Each trial calibrates on 12 random crops of scikit-learn's two sample photographs, and runs on 12 others. It gives the
logits' relative error (L2), and the number of crops that keep the float network's top class. A gap is the lead of that
class's logit over the next, in the float network. timm downloads the weights. With --onnx, both networks are exported
and run in ONNX Runtime, on one thread.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable

import chanwise.torch as cw
import onnxruntime
import timm
import torch
import torch.nn.functional as F
from chanwise.torch import quantization
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

NAMES = ["mobilenetv2_100.ra_in1k", "mobilenetv3_large_100.ra_in1k", "efficientnet_b0.ra_in1k"]
CROPS, LEAST_SIDE = 12, 160


def crops(config: dict, generator: random.Random) -> Tensor:
    """Squares of any size and place, from each photograph in turn, as the network of `config` takes them."""
    photographs = [torch.tensor(image).permute(2, 0, 1) / 255 for image in load_sample_images().images]
    squares = []
    for index in range(CROPS):
        photograph = photographs[index % len(photographs)]
        side = generator.randint(LEAST_SIDE, min(photograph.shape[1:]))
        top, left = (generator.randint(0, size - side) for size in photograph.shape[1:])
        square = photograph[None, :, top : top + side, left : left + side]
        squares.append(F.interpolate(square, config["input_size"][1:], mode="bilinear", antialias=True))
    mean, deviation = (torch.tensor(config[name]).view(3, 1, 1) for name in ("mean", "std"))
    return ((torch.cat(squares) - mean) / deviation).contiguous(memory_format=torch.channels_last)


def in_onnx_runtime(model: nn.Module, example: Tensor) -> Callable[[Tensor], Tensor]:
    exported = torch.onnx.export(model, (example.contiguous(),), input_names=["images"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)

    def run(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"images": images.contiguous().numpy()})[0])

    for _ in range(2):  # the second run allocates what the first one has planned
        run(example)
    return run


def timed(model: Callable[[Tensor], Tensor], images: Tensor) -> tuple[Tensor, float]:
    start = time.process_time()
    return model(images), time.process_time() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch", type=int, default=CROPS, help="crops in a step of calibration")
    parser.add_argument("--observer", default="recent")
    parser.add_argument("--one-weight-scale", action="store_true", help="per_channel=False")
    parser.add_argument("--round-all", action="store_true")
    parser.add_argument("--onnx", action="store_true")
    arguments = parser.parse_args()
    options = {"observer": arguments.observer, "per_channel": not arguments.one_weight_scale}

    print("| Model | Mean error | Worst error | Top classes kept | Worst trial | Widest gap lost | Time / float's |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name in arguments.names:
        model = timm.create_model(name, pretrained=True).eval().to(memory_format=torch.channels_last)
        generator, errors, kept, gaps, ratios = random.Random(arguments.seed), [], [], [0.0], []
        for _ in range(arguments.trials):
            prepared = cw.prepare_qat(model, round_all=arguments.round_all, **options)
            with quantization.calibrating(prepared):
                for batch in crops(model.pretrained_cfg, generator).split(arguments.batch):
                    prepared(batch)
            images = crops(model.pretrained_cfg, generator)
            forms = [in_onnx_runtime(one, images) if arguments.onnx else one for one in (model, cw.convert(prepared))]
            (expected, float_seconds), (found, seconds) = (timed(one, images) for one in forms)
            errors.append(((found - expected).norm() / expected.norm()).item())
            is_kept, (first, second) = found.argmax(1) == expected.argmax(1), expected.topk(2).values.T
            kept.append(is_kept.sum().item())
            gaps += (first - second)[~is_kept].tolist()
            ratios.append(seconds / float_seconds)
        print(
            f"| `{name}` | {statistics.mean(errors):.3f} | {max(errors):.3f} | {sum(kept)} of {CROPS * len(kept)} "
            f"| {min(kept)} of {CROPS} | {max(gaps):.2f} | {statistics.median(ratios):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
