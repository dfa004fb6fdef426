"""The operators behind `depthwise_block`.

Forward, they give the result, its mean, the convolution's output and each norm's moments. Backward they give the
gradients of the input, the weight and the bias, and then those of each norm's weight and bias. A result that is not
wanted is empty, and a norm that is absent has the activation ABSENT. The last arguments describe a gate: its key in a
problem line or ABSENT, its activation, and whether the first half is the activated one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._options.depthwise_block import SIDES, gate_fields
from chanwise._options.problem_line import Fields
from chanwise.torch._ops import depthwise
from chanwise.torch._ops.batch_norm_operators import as_matrix, forward_terms, mean_shape, norm_schema, sum_dtype
from chanwise.torch._ops.operators import define, empty_in_layout_of
from chanwise.torch._ops.recipe import Buffer, Recipe

ABSENT = ""
NO_NORM = None, None, None, None, False, 0.0, 0.0, ABSENT  # the arguments of an absent one, with its activation
_GATE = "str gate, str gate_activation, bool gate_first"


def _halves(values: Sequence[Any]) -> list[tuple[str, Sequence[Any]]]:
    """Each side's name, and its arguments."""
    half = len(values) // 2
    return list(zip(SIDES, (values[:half], values[half:]), strict=True))


def _fields(window: depthwise.Window, gate: str, *options: Any) -> Fields:
    fields = depthwise.fields_of(window, "zeros")
    fields = {"": "depthwise_block"} | {key: fields[key] for key in ("stride", "dilation", "padding")}
    return fields if gate == ABSENT else fields | gate_fields(gate, *options)


def _fake_forward(x: Tensor, w: Tensor, bias: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    *norms, window, gives_mean, keeps, gate, _, _ = others
    images, channels, *size = depthwise.output_shape(x, w, window, "zeros")
    y = empty_in_layout_of(x, [images, channels // 2 if gate == "gate" else channels, *size])
    shapes = [(0,) if norm[-1] == ABSENT else (4, channels) for _, norm in _halves(norms)]
    mean = x.new_empty(mean_shape(y.shape) if gives_mean else 0)
    convolved = torch.empty_like(y) if keeps else x.new_empty(0)
    return y, mean, convolved, *(x.new_empty(shape, dtype=sum_dtype(x.dtype)) for shape in shapes)


def _translate_forward(recipe: Recipe, x: Buffer, w: Buffer, bias: Buffer | None, *others: Any) -> list[Buffer]:
    *norms, window, gives_mean, keeps = others[:-3]
    fields = _fields(window, *others[-3:]) | {"convolved": keeps}
    operands = {"input": x, "weight": w, "bias": bias}
    for side, (*norm, activation) in _halves(norms):
        if activation != ABSENT:
            own_fields, own_operands = forward_terms((None, *norm), f"{side}_")
            fields, operands = fields | own_fields | {side: activation}, operands | own_operands
    mean = recipe.new(
        _core.View.dense(
            x.view.dtype, mean_shape((x.view.shape[0], w.view.shape[0], *x.view.shape[2:])) if gives_mean else (0,)
        )
    )
    results = recipe.run(fields, **operands, mean=as_matrix(mean) if gives_mean else None)
    sums = x.view.dtype if x.view.dtype == _core.DType.float64 else _core.DType.float32
    optional = ("convolved", x.view.dtype), ("before_moments", sums), ("after_moments", sums)
    saved = [results.get(name) or recipe.new(_core.View.dense(dtype, (0,))) for name, dtype in optional]
    return [results["output"], mean, *saved]


def _fake_backward(dy: Tensor, x: Tensor, w: Tensor, *others: Any) -> tuple[Tensor, ...]:
    _, _, *norms, _, with_bias = others[:-3]
    gradients = [empty_in_layout_of(x, x.shape), torch.empty_like(w), w.new_empty(w.shape[0] if with_bias else 0)]
    for _, (_, parameter, _, _) in _halves(norms):
        gradients += [x.new_empty(0) if parameter is None else parameter.new_empty(w.shape[0]) for _ in range(2)]
    return tuple(gradients)


def _translate_backward(recipe: Recipe, dy: Buffer, x: Buffer, w: Buffer, *others: Any) -> list[Buffer]:
    dmean, saved, *norms, window, with_bias = others[:-3]
    dx, (dw, dbias) = recipe.new_like(x), depthwise.new_weight_gradients(recipe, w, with_bias)
    fields, gradients = _fields(window, *others[-3:]) | {"pass": "backward"}, [dx, dw, dbias]
    operands = {"input": x, "weight": w, "output": dy, "mean": dmean and as_matrix(dmean)}
    operands["gate_bias" if others[-3] == "gate" else "convolved"] = saved
    for side, (moments, parameter, training, activation) in _halves(norms):
        for name in ("weight", "bias"):
            gradients.append(recipe.new_like(parameter) if parameter else recipe.new_like(x, (0,)))
            operands[f"{side}_{name}"] = parameter and gradients[-1]
        if activation != ABSENT:
            fields |= {side: activation, f"{side}_frozen": not training}
            operands[f"{side}_moments"] = moments
    recipe.run(fields, **operands, grad_input=dx, grad_weight=dw, bias=dbias if with_bias else None)
    return gradients


def _define_forward(updates: bool) -> Any:
    sets = iter("abcd") if updates else None

    def norm(side: str) -> str:
        return f"{norm_schema(f'{side}_', sets)}, str {side}_activation"

    arguments = f"Tensor x, Tensor w, Tensor? bias, {', '.join(map(norm, SIDES))}, SymInt[] window, bool gives_mean"
    schema = f"_depthwise_block{'_update' * updates}({arguments}, bool keeps, {_GATE}) -> ({', '.join(['Tensor'] * 5)})"
    return define(schema, _fake_forward, _translate_forward)


def _define_backward() -> Any:
    """A `parameter` asks for the gradients of a norm's weight and bias, in its dtype.

    `saved` is the convolution's output for a norm after it, and its bias for a gate after it.
    """
    norms = (f"Tensor {s}_moments, Tensor? {s}_parameter, bool {s}_training, str {s}_activation" for s in SIDES)
    arguments = f"Tensor dy, Tensor x, Tensor w, Tensor? dmean, Tensor? saved, {', '.join(norms)}"
    arguments += f", SymInt[] window, bool with_bias, {_GATE}"
    schema = f"_depthwise_block_grad({arguments}) -> ({', '.join(['Tensor'] * 7)})"
    return define(schema, _fake_backward, _translate_backward)


FORWARD = {updates: _define_forward(updates) for updates in (False, True)}  # by whether running statistics change
BACKWARD = _define_backward()
