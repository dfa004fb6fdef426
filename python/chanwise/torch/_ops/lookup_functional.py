"""RAFT's correlation lookup in PyTorch."""

import torch
from torch import Tensor

from chanwise._arrays.call import is_channels_last
from chanwise._options import lookup as options
from chanwise.torch._ops.jit_trace import shape_of
from chanwise.torch._ops.lookup import look_up, pool, sample_volume
from chanwise.torch._ops.operators import check_tensors


def correlation_pyramid(b: Tensor, levels: int = 4, *, stereo: bool = False) -> Tensor:
    """The levels of `b` that `correlation_lookup` samples, as one tensor of shape (N, C, pixels of all levels)."""
    check_tensors({"b": b})
    if b.ndim != 4:
        raise ValueError(f"b must be a batch of images, with 4 axes, but has {b.ndim}")
    pyramid: Tensor = pool(b, options.checked_levels(levels), options.checked_flag("stereo", stereo))
    return pyramid


def correlation_lookup(
    a: Tensor,
    b: Tensor,
    coords: Tensor,
    levels: int = 4,
    radius: int = 4,
    *,
    normalize: bool = True,
    pyramid: Tensor | None = None,
) -> Tensor:
    """RAFT's lookup, of shape (N, levels * n * n, H, W), with the arguments of `chanwise.correlation_lookup`.

    For a model's iterations, `CorrBlock` prepares both images once.
    """
    check_tensors({"a": a, "b": b, "coords": coords}, pyramid=pyramid)
    stereo = options.is_stereo(shape_of(coords))
    is_like_b = pyramid is not None and pyramid.dtype == b.dtype
    a, b = _features(a, b, stereo)
    options.check_coords(shape_of(coords), shape_of(a))
    settings = options.checked_levels(levels), options.checked_radius(radius, stereo)
    normalize = options.checked_flag("normalize", normalize)
    if pyramid is None:
        pyramid = pool(b, settings[0], stereo)
    elif is_like_b:  # autocast may have promoted that
        pyramid = pyramid.to(b.dtype)
    channels_last = is_channels_last(shape_of(a), a.stride())
    if pyramid.requires_grad and not channels_last:  # its gradient reads each pixel of `a` many times
        a = _copy_with_channels_last(a)
    return look_up(a, pyramid, coords, shape_of(b)[2:], *settings, normalize, stereo, channels_last, False)


class CorrBlock:
    """RAFT's class of this name, without its volume: it takes two images' features, and each call is one lookup.

    As in RAFT, a result is contiguous, and float32 even if the features have 16 bits. With `stereo` it is RAFT-Stereo's
    `CorrBlock1D`, which takes x from the first channel of the coordinates.
    """

    def __init__(
        self,
        fmap1: Tensor,
        fmap2: Tensor,
        num_levels: int = 4,
        radius: int = 4,
        *,
        stereo: bool = False,
        normalize: bool = True,
    ) -> None:
        check_tensors({"fmap1": fmap1, "fmap2": fmap2})
        self.stereo = options.checked_flag("stereo", stereo)
        self.normalize = options.checked_flag("normalize", normalize)
        self.num_levels = options.checked_levels(num_levels, "num_levels")
        self.radius = options.checked_radius(radius, stereo)
        a, b = _features(fmap1, fmap2, stereo)
        self.first = _copy_with_channels_last(a)
        self.pyramid: Tensor = pool(b, self.num_levels, stereo)
        self._size = shape_of(b)[2:]

    def __call__(self, coords: Tensor) -> Tensor:
        check_tensors({"coords": coords})
        options.check_coords(shape_of(coords), shape_of(self.first), (1, 2) if self.stereo else (2,))
        settings = self.num_levels, self.radius, self.normalize, self.stereo, False, self.first.dtype.itemsize == 2
        return look_up(self.first, self.pyramid, coords[:, :1] if self.stereo else coords, self._size, *settings)


def volume_lookup(volume: Tensor, coords: Tensor, levels: int = 4, radius: int = 4) -> Tensor:
    """The stereo lookup in a stored volume, with the arguments of `chanwise.volume_lookup`."""
    check_tensors({"volume": volume, "coords": coords})
    options.check_volume(shape_of(volume), shape_of(coords))
    grouped = volume[:, None] if volume.ndim == 4 else volume
    return sample_volume(grouped, coords, options.checked_levels(levels), options.checked_radius(radius, True))


def _copy_with_channels_last(image: Tensor) -> Tensor:
    """vmap does not take that memory format."""
    return image.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)


def _features(a: Tensor, b: Tensor, stereo: bool) -> tuple[Tensor, Tensor]:
    options.check_images(shape_of(a), shape_of(b), stereo)
    if not a.is_floating_point():
        raise ValueError(f"a must have a floating-point dtype, but has {a.dtype}")
    if a.dtype == b.dtype:
        return a, b
    # Autocast only reconciles the two dtypes. Flow networks ask for float32 here by giving it.
    if not torch.is_autocast_enabled("cuda" if a.is_cuda else "cpu"):
        raise ValueError(f"b must have the dtype of a, {a.dtype}, but has {b.dtype}")
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype), b.to(dtype)
