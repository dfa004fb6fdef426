"""Recovers a known shift between two crops of a photograph from their cost volume, and draws the flow.

    python examples/optical_flow.py flow.png --shift 4 -6

It needs scikit-learn, which ships the photograph (by danielbuechele on Flickr, CC BY 2.0), and matplotlib.
"""

import argparse
from pathlib import Path

import chanwise
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.datasets import load_sample_image

REACH = 8  # the largest shift that is looked for
WINDOW = 15
STRIDE = 16


def crop(photograph: NDArray[np.float32], down: int, right: int) -> NDArray[np.float32]:
    """The view in which the scene has moved by so many pixels."""
    height, width = photograph.shape[:2]
    return photograph[REACH - down : height - REACH - down, REACH - right : width - REACH - right]


def flow_between(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.intp]:
    """For each window, the (down, right) shift under which the two differ least."""
    a, b = (image.transpose(2, 0, 1)[None] for image in (first, second))
    costs = chanwise.correlation(a, b, WINDOW, REACH, stride1=STRIDE, is_multiply=False)
    return np.stack(np.divmod(costs[0].argmin(0), 2 * REACH + 1)) - REACH


def draw(image: NDArray[np.float32], flow: NDArray[np.intp], path: Path) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    axes.imshow(image)
    rows, columns = np.indices(flow.shape[1:]) * STRIDE + REACH + WINDOW // 2
    axes.quiver(columns, rows, flow[1], flow[0], color="red", angles="xy", scale_units="xy", scale=0.7)
    axes.set_axis_off()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", type=Path, nargs="?", default=Path("flow.png"), help="where to draw (%(default)s)")
    parser.add_argument(
        "--shift", type=int, nargs=2, default=(4, -6), choices=range(-REACH, REACH + 1), metavar=("DOWN", "RIGHT")
    )
    options = parser.parse_args()

    photograph = load_sample_image("china.jpg").astype(np.float32) / 255
    first = crop(photograph, 0, 0)
    flow = flow_between(first, crop(photograph, *options.shift))
    found = np.median(flow, axis=(1, 2)).astype(int)
    share = (flow == found[:, None, None]).all(0).mean()
    print(f"shifted by {tuple(options.shift)}, found {tuple(found.tolist())} in {share:.0%} of the windows")
    draw(first, flow, options.picture)
    print(f"drew {options.picture}; kernels: {chanwise.counters()}")


if __name__ == "__main__":
    main()
