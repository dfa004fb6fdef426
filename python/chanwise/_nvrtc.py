"""Tells the runtime where NVIDIA's wheels put NVRTC."""

import os
import sys

from chanwise import _core

_WHEEL_FOLDERS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib")  # CUDA 13, CUDA 12


def add_wheel_folders() -> None:
    """Only joins strings: the runtime looks into the folders when it first needs a kernel."""
    for entry in sys.path:
        # A relative entry would make the library that gets loaded depend on the working directory.
        if isinstance(entry, str) and os.path.isabs(entry):
            for folder in _WHEEL_FOLDERS:
                _core.add_nvrtc_folder(os.fsencode(os.path.join(entry, folder)))
