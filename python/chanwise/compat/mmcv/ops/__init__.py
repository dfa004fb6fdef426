"""The place where mmcv has the layer."""

from chanwise.compat.mmcv.ops.correlation import Correlation

__all__ = ["Correlation"]
