"""Depthwise convolution for TensorFlow and Keras. Import it before you load a SavedModel that uses it."""

from chanwise.tensorflow._depthwise import depthwise_conv2d
from chanwise.tensorflow._layer import DepthwiseConv2D

__all__ = ["DepthwiseConv2D", "depthwise_conv2d"]
