"""chanwise.jax, against XLA's own convolution and finite differences."""

import contextlib
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from definitions import flownet_correlation, group_volume, region_conv, sampled_correlation
from support import on_chanwise, table

jax = pytest.importorskip("jax", minversion="0.9")  # Python 3.10 has no such release

import chanwise.jax as cj  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax.sharding import AxisType, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402
from jax.test_util import check_grads  # noqa: E402

jax.config.update("jax_enable_x64", True)


def random(*shapes, dtype=np.float64):
    generator = np.random.default_rng(0)
    return tuple(jnp.asarray(generator.standard_normal(shape), dtype) for shape in shapes)


@contextlib.contextmanager
def running(at_least=1):
    """Yields a function that waits for its argument, as JAX would count the kernels only later."""
    with on_chanwise(at_least):
        yield jax.block_until_ready


def assert_close(results, wants, tolerance=1e-10):
    assert jax.tree.structure(results) == jax.tree.structure(wants)
    for result, want in zip(jax.tree.leaves(results), jax.tree.leaves(wants), strict=True):
        np.testing.assert_allclose(np.asarray(result, float), want, rtol=tolerance, atol=tolerance, strict=True)


def xla_conv(x, w, stride=1, padding="VALID", dilation=1, spread=1):
    rank, axes = x.ndim - 2, "HWD"[: x.ndim - 2]
    stride, spread, dilation = (tuple(np.broadcast_to(one, rank).tolist()) for one in (stride, spread, dilation))
    w = w.reshape(*w.shape[:-2], 1, -1)
    layouts = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    return jax.lax.conv_general_dilated(x, w, stride, padding, spread, dilation, layouts, x.shape[-1])


def energy(function):
    return lambda *arrays: sum(jnp.sum(result**2) for result in jax.tree.leaves(function(*arrays)))


def with_gradients(function):
    return lambda *arrays: (function(*arrays), jax.grad(energy(function), range(len(arrays)))(*arrays))


def test_tensorflows_known_answer():
    x, w = jnp.arange(1.0, 13).reshape(1, 2, 3, 2), jnp.arange(1.0, 17).reshape(2, 2, 2, 2)
    assert cj.depthwise_conv(x, w, padding="VALID").tolist() == [[[[196, 216, 272, 296], [252, 280, 344, 376]]]]


@table(
    signal=((2, 11, 3), (4, 3, 1), {"padding": [(3, 0)]}),
    same=((2, 8, 9, 3), (3, 4, 3, 2), {"padding": "SAME", "stride": 2}),
    dilated=((1, 9, 8, 5), (3, 2, 5, 1), {"padding": "VALID", "dilation": (2, 3), "stride": (1, 2)}),
    large=((2, 7, 7, 4), (13, 13, 4, 1), {"padding": "SAME"}),
    volume=((1, 5, 6, 4, 2), (3, 3, 2, 2, 2), {"padding": "SAME"}),
)
def test_results_and_gradients_are_those_of_xla(row):
    *shapes, options = row
    arrays = random(*shapes)
    with running(at_least=3) as ready:
        results = ready(jax.jit(with_gradients(partial(cj.depthwise_conv, **options)))(*arrays))
    assert_close(results, jax.jit(with_gradients(partial(xla_conv, **options)))(*arrays))


@table(
    transposed=(
        {"transposed": True, "stride": 2, "padding": 1, "output_padding": 1},
        lambda x, w: xla_conv(x, w[::-1], padding=[(1, 2)], spread=2),
    ),
    mirrored=({"mode": "convolution"}, lambda x, w: xla_conv(x, w[::-1])),
    reflected=(
        {"padding": 2, "padding_mode": "reflect"},
        lambda x, w: xla_conv(jnp.pad(x, [(0, 0), (2, 2), (0, 0)], "reflect"), w),
    ),
)
def test_the_other_forms(row):
    options, stock = row
    arrays = random((2, 7, 3), (3, 3, 2))
    ours = partial(cj.depthwise_conv, **options)
    assert_close(jax.jit(with_gradients(ours))(*arrays), jax.jit(with_gradients(stock))(*arrays))


