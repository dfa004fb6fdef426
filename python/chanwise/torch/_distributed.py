"""Collectives on a model's tensors, in packs, over torch.distributed.

The buckets depend only on what the ranks have first checked to be alike: the tensors' order, dtypes and sizes.
Tensors are packed in the order of their indices, since their layouts in memory may differ between ranks.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from chanwise._options.choices import check_choice
from chanwise.torch._ops.operators import has_kernels, refuse_quantized
from chanwise.torch._ops.pack import pack, unpack_into
from chanwise.torch._peers import Peers

BUCKET_BYTES = 10 << 20

# In its own narrow range, a sum would overflow, and terms that are divided first would vanish.
_SUMMED_IN = {torch.float16: torch.float32, torch.complex32: torch.complex64}


def broadcast_parameters(
    module: torch.nn.Module, source: int = 0, group: "dist.ProcessGroup | None" = None, *, buffers: bool = True
) -> None:
    """Overwrites the module's state with that of rank `source` of the group.

    With `buffers`, that is the parameters, the buffers, and whatever else its state dict holds.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be an nn.Module, but is a {type(module).__name__}")
    named = dict([*module.named_parameters(), *(module.named_buffers() if buffers else ())])
    for name, tensor in named.items():
        _check_local(name, tensor)
    if not 0 <= source < (ranks := _rank_count(group)):
        raise ValueError(f"source must be one of the group's {ranks} ranks, but is {source}")
    sends, peers = dist.get_rank(group) == source, Peers(group, named.values())
    state = module.state_dict(keep_vars=True) if buffers else {}
    packed = _agree_on_packed(named, state, [f"source={source}", f"buffers={bool(buffers)}"], peers)
    with torch.no_grad():
        for dtype, bucket in _buckets(packed, lambda tensor: tensor.dtype, BUCKET_BYTES):
            if sends:
                buffer = pack([tensor.contiguous() for tensor in bucket])
            else:
                buffer = torch.empty(sum(tensor.numel() for tensor in bucket), dtype=dtype, device=bucket[0].device)
            dist.broadcast(buffer.view(torch.uint8), group=group, group_src=source)  # no back end has every dtype
            if not sends:
                _overwrite(bucket, buffer, _overlapping(bucket))
    if buffers:
        _broadcast_state(module, state, packed, source, peers)


def _agree_on_packed(named: dict[str, Tensor], state: dict[str, Any], options: list[str], peers: Peers) -> list[Tensor]:
    """The tensors that go in packs. Loading the state dict does more for the rest, such as resizing an observer's."""
    saved = set(map(id, state.values()))
    tensors, kinds = list(named.values()), [_kind_of(tensor) for tensor in named.values()]
    can_load = [
        id(tensor) in saved and (tensor.is_quantized or not isinstance(tensor, torch.nn.Parameter))
        for tensor in tensors
    ]
    for (name, tensor), loads in zip(named.items(), can_load, strict=True):
        if not loads:
            refuse_quantized(name, tensor)
    must_match = [
        f"a buffer {name} in {tensor.dtype}" if loads else f"{kind}, named {name}"
        for (name, tensor), kind, loads in zip(named.items(), kinds, can_load, strict=True)
    ]
    peers.check_alike([*options, *must_match], ["the call", "the call", *named])
    alike = [len(set(of_ranks)) == 1 for of_ranks in zip(*peers.gather(kinds), strict=True)]
    return [
        tensor
        for tensor, loads, is_alike in zip(tensors, can_load, alike, strict=True)
        if not loads or (is_alike and not tensor.is_quantized)
    ]


