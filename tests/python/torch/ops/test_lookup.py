"""The correlation lookups in PyTorch and on arrays, their drop-ins, and torchvision's RAFT."""

import copy
import functools
import pickle
import re

import chanwise
import chanwise.torch as cw
import pytest
import torch
from chanwise.compat import alt_cuda_corr, corr_sampler
from lookups import features_and_coords, igev_lookup, raft_lookup
from support import (
    ROOT,
    channels_last,
    counting,
    dense,
    every_third,
    needs_jit_trace,
    needs_tensor_cores,
    on_chanwise,
    run_python,
    table,
    value_and_gradients,
)
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.optical_flow import raft, raft_small


def assert_same_with_gradients(ours, stock, tensors, tolerance=1e-10):
    """`stock` runs in float64. The tolerance is a share of each result's largest element."""
    dy = torch.randn_like(ours(*tensors))
    with on_chanwise(2):
        results = value_and_gradients(ours, tensors, dy)
    for got, want in zip(results, value_and_gradients(stock, [t.double() for t in tensors], dy.double()), strict=True):
        assert_close(got.double(), want, rtol=0, atol=tolerance * want.abs().max().item())


@table(
    flow=(False, torch.float64, dense, 1e-10),
    stereo=(True, torch.float64, every_third, 1e-10),
    float32=(False, torch.float32, channels_last, 1e-5),
    float16=(False, torch.float16, dense, 2**-9),
    bfloat16=(True, torch.bfloat16, channels_last, 2**-6),
)
def test_values_and_gradients_are_rafts(row, device):
    stereo, dtype, place, tolerance = row
    a, b, coords = features_and_coords((2, 8, 6, 7), stereo=stereo, device=device)
    tensors = [place(a.to(dtype)), place(b.to(dtype)), place(coords.to(torch.promote_types(dtype, torch.float32)))]
    options = {"levels": 5, "radius": 2, "normalize": not stereo}
    ours, stock = (functools.partial(one, **options) for one in (cw.correlation_lookup, raft_lookup))
    assert_same_with_gradients(ours, stock, tensors, tolerance)
    layout = torch.channels_last if place is channels_last else torch.contiguous_format
    assert ours(*tensors).dtype == dtype and ours(*tensors).is_contiguous(memory_format=layout)


@needs_tensor_cores
@pytest.mark.parametrize("spread", [0, 60])
def test_split_products_are_close_and_the_same_on_every_run(spread, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    a, b, _ = features_and_coords((2, 256, 46, 62), (46, 62), device="cuda", dtype=torch.float32)
    grid = torch.stack(torch.meshgrid(torch.arange(62), torch.arange(46), indexing="xy")).cuda()
    tensors = a, b, grid + 0.375 + (spread * torch.randn_like(a[:, :2])).round()
    with counting() as calls:
        assert_same_with_gradients(cw.correlation_lookup, raft_lookup, tensors, 2e-5)
    assert calls.keys() == {"pyramid", "lookup_split"}
    dy = torch.randn(2, 324, 46, 62, device="cuda")
    assert_close(*(value_and_gradients(cw.correlation_lookup, tensors, dy) for _ in range(2)), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(2, 13, 3, 4), (2, 3, 13, 3, 4)])
def test_a_stored_volume_is_sampled_as_in_igev(shape, device):
    volume, coords = torch.randn(shape, device=device).double(), torch.rand(2, 1, 3, 4, device=device).double() * 20 - 3
    assert_same_with_gradients(cw.volume_lookup, igev_lookup, [volume, coords])


def test_lost_coordinates_give_zeros_and_a_nan_stays_in_its_windows(device):
    a, b, coords = features_and_coords((1, 8, 1, 6), (20, 20), device=device, dtype=torch.bfloat16)
    coords[0, :, 0] = torch.tensor([[torch.nan, torch.inf, -1e30, 3e9, 2.5, 15.5], [2, 2, 2, 2, 2.5, 15.5]])
    b[0, 0, 2, 2] = torch.nan
    lookup = functools.partial(cw.correlation_lookup, levels=1, radius=1)
    y, da, db, _ = value_and_gradients(lookup, [a, b, coords], torch.ones_like(lookup(a, b, coords)))
    assert y[..., :4].eq(0).all() and da[..., :4].eq(0).all() and db.isfinite().all()
    assert y.isnan().sum((0, 1, 2)).tolist() == [0, 0, 0, 0, 4, 0] and da.isnan().nonzero().tolist() == [[0, 0, 0, 4]]


