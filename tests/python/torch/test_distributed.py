"""Training on several ranks: two processes on Gloo, and one on NCCL where there is a GPU.

Starting ranks is slow, so they run this file once and go through all scenarios. Each test reads the outcome of one.
"""

import contextlib
import copy
import datetime
import json
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import chanwise.torch as cw
import pytest
import torch
import torch.distributed as dist
from support import counting, needs_cuda, run_python
from torch import nn

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def network(device, seed=0):
    """In float64, where the order of a sum hardly shows. The norm is frozen, or it would see only a rank's images."""
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1).to(memory_format=torch.channels_last),
        nn.Conv2d(8, 8, 5, padding=2, groups=8),
        cw.nn.DepthwiseConv2d(8, 3, padding=1, activation="silu"),
        cw.nn.NormReluConv2d(8, 4, 3, padding=1).eval(),
        cw.nn.LocalShare2d(4, 2, 3, 2, padding=1, bias=True),
    ).to(device, torch.float64)


def train(model, device, share=slice(None), after_backward=lambda: None):
    """Three steps, each of two backward passes, on a share of every batch."""
    generator = torch.Generator().manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(2):
            x, y = (torch.randn(4, size, 8, 8, generator=generator).double()[share].to(device) for size in (3, 2))
            (model(x) - y).square().mean().backward()
        after_backward()
        optimizer.step()


@contextlib.contextmanager
def like_one_process(device, weights):
    """Yields this rank's share. Afterwards `weights()` must be those of training alone, without enable()."""
    alone = network(device)
    with counting() as of_our_layers:
        train(alone, device)
    assert not any(map(torch.equal, alone.parameters(), network(device).parameters()))
    with cw.enabled(), counting() as calls:
        yield slice(dist.get_rank(), None, dist.get_world_size())
    calls.pop("torch")  # the convolutions that are not depthwise
    assert sum(calls.values()) > sum(of_our_layers.values()) > 0, (calls, of_our_layers)
    torch.testing.assert_close(weights(), list(alone.parameters()), rtol=0, atol=1e-12)


def ddp(device):
    model = nn.parallel.DistributedDataParallel(network(device, seed=dist.get_rank()))
    with like_one_process(device, lambda: list(model.parameters())) as share:
        train(model, device, share)


def fsdp(device):
    from torch.distributed.fsdp import fully_shard

    model, mesh = network(device), dist.init_device_mesh(device, (dist.get_world_size(),))
    model[0].to(memory_format=torch.contiguous_format)  # FSDP shards no other
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    with like_one_process(device, lambda: [weight.full_tensor() for weight in model.parameters()]) as share:
        train(model, device, share)
    with pytest.raises(ValueError, match="parameter 0 is a DTensor"):
        cw.all_reduce_gradients(model.parameters())


