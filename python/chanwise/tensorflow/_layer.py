"""The Keras layer."""

from typing import Any

import keras

from chanwise.tensorflow._depthwise import depthwise_conv2d


@keras.saving.register_keras_serializable("chanwise")
class DepthwiseConv2D(keras.layers.DepthwiseConv2D):  # type: ignore[misc]
    """`keras.layers.DepthwiseConv2D`, with the same arguments and weights."""

    def call(self, inputs: Any) -> Any:
        if keras.backend.backend() != "tensorflow":
            return super().call(inputs)
        is_last = self.data_format == "channels_last"
        strides, layout = ((1, *self.strides, 1), "NHWC") if is_last else ((1, 1, *self.strides), "NCHW")
        y = depthwise_conv2d(inputs, self.kernel, strides, self.padding.upper(), layout, self.dilation_rate)
        if self.use_bias:
            y += keras.ops.reshape(self.bias, (-1,) if is_last else (-1, 1, 1))
        return y if self.activation is None else self.activation(y)
