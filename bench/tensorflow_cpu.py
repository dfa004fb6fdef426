"""Times a depthwise layer's forward pass and whole step beside TensorFlow's own operator, on the CPU in float32."""

import functools
from collections.abc import Callable
from typing import Any

import chanwise
import chanwise.tensorflow as ct
import tensorflow as tf
from chanwise._bench.machines import wall_us

LAYERS = [(8, 56, 144, 3), (8, 56, 96, 7), (4, 28, 192, 13), (4, 56, 96, 13), (2, 28, 256, 29), (2, 56, 128, 31)]


def times_us(convolve: Callable[..., Any], batch: int, side: int, channels: int, taps: int) -> list[float]:
    x, w = tf.random.normal((batch, side, side, channels)), tf.random.normal((taps, taps, channels, 1))
    forward = functools.partial(convolve, strides=[1, 1, 1, 1], padding="SAME")

    def step(x: Any, w: Any) -> Any:
        y = forward(x, w)
        return tf.gradients(y, [x, w], y)

    return [wall_us(functools.partial(tf.function(function), x, w)) for function in (lambda x, w: forward(x, w), step)]


def main() -> None:
    print(
        f"{f'TensorFlow {tf.__version__}, microseconds':36}{'forward':>10}{'chanwise':>10}{'step':>10}{'chanwise':>10}"
    )
    for layer in LAYERS:
        with tf.device("CPU"):
            times = zip(times_us(tf.nn.depthwise_conv2d, *layer), times_us(ct.depthwise_conv2d, *layer), strict=True)
        label = "{0}x{1}x{1}x{2}, {3}x{3}".format(*layer)
        print(f"{label:36}", *(f"{time:9.0f}" for pair in times for time in pair), flush=True)
    print("ran:", chanwise.counters())


if __name__ == "__main__":
    main()
