"""chanwise.tensorflow against TensorFlow's own operator. `make test-tensorflow` runs it."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import chanwise
import chanwise.tensorflow as ct
import keras
import numpy as np
import pytest
import tensorflow as tf

UNIT = [1, 1, 1, 1]
CALLS = {
    "same": ((2, 9, 11, 5), (3, 3, 5, 1), {"strides": UNIT, "padding": "SAME"}),
    "large_and_even": ((1, 12, 12, 20), (13, 4, 20, 1), {"strides": UNIT, "padding": "SAME"}),
    "strided_multiplier": ((2, 10, 9, 3), (5, 3, 3, 2), {"strides": [1, 2, 2, 1], "padding": "SAME"}),
    "valid": ((2, 10, 9, 17), (3, 2, 17, 1), {"strides": [1, 3, 3, 1], "padding": "VALID"}),
    "dilated": ((2, 11, 10, 4), (3, 3, 4, 3), {"strides": UNIT, "padding": "SAME", "dilations": [2, 3]}),
    "explicit": ((2, 7, 8, 4), (3, 3, 4, 1), {"strides": UNIT, "padding": [[0, 0], [2, 0], [1, 3], [0, 0]]}),
}


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    with tf.device("CPU"):
        yield


@contextlib.contextmanager
def kernels_run(count):
    before = sum(chanwise.counters().values())
    yield
    assert sum(chanwise.counters().values()) - before == count
    assert all(name.startswith("vector") for name in chanwise.counters())


def normal(*shapes, dtype=tf.float64):
    return [tf.cast(tf.random.normal(shape), dtype) for shape in shapes]


def value_and_gradients(convolve, x, w, **options):
    with tf.GradientTape() as tape:
        tape.watch([x, w])
        y = convolve(x, w, **options)
        loss = tf.reduce_sum(tf.sin(y))
    return y, *tape.gradient(loss, [x, w])


def assert_close(ours, theirs, tolerance=1e-10):
    for one, other in zip(ours, theirs, strict=True):
        assert one.shape == other.shape
        np.testing.assert_allclose(tf.cast(one, tf.float64), other, rtol=0, atol=tolerance * np.abs(other).max())


def channels_first(x, w, strides, padding, **options):
    padding = padding if isinstance(padding, str) else [padding[axis] for axis in (0, 3, 1, 2)]
    y = ct.depthwise_conv2d(tf.transpose(x, (0, 3, 1, 2)), w, [1, 1, *strides[1:3]], padding, "NCHW", **options)
    return tf.transpose(y, (0, 2, 3, 1))


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("convolve", [ct.depthwise_conv2d, channels_first])
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_are_tensorflows(name, convolve, wrap):
    *shapes, options = CALLS[name]
    x, w = normal(*shapes)
    with kernels_run(3):
        ours = wrap(lambda x, w: value_and_gradients(convolve, x, w, **options))(x, w)
    assert_close(ours, value_and_gradients(tf.nn.depthwise_conv2d, x, w, **options))


@pytest.mark.parametrize(("dtype", "rounding"), [(tf.float32, 2**-20), (tf.float16, 2**-11), (tf.bfloat16, 2**-8)])
def test_narrow_dtypes_round_once(dtype, rounding):
    x, w = normal((2, 9, 9, 16), (7, 7, 16, 1), dtype=dtype)
    y = ct.depthwise_conv2d(x, w, UNIT, "SAME")
    assert y.dtype == dtype
    assert_close([y], [tf.nn.depthwise_conv2d(tf.cast(x, tf.float64), tf.cast(w, tf.float64), UNIT, "SAME")], rounding)


def test_second_derivatives_of_variables():
    x, w = map(tf.Variable, normal((2, 6, 7, 3), (3, 3, 3, 2)))

    def of_penalty(convolve):
        with tf.GradientTape() as tape:
            _, dx, dw = value_and_gradients(convolve, x, w, strides=[1, 2, 2, 1], padding="SAME")
            penalty = tf.reduce_sum(dx**2) + tf.reduce_sum(dw**2)
        return tape.gradient(penalty, [x, w])

    assert_close(of_penalty(ct.depthwise_conv2d), of_penalty(tf.nn.depthwise_conv2d))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("unknown", [(), (0,), (0, 1), (0, 1, 2, 3)])
def test_shapes_are_known_before_a_graph_runs(name, unknown):
    image, taps, options = CALLS[name]
    x, w = normal(image, taps)
    spec = tf.TensorSpec([None if axis in unknown else size for axis, size in enumerate(image)], x.dtype)
    function = tf.function(lambda x: ct.depthwise_conv2d(x, w, **options)).get_concrete_function(spec)
    expected = tf.nn.depthwise_conv2d(x, w, **options)
    sizes = [None if axis in unknown and axis < 3 else size for axis, size in enumerate(expected.shape)]
    assert function.structured_outputs.shape.as_list() == sizes
    assert_close([function(x)], [expected])


def test_an_empty_batch_has_a_weight_gradient_of_zeros():
    y, dx, dw = value_and_gradients(
        ct.depthwise_conv2d, *normal((0, 5, 5, 3), (3, 3, 3, 1)), strides=UNIT, padding="SAME"
    )
    assert y.shape == dx.shape == (0, 5, 5, 3) and not dw.numpy().any()


def test_it_runs_while_functions_are_debugged_eagerly():
    x, w = normal((2, 6, 7, 3), (3, 3, 3, 2))
    tf.config.run_functions_eagerly(True)
    try:
        with kernels_run(3):
            ours = value_and_gradients(ct.depthwise_conv2d, x, w, strides=UNIT, padding="SAME")
    finally:
        tf.config.run_functions_eagerly(False)
    assert_close(ours, value_and_gradients(tf.nn.depthwise_conv2d, x, w, strides=UNIT, padding="SAME"))


def test_the_result_has_the_name():
    function = tf.function(lambda x: ct.depthwise_conv2d(x, tf.ones((3, 3, 4, 1)), UNIT, "SAME", name="blur"))
    graph = function.get_concrete_function(tf.TensorSpec((1, 5, 5, 4))).graph
    assert graph.outputs[0].op.inputs[0].name == "blur:0"


def test_xla_gets_tensorflows_own_operator():
    x, w = normal((2, 6, 7, 3), (3, 3, 3, 2))
    with kernels_run(0):
        y = tf.function(lambda x: ct.depthwise_conv2d(x, w, UNIT, "SAME"), jit_compile=True)(x)
    assert_close([y], [tf.nn.depthwise_conv2d(x, w, UNIT, "SAME")])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"padding": "same"}, "padding must be"),
        ({"padding": [[1, 1]] * 4}, "for the batch and the channels"),
        ({"strides": [2, 2]}, "strides must have 4 values"),
        ({"strides": [1, 0, 0, 1]}, "stride"),
        ({"strides": [1, 2, 2, 1], "dilations": [2, 2]}, "strides must be 1"),
        ({"data_format": "NWHC"}, "data_format"),
        ({"filter": np.ones((3, 3, 2, 2))}, "4 channels, but filter is for 2"),
        ({"filter": np.ones((3, 3, 4))}, "filter must have 4 axes"),
        ({"filter": np.ones((9, 3, 4, 1))}, "does not fit"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    arguments = {"input": np.ones((1, 5, 5, 4)), "filter": np.ones((3, 3, 4, 1)), "strides": UNIT, "padding": "VALID"}
    with pytest.raises(ValueError, match=cause):
        ct.depthwise_conv2d(**arguments | change)


@pytest.mark.parametrize("shape", [(1, 2, 2, 4), (1, 5, 5, 2)])
def test_what_shows_only_when_the_graph_runs_is_an_error_then(shape):
    function = tf.function(
        lambda x: ct.depthwise_conv2d(x, tf.ones((3, 3, 4, 1)), UNIT, "VALID"), input_signature=[tf.TensorSpec(None)]
    )
    with pytest.raises(tf.errors.InvalidArgumentError):
        function(tf.ones(shape))


def network(layer):
    keras.utils.set_random_seed(1)
    layers = keras.layers
    model = keras.Sequential([keras.Input((12, 12, 1)), layers.Conv2D(8, 1)])
    for options in ({"kernel_size": 7, "padding": "same"}, {"kernel_size": 3, "strides": 2, "depth_multiplier": 2}):
        model.add(layer(activation="relu", **options))
    model.add(layers.GlobalMaxPooling2D())
    model.add(layers.Dense(2))
    return model


def test_a_keras_network_trains_to_the_same_accuracy():
    random = np.random.default_rng(0)
    images, labels = random.normal(0, 0.5, (512, 12, 12, 1)).astype("float32"), random.integers(2, size=512)
    for image, label, place in zip(images, labels, random.integers(2, 10, 512), strict=True):
        (image if label else image.swapaxes(0, 1))[place] += 1.5  # a row or a column
    accuracies = []
    for layer, kernels in ((keras.layers.DepthwiseConv2D, 0), (ct.DepthwiseConv2D, 6 * 12 * 6)):
        model = network(layer)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.02), loss, metrics=["accuracy"], jit_compile=False)
        with kernels_run(kernels):
            model.fit(images[:384], labels[:384], batch_size=32, epochs=6, shuffle=False, verbose=0)
        accuracies.append(model.evaluate(images[384:], labels[384:], verbose=0)[1])
    assert min(accuracies) > 0.95 and abs(accuracies[0] - accuracies[1]) < 0.02


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_the_layer_takes_channels_first_and_mixed_precision(policy):
    options = {"kernel_size": 3, "padding": "same", "dilation_rate": 2, "bias_initializer": "random_normal"}
    stock = keras.layers.DepthwiseConv2D(**options)
    ours = ct.DepthwiseConv2D(**options, data_format="channels_first", dtype=policy)
    (x,) = normal((2, 8, 9, 4), dtype=tf.float32)
    expected = stock(x)
    ours.build((2, 4, 8, 9))
    ours.set_weights(stock.get_weights())
    with kernels_run(1):
        y = ours(tf.transpose(x, (0, 3, 1, 2)))
    assert y.dtype == ours.compute_dtype
    assert_close([tf.transpose(y, (0, 2, 3, 1))], [expected], 1e-6 if policy == "float32" else 2**-6)


LOADER = """
import sys, chanwise, chanwise.tensorflow, numpy as np, tensorflow as tf
model, x = tf.saved_model.load(sys.argv[1] + "/saved"), tf.constant(np.load(sys.argv[1] + "/x.npy"))
with tf.GradientTape() as tape:
    tape.watch(x)
    y = model.serve(x)
