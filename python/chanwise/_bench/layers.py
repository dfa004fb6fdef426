"""Finds the depthwise convolutions that a PyTorch model runs."""

import contextlib
import difflib
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from chanwise._arrays.call import is_channels_last
from chanwise._bench.cases import Case, passes_of
from chanwise._options.problem_line import Fields, line_of
from chanwise.torch._ops.depthwise import SAME, TRANSPOSED


class _Recorder(TorchDispatchMode):
    """It sees convolutions below autocast and whatever called them, as `enable()` does."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.modules: list[str] = []  # those that are running, the innermost last
        self.calls: list[tuple[str, Fields]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        module = self.modules[-1] if self.modules else ""
        if func is torch.ops.aten.convolution.default and args[0].shape[1] == args[-1] and args[0].numel() > 0:
            self.calls.append((module, _fields_of(*args)))
        elif func is torch.ops.chanwise._depthwise_conv.default and args[0].numel() > 0:
            self.calls.append((module, _fields_of_ours(*args)))
        return result

    def enter(self, name: str, *_: Any) -> None:
        self.modules.append(name)

    def leave(self, *_: Any) -> None:
        self.modules.pop()


def _fields_of(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, *options: Any) -> Fields:
    stride, padding, dilation, transposed, output_padding, groups = options
    return {
        "": "depthwise",
        "input": x.shape,
        "filter": w.shape[2:],
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "multiplier": w.shape[0] * w.shape[1] // groups,
        "bias": "no" if bias is None else "yes" if bias.ndim == 1 else "full",
        "dtype": str(x.dtype).removeprefix("torch."),
        "layout": "last" if is_channels_last(x.shape, x.stride()) else "first",
    } | ({"transposed": "yes", "output_padding": output_padding} if transposed else {})


def _fields_of_ours(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, *options: Any) -> Fields:
    residual, labels, _, window, form, activation = options[:6]
    stride, dilation, befores, afters, output_padding = (window[field::5] for field in range(5))
    transposed = form == TRANSPOSED
    ends = [f"{before}:{after}" for before, after in zip(befores, afters, strict=True)]
    return _fields_of(x, w, bias, stride, befores, dilation, transposed, output_padding, x.shape[1]) | {
        "padding": "same" if befores[0] == SAME else ends,
        "padding_mode": "zeros" if transposed else form,
        "residual": "no" if residual is None else "yes",
        "activation": activation,
        "labels": None if labels is None else str(labels.dtype).removeprefix("torch."),
    }


def layers_of(
    model: torch.nn.Module, arguments: tuple[Any, ...], training: bool, change: Callable[[Fields], Fields] = dict
) -> list[Case]:
    """Runs the model once, on copies of its buffers and arguments. Equal layers make one case, named as the first."""
    recorder = _Recorder()
    with contextlib.ExitStack() as hooks, torch.inference_mode(False), torch.no_grad():
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(recorder.enter, name)))
            hooks.enter_context(module.register_forward_hook(recorder.leave))
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        copies = tree_map_only(torch.Tensor, torch.clone, arguments)
        with recorder:
            torch.func.functional_call(model, buffers, copies)
    names: dict[str, list[str]] = {}
    for name, fields in recorder.calls:
        names.setdefault(line_of(change(fields)), []).append(name)
    return [Case(passes_of(line)[: None if training else 1], same[0], len(same)) for line, same in names.items()]


def timm_layers(name: str, batch: int, dtype: str, layout: str) -> list[Case]:
    """At the image size that the model was made for."""
    timm = importlib.import_module("timm")
    # Checking the name also keeps timm from reading it as an address to fetch from.
    if name not in timm.list_models():
        similar = difflib.get_close_matches(name.lower(), timm.list_models())
        raise ValueError(f"timm has no model {name!r}" + (f"; it has {', '.join(similar)}" if similar else ""))
    model = timm.create_model(name).eval()

    def change(fields: Fields) -> Fields:
        images, *rest = fields["input"]
        return fields | {"input": (images * batch, *rest), "dtype": dtype, "layout": layout}

    if not (cases := layers_of(model, (torch.zeros(1, *model.pretrained_cfg["input_size"]),), True, change)):
        raise ValueError(f"{name} has no depthwise convolution")
    return cases
