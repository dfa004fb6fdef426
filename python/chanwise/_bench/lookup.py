"""The lookups as RAFT writes them: `grid_sample` in each level of a volume that was computed beforehand."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from chanwise import _core
from chanwise._options.lookup import level_sizes
from chanwise._options.problem_line import Fields, axis_values


def turn_of(fields: Fields, views: dict[str, _core.View], device: torch.device) -> Callable[[], object]:
    """One call. It leaves out the volume and its gradient, which a model computes once for all its iterations."""
    levels, radius, first = int(fields.get("levels", 4)), int(fields.get("radius", 4)), next(iter(views.values()))
    stereo, backward = fields[""] == "volume_lookup" or "stereo" in fields, "pass" in fields
    images, height, width = first.shape[0], *first.shape[-2:]
    if fields[""] == "volume_lookup":
        groups, size = first.shape[1], [1, first.shape[2]]
    else:
        groups, size = 1, axis_values(fields, "second", 2) if "second" in fields else [height, width]
    pixels, dtype = images * height * width, getattr(torch, first.dtype.name)
    volumes = [
        torch.randn(pixels, groups, *(max(side, 1) for side in level), dtype=dtype, device=device).requires_grad_(
            backward
        )
        for level in level_sizes((1 if stereo else size[0], size[1]), levels, stereo)
    ]
    centres = torch.rand(pixels, 1, 1, 2, dtype=dtype, device=device) * 2 - 1
    taps = torch.arange(-radius, radius + 1, dtype=dtype, device=device)
    window = torch.stack(torch.meshgrid(taps, taps[radius : radius + 1] if stereo else taps, indexing="ij"), -1)

    def forward() -> Tensor:
        samples = [F.grid_sample(one, centres + window * (2 / one.shape[3]), align_corners=True) for one in volumes]
        return torch.cat([one.view(images, height, width, -1) for one in samples], -1).permute(0, 3, 1, 2).contiguous()

    if not backward:
        return forward
    dy = torch.randn_like(y := forward())
    return lambda: torch.autograd.grad(y, volumes, dy, retain_graph=True)
