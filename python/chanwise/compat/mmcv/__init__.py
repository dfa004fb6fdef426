"""Stands in for the correlation layer of mmcv, and for nothing else of it."""

from chanwise.compat.mmcv.ops.correlation import Correlation

__all__ = ["Correlation"]
