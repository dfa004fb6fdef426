"""The operators behind `depthwise_branches`. Their recipes are made of those of the norms and the convolutions.

Forward, they give the result, what the convolutions read, the moments of the norm before them, and each branch's
output and moments. Backward they give the gradients of the input and that norm's weight and bias, and then those of
each branch's filter, bias and norm. A result that is not wanted is None.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise.torch._ops import batch_norm_operators as norms
from chanwise.torch._ops import depthwise
from chanwise.torch._ops.batch_norm_operators import INPUTS, groups_of, sum_dtype
from chanwise.torch._ops.depthwise_block_operators import ABSENT
from chanwise.torch._ops.operators import define, empty_in_layout_of
from chanwise.torch._ops.recipe import Buffer, Recipe, translations

NORM = 7  # arguments of a norm, after its input
BRANCH = 3 + NORM  # of a branch: the filter, the bias, the window and its norm's
_SAVED = 8  # of a branch in the backward pass


def _fake_forward(x: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    opening, *branches, _, planar = others[NORM:]

    def inner(shape: Sequence[int]) -> Tensor:
        return x.new_empty(shape) if planar else empty_in_layout_of(x, shape)

    def moments() -> Tensor:
        return x.new_empty(4, x.shape[1], dtype=sum_dtype(x.dtype))

    shape = depthwise.output_shape(x, branches[0], branches[2], "zeros")
    first = (None, None) if opening == ABSENT else (inner(x.shape), moments())
    return empty_in_layout_of(x, shape), *first, inner(shape), moments(), inner(shape), moments()


def _translate_forward(recipe: Recipe, x: Buffer, *others: Any) -> list[Buffer | None]:
    before, (opening, *branches, activation, planar) = others[:NORM], others[NORM:]
    source = x
    first: list[Buffer | None] = [None, None]
    if opening != ABSENT:
        source = recipe.new(_core.View.dense(x.view.dtype, x.view.shape)) if planar else recipe.new_like(x)
        first = [source, *norms.run_forward(recipe, [(x, *before)], opening, output=source)]
    sides = []
    for w, bias, window, *norm in groups_of(branches, BRANCH):
        results = recipe.run(depthwise.fields_of(window, "zeros"), input=source, weight=w, bias=bias)
        sides.append((results["output"], *norm))
    y = recipe.new_like(x, sides[0][0].view.shape)
    moments = norms.run_forward(recipe, sides, activation, output=y)
    return [y, *first, sides[0][0], moments[0], sides[1][0], moments[1]]


def _fake_backward(dy: Tensor, x: Tensor, _: Any, __: Any, parameter: Tensor | None, *others: Any) -> Any:
    *branches, _, of_input = others[2:]

    def of_norm(parameter: Tensor | None) -> list[Tensor | None]:
        return [None if parameter is None else parameter.new_empty(x.shape[1]) for _ in range(2)]

    gradients = [empty_in_layout_of(x, x.shape) if of_input else None, *of_norm(parameter)]
    for w, _, of_filter, of_bias, _, _, parameter, _ in groups_of(branches, _SAVED):
        gradients += torch.empty_like(w) if of_filter else None, w.new_empty(w.shape[0]) if of_bias else None
        gradients += of_norm(parameter)
    return tuple(gradients)


def _translate_backward(recipe: Recipe, dy: Buffer, x: Buffer, source: Any, moments: Any, *others: Any) -> Any:
    parameter, training, opening, *rest, activation, of_input = others
    branches, source = groups_of(rest, _SAVED), source or x
    sides = [one for branch in branches for one in branch[4:]]
    of_sides = translations[norms.BACKWARD[True]](recipe, dy, None, None, *sides, activation, INPUTS)
    gradients = [[None, None, *of_sides[3 * side + 1 : 3 * side + 3]] for side in range(2)]

    # The smaller filter adds the larger one's input gradient to its own, as the residual of a transposed convolution.
    change = None
    for side in sorted(range(2), key=lambda side: -sum(branches[side][0].view.shape)):
        (w, window, of_filter, of_bias), own = branches[side][:4], of_sides[3 * side]
        fields = depthwise.fields_of(window, "zeros")
        if of_filter or of_bias:
            dw, dbias = depthwise.new_weight_gradients(recipe, w, of_bias)
            gradients[side][:2] = dw if of_filter else None, dbias if of_bias else None
            recipe.run(fields | {"pass": "grad_weight"}, input=source, weight=dw, output=own, bias=gradients[side][1])
        if not (of_input or parameter):
            continue
        earlier, change = change, recipe.new_like(source)
        if earlier is None:
            recipe.run(fields | {"pass": "grad_input"}, input=change, weight=w, output=own)
        else:
            adjoint = depthwise.fields_of(window, depthwise.TRANSPOSED)
            recipe.run(adjoint, input=own, weight=w, residual=earlier, output=change)

    first: Sequence[Any] = change, None, None
    if opening != ABSENT and change is not None:
        arguments = change, None, None, x, moments, parameter, training, opening, INPUTS * of_input
        first = translations[norms.BACKWARD[False]](recipe, *arguments)[:3]
    return [*first, *gradients[0], *gradients[1]]


def _define_forward(updates: bool) -> Any:
    """With `planar`, the tensors between the norms have their channels first."""
    sets = iter("abcdef") if updates else None

    def branch(name: str) -> str:
        filtering = f"Tensor {name}_w, Tensor? {name}_w_bias, SymInt[] {name}_window"
        return f"{filtering}, {norms.norm_schema(f'{name}_', sets)}"

    before = f"{norms.norm_schema('before_', sets)}, str before_activation"
    arguments = f"Tensor x, {before}, {branch('first')}, {branch('second')}, str activation, bool planar"
    schema = f"_depthwise_branches{'_update' * updates}({arguments}) -> ({', '.join(['Tensor'] * 7)})"
    return define(schema, _fake_forward, _translate_forward)


def _define_backward() -> Any:
    """A `parameter` asks for the gradients of a norm's weight and bias, in its dtype."""
    before = "Tensor? source, Tensor? moments, Tensor? parameter, bool training, str before_activation"
    branches = (
        f"Tensor {b}_w, SymInt[] {b}_window, bool of_{b}_w, bool of_{b}_w_bias, "
        f"Tensor {b}_convolved, Tensor {b}_moments, Tensor? {b}_parameter, bool {b}_training"
        for b in ("first", "second")
    )
    arguments = f"Tensor dy, Tensor x, {before}, {', '.join(branches)}, str activation, bool of_input"
    schema = f"_depthwise_branches_grad({arguments}) -> ({', '.join(['Tensor'] * 11)})"
    return define(schema, _fake_backward, _translate_backward)


FORWARD = {updates: _define_forward(updates) for updates in (False, True)}  # by whether running statistics change
BACKWARD = _define_backward()
