"""Stands in for the causal-conv1d package, for any width, channel count and view, on the CPU too."""

from chanwise.compat._install import CAUSAL_CONV1D_RELEASE
from chanwise.compat.causal_conv1d import cpp_functions  # noqa: F401  (the original's import brings it too)
from chanwise.compat.causal_conv1d.causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]
__version__ = CAUSAL_CONV1D_RELEASE
