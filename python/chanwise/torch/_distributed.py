"""Collectives on a model's tensors, in packs, over torch.distributed.

Ranks exchange no shapes. So the buckets depend only on what all of them know: the tensors' order, dtypes and sizes.
Tensors are packed in the order of their indices, since their layouts in memory may differ between ranks.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from chanwise._choices import check_choice
from chanwise.torch._operators import has_kernels
from chanwise.torch._pack import pack, unpack_into

BUCKET_BYTES = 10 << 20


def broadcast_parameters(
    module: torch.nn.Module, source: int = 0, group: "dist.ProcessGroup | None" = None, *, buffers: bool = True
) -> None:
    """Overwrites the module's parameters and buffers with those of rank `source` of the group."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be an nn.Module, but is a {type(module).__name__}")
    named = [*module.named_parameters(), *(module.named_buffers() if buffers else ())]
    for name, tensor in named:
        _check_local(name, tensor)
    if not 0 <= source < (ranks := _rank_count(group)):
        raise ValueError(f"source must be one of the group's {ranks} ranks, but is {source}")
    sends = dist.get_rank(group) == source
    with torch.no_grad():
        for dtype, bucket in _buckets([tensor for _, tensor in named], lambda tensor: tensor.dtype, BUCKET_BYTES):
            if sends:
                buffer = pack([tensor.contiguous() for tensor in bucket])
            else:
                buffer = torch.empty(sum(tensor.numel() for tensor in bucket), dtype=dtype, device=bucket[0].device)
            dist.broadcast(buffer.view(torch.uint8), group=group, group_src=source)  # no back end has every dtype
            if not sends:
                _overwrite(bucket, buffer)


def all_reduce_gradients(
    parameters: Iterable[Tensor],
    reduction: Literal["mean", "sum"] = "mean",
    group: "dist.ProcessGroup | None" = None,
    *,
    bucket_bytes: int = BUCKET_BYTES,
) -> None:
    """Replaces each gradient by its mean or sum over the ranks. Call it once, after a step's last backward pass.

    A gradient that a rank lacks counts as zeros. One that every rank lacks stays None.
    """
    check_choice("reduction", reduction, ("mean", "sum"))
    if isinstance(parameters, Tensor | torch.nn.Module):
        raise TypeError("parameters must be an iterable of tensors, such as model.parameters()")
    if not (given := list(parameters)):
        raise ValueError("parameters is empty; a generator such as model.parameters() serves only one call")
    for index, parameter in enumerate(given):
        _check_local(f"parameter {index}", parameter)
        if parameter.grad is not None:
            _check_local(f"the gradient of parameter {index}", parameter.grad)
    ranks = _rank_count(group)
    trained = [parameter for parameter in dict.fromkeys(given) if parameter.requires_grad]
    with torch.no_grad():
        _separate_gradients(trained)
        for dtype, bucket in _buckets(trained, lambda tensor: tensor.grad_dtype or tensor.dtype, bucket_bytes):
            _all_reduce(bucket, dtype, ranks if reduction == "mean" else 1, group)


def _separate_gradients(parameters: Sequence[Tensor]) -> None:
    """Autograd may give two parameters one tensor, which two buckets would reduce twice, or an expanded one."""
    seen = set()
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.data_ptr() in seen or 0 in gradient.stride():
                parameter.grad = gradient.clone()
            seen.add(gradient.data_ptr())


def _all_reduce(bucket: Sequence[Tensor], dtype: torch.dtype, divisor: int, group: "dist.ProcessGroup | None") -> None:
    gradients = [torch.zeros_like(tensor, dtype=dtype) if tensor.grad is None else tensor.grad for tensor in bucket]
    missing = [index for index, tensor in enumerate(bucket) if tensor.grad is None]
    # These travel with the gradients, and come back as zero where no rank had one.
    present = gradients[0].new_ones(len(bucket))
    if missing:
        present[missing] = 0
    buffer = pack([*(gradient.contiguous() for gradient in gradients), present])
    dist.all_reduce(buffer, group=group)
    if divisor != 1:
        buffer /= divisor
    _overwrite([*gradients, present], buffer)
    if missing:  # Only then must the host wait for the device.
        found = present.tolist()
        for index in missing:
            bucket[index].grad = gradients[index] if found[index] else None


def _buckets(
    tensors: Sequence[Tensor], dtype_of: Callable[[Any], torch.dtype], limit_bytes: int
) -> Iterator[tuple[torch.dtype, list[Tensor]]]:
    """Tensors of one dtype and device, each time that they pass the limit, and then the rest."""
    waiting: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    sizes: dict[tuple[torch.dtype, torch.device], int] = {}
    for tensor in tensors:
        dtype = dtype_of(tensor)
        kind = dtype, tensor.device
        waiting.setdefault(kind, []).append(tensor)
        sizes[kind] = sizes.get(kind, 0) + tensor.numel() * dtype.itemsize
        if sizes[kind] > limit_bytes:
            del sizes[kind]
            yield dtype, waiting.pop(kind)
    yield from ((dtype, bucket) for (dtype, _), bucket in waiting.items())


def _overwrite(tensors: Sequence[Tensor], buffer: Tensor) -> None:
    targets = [
        tensor if tensor.is_contiguous() and not tensor.is_conj() else tensor.new_empty(tensor.shape)
        for tensor in tensors
    ]
    unpack_into(buffer, targets)
    for tensor, target in zip(tensors, targets, strict=True):
        if target is not tensor:
            once = tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())  # if it is expanded
            tensor[once].copy_(target[once])


def _check_local(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")
    if hasattr(tensor, "device_mesh"):
        raise ValueError(f"{name} is a DTensor, whose ranks FSDP or tensor parallelism keeps in step")
    if not has_kernels(tensor):
        raise ValueError(f"{name} must be dense and on the CPU or a GPU, but is {tensor.layout} on {tensor.device}")


def _rank_count(group: "dist.ProcessGroup | None") -> int:
    if (ranks := dist.get_world_size(group)) < 1:
        raise ValueError("this process is not in the group")
    return ranks