@table(
    flow=lambda: (cw.correlation_lookup, features_and_coords((1, 2, 1, 2), (3, 4))),
    stereo=lambda: (cw.correlation_lookup, features_and_coords((1, 2, 2, 1), (2, 5), stereo=True)),
    volume=lambda: (cw.volume_lookup, [torch.randn(1, 2, 5, 1, 2).double(), 4 * torch.rand(1, 1, 1, 2).double()]),
)
def test_derivatives_of_both_modes_and_of_second_order(row):
    function, tensors = row()
    function, tensors = functools.partial(function, levels=2, radius=1), [one.requires_grad_() for one in tensors]
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("stereo", [False, True])
def test_torch_func_takes_every_derivative(stereo):
    tensors = features_and_coords((1, 2, 2, 2), (5, 6), stereo)
    every = (0, 1, 2)

    def ours(a, b, coords):
        return cw.correlation_lookup(a, b, coords, 2, 1) + cw.CorrBlock(a, b, 2, 1, stereo=stereo)(coords)

    def loss(*tensors):
        return ours(*tensors).square().sum()

    wanted = torch.autograd.functional.jacobian(lambda *given: 2 * raft_lookup(*given, 2, 1), tensors)
    assert_close(torch.func.jacfwd(ours, every)(*tensors), wanted)
    assert_close(torch.func.jacrev(ours, every)(*tensors), wanted)
    assert_close(torch.func.hessian(loss, every)(*tensors), torch.autograd.functional.hessian(loss, tensors))
    gradient, pairs = torch.func.grad(loss, every), [torch.stack([one, one + 0.3]) for one in tensors]
    assert_close([one[0] for one in torch.vmap(gradient)(*pairs)], gradient(*tensors))


def test_forward_mode_runs_on_the_kernels_and_in_float32(device):
    a, b, coords = features_and_coords(device=device, dtype=torch.bfloat16)
    tensors = a, b.repeat(1, 1, 30, 30), coords + 256  # where bfloat16 has only every other whole number
    wide = tuple(one.double() for one in tensors)
    with on_chanwise():
        _, change = torch.func.jvp(cw.correlation_lookup, tensors, tensors)
    _, wanted = torch.func.jvp(cw.correlation_lookup, wide, wide)
    assert change.dtype == torch.bfloat16
    assert_close(change.double(), wanted, rtol=0, atol=2**-7 * wanted.abs().max().item())


def test_autocast_promotes_a_pyramid_with_its_image():
    a, b, coords = features_and_coords(dtype=torch.float32)
    b = b.bfloat16()
    with torch.autocast("cpu"):
        y = cw.correlation_lookup(a, b, coords, 1, pyramid=cw.correlation_pyramid(b, 1))
    assert_close(y, cw.correlation_lookup(a, b.float(), coords, 1))


def test_vmap_compile_and_fake_tensors_agree_with_the_kernels():
    a, b, coords = features_and_coords()
    mapped = torch.vmap(cw.correlation_lookup, (None, None, 0))(a, b, torch.stack([coords, coords + 1]))
    assert_close(mapped[1], raft_lookup(a, b, coords + 1))

    def both(a, b, coords):
        return cw.CorrBlock(a, b, 2, 1)(coords) + cw.volume_lookup(channels_last(a), coords[:, :1], 2, 4)

    assert_same_with_gradients(torch.compile(both, backend="aot_eager", fullgraph=True), both, [a, b, coords])
    ops, pyramid, dy = torch.ops.chanwise, cw.correlation_pyramid(b, 1), torch.randn(2, 1, 6, 7).double()
    for operator, arguments in (
        (ops._correlation_pyramid_grad, (pyramid, (9, 11), True, 1, False)),
        (ops._correlation_lookup_grad, (a, pyramid, coords, dy, (9, 11), 1, 0, *[True, False] * 2, True, False, True)),
        (ops._volume_lookup_grad, (channels_last(a)[:, None], coords[:, :1], dy, 1, 0, True, True)),
    ):
        torch.library.opcheck(operator, arguments, test_utils="test_faketensor")


