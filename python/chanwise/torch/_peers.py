"""What the ranks of a group tell each other beside their tensors."""

import contextlib
import functools
import io
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Peers:
    """The ranks of a group. They talk on the device of the tensors at hand, which their back end is sure to serve."""

    def __init__(self, group: "dist.ProcessGroup | None", tensors: Iterable[Tensor]) -> None:
        self.group = group
        self._gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        if self._gpu is None and dist.get_backend(group) == "nccl":
            self._gpu = torch.device("cuda", torch.cuda.current_device())

    def check_alike(self, facts: Sequence[str], subjects: Sequence[str]) -> None:
        """Raises on every rank, unless all have the same facts. A graph that is being captured cannot wait to ask."""
        if self._gpu is not None and torch.cuda.is_current_stream_capturing():
            return
        with self._apart():
            digest = torch.tensor([zlib.crc32("\n".join(facts).encode())], device=self._gpu or "cpu")
            digests = [torch.empty_like(digest) for _ in range(dist.get_world_size(self.group))]
            dist.all_gather(digests, digest, self.group)
            if len(set(torch.cat(digests).tolist())) == 1:
                return
        for entries in zip_longest(*self.gather(list(zip(subjects, facts, strict=True))), fillvalue=(None, "absent")):
            subject = next(name for name, _ in entries if name is not None)
            for rank, (_, fact) in enumerate(entries):
                if fact != entries[0][1]:
                    raise ValueError(
                        f"the ranks differ: {subject} is {entries[0][1]} on rank 0, but {fact} on rank {rank}"
                    )

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value."""
        values: list[Any] = [None] * dist.get_world_size(self.group)
        with self._apart():
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, value: Any, source: int) -> Any:
        """The value of that rank. The tensors in it that were on its GPU arrive on this rank's."""
        sends, file = dist.get_rank(self.group) == source, io.BytesIO()
        if sends:
            torch.save(value, file)
        message = [file.getvalue()]
        with self._apart():
            dist.broadcast_object_list(message, group=self.group, group_src=source)
        return value if sends else torch.load(io.BytesIO(message[0]), self._placed, weights_only=False)

    def _placed(self, storage: Any, location: str) -> Any:
        return storage if location == "cpu" or self._gpu is None else storage.to(device=self._gpu)

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """On a stream of its own, an answer does not wait for the backward pass that is still queued."""
        if self._gpu is None:
            yield
        else:
            with torch.cuda.device(self._gpu), torch.cuda.stream(_stream_on(self._gpu)):
                yield


@functools.cache
def _stream_on(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)
