"""Tells the runtime where wheels put NVRTC, HIP and hipRTC."""

import os
import sys

from chanwise import _core

# CUDA 13, CUDA 12, AMD's own wheels, and a ROCm build of PyTorch.
_WHEEL_FOLDERS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib", "_rocm_sdk_core/lib", "torch/lib")


def add_wheel_folders() -> None:
    """Only joins strings: the runtime looks into the folders when it first needs a kernel."""
    for entry in sys.path:
        # A relative entry would make the library that gets loaded depend on the working directory.
        if isinstance(entry, str) and os.path.isabs(entry):
            for folder in _WHEEL_FOLDERS:
                _core.add_library_folder(os.fsencode(os.path.join(entry, folder)))