@table(
    identity=("identity", lambda v: v),
    relu=("relu", jax.nn.relu),
    sigmoid=("sigmoid", jax.nn.sigmoid),
    hswish=("hswish", jax.nn.hard_swish),
    silu=("silu", jax.nn.silu),
    relu6=("relu6", jax.nn.relu6),
    leaky_relu=("leaky_relu", jax.nn.leaky_relu),
    gelu=("gelu", partial(jax.nn.gelu, approximate=False)),
)
def test_the_epilogue_has_two_orders_of_derivatives_in_both_modes(row):
    name, activation = row
    x, w, bias, z = arrays = random((2, 5, 3), (3, 3, 2), (6,), (2, 3, 6))

    @jax.jit
    def fused(x, w, bias, z):
        return cj.depthwise_conv(x, w, bias, residual=z, activation=name, alpha=0.5, beta=2, gamma=-1)

    want = activation(0.5 * xla_conv(x, w) + 2 * bias - z)
    with running(), jax.numpy_rank_promotion("raise"):
        assert_close(fused(*arrays), want)
        check_grads(fused, arrays, order=2, eps=1e-6)


def test_a_scaled_convolution_can_be_transposed():
    x, w, dy = random((2, 5, 3), (3, 3, 1), (2, 3, 3))
    ours, stock = partial(cj.depthwise_conv, w=w, alpha=2), partial(xla_conv, w=2 * w)
    assert_close(jax.linear_transpose(ours, x)(dy), jax.linear_transpose(stock, x)(dy))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_narrow_types_are_rounded_once(dtype):
    x, w = random((2, 9, 9, 8), (5, 5, 8, 1), dtype=dtype)
    with jax.default_matmul_precision("float32"):
        y = cj.depthwise_conv(x, w, padding="SAME")
    want, magnitude = (xla_conv(f(x).astype(float), f(w).astype(float), padding="SAME") for f in (jnp.array, abs))
    assert y.dtype == dtype and (abs(y - want) <= float(jnp.finfo(dtype).eps) * abs(want) + 2**-19 * magnitude).all()


def test_no_operand_is_copied():
    x, w = random((2, 8, 8, 4), (3, 3, 4, 2))

    def passes(x, w, dy):
        y, pull_back = jax.vjp(partial(cj.depthwise_conv, padding="SAME"), x, w)
        return y, pull_back(dy)

    program = jax.jit(passes).lower(x, w, *random((2, 8, 8, 8))).compile().as_text()
    assert program.count('custom_call_target="chanwise"') == 3
    assert not any(f" {instruction}(" in program for instruction in ("copy", "transpose", "fusion"))


def xla_causal(x, w, bias, states):
    signal = jnp.concatenate([states, x], 1)
    return jax.nn.silu(xla_conv(signal, w[..., None]) + bias), signal[:, x.shape[1] :]


def causal(x, w, bias, states):
    return cj.causal_conv(x, w, bias, activation="silu", initial_states=states, return_final_states=True)


def depthwise(x, w, bias):
    return cj.depthwise_conv(x, w, bias, padding="SAME", stride=2, activation="silu")


def xla_depthwise(x, w, bias):
    return jax.nn.silu(xla_conv(x, w, 2, "SAME") + bias)


# Ours, XLA's, the operands' shapes, and which of them have a batch axis.
both_operators = table(
    depthwise=(depthwise, xla_depthwise, [(4, 6, 5, 4), (3, 3, 4, 2), (8,)], {0}),
    causal=(causal, xla_causal, [(4, 7, 4), (3, 4), (4,), (4, 2, 4)], {0, 3}),
)


def test_causal_convolution_and_its_derivatives():
    arrays = random((2, 7, 3), (4, 3), (3,), (2, 3, 3))
    with running(at_least=2) as ready:
        results = ready(jax.jit(with_gradients(causal))(*arrays))
    assert_close(results, with_gradients(xla_causal)(*arrays))
    check_grads(jax.jit(causal), arrays, order=2)


