"""Stock PyTorch against enable(), on random convolutions of every kind: values, strides, gradients and errors.

`python torch/test_differential.py DEVICE FIRST LAST` runs those seeds, and prints each case that differs.
"""

import contextlib
import dataclasses
import random
import sys
import warnings
from collections import Counter

import chanwise.torch as cw
import pytest
import torch
from support import counting

DTYPES = [torch.float32] * 3 + [torch.float64, torch.float16, torch.bfloat16]


@dataclasses.dataclass
class Spec:
    shape: list
    dtype: torch.dtype
    placement: str

    def make(self, rng, device):
        """Small integers, whose sums every order of adding gives alike."""
        rank = len(self.shape)
        order = {"last": [0, *range(2, rank), 1][:rank], "shuffled": rng.sample(range(rank), rank)}
        strides = torch.empty_permuted(self.shape, order.get(self.placement.split()[0], [*range(rank)])).stride()
        if "gaps" in self.placement:
            strides = [2 * stride for stride in strides]
        if "broadcast" in self.placement:
            strides = [stride * rng.randrange(2) for stride in strides]
        span = 2 + sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, strides, strict=True))
        generator = torch.Generator().manual_seed(rng.randrange(2**31))
        values = torch.randint(-1, 2, (span,), generator=generator) * torch.randint(2, (span,), generator=generator)
        return values.to(device, self.dtype).as_strided(self.shape, strides, int("gaps" in self.placement))


def placement(rng):
    return rng.choice(
        ["first", "last"] * 4 + ["shuffled", "first gaps", "last gaps", "first broadcast", "last broadcast"]
    )


@dataclasses.dataclass
class Case:
    x: Spec
    w: Spec
    bias: Spec | None
    stride: list
    padding: list
    dilation: list
    transposed: bool
    output_padding: list
    groups: int
    mask: list
    library: bool  # whether cuDNN or oneDNN is on