def _broadcast_state(
    module: torch.nn.Module, state: dict[str, Any], packed: Sequence[Tensor], source: int, peers: Peers
) -> None:
    """Sends the entries that no pack held. The others load all of it, so modules renew what they derive from it."""
    sends, places = dist.get_rank(peers.group) == source, {id(tensor): place for place, tensor in enumerate(packed)}
    message = None
    if sends:
        sent = {key: places[id(value)] for key, value in state.items() if id(value) in places}
        message = sent, {key: value for key, value in state.items() if key not in sent}
    sent, rest = peers.broadcast(message, source)
    fault = None
    if not sends:
        state.clear()  # It keeps its metadata.
        state.update({key: packed[place] for key, place in sent.items()} | rest)
        try:
            with torch.inference_mode(any(tensor.is_inference() for tensor in packed)):
                unexpected = module.load_state_dict(state, strict=False).unexpected_keys
            fault = next((f"it has no {key}" for key in unexpected if key in rest), None)
        except Exception as error:  # Every rank must hear of it.
            fault = str(error)
    for rank, fault_of_rank in enumerate(peers.gather(fault)):
        if fault_of_rank is not None:
            raise ValueError(f"rank {rank} cannot load the state of rank {source}: {fault_of_rank}")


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
    ranks = _rank_count(group)
    distinct = {parameter: index for index, parameter in enumerate(given)}
    Peers(group, given).check_alike(
        [f"reduction={reduction}", f"bucket_bytes={bucket_bytes}", *map(_training_of, distinct)],
        ["the call", "the call", *(f"parameter {index}" for index in distinct.values())],
    )
    for parameter, index in distinct.items():
        if parameter.grad is not None:
            _check_local(f"the gradient of parameter {index}", parameter.grad)
    trained = [parameter for parameter in distinct if parameter.requires_grad]
    with torch.no_grad():
        _separate_gradients(trained)
        for dtype, bucket in _buckets(trained, _gradient_dtype, bucket_bytes):
            _all_reduce(bucket, dtype, ranks if reduction == "mean" else 1, group)


def _training_of(parameter: Tensor) -> str:
    """A gradient that one rank must refuse is a difference too, or the others would wait for that rank."""
    kind = _kind_of(parameter, _gradient_dtype(parameter)) if parameter.requires_grad else "frozen"
    is_usable = parameter.grad is None or has_kernels(parameter.grad)
    return kind if is_usable else f"{kind} with a gradient that is not dense"


def _gradient_dtype(parameter: Tensor) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def _kind_of(tensor: Tensor, dtype: torch.dtype | None = None) -> str:
    return f"{tuple(tensor.shape)} in {dtype or tensor.dtype} on {tensor.device.type}"


def _separate_gradients(parameters: Sequence[Tensor]) -> None:
    """Autograd may give two parameters the same memory, which two buckets would reduce twice, or an expanded tensor."""
    gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    shared = _overlapping(list(gradients.values()))
    for index, (parameter, gradient) in enumerate(gradients.items()):
        if index in shared or 0 in gradient.stride():
            parameter.grad = gradient.clone()


def _overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """The indices of the tensors without which no two span the same bytes."""
    found, covered = set(), 0
    for start, index in sorted((tensor.data_ptr(), index) for index, tensor in enumerate(tensors) if tensor.numel()):
        tensor = tensors[index]
        if start < covered:
            found.add(index)
        elif tensor.is_contiguous():
            covered = start + tensor.nbytes
        else:
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            covered = start + (last + 1) * tensor.itemsize
    return found


def _all_reduce(bucket: Sequence[Tensor], dtype: torch.dtype, divisor: int, group: "dist.ProcessGroup | None") -> None:
    gradients = [torch.zeros_like(tensor, dtype=dtype) if tensor.grad is None else tensor.grad for tensor in bucket]
    missing = [index for index, tensor in enumerate(bucket) if tensor.grad is None]
    # These travel with the gradients, and come back as zero where no rank had one.
    present = gradients[0].new_ones(len(bucket))
    if missing:
        present[missing] = 0
    buffer = pack([*(gradient.contiguous() for gradient in gradients), present]).to(_SUMMED_IN.get(dtype, dtype))
    # Dividing by a power of two first is exact, and keeps the sum within the range of its terms.
    early = 1 << (divisor - 1).bit_length()
    if early != 1:
        buffer /= early
    dist.all_reduce(buffer, group=group)
    if early != divisor:
        buffer /= divisor / early
    _overwrite([*gradients, present], buffer.to(dtype))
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


def _overwrite(tensors: Sequence[Tensor], buffer: Tensor, shared: Container[int] = ()) -> None:
    targets = [
        tensor
        if tensor.is_contiguous() and not tensor.is_conj() and index not in shared
        else tensor.new_empty(tensor.shape)
        for index, tensor in enumerate(tensors)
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
