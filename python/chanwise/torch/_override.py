"""Switches the kernels of python/bindings/torch in and out of PyTorch's dispatcher."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from chanwise import _core
from chanwise.torch._jit_trace import trace_convolution


def enable() -> None:
    """From now on, runs every convolution of this process on chanwise if it has a fast kernel for it.

    PyTorch's dispatcher must not change while it is in use, so call this and `disable` while no other thread runs a
    convolution.
    """
    _prepare()
    _core.install_torch_override()


def disable() -> None:
    """Gives PyTorch its own kernels back."""
    _core.remove_torch_override()


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Enables chanwise within a `with` block, which should include the backward pass, and then restores the state."""
    restore = enable if _core.has_torch_override() else disable
    enable()
    try:
        yield
    finally:
        restore()


@functools.cache
def _prepare() -> Any:
    """Defines the operators that tell the override why a call failed in PyTorch's own kernel, and readies tracing.

    The cache keeps the libraries, and so the registrations, alive.
    """
    library: Any = torch.library.Library("chanwise", "FRAGMENT")
    for name in ("convolution", "convolution_backward"):
        operator = getattr(torch.ops.aten, name).default
        arguments = str(operator._schema).removeprefix(f"aten::{name}").split(" -> ")[0]
        repeater = library.define(f"_error_of_{name}{arguments} -> str")
        kernel = functools.partial(_error_of, torch.library.get_kernel(operator, "CPU"))
        library.impl(repeater, kernel, "CompositeExplicitAutograd", with_keyset=True)

    # PyTorch warns of the first kernel in a process that replaces another, and from C++ it would print that. So let the
    # first be one that we register from Python, where the warning can be caught.
    aten: Any = torch.library.Library("aten", "IMPL")
    tracer = torch._C._dispatch_key_parse("Tracer")
    kernel = functools.partial(trace_convolution, torch.library.get_kernel("aten::convolution", tracer))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        aten.impl("convolution", kernel, "Tracer", with_keyset=True)
    return library, aten


def _error_of(stock_kernel: Any, keys: Any, *arguments: Any) -> str:
    try:
        stock_kernel.call_boxed(keys, *arguments)
    except Exception as error:
        return str(error)
    return "PyTorch's convolution failed, but not when it was repeated. PyTorch has logged the cause."