np.savez(sys.argv[1] + "/results", y=y, dx=tape.gradient(y, x))
assert sum(chanwise.counters().values()) >= 4
"""


def test_weights_and_whole_models_are_saved_and_loaded(tmp_path):
    stock, ours = network(keras.layers.DepthwiseConv2D), network(ct.DepthwiseConv2D)
    stock.set_weights([weight + 0.1 for weight in stock.get_weights()])
    stock.save_weights(tmp_path / "stock.weights.h5")
    ours.load_weights(tmp_path / "stock.weights.h5")
    (x,) = normal((3, 12, 12, 1), dtype=tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = stock(x)
    dx = tape.gradient(y, x)

    ours.save(tmp_path / "ours.keras")
    with kernels_run(2):
        assert_close([keras.saving.load_model(tmp_path / "ours.keras")(x)], [y], 1e-5)
    ours.export(tmp_path / "saved", verbose=False)
    np.save(tmp_path / "x.npy", x)
    subprocess.run([sys.executable, "-c", LOADER, tmp_path], check=True)
    assert_close(np.load(tmp_path / "results.npz").values(), [y, dx], 1e-5)


def test_the_manuals_examples_run():
    page = Path(__file__).parents[2] / "docs/operators/tensorflow.md"
    blocks, names = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), {}
    for block in blocks:
        exec(block, names)
    assert names["dw"].shape == (13, 13, 16, 1)
    assert all(f"`{name}`" in (page.parents[1] / "api.md").read_text() for name in ct.__all__)