def test_sequences_do_not_mix():
    ids = jnp.array([[0, 0, 1, 1, -1]], jnp.int32)
    separate = jax.jit(partial(cj.causal_conv, seq_idx=ids))
    assert separate(jnp.arange(1.0, 6).reshape(1, 5, 1), jnp.ones((2, 1))).ravel().tolist() == [1, 3, 3, 7, 0]
    check_grads(separate, random((1, 5, 2), (3, 2)), order=2)


def test_decoding_has_no_derivative():
    x, state, w = random((2, 3), (2, 3, 3), (4, 3))
    with pytest.raises(NotImplementedError, match="causal_conv_update has no derivative"):
        jax.grad(lambda x: cj.causal_conv_update(x, state, w)[0].sum())(x)


def test_decoding_in_a_scan_equals_the_whole_convolution():
    x, w, bias, first = random((2, 6, 3), (4, 3), (3,), (2, 3, 3))

    def step(state, token):
        return cj.causal_conv_update(token, state, w, bias, activation="silu")[::-1]

    before = np.array(first)
    with running(at_least=6) as ready:
        last, y = ready(jax.lax.scan(step, first, x.swapaxes(0, 1)))
    assert_close((y.swapaxes(0, 1), last), xla_causal(x, w, bias, first))
    step(first, x[:, 0])[0].block_until_ready()
    np.testing.assert_array_equal(first, before)


@both_operators
@pytest.mark.parametrize("mapped", [{0}, {1}, {0, 1, 2, 3}], ids=["input", "weight", "all"])
def test_vmap_of_gradients_and_gradients_of_vmap(row, mapped):
    ours, stock, shapes, _ = row
    arrays = random(*((*shape, 3) if index in mapped else shape for index, shape in enumerate(shapes)))
    axes = tuple(-1 if index in mapped else None for index in range(len(shapes)))

    def both_ways(function):
        return jax.vmap(with_gradients(function), axes)(*arrays), with_gradients(jax.vmap(function, axes))(*arrays)

    with running() as ready:
        results = ready(jax.jit(partial(both_ways, ours))())
    assert_close(results, jax.jit(partial(both_ways, stock))())


@both_operators
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_a_sharded_batch_stays_where_it_is(row, kind):
    ours, stock, shapes, batched = row
    arrays = random(*shapes)
    wants = with_gradients(stock)(*arrays)
    mesh = jax.make_mesh((4,), ("data",), (getattr(AxisType, kind, AxisType.Auto),), devices=jax.devices("cpu"))
    specs = tuple(P("data") if index in batched else P() for index in range(len(shapes)))
    arrays = [jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in zip(arrays, specs, strict=True)]
    if kind == "shard_map":
        ours = jax.shard_map(ours, mesh=mesh, in_specs=specs, out_specs=P("data"))
    with jax.set_mesh(mesh), running(at_least=8) as ready:
        program = jax.jit(with_gradients(ours)).lower(*arrays).compile()
        results = ready(program(*arrays))
    assert_close(results, wants)
    assert "all-gather" not in program.as_text()
    assert results[1][0].addressable_shards[0].data.shape[0] == 1


@table(channels=P(None, None, None, "data"), rows=P(None, "data"))
def test_other_shardings_give_the_same_result(row):
    x, *others = random((2, 8, 5, 4), (3, 3, 4, 2), (8,))
    wants = with_gradients(xla_depthwise)(x, *others)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    assert_close(jax.jit(with_gradients(depthwise))(jax.device_put(x, NamedSharding(mesh, row)), *others), wants)


def test_an_empty_batch():
    y, (dx, dw) = with_gradients(cj.depthwise_conv)(*random((0, 5, 3), (2, 3, 1)))
    assert (y.shape, dx.shape, dw.ravel().tolist()) == ((0, 4, 3), (0, 5, 3), [0] * 6)