def test_a_block_pools_once_and_counts_its_products(device):
    a, b, coords = features_and_coords(device=device, dtype=torch.float16)
    with counting() as calls, FlopCounterMode(display=False) as counter:
        block = cw.CorrBlock(channels_last(a), b, 2, 3)
        results = [block(coords.float() + step) for step in range(3)]
    assert sum(calls.values()) == 4 and counter.get_total_flops() == 3 * 2 * a.numel() * 2 * 8 * 8
    assert results[0].is_contiguous()
    assert_close(results[0], raft_lookup(a.float(), b.float(), coords.float(), 2, 3), rtol=0, atol=2e-3)


@table(
    rank=(lambda a, b, c: (a[0], b, c), "a must be a batch of images"),
    channels=(lambda a, b, c: (a, b[:, 1:], c), "same number of channels"),
    stereo_height=(lambda a, b, c: (a, b, c[:, :1]), "same height in stereo"),
    coords=(lambda a, b, c: (a, b, c[..., 1:]), "coords must have the batch size, height and width"),
    coords_last=(lambda a, b, c: (a, b, c.permute(0, 2, 3, 1)), "coords must have 4 axes and 1 or 2 channels"),
    whole_coords=(lambda a, b, c: (a, b, c.long()), "coords must have a floating-point dtype"),
    dtype=(lambda a, b, c: (a, b.float(), c), "b must have the dtype of a"),
    levels=(lambda a, b, c: (a, b, c, 0), "levels must be 1 to 8"),
    radius=(lambda a, b, c: (a, b, c, 4, -1), "radius must be 0 to 15"),
)
def test_bad_arguments_are_named(row):
    spoil, message = row
    for function in (cw.correlation_lookup, chanwise.correlation_lookup):
        with pytest.raises(ValueError, match=message):
            function(*spoil(*features_and_coords()))


def test_arrays_get_the_same():
    tensors = features_and_coords()
    dy = torch.randn(2, 18, 6, 7).double()
    a, b, coords = (tensor.numpy() for tensor in tensors)
    y = chanwise.correlation_lookup(a, b, coords, 2, 1, pyramid=chanwise.correlation_pyramid(b, 2))
    results = [y, *chanwise.correlation_lookup_grad(dy.numpy(), a, b, coords, 2, 1)]
    assert_close([*map(torch.from_numpy, results)], value_and_gradients(lambda *t: raft_lookup(*t, 2, 1), tensors, dy))
    results = [
        chanwise.volume_lookup(a, coords[:, :1], 2),
        *chanwise.volume_lookup_grad(dy.numpy(), a, coords[:, :1], 2),
    ]
    wanted = value_and_gradients(lambda *t: igev_lookup(*t, 2), [tensors[0], tensors[2][:, :1]], dy)
    assert_close([*map(torch.from_numpy, results)], wanted)


@pytest.mark.parametrize("sets", [1, 2])
def test_alt_cuda_corr(sets, device):
    a, b, coords = (tensor.movedim(1, -1).contiguous() for tensor in features_and_coords(device=device))
    tensors = a, b, torch.stack([coords, coords.flip(1)][:sets], 1)

    def stock(a, b, coords):
        images = a.movedim(-1, 1), b.movedim(-1, 1)
        return torch.stack([raft_lookup(*images, one.movedim(-1, 1), 1, 2, False) for one in coords.unbind(1)], 1)

    (y,) = alt_cuda_corr.forward(*tensors, 2)
    results = [y, *alt_cuda_corr.backward(*tensors, dy := torch.randn_like(y), 2)]
    assert_close(results, value_and_gradients(stock, tensors, dy))
    assert all(result.is_contiguous() for result in results)


def test_corr_sampler(device):
    volume, coords = torch.randn(2, 3, 4, 9, device=device), 12 * torch.rand(2, 2, 3, 4, device=device) - 2
    (y,) = corr_sampler.forward(volume, coords, 2)
    results = [y, *corr_sampler.backward(volume, coords, dy := torch.randn_like(y), 2)]
    assert_close(
        results, value_and_gradients(lambda v: igev_lookup(v.movedim(3, 1), coords[:, :1], 1, 2), [volume], dy)
    )
    assert all(result.is_contiguous() for result in results)


def blocks_and_inputs(device="cpu"):
    inputs = features_and_coords((1, 4, 8, 9), (8, 9), device=device, dtype=torch.float32)
    return cw.accelerate(raft.CorrBlock(num_levels=3, radius=2)), raft.CorrBlock(num_levels=3, radius=2), inputs


def through(block, a, b, coords):
    block.build_pyramid(a, b)
    return block.index_pyramid(centroids_coords=coords)


