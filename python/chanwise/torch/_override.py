"""Switches the convolution kernels of adapters/torch on and off."""

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from chanwise import _core
from chanwise.torch._jit_trace import trace_convolution


@dataclasses.dataclass(eq=False)
class _Block:
    was_on: bool


_lock = threading.Lock()
_blocks: list[_Block] = []  # those that are open in any thread, the oldest first


def enable() -> None:
    """From now on, runs every convolution of this process on chanwise if it has a fast kernel for it."""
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
    _core.switch_torch_override(on and _install() is not None)


@functools.cache
def _install() -> Any:
    """Returns the library, which the cache keeps alive with its registrations, or None if this PyTorch will not do."""
    # PyTorch warns of the first kernel in a process that replaces another, and from C++ it would print that. So let the
    # first be one that we register from Python, where the warning can be caught.
    aten: Any = torch.library.Library("aten", "IMPL")
    tracer = torch._C._dispatch_key_parse("Tracer")
    kernel = functools.partial(trace_convolution, torch.library.get_kernel("aten::convolution", tracer))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        aten.impl("convolution", kernel, "Tracer", with_keyset=True)
    if _core.install_torch_override():
        return aten
    warnings.warn(f"enable() does nothing in PyTorch {torch.__version__}, which needs a newer chanwise", stacklevel=4)
    return None
