"""The operators behind `batch_norm`. There is one for each number of norms, as each argument costs CPU time.

Forward, an operator takes F.batch_norm's arguments for each norm, and gives the result, its mean and each norm's
moments. Backward it gives the gradients of each norm's input, weight and bias, and then the residual's. A result that
is not wanted is None.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from chanwise import _core
from chanwise._options.batch_norm import prefixed
from chanwise._options.problem_line import Fields
from chanwise.torch._ops.operators import define, empty_in_layout_of
from chanwise.torch._ops.recipe import Buffer, Recipe

SIDE = 8  # arguments of one norm
_PREFIXES = "", "branch_"

# The bits of `wanted`.
INPUTS, RESIDUAL = 1, 2


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def groups_of(values: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [values[at : at + size] for at in range(0, len(values), size)]


def _empty_result(x: Tensor, on_gpu: bool, parameters: Sequence[torch.dtype | None]) -> Tensor:
    """With the strides of PyTorch's. Only its own GPU kernels keep any order of the axes, and cuDNN does not."""
    suits_cudnn = x.ndim > 2 and x.dtype != torch.bfloat16 and all(one == sum_dtype(x.dtype) for one in parameters)
    if on_gpu and not suits_cudnn:
        return torch.empty_like(x)
    is_plain = not on_gpu and x.is_contiguous()  # whatever the strides of its axes with one element
    return torch.empty_like(x, memory_format=torch.contiguous_format if is_plain else suggest_memory_format(x))


def mean_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return shape[0], shape[1], *[1] * (len(shape) - 2)


def as_matrix(mean: Buffer) -> Buffer:
    """A mean over the pixels, without their axes."""
    return mean.transposed([0, 1])