@pytest.mark.parametrize("autocast", [False, True])
def test_torchvisions_block_gives_the_same(autocast, device):
    ours, stock, inputs = blocks_and_inputs(device)
    results, dy = [], torch.randn(1, 75, 8, 9, device=device)
    for block, launches in ((copy.deepcopy(ours), 4), (stock, 0), (pickle.loads(pickle.dumps(ours)), 0)):
        with counting() as calls, torch.autocast(device, enabled=autocast):
            results.append(value_and_gradients(functools.partial(through, block), inputs, dy))
        assert sum(calls.values()) == launches
    assert_close(*results[:2], rtol=0, atol=0.15 if autocast else 3e-5)
    assert results[0][0].stride() == results[1][0].stride()


def test_torchvisions_block_keeps_its_volumes_and_its_errors():
    ours, stock, (a, b, coords) = blocks_and_inputs()
    for block in (ours, stock):
        block.build_pyramid(a, b)
        with pytest.raises(RuntimeError):
            block.index_pyramid(coords[..., 1:])
        block.build_pyramid(a, b)
        assert type(pickle.loads(pickle.dumps(block)).corr_pyramid) is list
        assert len(copy.copy(block.corr_pyramid)) == 3
        block.corr_pyramid[1] = 2 * block.corr_pyramid[1]
        with pytest.raises(ValueError, match="too small"):
            block.build_pyramid(a[..., :7], b[..., :7])
    assert_close(list(ours.corr_pyramid), stock.corr_pyramid)
    assert_close(ours.index_pyramid(coords), stock.index_pyramid(coords))


def test_a_copy_of_torchvisions_block_computes_no_volume():
    ours, stock, inputs = blocks_and_inputs()
    wanted = through(stock, *inputs)
    through(ours, *inputs)
    with FlopCounterMode(display=False) as counter:
        copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), cw.plain(ours)
    assert counter.get_total_flops() == 0
    for block in copies:
        assert_close(through(block, *inputs), wanted)


class Model(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, a, b, coords):
        self.block.build_pyramid(a, b)
        return self.block.index_pyramid(coords)


@needs_jit_trace
@pytest.mark.filterwarnings("ignore")
def test_tracers_see_torchvisions_own_code():
    ours, stock, inputs = blocks_and_inputs()
    model, wanted = Model(ours), through(stock, *inputs)
    for convert in (torch.jit.script, lambda m: torch.jit.trace(m, inputs), torch.compile(backend="eager")):
        model(*inputs)
        with counting() as calls:
            assert_close(convert(model)(*inputs), wanted)
        assert sum(calls.values()) in (0, 2)  # A trace is checked against an ordinary call.


def test_torchvisions_raft_gives_the_same_flow(device):
    stock, images = raft_small().to(device).eval(), torch.rand(2, 1, 3, 128, 128, device=device)
    ours = cw.accelerate(copy.deepcopy(stock))
    for part in (ours.feature_encoder, ours.context_encoder, ours.update_block):
        cw.accelerate(part, False)  # which spares this test their tracing
    with torch.no_grad(), counting() as calls:
        assert_close(ours(*images, 3), stock(*images, 3), rtol=0, atol=1e-3)
    assert sum(calls.values()) == 4


def test_chanwise_run_gives_a_script_the_block_and_the_drop_ins(tmp_path):
    (tmp_path / "flow.py").write_text(
        "import alt_cuda_corr, chanwise, corr_sampler, torch\n"
        "from torchvision.models.optical_flow.raft import CorrBlock\n"
        "block, a = CorrBlock(), torch.ones(1, 2, 16, 16)\n"
        "block.build_pyramid(a, a), block.index_pyramid(a)\n"
        "print(alt_cuda_corr.__name__, corr_sampler.__name__, sum(chanwise.counters().values()))"
    )
    result = run_python("-m", "chanwise", "run", tmp_path / "flow.py")
    assert result.stdout == "chanwise.compat.alt_cuda_corr chanwise.compat.corr_sampler 2\n", result.stderr


def test_the_example_finds_the_flow(tmp_path):
    pytest.importorskip("skimage")
    result = run_python(ROOT / "examples/flow_lookup.py", tmp_path / "flow.png")
    assert result.returncode == 0, result.stderr
    assert int(re.search(r"(\d+)%", result.stdout)[1]) >= 65 and (tmp_path / "flow.png").exists()
