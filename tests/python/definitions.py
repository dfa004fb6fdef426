"""Activations, correlation and region-restricted convolution from their formulas, in PyTorch's own operations."""

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "identity": torch.clone,
    "relu": F.relu,
    "sigmoid": F.sigmoid,
    "hswish": F.hardswish,
    "silu": F.silu,
    "relu6": F.relu6,
    "hardtanh": F.hardtanh,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda v: F.gelu(v, approximate="tanh"),
}


def pair(value):
    return (value, value) if isinstance(value, int) else value


def group_volume(left, right, disparities, groups=1, mean=True):
    width = left.shape[3]
    products = (F.pad(left[..., d:] * right[..., : max(width - d, 0)], (min(d, width), 0)) for d in range(disparities))
    volume = torch.stack(list(products), 2).unflatten(1, (groups, -1))
    return volume.mean(2) if mean else volume.sum(2)


def sampled_correlation(a, b, kernel_size=1, patch_size=1, stride=1, padding=0, dilation=1, dilation_patch=1):
    (rows, columns), (down, across), (top, left) = pair(patch_size), pair(dilation_patch), pair(padding)
    a, b = (F.pad(image, (left, left, top, top)) for image in (a, b))
    ones = a.new_ones(1, 1, *pair(kernel_size))

    def entry(row, column):
        u, v = (row - (rows - 1) // 2) * down, (column - (columns - 1) // 2) * across
        shifted = F.pad(b, (abs(v), abs(v), abs(u), abs(u)))[..., abs(u) + u :, abs(v) + v :][
            ..., : a.shape[2], : a.shape[3]
        ]
        return F.conv2d((a * shifted).sum(1, keepdim=True), ones, stride=stride, dilation=dilation)

    return torch.stack([torch.cat([entry(row, column) for column in range(columns)], 1) for row in range(rows)], 1)


def flownet_correlation(a, b, kernel_size=1, max_displacement=1, stride1=1, stride2=1, pad_size=0, is_multiply=True):
    a, b = (F.pad(image, [pad_size] * 4) for image in (a, b))
    edge, reach = max_displacement, max_displacement // stride2 * stride2

    def moved(image, u, v):
        return image[..., edge + u : image.shape[2] - edge + u, edge + v : image.shape[3] - edge + v]

    measure = torch.mul if is_multiply else lambda a, b: (a - b).abs()
    shifts = range(-reach, reach + 1, stride2)
    pixels = torch.stack([measure(moved(a, 0, 0), moved(b, u, v)).mean(1) for u in shifts for v in shifts], 1)
    return F.avg_pool2d(pixels, kernel_size, stride1)


def region_conv(x, w, input_labels, output_labels, padding=0, dilation=1):
    x, input_labels = (F.pad(tensor, [padding] * 4) for tensor in (x, input_labels))
    rows, columns = output_labels.shape[1:]

    def term(i, j):
        met = ..., slice(i * dilation, i * dilation + rows), slice(j * dilation, j * dilation + columns)
        return torch.where((input_labels[met] == output_labels)[:, None], x[met], 0) * w[:, 0, i, j, None, None]

    return sum(term(i, j) for i in range(w.shape[2]) for j in range(w.shape[3]))
