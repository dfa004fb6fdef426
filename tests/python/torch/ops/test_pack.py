"""The parameter pack, on tensors and on arrays. tests/cpp/pack_test.cpp has every misalignment."""

import weakref
from functools import partial

import chanwise
import chanwise.torch as cw
import numpy as np
import pytest
import torch
from support import needs_cuda, run_python, table

SHAPES = [(), (3, 3), (0, 4), (2,), (5, 1, 7), (40_001,), (0,)]
both_interfaces = pytest.mark.parametrize("api", [cw, chanwise], ids=["torch", "arrays"])


def tensors_of(shapes, device, dtype=torch.float32):
    return [torch.randint(1, 100, shape).to(dtype).to(device) for shape in shapes]


def by_definition(tensors, offsets):
    buffer = torch.zeros(offsets[-1], dtype=tensors[0].dtype)
    for tensor, begin, end in zip(tensors, offsets[::2], offsets[1::2], strict=True):
        buffer[begin:end] = tensor.cpu().flatten()
    return buffer.to(tensors[0].device)


def assert_same(results, wanted):
    torch.testing.assert_close(list(results), list(wanted), rtol=0, atol=0)


def test_offsets():
    tensors = [torch.zeros(1), torch.zeros(3, 3), torch.zeros(2)]
    assert cw.pack_offsets(tensors, 16) == [0, 1, 4, 13, 16, 18]
    assert chanwise.pack_offsets([tensor.numpy() for tensor in tensors]) == [0, 1, 1, 10, 10, 12]
    with pytest.raises(ValueError, match="power of two"):
        cw.pack_offsets(tensors, 12)
    with pytest.raises(ValueError, match="tensor 3 must have the dtype"):
        cw.pack_offsets([*tensors, torch.zeros(1).half()])


@both_interfaces
@pytest.mark.parametrize("alignment", [1, 16, 512])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_there_and_back(api, dtype, alignment, device):
    tensors = tensors_of(SHAPES, device, dtype)
    offsets = api.pack_offsets(tensors, alignment)
    given = None if alignment == 1 else offsets
    buffer = api.pack(tensors, given)
    assert_same([buffer], [by_definition(tensors, offsets)])
    assert_same(api.unpack(buffer, SHAPES, given), tensors)
    targets = [torch.zeros_like(tensor) for tensor in tensors]
    api.unpack_into(buffer, targets, given)
    assert_same(targets, tensors)


@pytest.mark.parametrize("dtype", [torch.bool, torch.complex128], ids=str)
def test_any_dtype_of_pytorch(dtype, device):
    tensors = tensors_of(SHAPES, device, dtype)
    buffer = cw.pack(tensors)
    assert_same([buffer], [torch.cat([tensor.flatten() for tensor in tensors])])
    assert_same(cw.unpack(buffer, SHAPES), tensors)


def test_thousands_of_slices(device):
    sizes = torch.randint(0, 700, (3000,)).tolist()
    tensors = [part[1:] for part in torch.randn(sum(sizes)).half().to(device).split(sizes)]
    offsets = cw.pack_offsets(tensors, 8)
    buffer = cw.pack(tensors, offsets)
    assert torch.equal(buffer, by_definition(tensors, offsets))
    assert torch.equal(torch.cat(cw.unpack(buffer, [t.shape for t in tensors], offsets)), torch.cat(tensors))


@both_interfaces
def test_nothing_but_empty_tensors(api, device):
    buffer = api.pack(tensors_of([(0,), (2, 0)], device))
    assert buffer.shape == (0,) and api.unpack(buffer, [(2, 0)])[0].shape == (2, 0)


def test_numpy_arrays():
    arrays, out = [np.arange(6.0).reshape(2, 3), np.array(7.0)], np.full(9, np.nan)
    assert chanwise.pack(arrays, [0, 6, 8, 9], out=out) is out
    assert out.tolist() == [0, 1, 2, 3, 4, 5, 0, 0, 7]
    assert [part.tolist() for part in chanwise.unpack(out, [(3, 2), ()], [0, 6, 8, 9])] == [[[0, 1], [2, 3], [4, 5]], 7]
    with pytest.raises(ValueError, match="out must have the dtype"):
        chanwise.pack(arrays, out=np.zeros(7, np.float32))
    with pytest.raises(ValueError, match="out must be contiguous"):
        chanwise.pack(arrays, out=np.zeros(14)[::2])
    out.flags.writeable = False
    with pytest.raises(ValueError, match="tensor 0 is read-only"):
        chanwise.unpack_into(np.zeros(9), [out])


