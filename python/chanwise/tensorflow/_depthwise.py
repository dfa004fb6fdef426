"""`tf.nn.depthwise_conv2d` on chanwise's CPU kernels."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from chanwise._options.choices import check_choice
from chanwise._options.depthwise import form_of
from chanwise._options.geometry import integers, pair_of, positions
from chanwise._options.problem_line import line_of
from chanwise.tensorflow._operator import run_pass


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def depthwise_conv2d(
    input: Any,
    filter: Any,
    strides: Sequence[int],
    padding: str | Sequence[Sequence[int]],
    data_format: str | None = None,
    dilations: Sequence[int] | None = None,
    name: str | None = None,
) -> Any:
    """Takes the arguments of `tf.nn.depthwise_conv2d`, which it calls itself on a GPU and under XLA."""
    with tf.name_scope(name or "depthwise") as scope:
        x = tf.convert_to_tensor(input, name="input")
        w = tf.convert_to_tensor(filter, x.dtype, name="filter")
        if not _runs_on_cpu(x):
            return tf.nn.depthwise_conv2d(x, w, strides, padding, data_format, dilations, scope)
        layout = check_choice("data_format", data_format or "NHWC", ("NHWC", "NCHW"))
        order = [layout.index(axis) for axis in "NCHW"]
        stride = pair_of("strides", _spatial("strides", integers("strides", strides), order, 1), 1)
        dilation = pair_of("dilations", 1 if dilations is None else dilations, 1)
        if max(stride) > 1 and max(dilation) > 1:
            raise ValueError(f"strides must be 1 where dilations are not, but are {strides!r}")
        if isinstance(padding, str):
            ends = None if check_choice("padding", padding, ("SAME", "VALID")) == "SAME" else [(0, 0), (0, 0)]
        else:
            ends = _spatial("padding", [tuple(integers("padding", pair)) for pair in padding], order, (0, 0))
        call = line_of(form_of(stride, "same" if ends is None else ends, dilation, "correlation", "zeros", False, 0))
        shape = _result_shape(x, w, order, stride, dilation, ends)

        sizes = tf.unstack(tf.shape(w), 4)
        checks = []  # a filter for other channels must not pass for one with another multiplier
        if None in (x.shape.with_rank(4)[order[1]], w.shape.with_rank(4)[2]):
            checks = [tf.debugging.assert_equal(tf.shape(x)[order[1]], sizes[2], "filter is for other channels")]
        with tf.control_dependencies(checks):
            filters = tf.reshape(w, [*sizes[:2], 1, sizes[2] * sizes[3]])
        image = "".join(map(str, order))
        y = run_pass(call, {"input": image, "weight": "3201", "output": image}, {"input": x, "weight": filters})
        return tf.ensure_shape(y, shape, scope)


def _runs_on_cpu(x: Any) -> bool:
    """TensorFlow's C interface gives no stream of its GPUs, and XLA cannot compile the operator."""
    if tf.__internal__.get_enclosing_xla_context() is not None:
        return False
    if all(device.device_type == "CPU" for device in tf.config.get_visible_devices()):
        return True
    return bool(tf.DeviceSpec.from_string(tf.identity(x).device).device_type == "CPU")


def _spatial(name: str, values: Sequence[Any], order: Sequence[int], neutral: Any) -> list[Any]:
    """The height's and the width's, of one value for each axis."""
    if len(values) != 4 or any(values[axis] != neutral for axis in order[:2]):
        raise ValueError(f"{name} must have 4 values, with {neutral} for the batch and the channels, but is {values!r}")
    return [values[axis] for axis in order[2:]]


def _result_shape(
    x: Any, w: Any, order: Sequence[int], stride: Sequence[int], dilation: Sequence[int], ends: Any
) -> list[int | None]:
    """As far as it is known before the graph runs."""
    for name, tensor in (("input", x), ("filter", w)):
        if tensor.shape.rank not in (None, 4):
            raise ValueError(f"{name} must have 4 axes, but has shape {tensor.shape}")
    if x.dtype not in (tf.float16, tf.bfloat16, tf.float32, tf.float64):
        raise TypeError(f"input must have a floating-point dtype, but has {x.dtype.name}")
    batch, channels, *pixels = (x.shape.with_rank(4)[axis] for axis in order)
    *taps, inputs, multiplier = w.shape.with_rank(4)
    if None not in (channels, inputs) and channels != inputs:
        raise ValueError(f"input has {channels} channels, but filter is for {inputs}")
    channels = inputs if channels is None else channels
    sizes = [batch, None if None in (channels, multiplier) else channels * multiplier]
    for axis, size in enumerate(pixels):
        if size is None or ends is None:
            sizes.append(size and -(-size // stride[axis]))
        elif taps[axis] is None:
            sizes.append(None)
        elif (count := positions(size + sum(ends[axis]), taps[axis], stride[axis], dilation[axis], 0)) > 0:
            sizes.append(count)
        else:
            raise ValueError(f"a filter of shape {w.shape} does not fit into an input of shape {x.shape}")
    return [sizes[order.index(axis)] for axis in range(4)]
