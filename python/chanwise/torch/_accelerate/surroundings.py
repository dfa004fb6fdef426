"""What, around a call or inside a module, needs the user's own code to run."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils._device import DeviceContext

from chanwise.torch._ops.transforms import is_transformed

HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def modules_of(module: nn.Module) -> list[nn.Module]:
    """Itself, and then all within it. Some models keep a list of their own under the name `modules`."""
    return list(nn.Module.modules(module))


def is_unusual() -> bool:
    """Whether a tracer, a transform or a mode is watching the operators that run."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch.compiler.is_compiling()
        or is_fx_symbolic_tracing()
        or is_transformed()
        or (torch._C._is_torch_function_mode_enabled() and not _only_sets_the_device())
    )


def _only_sets_the_device() -> bool:
    return all(isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack())


def is_compiled(module: nn.Module, ours: type) -> bool:
    """Whether TorchScript or `torch.compile` already runs it."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    call = vars(module).get("_compiled_call_impl")
    return isinstance(module, (torch.jit.ScriptModule, getattr(dynamo, "OptimizedModule", ()))) or not (
        call is None or isinstance(call, ours)
    )


def global_hooks() -> list[Any]:
    return [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]


def hooks_of(modules: Sequence[nn.Module]) -> Any:
    """The first dictionary with hooks that a call of one of these would run, or None."""
    tables = global_hooks() if modules else []
    tables += [getattr(module, name) for module in modules for name in HOOKS]
    return next(filter(None, tables), None)


def own_code_in_checkpoint() -> set[Any]:
    """A set that lasts from a checkpoint's forward pass to its recomputation, and is new and empty elsewhere.

    Both must save the same tensors, even if a hook has gone in between. So it notes the modules that ran no graph.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return set()
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    frame = cells["frame"].cell_contents if "frame" in cells else cells["target_frame_ref"].cell_contents()
    noted: set[Any] = vars(frame).setdefault("chanwise_own_code", set())
    return noted