def test_each_is_the_gradient_of_the_other(device):
    shapes = SHAPES[:5]
    tensors = [tensor.requires_grad_() for tensor in tensors_of(shapes, device, torch.float64)]
    offsets = cw.pack_offsets(tensors, 32)
    buffer = torch.randn(offsets[-1], dtype=torch.float64).to(device).requires_grad_()
    assert_same(torch.autograd.grad(cw.pack(tensors, offsets), tensors, buffer), cw.unpack(buffer, shapes, offsets))
    assert_same(torch.autograd.grad(cw.unpack(buffer, shapes, offsets), buffer, tensors), [cw.pack(tensors, offsets)])
    # A sum's gradient has a stride of zero, and the other results have none.
    (gradient,) = torch.autograd.grad(cw.unpack(buffer, shapes, offsets)[1].sum(), buffer)
    assert gradient.nonzero().flatten().tolist() == list(range(*offsets[2:4]))
    assert torch.autograd.gradgradcheck(lambda *parts: cw.pack(parts, offsets) ** 2, tensors, fast_mode=True)


def test_forward_mode_is_an_error_and_not_zeros():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        cw.pack([torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2))])


def test_compiled_in_one_graph():
    def step(a, b):
        first, second = cw.unpack(cw.pack([a, b], [0, 2, 4, 10]) * 2, [(2,), (3, 2)], [0, 2, 4, 10])
        return (first * second).sum()

    tensors = [tensor.requires_grad_() for tensor in tensors_of([(2,), (2, 3)], "cpu")]
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_same(torch.autograd.grad(compiled(*tensors), tensors), torch.autograd.grad(step(*tensors), tensors))
    with torch.no_grad():
        assert compiled(*tensors) == step(*tensors)


def test_autograd_notices_an_overwrite():
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    with pytest.raises(ValueError, match="has no gradient"):
        cw.unpack_into(torch.zeros(2), [weight])
    with torch.no_grad():
        cw.unpack_into(torch.zeros(2), [weight])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_no_tensor_is_kept_alive():
    tensor = torch.ones(3)
    reference = weakref.ref(tensor)
    cw.unpack_into(cw.pack([tensor]), [tensor])
    del tensor
    assert reference() is None


@both_interfaces
@table(
    mixed_types=(lambda a, b: [a, b.int()], None, "tensor 1 must have the dtype"),
    strided=(lambda a, b: [a, b.repeat(2)[::2]], None, "tensor 1 must be contiguous"),
    none=(lambda a, b: [], None, "at least one"),
    too_few_offsets=(lambda a, b: [a, b], [], "a begin and an end"),
    unordered=(lambda a, b: [a, b], [3, 5, 0, 3], "in order"),
    overlapping=(lambda a, b: [a, b], [0, 2, 1, 4], "not overlap"),
    negative=(lambda a, b: [a, b], [-1, 1, 2, 5], "begins before 0"),
    mis_sized=(lambda a, b: [a, b], [0, 2, 3, 5], "tensor 1 the range from 3 to 5, but it has 3"),
)
def test_bad_packs_write_nothing(api, row, device):
    choose, offsets, message = row
    a, b = torch.ones(2, device=device), torch.ones(3, device=device)
    with pytest.raises(ValueError, match=message):
        api.pack(choose(a, b), offsets)
    with pytest.raises(ValueError, match=message):
        api.unpack_into(torch.zeros(5, device=device), choose(a, b), offsets)
    assert a.all() and b.all()


@both_interfaces
@table(
    short=(lambda a: torch.zeros(3), r"buffer must have shape \(4,\)"),
    matrix=(lambda a: torch.zeros(2, 2), r"buffer must have shape \(4,\)"),
    other_type=(lambda a: torch.zeros(4).int(), "buffer must have the dtype"),
    strided=(lambda a: torch.zeros(8)[::2], "buffer must be contiguous"),
    shared=(lambda a: a[1:], "tensor 0 shares memory"),
)
def test_bad_buffers_write_nothing(api, row):
    memory = torch.arange(5.0)
    with pytest.raises(ValueError, match=row[1]):
        api.unpack_into(row[0](memory), [memory[:4]])
    assert memory.tolist() == [0, 1, 2, 3, 4]