def draw(rng):
    rank = rng.choice([1, 2, 2, 2, 3])
    groups, per_group = rng.choice([1, 2, 3, 8, 16]), rng.choice([1, 1, 1, 1, 2, 3])
    multiplier, transposed, dtype = rng.choice([1, 1, 1, 2]), rng.random() < 0.2, rng.choice(DTYPES)
    taps = [rng.choice([1, 2, 3, 3, 5][: 7 - rank]) for _ in range(rank)]
    # oneDNN's weight gradient overruns a buffer where a single tap has a stride.
    stride, dilation = [rng.choice([1, 1, min(max(taps), 2)])] * rank, [rng.choice([1, 1, 1, 2])] * rank
    sizes = [rng.choice([1, 1, 2, 5, 8, 9][: 7 - rank]) for _ in range(rank)]
    if rank == 3 and sizes[-1] == 1:  # with a stride, PyTorch's CUDA kernel can fault
        stride = [1] * rank
    # oneDNN can crash where a window lies wholly in the padding.
    padding = [rng.choice([0, (tap - 1) // 2, tap - 1, tap - 1]) for tap in taps]
    if not transposed and rng.random() < 0.95:
        needed = (dilation[0] * (tap - 1) + 1 - 2 * pad for tap, pad in zip(taps, padding, strict=True))
        sizes = list(map(max, sizes, needed))
    filters = [groups * per_group, multiplier] if transposed else [groups * multiplier, per_group]
    case = Case(
        x=Spec([rng.choice([0, *[1, 2, 3] * 4, 17]), groups * per_group, *sizes], dtype, placement(rng)),
        w=Spec(filters + taps, dtype, placement(rng)),
        bias=Spec([groups * multiplier], dtype, rng.choice(["first", "first gaps"])) if rng.random() < 0.5 else None,
        stride=stride,
        padding=padding,
        dilation=dilation,
        transposed=transposed,
        output_padding=[rng.randrange(max(stride[0], dilation[0])) * transposed for _ in range(rank)],
        groups=groups,
        mask=[rng.random() < 0.8 for _ in range(3)],
        library=rng.random() < 0.9,
    )
    if rng.random() < 0.15:
        spoil(case, rng)
    return case


def spoil(case, rng):
    """Makes one thing unusual, and most often invalid."""
    operand = rng.choice([one for one in (case.x, case.w, case.bias) if one])
    match rng.randrange(6):
        case 0:
            operand.dtype = rng.choice([*DTYPES, torch.int64, torch.int8, torch.bool])
        case 1:
            for one in filter(None, (case.x, case.w, case.bias)):
                one.dtype = torch.bool if case.groups % 2 else torch.int32
        case 2:
            operand.shape[rng.randrange(len(operand.shape))] = 0 if operand is case.x else 7
        case 3:
            operand.shape.append(1)
        case 4:
            case.groups = rng.choice([-1, 0, case.groups + 1])
        case 5:
            name = rng.choice(["stride", "padding", "dilation"])
            values = getattr(case, name)
            zeros = [0 if name != "dilation" else -1] * len(values)  # PyTorch's CUDA kernels fault on a dilation of 0
            setattr(case, name, rng.choice([[-1], zeros, values[:1], [*values, 1, 1]]))


def outcome(case, seed, device):
    """The output and the gradients that were reached, and the error that ended the run."""
    rng, results = random.Random(seed), []
    operands = [spec and spec.make(rng, device) for spec in (case.x, case.w, case.bias)]
    wanted = [one for one, wants in zip(operands, case.mask, strict=True) if wants and one is not None]
    leaves = [one.requires_grad_() for one in wanted if one.is_floating_point()]
    options = case.stride, case.padding, case.dilation, case.transposed, case.output_padding, case.groups
    try:
        results.append(y := torch.convolution(*operands, *options))
        if leaves:
            results += torch.autograd.grad(y, leaves, Spec(list(y.shape), y.dtype, placement(rng)).make(rng, device))
    except Exception as error:
        return results, (type(error), str(error))
    return results, None


@contextlib.contextmanager
def library(is_on):
    usual = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
    torch.backends.cudnn.enabled = torch.backends.mkldnn.enabled = is_on
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled = usual


def compare(seed, device):
    """Asserts that both agree on this seed's case, and tells who ran it."""
    case = draw(random.Random(seed))
    with library(case.library):
        stock, stock_error = outcome(case, seed, device)
        with cw.enabled(), counting() as calls:
            ours, our_error = outcome(case, seed, device)
    assert our_error == stock_error, f"seed {seed}: {our_error}, but stock has {stock_error}: {case}"
    strides, stock_strides = ([one.stride() for one in results] for results in (ours, stock))
    assert strides == stock_strides, f"seed {seed}: strides {strides}, but stock has {stock_strides}: {case}"
    if device == "cpu" and case.library and case.x.dtype.itemsize == 2 and not stock_error:
        # On tiny images, oneDNN's 16-bit weight gradients hold stray memory. PyTorch's own kernels judge ours.
        with library(False):
            stock = stock[:1] if "torch" in calls else outcome(case, seed, device)[0]
    # cuDNN's transforms round even sums of integers.
    torch.testing.assert_close(ours[: len(stock)], stock, rtol=0.01, atol=0.01, msg=lambda text: f"seed {seed}: {text}")
    if stock_error:
        return "invalid"
    is_depthwise = case.x.shape[1] == case.groups and case.x.shape[0] > 0
    return "other" if not is_depthwise else "handed back" if "torch" in calls else "taken"


@pytest.mark.parametrize("part", range(4))
def test_enable_changes_nothing(part, device):
    count = 500 if device == "cpu" else 40  # a GPU compiles kernels for most
    kinds = Counter(compare(seed, device) for seed in range(part * count, (part + 1) * count))
    assert kinds["taken"] > kinds["handed back"] and kinds["invalid"] > 0 and kinds["other"] > 0, kinds


if __name__ == "__main__":
    kinds = Counter()
    for seed in range(*map(int, sys.argv[2:])):
        try:
            kinds[compare(seed, sys.argv[1])] += 1
        except AssertionError as difference:
            kinds["different"] += 1
            print(difference, flush=True)
    print(dict(kinds))
    sys.exit(kinds["different"] > 0)
