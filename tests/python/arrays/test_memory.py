"""No array function loses a result to shared, copied or masked memory."""

import chanwise
import chanwise.torch as cw
import numpy as np
import pytest
import torch
from chanwise import _core
from chanwise.compat.causal_conv1d import causal_conv1d_update
from numpy.lib.stride_tricks import as_strided
from support import table


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


IMAGE, FILTERS, TILED = ones(2, 2, 4, 4), ones(2, 1, 3, 3), ones(2, 2, 2, 3, 3, 2)
SIGNAL, TAPS, STATES = ones(2, 2, 5), ones(2, 3), ones(2, 2, 2)
BYTES = {"dtype": np.int8}

# Each function, its arrays, and its other arguments.
each_function = table(
    depthwise_conv=(
        chanwise.depthwise_conv,
        {"x": IMAGE, "w": FILTERS, "bias": ones(2), "residual": IMAGE},
        {"padding": 1},
    ),
    grad_input=(chanwise.depthwise_conv_grad_input, {"dy": IMAGE, "w": FILTERS}, {"input_shape": (2, 2, 6, 6)}),
    grad_weight=(
        chanwise.depthwise_conv_grad_weight,
        {"x": IMAGE, "dy": IMAGE},
        {"weight_shape": FILTERS.shape, "with_bias": True, "padding": 1},
    ),
    quantized=(
        chanwise.quantized_depthwise,
        {"x": ones(2, 2, 4, 4, **BYTES), "w": ones(2, 1, 3, 3, **BYTES), "w_scale": ones(2)},
        {"x_scale": 1, "y_scale": 1},
    ),
    causal=(chanwise.causal_conv, {"x": SIGNAL, "w": TAPS, "initial_states": STATES}, {"return_final_states": True}),
    causal_grad=(
        chanwise.causal_conv_grad,
        {"dy": SIGNAL, "x": SIGNAL, "w": TAPS, "bias": ones(2), "initial_states": STATES},
        {},
    ),
    causal_update=(chanwise.causal_conv_update, {"x": SIGNAL, "state": STATES, "w": TAPS}, {}),
    correlation=(chanwise.correlation, {"a": IMAGE, "b": IMAGE}, {}),
    correlation_grad=(chanwise.correlation_sample_grad, {"dy": ones(2, 1, 1, 4, 4), "a": IMAGE, "b": IMAGE}, {}),
    sliding_window=(chanwise.sliding_window, {"x": IMAGE}, {"window": 2}),
    unfold=(chanwise.unfold, {"x": IMAGE}, {"kernel_size": 2}),
    fold=(chanwise.fold, {"y": ones(2, 8, 9)}, {"output_size": 4, "kernel_size": 2}),
    pad=(chanwise.pad, {"x": IMAGE}, {"pad_width": 1}),
    pad_grad=(chanwise.pad_grad, {"dy": IMAGE}, {"pad_width": [0, 0, 1, 1]}),
    local_share=(chanwise.local_share, {"x": IMAGE, "w": TILED}, {}),
    fused_wgrad=(
        chanwise.fused_wgrad,
        {"x": IMAGE, "dy": IMAGE, "scale": ones(4), "bias": ones(4), "dw0": ones(4, 1, 1, 4)},
        {"kernel": 1, "beta": 1},
    ),
)


def results_of(function, arrays, options):
    results = function(**{name: array.copy() for name, array in arrays.items()}, **options)
    return list(results) if isinstance(results, tuple) else [results]


def call_with(function, arrays, options, outs):
    function(**{name: array.copy() for name, array in arrays.items()} | options, out=outs if outs[1:] else outs[0])


def sharing_an_element(first, second):
    """Copies of two arrays, of which the second starts on the last word of the first."""
    memory, start = np.zeros(first.nbytes + second.nbytes, np.uint8), first.nbytes - 4
    copies = [np.ndarray(one.shape, one.dtype, memory, offset) for one, offset in ((first, 0), (second, start))]
    copies[0][...], copies[1][...] = first, second
    return copies


@each_function
def test_a_result_overlaps_no_input_no_other_result_and_not_itself(row):
    function, arrays, options = row
    results = results_of(*row)
    for index, result in enumerate(results):
        for name, array in arrays.items():
            outs = list(results)
            given, outs[index] = sharing_an_element(array, result)
            with pytest.raises(ValueError, match=rf"is written, so it cannot share memory with ({name}|out)"):
                call_with(function, arrays, options | {name: given}, outs)
        for other in range(index):
            outs = list(results)
            outs[other], outs[index] = sharing_an_element(results[other], result)
            with pytest.raises(ValueError, match=rf"out\[{other}\] is written, .* with out\[{index}\]"):
                call_with(*row, outs)
        outs = list(results)
        outs[index] = as_strided(result, strides=[0] * result.ndim)
        with pytest.raises(ValueError, match="overlap itself"):
            call_with(*row, outs)