def flat_fsdp(device):
    """The older wrapper, whose parameters are views at any offset of one tensor."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    plain = network(device)
    plain[0].to(memory_format=torch.contiguous_format)
    model = FullyShardedDataParallel(
        plain, device_id=torch.device(device, 0) if device == "cuda" else torch.device(device), use_orig_params=True
    )

    def weights():
        with FullyShardedDataParallel.summon_full_params(model):
            return [weight.clone() for weight in model.parameters()]

    with like_one_process(device, weights) as share:
        train(model, device, share)


def our_collectives(device):
    model = network(device, seed=dist.get_rank())
    cw.broadcast_parameters(model)
    with like_one_process(device, lambda: list(model.parameters())) as share:
        train(model, device, share, lambda: cw.all_reduce_gradients(model.parameters(), bucket_bytes=2000))
    assert model[0].weight.grad.is_contiguous(memory_format=torch.channels_last)


def broadcast(device):
    def model_of(rank):
        model = network(device, seed=rank)
        model[1].half()
        model[3].norm.num_batches_tracked.fill_(rank + 5)
        model.register_buffer("mask", (torch.rand(99) < 0.5).to(device))
        model.register_buffer("nothing", torch.zeros(0, dtype=torch.int16, device=device))
        if rank == 0:
            model[0].to(memory_format=torch.contiguous_format)
        return model

    model, last = model_of(dist.get_rank()), dist.get_world_size() - 1
    own, addresses = copy.deepcopy(model), [weight.data_ptr() for weight in model.parameters()]
    cw.broadcast_parameters(model, last, buffers=False)
    assert_equal(list(model.parameters()), list(model_of(last).parameters()))
    assert_equal(list(model.buffers()), list(own.buffers()))
    cw.broadcast_parameters(own)
    assert_equal(own.state_dict(), model_of(0).state_dict())
    assert addresses == [weight.data_ptr() for weight in model.parameters()]
    with pytest.raises(ValueError, match="source must be"):
        cw.broadcast_parameters(model, last + 1)


def missing_gradients(device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    everywhere, on_first, nowhere, frozen = (nn.Parameter(torch.ones(2, 3, device=device)) for _ in range(4))
    frozen.requires_grad_(False)
    values = torch.arange(6.0, device=device).view(2, 3)
    everywhere.grad = values.clone() if rank == 0 else values.T.contiguous().T
    on_first.grad = values.clone() if rank == 0 else None
    cw.all_reduce_gradients([everywhere, on_first, nowhere, frozen, everywhere], "sum", bucket_bytes=30)
    assert_equal([everywhere.grad, on_first.grad], [values * ranks, values])
    assert nowhere.grad is None and frozen.grad is None


def lazy_views(device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    first, second, expanded = (nn.Parameter(torch.ones(3, device=device)) for _ in range(3))
    values = torch.arange(3.0, device=device)
    first.grad = second.grad = values.clone()
    expanded.grad = torch.ones(1, device=device).expand(3)
    cw.all_reduce_gradients([first, second, expanded], "sum", bucket_bytes=4)
    assert_equal([first.grad, second.grad, expanded.grad], [values * ranks, values * ranks, expanded.data * ranks])
    memory = torch.ones(4, device=device)
    first.grad, second.grad = memory[:3], memory[1:]
    cw.all_reduce_gradients([first, second], "sum", bucket_bytes=4)
    assert_equal([first.grad, second.grad], [first.data * ranks] * 2)
    module = nn.Module()
    module.register_buffer("rows", (values + rank).expand(2, 3))
    module.register_buffer("conjugate", (values * 1j + rank).conj())
    cw.broadcast_parameters(module)
    assert_equal([module.rows, module.conjugate], [values.expand(2, 3), values * -1j])
    with pytest.raises(ValueError, match="serves only one call"):
        cw.all_reduce_gradients(iter([]))
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        cw.broadcast_parameters(module.parameters())


def buckets(device):
    mebi = 1 << 20
    sizes = [(mebi, torch.float32), (5, torch.bfloat16), (2 * mebi, torch.float32), (7, torch.float32)]
    weights = [nn.Parameter(torch.empty(size, dtype=dtype, device=device)) for size, dtype in sizes]
    for weight in weights:
        weight.grad = torch.full_like(weight, 2 * dist.get_rank() + 1)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as collective:
        cw.all_reduce_gradients(weights)
    sent = [(len(call.args[0]), call.args[0].dtype) for call in collective.call_args_list]
    assert sent == [(3 * mebi + 2, torch.float32), (5 + 1, torch.bfloat16), (7 + 1, torch.float32)]
    assert all((weight.grad == dist.get_world_size()).all() for weight in weights)


def subgroup(device):
    last = dist.get_world_size() - 1
    group, model = dist.new_group([last]), nn.Linear(1, 1, device=device)
    model.bias.grad = torch.ones_like(model.bias)
    if dist.get_rank() == last:
        cw.broadcast_parameters(model, group=group)
        cw.all_reduce_gradients(model.parameters(), group=group)
    else:
        with pytest.raises(ValueError, match="not in the group"):
            cw.all_reduce_gradients(model.parameters(), group=group)
    assert model.bias.grad.item() == 1


class Stateful(nn.Module):
    """Has each kind of state that is no plain buffer, and a number that it derives from one when it loads."""

    def __init__(self, rank, device):
        super().__init__()
        self.extra = {"name": f"rank {rank}", "table": torch.full((rank + 1,), rank, device=device)}
        self.register_buffer("scales", torch.full((4,), rank + 1.0, device=device))
        self.register_buffer("some_scales", self.scales[1:3], persistent=False)
        self.register_buffer("seen", torch.ones(2 - rank, device=device))
        self.largest = rank + 1.0

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def _load_from_state_dict(self, state, prefix, *others):
        self.seen.resize_(state[f"{prefix}seen"].shape)
        super()._load_from_state_dict(state, prefix, *others)
        self.largest = self.scales.max().item()


def whole_state(device):
    def int8_of(rank):
        torch.manual_seed(rank)
        prepared = cw.prepare_qat(nn.Sequential(nn.Conv2d(4, 4, 3, groups=4)).to(device))
        with cw.quantization.calibrating(prepared):
            prepared(torch.randn(4, 4, 8, 8).to(device) * (1 + rank))
        return cw.convert(prepared)

    rank, x = dist.get_rank(), torch.ones(1, 4, 3, 3, device=device)
    cw.broadcast_parameters(model := int8_of(rank))
    assert_equal(model(x), int8_of(0)(x))

    model, want = nn.Sequential(Stateful(rank, device)), Stateful(0, device)
    cw.broadcast_parameters(model, buffers=False)
    assert model[0].extra["name"] == f"rank {rank}"
    cw.broadcast_parameters(model)
    assert (model[0].extra["name"], model[0].largest) == ("rank 0", 1)
    assert_equal([model[0].extra["table"], *model.buffers()], [want.extra["table"], *want.buffers()])


def extreme_means(device):
    weights = []
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        least = 2**-24 if dtype == torch.float16 else 1e-30
        weights.append(nn.Parameter(torch.tensor([torch.finfo(dtype).max, least], dtype=dtype, device=device)))
        weights[-1].grad = weights[-1].data.clone()
    cw.all_reduce_gradients(weights)
    assert_equal([weight.grad for weight in weights], weights)


def ranks_that_differ(device):
    if dist.get_world_size() == 1:
        return
    rank = dist.get_rank()
    pair = [nn.Parameter(torch.zeros(2), requires_grad=index == rank) for index in range(2)]
    pair[rank].grad = torch.ones(2)
    with pytest.raises(
        ValueError, match=r"parameter 0 is \(2,\) in torch.float32 on cpu on rank 0, but frozen on rank 1"
    ):
        cw.all_reduce_gradients(pair)
    with pytest.raises(ValueError, match=r"parameter 1 is absent on rank 0"):
        cw.all_reduce_gradients([pair[rank], nn.Parameter(torch.zeros(3))][: rank + 1])
    with pytest.raises(ValueError, match=r"reduction=mean on rank 0, but reduction=sum"):
        cw.all_reduce_gradients([pair[rank]], ("mean", "sum")[rank])
    assert pair[rank].grad.tolist() == [1, 1]
    with pytest.raises(ValueError, match=r"weight is \(3, 2\) .* but \(2, 3\)"):
        cw.broadcast_parameters(nn.Linear(2 + rank, 3 - rank, bias=False))
    with pytest.raises(
        ValueError, match=r"(?s)rank 1 cannot load the state of rank 0: .*size mismatch for running_mean"
    ):
        cw.broadcast_parameters(nn.BatchNorm1d(2 + rank, affine=False))
    with pytest.raises(ValueError, match=r"named a on rank 0, but .* named b"):
        cw.broadcast_parameters(nn.ParameterDict([(name, torch.zeros(2)) for name in ("ab", "ba")[rank]]))
    holder = nn.Module()
    holder.register_buffer("count", torch.tensor([(0.3, 5)[rank]]))
    with pytest.raises(ValueError, match=r"count in torch.float32 on rank 0, but .* torch.int64"):
        cw.broadcast_parameters(holder)
    table = nn.Embedding(3, 2, sparse=True)
    for has_gradient, cause in (rank == 0, "not dense on rank 0"), (True, "gradient of parameter 0 must be dense"):
        if has_gradient:
            table(torch.tensor([1])).sum().backward()
        with pytest.raises(ValueError, match=cause):
            cw.all_reduce_gradients(table.parameters())


SCENARIOS = [our_collectives, broadcast, whole_state, missing_gradients, extreme_means, ranks_that_differ]
SCENARIOS += [lazy_views, buckets, subgroup, ddp, fsdp, flat_fsdp]


def run_rank(device, rank, ranks, folder):
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    store = dist.FileStore(str(folder / "store"), ranks)
    backend, timeout = "nccl" if device == "cuda" else "gloo", datetime.timedelta(seconds=60)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    outcomes = {}
    for scenario in SCENARIOS:
        try:
            scenario(device)
            outcomes[scenario.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[scenario.__name__] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def outcomes(request, tmp_path_factory):
    folder, ranks = tmp_path_factory.mktemp("ranks"), 2 if request.param == "cpu" else 1
    local = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if request.param == "cpu":
        local["CUDA_VISIBLE_DEVICES"] = ""
    with ThreadPoolExecutor(ranks) as pool:
        results = list(
            pool.map(lambda rank: run_python(__file__, request.param, rank, ranks, folder, **local), range(ranks))
        )
    assert all(result.returncode == 0 for result in results), "\n".join(result.stderr for result in results)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_on_every_rank(name, outcomes):
    for outcome in outcomes:
        assert outcome[name] == "passed", outcome[name]


def test_mistakes_are_refused_before_any_collective():
    model = nn.Embedding(3, 2, sparse=True)
    with pytest.raises(ValueError, match='"mean" or "sum"'):
        cw.all_reduce_gradients(model.parameters(), "max")
    with pytest.raises(TypeError, match=r"model\.parameters"):
        cw.all_reduce_gradients(model)
    with pytest.raises(ValueError, match=r"weight must be dense.* on meta"):
        cw.broadcast_parameters(nn.Linear(1, 1, device="meta"))


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