@table(
    list=("^x must be a JAX or NumPy array", {"x": [[[1.0]]]}),
    integers=("^x must have dtype", {"x": np.zeros((1, 5, 2), np.int32)}),
    pytorch_filter=("^w must be", {"w": np.zeros((2, 1, 3))}),
    dtypes=("^weight has dtype float32, but must have float64", {"w": np.zeros((3, 2, 1), np.float32)}),
    bias=(r"^bias \(3\) must have one value for each of the 2", {"bias": np.zeros(3)}),
    padding=("^padding", {"padding": "FULL"}),
    stride=("^stride", {"stride": 0}),
    activation=("^activation", {"activation": "relu pass=backward"}),
    scale=("^alpha", {"alpha": np.inf}),
    long_filter=("filter", {"w": np.zeros((6, 2, 1))}),
)
def test_errors_name_the_argument_while_tracing(row):
    message, changes = row
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: cj.depthwise_conv(**{"x": np.zeros((1, 5, 2)), "w": np.zeros((3, 2, 1))} | changes))


def in_pytorch(function):
    """On arrays with their channels last."""

    def call(*arrays):
        return function(*(torch.tensor(np.asarray(array)).movedim(-1, 1) for array in arrays)).numpy()

    return call


OTHER_OPERATORS = {
    "product": (
        partial(cj.correlation, kernel_size=3, max_displacement=2, stride2=2, pad_size=1),
        lambda a, b: flownet_correlation(a, b, 3, 2, 1, 2, 1).movedim(1, -1),
    ),
    "difference": (
        partial(cj.correlation, pad_size=2, stride1=2, is_multiply=False),
        lambda a, b: flownet_correlation(a, b, 1, 1, 2, 1, 2, False).movedim(1, -1),
    ),
    "sampler": (
        partial(cj.correlation_sample, patch_size=(2, 3)),
        lambda a, b: sampled_correlation(a, b, patch_size=(2, 3)).permute(0, 3, 4, 1, 2),
    ),
    "stereo": (
        partial(cj.group_correlation, disparities=4),
        lambda a, b: group_volume(a, b, 4).movedim(1, -1),
    ),
    "windows": (
        lambda a, b: cj.sliding_window(a * b, (2, 3), stride=(1, 2)),
        lambda a, b: (a * b).unfold(2, 2, 1).unfold(3, 3, 2).movedim(1, -1),
    ),
    "transpose": (
        lambda a, b: cj.sliding_window_transpose(cj.sliding_window(a, 3, 1, 1, 2) ** 2, (6, 7), 1, 1, 2) * b,
        lambda a, b: (F.fold(F.unfold(a, 3, 2, 1) ** 2, (6, 7), 3, 2, 1) * b).movedim(1, -1),
    ),
    "unfold": (
        lambda a, b: cj.unfold(a * b, (2, 3)),
        lambda a, b: F.unfold(a * b, (2, 3)).unflatten(1, (-1, 6)).permute(0, 3, 2, 1).flatten(2),
    ),
    "fold": (
        lambda a, b: cj.fold(cj.unfold(a, 3, 2, 1) ** 2, (6, 7), 3, 2, 1) * b,
        lambda a, b: (F.fold(F.unfold(a, 3, 2, 1) ** 2, (6, 7), 3, 2, 1) * b).movedim(1, -1),
    ),
    "pad": (
        lambda a, b: cj.pad(cj.pad(a * b, [0, (2, -1), 1, 0], "reflect"), [0, 0, 0, (1, 0)], value=2.5),
        lambda a, b: F.pad(F.pad(a * b, (1, 1, 2, -1), "reflect").movedim(1, -1), (1, 0), value=2.5),
    ),
    "layer_norm": (
        lambda a, b: cj.layer_norm(a, b[0, 0, 0], b[1, 0, 0], 0.1),
        lambda a, b: F.layer_norm(a.movedim(1, -1), (3,), b[0, :, 0, 0], b[1, :, 0, 0], 0.1),
    ),
    "excitation": (
        lambda a, b: cj.gate(a[:, :1, :1], b, "sigmoid", residual=a),
        lambda a, b: (a[..., :1, :1].sigmoid() * b + a).movedim(1, -1),
    ),
    "layer_scale": (
        lambda a, b: cj.layer_norm(cj.gate(a.mean((0, 1, 2)), b), b.mean((0, 1, 2))),
        lambda a, b: F.layer_norm(a.mean((0, 2, 3)) * b.movedim(1, -1), (3,), b.mean((0, 2, 3))),
    ),
    "glu": (
        lambda a, b: cj.glu(jnp.concatenate([a, b], -1), "gelu", gate_first=True),
        lambda a, b: (F.gelu(a) * b).movedim(1, -1),
    ),
    "regions": (
        lambda a, b: cj.depthwise_conv(
            a, b[0, :3, :3, :, None], padding=1, regions=[(a[..., 0] > 0).astype("uint8")] * 2
        ),
        lambda a, b: region_conv(a, b[0, :, None, :3, :3], *[(a[:, 0] > 0).byte()] * 2, padding=1).movedim(1, -1),
    ),
}


