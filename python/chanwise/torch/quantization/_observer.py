"""Finds the range of each channel of an activation from the data that passes."""

from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import torch
from torch import Tensor, nn

from chanwise._options.choices import check_choice
from chanwise.torch import _stored
from chanwise.torch.quantization._float32 import KeepsFloat32
from chanwise.torch.quantization._rounding import TINY, Grid

ObserverKind: TypeAlias = Literal["recent", "moving_average", "min_max"]
_WEIGHT_OF_A_STEP = 0.1
_STEPS_OF_A_WINDOW = 32  # "recent" covers the last full window and the present one
_SHARE_OF_SAMPLES_KEPT = {"recent": 1 - 1 / _STEPS_OF_A_WINDOW, "moving_average": 0.0, "min_max": 1.0}  # by a step
_UNKNOWN_REACH = 4.0  # of a tensor that was all zeros: enough for a normalised one


class Statistics(NamedTuple):
    reach: Tensor  # (2, channels): how far the values go below 0, and above it
    mean: Tensor
    samples: Tensor  # how many values of a channel these come from

    def grid(self) -> Grid:
        """With room for data that was not seen, which is the more the fewer values were.

        A narrow channel may just have been quiet, so it also widens towards the layer's average, and further if it
        rarely fired. One that was always 0 gets the range of the whole tensor.
        """
        # bench/int8_accuracy.py's networks clip with less room, and round coarsely with more. A prepared model saves
        # extremes, not scales, so these numbers are part of its format.
        doubt, width = self.samples.rsqrt(), self.reach.sum(0)
        headroom, widening = (1 + 30 * doubt).clamp(1.1, 1.5), (1 + 100 * doubt).clamp(max=3)
        # Without negative values, this is at least 1 over the share of them that were not 0.
        rarity = (width / self.mean.abs().clamp(min=TINY)).where(self.reach[0] == 0, 0)
        widened = self.reach.mean(1, keepdim=True).minimum(width * widening.maximum(rarity.sqrt() / 2))
        whole = self.reach.amax(1, keepdim=True)
        whole = whole.where(whole.any(), _UNKNOWN_REACH)
        reach = widened.maximum(headroom * self.reach).where(width > 0, headroom * whole)
        return Grid.over(-reach[0], reach[1])


class Observer(KeepsFloat32):
    """Follows the extremes and the mean of each channel, in training mode only. NaN and Inf count as 0."""

    _version = 2
    _float32 = ("min", "max", "mean", "window", "samples", "seen")
    min: Tensor
    max: Tensor
    mean: Tensor
    samples: Tensor
    window: Tensor  # the reach within the present window, which for a moving average is one step
    # 0, then 1. In a moving average of the state it is the share that had data, and so undoes the pull of the zeros
    # that the other buffers began with.
    seen: Tensor
    batches: Tensor
    _calls_in_step: int | None = None  # None outside a call of the model, where each call is a step
    _is_known_to_have_data = False  # spares each call a wait for the GPU

    def __init__(self, kind: ObserverKind, device: torch.device, channels: int = 1) -> None:
        """With one channel, it takes tensors of any shape as a whole."""
        super().__init__()
        self.kind = check_choice("observer", kind, get_args(ObserverKind))
        for name, shape in zip(self._float32, [(channels,)] * 3 + [(2, channels), (), ()], strict=True):
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32, device=device))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64, device=device))

    def forward(self, x: Tensor) -> Statistics:
        """What to round `x` by. As in a batch norm, those are its own statistics in training, and else the stored ones.

        So no call depends on an earlier one, and a checkpoint recomputes the same values.
        """
        if not self.training or x.numel() == 0:
            return self._stored()
        x = x.detach()
        finite = x.nan_to_num(0, 0, 0)
        axes = [axis for axis in range(x.ndim) if axis != 1 or self.min.numel() == 1]
        reach = torch.stack([-finite.amin(axes), finite.amax(axes)]).float().clamp(min=0).view(2, -1)
        mean = finite.mean(axes, dtype=torch.float32).view(-1)
        own = Statistics(reach, mean, mean.new_full((), x.numel() // mean.numel()))
        if not _is_recomputing():
            self._record(own, has_numbers=reach.any() | x[(0,) * x.ndim].isfinite())
        return own

    def scale(self) -> Tensor:
        return self._stored().grid().scale

    def extra_repr(self) -> str:
        return repr(self.kind)

    def _stored(self) -> Statistics:
        share = self.seen.clamp(min=TINY)
        return Statistics(torch.stack([-self.min, self.max]) / share, self.mean / share, self.samples / share)

    def _record(self, own: Statistics, has_numbers: Tensor) -> None:
        (reach, mean, samples), window = self._stored(), self.window / self.seen.clamp(min=TINY)
        if not self._calls_in_step:
            if self.kind == "moving_average":  # the step begins as one of zeros, which each of its calls then widens
                reach, window = reach * (1 - self._weight(self.batches + 1) * has_numbers), torch.zeros_like(window)
            elif self.kind == "recent":
                is_full = (self.batches % _STEPS_OF_A_WINDOW == 0) & has_numbers
                reach, window = window.where(is_full, reach), window.masked_fill(is_full, 0)
            samples = samples * _SHARE_OF_SAMPLES_KEPT[self.kind]
            self.batches.add_(has_numbers)
        wider = window.maximum(own.reach)
        if self.kind == "moving_average":
            reach = reach + self._weight(self.batches) * (wider - window)
        else:
            reach = reach.maximum(own.reach)
        self.min.copy_(-reach[0])
        self.max.copy_(reach[1])
        self.mean.copy_(mean.lerp(own.mean, has_numbers / self.batches.clamp(1, _STEPS_OF_A_WINDOW).float()))
        self.samples.copy_(samples + own.samples * has_numbers)
        self.window.copy_(wider)
        self.seen.copy_(self.seen.logical_or(has_numbers))
        self._is_known_to_have_data = True
        if self._calls_in_step is not None:
            self._calls_in_step += 1

    @staticmethod
    def _weight(step: Tensor) -> Tensor:
        return torch.where(step > 1, _WEIGHT_OF_A_STEP, 1.0)

    def _has_data(self) -> bool:
        if not self._is_known_to_have_data:
            self._is_known_to_have_data = bool(self.seen)
        return self._is_known_to_have_data

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        _stored.upgrade_observer_state(state_dict, prefix, len(self.min))
        super()._load_from_state_dict(state_dict, prefix, *others)
        self._is_known_to_have_data = not self.seen.is_meta and bool(self.seen)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state["_pickled_version"] == 1:
            _stored.upgrade_observer_state(self._buffers, "", 1)


def mark_steps(model: nn.Module) -> None:
    """Makes a call of `model` one step of its observers, however often their layers run in it."""
    model.register_forward_pre_hook(_begin_step)
    model.register_forward_hook(_end_step, always_call=True)


def unmark_steps(model: nn.Module) -> None:
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (_begin_step, _end_step)]:
                del hooks[key]
                module._forward_hooks_always_called.pop(key, None)


# A pickled model holds these two hooks by their module and name, so both must stay.
def _begin_step(model: nn.Module, *_: Any) -> None:
    _set_calls(model, 0)


def _end_step(model: nn.Module, *_: Any) -> None:
    _set_calls(model, None)


def _set_calls(model: nn.Module, calls: int | None) -> None:
    for module in model.modules():
        if isinstance(module, Observer) and module.training:
            module._calls_in_step = calls


def _is_recomputing() -> bool:
    """Whether a checkpoint runs this forward pass again, inside the backward one."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
