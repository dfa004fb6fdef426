"""A remembered decision is made anew whenever anything that it may go by has changed."""

import contextlib

import pytest
import torch
from chanwise.torch._ops import decisions
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode


@pytest.fixture
def number():
    """Gives each decision that is made a new number."""
    made = iter(range(1000))
    return decisions.remembered(lambda *_: next(made))


def distinct_calls(device):
    x = torch.zeros(2, 3, device=device)
    tensors = x, x.half(), x[:1], x[None], x.T.contiguous().T, torch.nn.Parameter(x)
    options = None, False, True, 0, 1, 1.0, "", "1", (), (1,), [1], (1.0,), (1, 1)
    return [(), ((1,), 1), (x, None), (None, x), *((one,) for one in tensors + options)]


def test_each_kind_of_call_is_decided_once(number, device):
    for _ in range(2):
        calls = distinct_calls(device)
        assert [number(*call) for call in calls] == list(range(len(calls)))
    assert (number(torch.zeros(2, 3)) < len(calls)) == (device == "cpu")


def test_autocast_and_function_modes_count(number):
    states = (
        contextlib.nullcontext,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autocast("cpu", torch.float16),
        BaseTorchFunctionMode,
    )
    for expected, state in 2 * list(enumerate(states)):
        with state():
            assert number() == expected


class Subclass(torch.Tensor):
    pass


def test_nothing_is_remembered_of_unusual_calls(number):
    x = torch.zeros(2)
    for value in x.as_subclass(Subclass), x.to_sparse(), x.to("meta"), 1 << 70, ((1,),), "\ud800", object():
        assert number(value) != number(value)
    with FlopCounterMode(display=False):
        assert number(x) != number(x)


def test_it_forgets_rather_than_grow(number, monkeypatch):
    monkeypatch.setattr(decisions, "_MOST_ANSWERS", 2)
    assert [number(one) for one in "abacca"] == [0, 1, 0, 2, 2, 3]
