"""The jobs that time single operators."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import chanwise.torch as cw
import torch
import torch.nn.functional as F
from chanwise import _core
from chanwise._bench.cases import Case, passes_of
from chanwise._bench.machines import machine_for
from chanwise._bench.measure import Bench
from chanwise._bench.peer import gpu_us
from chanwise._bench.plain import expression_of, regrouped_filters
from chanwise._options.problem_line import Fields, fields_of, line_of, pass_of
from torch import Tensor

from _tables.rows import LAYERS, OPERATOR_LINES, OVERHEAD
from _tables.scheduler import Job
from _tables.timing import Cell, Setup, compiled, require_chanwise, wall_us


def _fields(setup: Setup, line: str) -> Fields:
    fields = fields_of(_core.parse_problem(line))
    if setup.small:
        batch, channels, *sizes = map(int, fields["input"].split("x"))
        fields["input"] = "x".join(map(str, [min(batch, 2), min(channels, 8), *(min(size, 12) for size in sizes)]))
    return fields


# Depthwise convolutions, as `chanwise bench` times them


def _layers(setup: Setup, lines: list[str]) -> Iterator[Cell]:
    gpu = 0 if setup.device == "cuda" else None
    cases = {line: Case(passes_of(line_of(_fields(setup, line)))) for line in lines}
    problems = [problem for case in cases.values() for problem in case.problems]
    if gpu is not None:
        for problem in problems:
            _core.compile_ahead(problem, gpu, False)
        for problem in problems:
            _core.Plan(problem, gpu, "", False)

    def timed() -> Iterator[Cell]:
        bench = Bench(machine_for(gpu), allow_split=False)
        yield "rates", "", {"bytes": bench.rates.bytes, "multiply_adds": bench.rates.multiply_adds}
        for line, case in cases.items():
            times = {pass_of(result.problem): result.times for result in bench.measure_all(case)}
            if None in times.values():
                raise RuntimeError(f"wrong result: {line}")
            yield line, "chanwise", {name: one.ours_us for name, one in times.items()}
            if theirs := {name: one.peer_us for name, one in times.items() if one.peer_us is not None}:
                yield line, "eager", theirs

    return timed()


# The other operators, forward and backward, as a model calls them


class _Calls(NamedTuple):
    shapes: list[tuple[int, ...]]  # of the operands after the input
    plain: Callable[..., Tensor]
    ours: Callable[..., Tensor]


def _norm(weight: Tensor, bias: Tensor) -> tuple[Any, ...]:
    """The arguments of a batch norm in training."""
    return None, None, weight, bias, True, 0.1, 1e-5


def _calls_of(fields: Fields, shape: tuple[int, ...]) -> _Calls:
    channels = shape[1]
    vector = (channels,)
    match fields[""]:
        case "norm":
            return _Calls(
                [vector] * 2,
                lambda x, *norm: F.relu6(F.batch_norm(x, *_norm(*norm))),
                lambda x, *norm: cw.batch_norm(x, *_norm(*norm), activation="relu6"),
            )
        case "depthwise_block":

            def plain(x: Tensor, w: Tensor, *norms: Tensor) -> Tensor:
                x = F.conv2d(F.relu6(F.batch_norm(x, *_norm(*norms[:2]))), w, padding=1, groups=channels)
                return F.relu6(F.batch_norm(x, *_norm(*norms[2:])))

            def ours(x: Tensor, w: Tensor, *norms: Tensor) -> Tensor:
                before = {"before": _norm(*norms[:2]), "activation_before": "relu6"}
                return cw.depthwise_block(x, w, padding=1, **before, after=_norm(*norms[2:]), activation="relu6")

            return _Calls([(channels, 1, 3, 3), *[vector] * 4], plain, ours)
        case "layer_norm":
            return _Calls(
                [vector] * 2,
                lambda x, *affine: F.layer_norm(x.movedim(1, -1), vector, *affine).movedim(-1, 1),
                cw.layer_norm,
            )
        case "gate":
            return _Calls([(*shape[:2], 1, 1)], lambda x, a: x * a.sigmoid(), lambda x, a: cw.gate(a, x, "sigmoid"))
        case "causal":
            return _Calls(
                [(channels, 4), vector],
                lambda x, w, bias: F.silu(F.conv1d(x, w[:, None], bias, padding=3, groups=channels)[..., :-3]),
                lambda x, w, bias: cw.causal_conv(x, w, bias, activation="silu"),
            )
        case "correlation":
            return _Calls([shape], expression_of(fields, 4), lambda a, b: cw.correlation_sample(a, b, patch_size=9))
        case "sliding_window":
            return _Calls([], expression_of(fields, 4), lambda x: cw.unfold(x, 3, padding=1))
        case "pad":
            return _Calls([], expression_of(fields, 4), lambda x: cw.pad(x, (3, 3, 3, 3), "reflect"))
        case "local_share":
            filters = (1, 3, 3, channels, 3, 3, int(fields["outputs"]))
            return _Calls([filters], expression_of(fields, 4), lambda x, w: cw.local_share(x, w, padding=1))
    raise ValueError(f"no calls for {fields['']}")


def _operator(setup: Setup, row: str, columns: tuple[str, ...]) -> Iterator[Cell]:
    fields = _fields(setup, OPERATOR_LINES[row])
    shape, dtype = tuple(map(int, fields["input"].split("x"))), getattr(torch, fields["dtype"])
    calls = _calls_of(fields, shape)
    functions = {"eager": calls.plain, "chanwise": calls.ours}
    if "compile" in columns:
        functions["compile"] = compiled(calls.plain, threads=1)
    if setup.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # gradients run on the stream that is captured

    def operands(column: str) -> list[Tensor]:
        tensors = [torch.randn(sizes, dtype=dtype, device=setup.device) for sizes in (shape, *calls.shapes)]
        if "layout" in fields:
            tensors[0] = tensors[0].contiguous(memory_format=torch.channels_last)
        if fields[""] in ("norm", "depthwise_block"):  # as under autocast
            tensors = [tensor.float() if tensor.ndim == 1 else tensor for tensor in tensors]
        if fields[""] == "local_share" and column != "chanwise":
            tensors[1] = regrouped_filters(tensors[1], "layout" in fields)
        return [tensor.requires_grad_() for tensor in tensors]

    def step_of(column: str, rotations: int) -> Callable[[int], object]:
        function, sets = functions[column], [operands(column) for _ in range(rotations)]
        gradients = [torch.randn_like(function(*tensors)) for tensors in sets]
        return lambda turn: torch.autograd.grad(function(*sets[turn]), sets[turn], gradients[turn])

    for column in columns:
        step_of(column, 1)(0)
    if "chanwise" in columns:
        require_chanwise()
        tensors = operands("chanwise")
        ours, theirs = (function(*tensors).detach().float() for function in (calls.ours, calls.plain))
        if not (ours.flatten() - theirs.flatten()).norm() < 0.02 * theirs.norm():
            raise RuntimeError(f"the two calls differ: {row}")

    def time_us(column: str) -> float:
        if setup.device == "cpu":
            return wall_us(functools.partial(step_of(column, 1), 0), 0.01)
        rotations = min(machine_for(0).rotations(2 * math.prod(shape) * dtype.itemsize), 8)
        return gpu_us(step_of(column, rotations), rotations)

    return ((row, column, {"us": time_us(column)}) for column in columns)


# CPU overhead


def _overhead(setup: Setup) -> Iterator[Cell]:
    def times(kind: str, column: str) -> dict[str, float]:
        groups = 1 if kind == "dense" else 8
        x, w = (torch.randn(shape, device=setup.device) for shape in ((1, 8, 8, 8), (8, 8 // groups, 3, 3)))
        leaves, dy = (x.clone().requires_grad_(), w.clone().requires_grad_()), torch.randn_like(x)
        conv = cw.conv2d if (kind, column) == ("function", "chanwise") else F.conv2d
        with cw.enabled() if column == "chanwise" and kind != "function" else contextlib.nullcontext():
            return {
                "forward": wall_us(lambda: conv(x, w, None, 1, 1, 1, groups), 0.05),
                "both": wall_us(lambda: torch.autograd.grad(conv(*leaves, None, 1, 1, 1, groups), leaves, dy), 0.05),
            }

    times("function", "chanwise")  # compiles the kernels
    # PyTorch goes first, as some overhead stays after `disable()`.
    return ((kind, column, times(kind, column)) for column in ("eager", "chanwise") for kind in OVERHEAD)


def jobs(setup: Setup) -> Iterator[Job]:
    yield setup.job("layers", "all", 20, _layers, list(LAYERS))
    for row in OPERATOR_LINES:
        yield setup.job("operators", f"{row} eager chanwise", 5, _operator, row, ("eager", "chanwise"))
        yield setup.job("operators", f"{row} compile", 10, _operator, row, ("compile",))
    yield setup.job("overhead", "all", 0, _overhead)