@each_function
def test_masked_elements_are_refused_in_any_argument(row):
    function, arrays, options = row
    results = results_of(*row)
    for name, array in arrays.items():
        with pytest.raises(ValueError, match=f"^{name} has masked elements"):
            call_with(function, arrays, options | {name: np.ma.masked_array(array, True)}, results)
    with pytest.raises(ValueError, match=r"^out.* has masked elements"):
        call_with(*row, [np.ma.masked_array(result, True) for result in results])
    unmasked = {name: np.ma.masked_array(array, False) for name, array in arrays.items()}
    np.testing.assert_equal(results_of(function, unmasked, options), results)


def test_a_tensor_that_is_written_does_not_overlap_another(device):
    memory, w = torch.ones(2, 2, 6, device=device), torch.ones(2, 3, device=device)
    with pytest.raises(ValueError, match=r"^state is written, so it cannot share memory with input"):
        causal_conv1d_update(memory[..., 2:], memory[..., :3], w)
    assert (causal_conv1d_update(memory[..., 3:], memory[..., :3], w) == 3).all()


def test_a_state_does_not_overlap_the_steps():
    memory = ones(2, 2, 6)
    with pytest.raises(ValueError, match=r"^state is written, so it cannot share memory with x"):
        chanwise.causal_conv_update(memory[..., 2:], memory[..., :3], TAPS)
    assert (chanwise.causal_conv_update(memory[..., 3:], memory[..., :3], TAPS) == 3).all()


@table(
    even_and_odd_columns=lambda memory: (memory[:, :2, :, ::2], memory[:, :2, :, 1::2]),
    halves_of_the_channels=lambda memory: (memory[:, :2], memory[:, 2:]),
    left_and_mirrored_right=lambda memory: (memory[..., :32], memory[..., :31:-1]),
)
def test_views_that_only_interleave_are_apart(row):
    x, out = row(np.random.default_rng(0).integers(9, size=(2, 4, 64, 64)).astype(np.float32))
    w = ones(x.shape[1], 1, 3, 3)
    want = chanwise.depthwise_conv(x, w, padding=1)
    np.testing.assert_array_equal(chanwise.depthwise_conv(x, w, padding=1, out=out), want)


def test_overlap_is_exact_for_any_strides():
    random, memory, answers = np.random.default_rng(0), np.zeros(4096, np.uint8), []

    def draw():
        dtype, rank = np.dtype(random.choice(["i1", "f2", "f4", "f8"])), random.integers(4)
        start, strides = 2048 + random.integers(4) * dtype.itemsize, random.integers(-12, 13, rank) * dtype.itemsize
        return np.ndarray(random.integers(6, size=rank), dtype, memory, start, strides)

    for _ in range(3000):
        a, b = draw(), draw()
        answers.append(_core.borrow("a", a, False).overlaps(_core.borrow("b", b, False)))
        assert answers[-1] == np.shares_memory(a, b), (a.__array_interface__, b.__array_interface__)
    assert 0.2 < np.mean(answers) < 0.8


@pytest.mark.parametrize("api", [cw, chanwise], ids=["torch", "arrays"])
def test_unpacked_tensors_do_not_overlap_each_other(api, device):
    memory, buffer = torch.zeros(6, device=device), torch.arange(6.0, device=device)
    with pytest.raises(ValueError, match="tensor 0 is written, so it cannot share memory with tensor 2"):
        api.unpack_into(buffer, [memory[2:4], memory[5:], memory[:3]])
    assert not memory.any()
    api.unpack_into(buffer, [memory[3:], memory[1:1], memory[:3]])
    assert memory.tolist() == [3, 4, 5, 0, 1, 2]


class Copied:
    """An array of a library that exports copies, and says so if it is asked for none."""

    def __init__(self, array):
        self.array, self.dtype, self.device = array, array.dtype, "cpu"

    def __dlpack__(self, *, copy=None, **options):
        if copy is False:
            raise BufferError("it needs a copy")
        return self.array.copy().__dlpack__()

    def __array_namespace__(self):
        return self

    def empty(self, shape, dtype, device):
        return type(self)(np.empty(shape, dtype))


class CopiedSilently(Copied):
    def __dlpack__(self, stream=None):
        return self.array.copy().__dlpack__()


@pytest.mark.parametrize("kind", [Copied, CopiedSilently])
def test_nothing_is_written_to_a_copy(kind):
    x, w = kind(SIGNAL), kind(TAPS)
    for name, call in {
        "out": lambda: chanwise.causal_conv(x, w, out=kind(SIGNAL)),
        "a new Copied": lambda: chanwise.causal_conv(x, w),
        "tensor 0": lambda: chanwise.unpack_into(kind(ones(6)), [w]),
    }.items():
        with pytest.raises(ValueError, match=f"^{name}.* cannot be written, since DLPack gives only a copy"):
            call()