@table(**OTHER_OPERATORS)
def test_the_other_operators(row):
    (ours, theirs), images = row, random((4, 6, 7, 3), (4, 6, 7, 3))
    with running() as wait:
        assert_close(wait(jax.jit(ours)(*images)), in_pytorch(theirs)(*images))
    check_grads(ours, images, order=2, eps=1e-6)
    stacks = [jnp.stack([image, image[::-1]]) for image in images]
    assert_close(jax.vmap(ours)(*stacks), np.stack([ours(*pair) for pair in zip(*stacks, strict=True)]))


@table(
    **{
        name: OTHER_OPERATORS[name][0]
        for name in ("product", "difference", "transpose", "pad", "excitation", "layer_scale")
    }
)
def test_the_other_operators_on_a_sharded_batch(row):
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu"))
    images = random((4, 6, 7, 3), (4, 6, 7, 3))
    step = jax.jit(jax.grad(lambda a, b: (row(a, b) ** 2).sum(), (0, 1)))
    sharded = jax.device_put(images, NamedSharding(mesh, P("batch")))
    assert "all-gather" not in step.lower(*sharded).compile().as_text()
    assert_close(step(*sharded), step(*images))


@pytest.mark.parametrize("size", [0, 16, 1 << 22], ids=["absent", "too_small", "ample"])
def test_the_workspace_is_a_result_and_may_have_been_sized_for_another_card(size, monkeypatch):
    """A program that version 0.1 exported has none."""
    monkeypatch.setattr("chanwise.jax._operation._workspace_bytes", lambda line, allow_split: size)
    jax.clear_caches()
    x, w = jnp.ones((64, 56, 56, 2), "float32"), jnp.ones((9, 9, 2, 1), "float32")
    gradient = jax.jit(jax.grad(lambda w: cj.depthwise_conv(x, w, padding="SAME").sum())).lower(w).compile()
    assert (f"u8[{size}]" in gradient.as_text()) == (size > 0)
    with running() as wait:
        assert wait(gradient(w))[4, 4, 0, 0] == 64 * 56 * 56
    jax.clear_caches()


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
def test_calls_on_several_compute_streams_have_their_own_workspaces():
    from jax.experimental import compute_on

    def on_stream(index, function):
        place = {"compute_type": f"gpu_stream:{index}", "out_memory_spaces": jax.memory.Space.Device}
        return getattr(compute_on, "compute_on2", compute_on.compute_on)(function, **place)  # its earlier name

    w = jnp.ones((9, 9, 2, 1), "float32")
    gradient = jax.grad(lambda w, x: cj.depthwise_conv(x, w, padding="SAME").sum())

    @partial(jax.jit, compiler_options={"xla_gpu_experimental_stream_annotation": True})
    def side_by_side(images):
        return [on_stream(1 + index, gradient)(w, x) for index, x in enumerate(images)]

    images = [jnp.full((64, 56, 56, 2), value, "float32") for value in (1, 2, 3)]
    assert "u8[" in side_by_side.lower(images).compile().as_text()
    for _ in range(50):
        assert [dw[4, 4, 0, 0] for dw in side_by_side(images)] == [value * 64 * 56 * 56 for value in (1, 2, 3)]