def test_what_is_no_list_of_tensors():
    with pytest.raises(TypeError, match="must be a list"):
        cw.pack(torch.ones(2, 2))
    with pytest.raises(TypeError, match="tensor 1 must be a tensor"):
        cw.pack([torch.ones(2), None])
    with pytest.raises(ValueError, match="different devices"):
        cw.pack([torch.ones(2), torch.ones(2, device="meta")])
    with pytest.raises(ValueError, match="shape 1 must be"):
        cw.unpack(torch.ones(2), [(2,), (-1,)])


@needs_cuda
def test_two_devices_are_refused():
    with pytest.raises(ValueError, match="same device"):
        cw.pack([torch.ones(2), torch.ones(2, device="cuda")])


@needs_cuda
def test_on_a_side_stream_without_waiting_for_it():
    values = torch.randn(600, 50, device="cuda")
    late, result, stream = torch.zeros_like(values), torch.zeros_like(values), torch.cuda.Stream()
    sources, targets = late.unbind(), result.unbind()
    with torch.cuda.stream(stream):
        torch.cuda.synchronize()
        cw.unpack_into(cw.pack(sources), targets)  # compiles, and fills the allocator's pool
        torch.cuda._sleep(10**9)
        late.copy_(values)
        cw.unpack_into(cw.pack(sources), targets)
    assert not stream.query()
    stream.synchronize()
    assert torch.equal(result, values)


@needs_cuda
def test_beyond_four_gibibytes():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB")
    small, large = (torch.randint(1, 100, (size,), dtype=torch.uint8, device="cuda") for size in (3, 1 << 30))
    buffer = cw.pack([small, *[large] * 4, small])
    assert torch.equal(buffer[-3:], small) and torch.equal(buffer[-3 - (1 << 30) : -3], large)


def replay_a_graph_whose_capture_was_the_first_call():
    values, graph = torch.zeros(600, 50, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        parts = cw.unpack(cw.pack(values.unbind()), [(50,)] * 600)
    cw.pack([torch.ones(7, device="cuda")] * 600)  # would overwrite a table that the graph read from the host
    values.normal_()
    graph.replay()
    assert torch.equal(torch.stack(parts), values)


@needs_cuda
def test_cuda_graphs_from_a_cold_start(tmp_path):
    result = run_python(__file__, CHANWISE_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    replay_a_graph_whose_capture_was_the_first_call()


def test_an_export_keeps_the_gradient():
    class Packer(torch.nn.Module):
        def forward(self, x):
            return cw.pack([2 * x, x])

    x = torch.ones(3, requires_grad=True)
    torch.export.export(Packer(), (x,)).module()(x).sum().backward()
    assert x.grad.tolist() == [3, 3, 3]
    with torch.no_grad():
        assert torch.export.export(Packer(), (x,)).module()(x).tolist() == [2, 2, 2, 1, 1, 1]


@pytest.mark.filterwarnings("ignore:.*quantized")
@pytest.mark.parametrize("dtype", [torch.quint8, torch.quint4x2], ids=str)
def test_quantized_tensors_are_refused(dtype):
    quantized, plain = torch.quantize_per_tensor(torch.ones(4), 0.5, 0, dtype), torch.ones(4)
    for api in (cw, chanwise):
        for call in (
            partial(api.pack, [plain, quantized]),
            partial(api.unpack, quantized, [(4,)]),
            partial(api.unpack_into, plain, [quantized]),
        ):
            with pytest.raises(ValueError, match="is quantized"):
                call()


def test_tensors_that_are_negated_lazily(device):
    buffer, plain, stored = torch.arange(5.0, device=device), *torch.zeros(5, device=device).split([2, 3])
    cw.unpack_into(torch._neg_view(buffer), [plain, torch._neg_view(stored)])
    assert (plain.tolist(), stored.tolist()) == ([0, -1], [2, 3, 4])
