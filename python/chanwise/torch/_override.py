"""Switches the convolution kernels of adapters/torch on and off."""

import contextlib
import dataclasses
import functools
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from chanwise import _core
from chanwise.torch._accelerate import inductor


@dataclasses.dataclass(eq=False)
class _Block:
    was_on: bool


_lock = threading.Lock()
_blocks: list[_Block] = []  # those that are open in any thread, the oldest first
# A child must not inherit the lock from a thread that it lacks.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def enable() -> None:
    """From now on, runs this process's depthwise convolutions on chanwise, and gives `torch.compile` its fusions."""
    with _lock:
        _switch(True)


def disable() -> None:
    """From now on, leaves every convolution to PyTorch."""
    with _lock:
        _switch(False)


def enabled() -> contextlib._GeneratorContextManager[None]:
    """Enables chanwise within a `with` block, which should include the backward pass, and then restores the state.

    Where the blocks of several threads overlap, it stays enabled until the last of them ends.
    """
    return switched(True)


@contextlib.contextmanager
def switched(on: bool) -> Iterator[None]:
    with _lock:
        block = _Block(_core.has_torch_override())
        _switch(on)
        _blocks.append(block)
    try:
        yield
    finally:
        with _lock:
            if later := _blocks[_blocks.index(block) + 1 :]:
                later[0].was_on = block.was_on
            else:
                _switch(block.was_on)
            _blocks.remove(block)


def _switch(on: bool) -> None:
    _core.switch_torch_override(on and _is_installed())
    inductor.follow_switch()


@functools.cache
def _is_installed() -> bool:
    # PyTorch warns of the first kernel in a process that replaces another, and from C++ it would print that. So let the
    # first be one that we register from Python, where the warning can be caught.
    library: Any = torch.library.Library("chanwise_scratch", "DEF")
    name = library.define("nothing() -> ()")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            library.impl(name, lambda: None, "CPU", allow_override=True)
    if not (is_installed := _core.install_torch_override()):
        warnings.warn(f"enable() does nothing in PyTorch {torch.__version__}: it needs a newer chanwise", stacklevel=4)
    return is_installed
