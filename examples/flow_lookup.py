"""Computes the optical flow between two photographs with RAFT's lookup, and compares it with the measured flow.

    python examples/flow_lookup.py flow.png

Patches stand in for RAFT's learnt features, and a step to the best match for its recurrent network. It needs matplotlib
and scikit-image, which ships the photographs: "Motorcycle", from the Middlebury 2014 stereo data set by Scharstein,
Hirschmüller, Kitajima, Krathwohl, Nešić, Wang and Westling.
"""

import argparse
from pathlib import Path
from typing import Any

import chanwise
import chanwise.torch as cw
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from skimage.data import stereo_motorcycle
from torch import Tensor

SCALE = 2  # pixels of the photographs for each one of the features
PATCH = 5
RADIUS = 4
STEPS = ((3, 41), (2, 21), (1, 11), (0, 7), (0, 5))  # a level, and the side of the square whose pixels vote together


def features_of(photograph: Any) -> Tensor:
    """Their product is the normalised cross-correlation of two patches."""
    image = F.avg_pool2d(torch.from_numpy(photograph).permute(2, 0, 1)[None].float(), SCALE)
    patches = F.unfold(image, PATCH, padding=PATCH // 2).view(3, PATCH**2, *image.shape[2:])
    return F.normalize((patches - patches.mean(1, keepdim=True)).flatten(0, 1)[None], eps=20)


def flow_between(first: Tensor, second: Tensor) -> Tensor:
    """Of shape (2, H, W), with x first."""
    block, side = cw.CorrBlock(first, second, num_levels=4, radius=RADIUS), 2 * RADIUS + 1
    grid = torch.stack(torch.meshgrid(*map(torch.arange, first.shape[:1:-1]), indexing="xy"))
    flow = torch.zeros(grid.shape)
    for level, voters in STEPS:
        centre = (2**level - 1) / 2  # of a block of the level
        scores = block((grid + flow - centre)[None])[0].unflatten(0, (-1, side**2))[level]
        for window in ((1, voters), (voters, 1)):
            scores = F.avg_pool2d(scores, window, 1, (window[0] // 2, window[1] // 2))
        best = scores.argmax(0)
        flow += 2**level * (torch.stack([best // side, best % side]) - RADIUS)
        flow = F.unfold(flow[:, None], 7, padding=3).median(1).values.view(grid.shape)
    return flow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", type=Path, nargs="?", default=Path("flow.png"), help="where to draw (%(default)s)")
    options = parser.parse_args()

    left, right, disparity = stereo_motorcycle()
    flow = SCALE * flow_between(features_of(left), features_of(right))
    measured = -torch.from_numpy(disparity)[::SCALE, ::SCALE][: flow.shape[1], : flow.shape[2]]
    errors = torch.hypot(flow[0] - measured, flow[1])[measured.isfinite()]
    print(f"the flow is up to {-measured[measured.isfinite()].min():.0f} pixels")
    print(f"within 3 pixels of it: {(errors < 3).float().mean():.0%}; median error: {errors.median():.2f}")

    figure = Figure(figsize=(15, 4), layout="constrained")
    pictures = {"first photograph": left, "computed flow along x": flow[0], "measured": measured}
    for axes, (title, picture) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
        axes.imshow(picture, vmin=-60, vmax=0)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(options.picture)
    print(f"drew {options.picture}; kernels: {chanwise.counters()}")


if __name__ == "__main__":
    main()