def _fake_forward(*arguments: Any) -> tuple[Tensor | None, ...]:
    x, _, _, weight, bias, *_, gives_mean = arguments
    y = _empty_result(x, x.is_cuda, [None if one is None else one.dtype for one in (weight, bias)])
    moments = [x.new_empty(4, x.shape[1], dtype=sum_dtype(x.dtype)) for _ in range(len(arguments) // SIDE)]
    return y, x.new_empty(mean_shape(x.shape)) if gives_mean else None, *moments


def forward_terms(norm: Sequence[Any], prefix: str = "") -> tuple[Fields, dict[str, Buffer | None]]:
    """The fields and the operands of a problem, for F.batch_norm's arguments."""
    *buffers, training, momentum, eps = norm
    names = "input", "running_mean", "running_var", "weight", "bias"
    fields = {"frozen": not training, "momentum": momentum, "epsilon": eps}
    return prefixed(prefix, fields), prefixed(prefix, dict(zip(names, buffers, strict=True)))


def run_forward(
    recipe: Recipe, norms: Sequence[Sequence[Any]], activation: str, **operands: Buffer | None
) -> list[Buffer]:
    """Adds the problem of one or two norms, each with F.batch_norm's arguments. Returns their moments."""
    fields: Fields = {"": "norm", "activation": activation}
    for prefix, norm in zip(_PREFIXES, norms, strict=False):
        own_fields, own_operands = forward_terms(norm, prefix)
        fields, operands = fields | own_fields, operands | own_operands
    results = recipe.run(fields, **operands)
    return [results[f"{prefix}moments"] for prefix in _PREFIXES[: len(norms)]]


def _translate_forward(recipe: Recipe, *arguments: Any) -> list[Buffer | None]:
    *norms, residual, activation, gives_mean = arguments
    view = norms[0].view
    if 0 in view.shape or norms[7] == 0 or (norms[1] is None) != (norms[2] is None):
        raise ValueError("PyTorch has its own rules for an empty input, an eps of 0 and a lone running statistic")
    dtype, *parameters = (one and getattr(torch, one.view.dtype.name) for one in (norms[0], *norms[3:5]))
    x = torch.empty_strided(view.shape, view.strides, dtype=dtype, device="meta")
    y = recipe.new(_core.View(view.dtype, view.shape, _empty_result(x, recipe.is_for_gpu, parameters).stride(), 16))
    mean = recipe.new(_core.View.dense(view.dtype, mean_shape(view.shape))) if gives_mean else None
    operands = {"residual": residual, "output": y, "mean": mean and as_matrix(mean)}
    return [y, mean, *run_forward(recipe, groups_of(norms, SIDE), activation, **operands)]


def _fake_backward(dy: Tensor, dmean: Tensor | None, residual: Tensor | None, *others: Any) -> Any:
    *norms, _, wanted = others

    def image(like: Tensor, bit: int) -> Tensor | None:
        return empty_in_layout_of(like, like.shape) if wanted & bit else None

    gradients = []
    for x, _, parameter, _ in groups_of(norms, 4):
        vectors = [None if parameter is None else parameter.new_empty(x.shape[1]) for _ in range(2)]
        gradients += [image(x, INPUTS), *vectors]
    return *gradients, image(norms[0], RESIDUAL)


def _translate_backward(recipe: Recipe, dy: Buffer, dmean: Buffer | None, residual: Buffer | None, *others: Any) -> Any:
    *norms, activation, wanted = others
    fields: Fields = {"": "norm", "pass": "backward" if wanted & INPUTS else "sums", "activation": activation}
    operands = {"output": dy, "mean": dmean and as_matrix(dmean), "residual": residual}
    gradients = []

    def add(name: str, like: Buffer | None) -> None:
        operands[name] = like and recipe.new_like(like)
        gradients.append(operands[name])

    for prefix, (x, moments, parameter, training) in zip(_PREFIXES, groups_of(norms, 4), strict=False):
        fields[f"{prefix}frozen"] = not training
        operands |= {f"{prefix}input": x, f"{prefix}moments": moments}
        add(f"{prefix}grad_input", x if wanted & INPUTS else None)
        add(f"{prefix}grad_weight", parameter)
        add(f"{prefix}grad_bias", parameter)
    add("grad_residual", norms[0] if wanted & RESIDUAL else None)
    recipe.run(fields, **operands)
    return gradients


def norm_schema(prefix: str, sets: Iterator[str] | None) -> str:
    """F.batch_norm's arguments after its input. With names for sets of aliases, it writes the running statistics."""
    mean, variance = ("Tensor?" if sets is None else f"Tensor({next(sets)}!)?" for _ in range(2))
    return (
        f"{mean} {prefix}running_mean, {variance} {prefix}running_var, Tensor? {prefix}weight, "
        f"Tensor? {prefix}bias, bool {prefix}training, float {prefix}momentum, float {prefix}eps"
    )


def _define_forward(has_branch: bool, updates: bool) -> Any:
    sets = iter("abcd") if updates else None

    def norm(prefix: str) -> str:
        return f"Tensor {prefix}x, {norm_schema(prefix, sets)}"

    name = "_batch_norm" + "_pair" * has_branch + "_update" * updates
    norms, results = ", ".join(map(norm, _PREFIXES[: 1 + has_branch])), ", ".join(["Tensor"] * (3 + has_branch))
    schema = f"{name}({norms}, Tensor? residual, str activation, bool gives_mean) -> ({results})"
    return define(schema, _fake_forward, _translate_forward)


def _define_backward(has_branch: bool) -> Any:
    """A `parameter` asks for the gradients of the weight and the bias, in its dtype."""
    prefixes = _PREFIXES[: 1 + has_branch]
    norms = ", ".join(f"Tensor {p}x, Tensor {p}moments, Tensor? {p}parameter, bool {p}training" for p in prefixes)
    name, results = "_batch_norm" + "_pair" * has_branch + "_grad", ", ".join(["Tensor"] * (3 * len(prefixes) + 1))
    schema = f"{name}(Tensor dy, Tensor? dmean, Tensor? residual, {norms}, str activation, int wanted) -> ({results})"
    return define(schema, _fake_backward, _translate_backward)


def _translate_again(recipe: Recipe, x: Buffer, moments: Buffer, activation: str) -> list[Buffer]:
    fields: Fields = {"": "norm", "pass": "apply", "activation": activation}
    return [recipe.run(fields, input=x, moments=moments, output=recipe.new_like(x))["output"]]


# A result that a backward pass needs, from the moments that the forward pass has kept.
AGAIN = define(
    "_batch_norm_again(Tensor x, Tensor moments, str activation) -> Tensor",
    lambda x, *_: empty_in_layout_of(x, x.shape),
    _translate_again,
)
# By whether there is a branch, and whether running statistics change.
FORWARD = {(branch, updates): _define_forward(branch, updates) for branch in (False, True) for updates in (False, True)}
BACKWARD = {branch: _define_backward(branch) for branch in (False, True)}
