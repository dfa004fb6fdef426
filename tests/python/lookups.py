"""The lookups as RAFT defines them, with `grid_sample` in a volume of all pairs."""

import torch
import torch.nn.functional as F


def sample(volume, x, y, radius, stereo):
    """`volume` is (pixels, groups, height, width). A border lets `grid_sample` take levels of one pixel or none."""
    volume, taps = F.pad(volume, (1, 1, 1, 1)), torch.arange(-radius, radius + 1, device=x.device)
    across, down = torch.meshgrid(taps, taps[radius : radius + 1] if stereo else taps, indexing="ij")
    x, y = x.reshape(-1, 1, 1) + across + 1, y.reshape(-1, 1, 1) + down + 1
    grid = torch.stack([2 * x / (volume.shape[3] - 1) - 1, 2 * y / (volume.shape[2] - 1) - 1], -1)
    return F.grid_sample(volume, grid, align_corners=True).flatten(1)


def sample_levels(volume, coords, levels, radius):
    stereo, results = coords.shape[1] == 1, []
    for level in range(levels):
        rows, columns = 1 if stereo else 2**level, 2**level
        height, width = volume.shape[2] // rows, volume.shape[3] // columns
        blocks = volume[:, :, : height * rows, : width * columns].reshape(
            *volume.shape[:2], height, rows, width, columns
        )
        x = coords[:, 0] / 2**level
        results.append(sample(blocks.mean((3, 5)), x, 0 * x if stereo else coords[:, 1] / 2**level, radius, stereo))
    return torch.cat(results, 1).unflatten(0, (len(coords), *coords.shape[2:])).permute(0, 3, 1, 2)


def raft_lookup(a, b, coords, levels=4, radius=4, normalize=True):
    if coords.shape[1] == 1:
        volume = torch.einsum("ncyx,ncyu->nyxu", a, b).flatten(0, 2)[:, None, None]
    else:
        volume = torch.einsum("ncyx,ncvu->nyxvu", a, b).flatten(0, 2)[:, None]
    return sample_levels(volume / a.shape[1] ** 0.5 if normalize else volume, coords, levels, radius)


def igev_lookup(volume, coords, levels=4, radius=4):
    grouped = volume[:, None] if volume.ndim == 4 else volume
    return sample_levels(grouped.permute(0, 3, 4, 1, 2).flatten(0, 2)[:, :, None], coords, levels, radius)


def features_and_coords(first=(2, 5, 6, 7), second=(9, 11), stereo=False, **options):
    """Some of the coordinates lie outside the second image."""
    options = {"dtype": torch.float64} | options
    a, b = (
        torch.randn(first, **options),
        torch.randn(*first[:2], first[2] if stereo else second[0], second[1], **options),
    )
    return a, b, torch.rand(first[0], 1 if stereo else 2, *first[2:], **options) * (max(second) + 8) - 4
