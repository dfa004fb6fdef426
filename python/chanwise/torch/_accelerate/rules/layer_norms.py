"""Layer norms over one axis, as a call or written out, with the cast that their reader would make."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from chanwise.torch._accelerate.rules.block import Block, Call
from chanwise.torch._accelerate.rules.examples import (
    CONVOLUTIONS,
    HALVES,
    REARRANGEMENTS,
    arguments_of,
    calls,
    is_cast,
    is_product,
    is_tensor,
    other_operand,
    source_of,
    traced_shape,
)
from chanwise.torch._accelerate.rules.gates import follows_depthwise, why_not_alone
from chanwise.torch._accelerate.rules.tidying import autocast_at
from chanwise.torch._ops.layer_norm import layer_norm
from chanwise.torch._rewrite.nodes import example_of, is_addition, sole_user


class _LayerNorm(NamedTuple):
    nodes: tuple[fx.Node, ...]  # the last gives the result
    x: fx.Node
    dim: int
    eps: Any
    weight: Any = None
    bias: Any = None


def blocks_at(node: fx.Node, inductor: bool) -> Iterator[Block]:
    if (norm := _called(node) or _written_out(node)) is None:
        return
    result, x, is_call = norm.nodes[-1], example_of(norm.x), len(norm.nodes) == 1
    retyped, dtype = _cast_after(result)
    operands = norm.weight, norm.bias, norm.eps
    if is_call and inductor and x.ndim == 4:
        # Inductor takes a saved tensor of four axes for (N, C, H, W), and would copy it to put that C innermost.
        call = Call("squeeze", Call(layer_norm, Call("unsqueeze", norm.x, 0), *operands, dim=-1, dtype=dtype), 0)
    elif is_call or norm.dim < x.ndim - 1 or x.ndim < 3:
        call = Call(layer_norm, norm.x, *operands, dim=norm.dim, dtype=dtype)
    else:  # over the last axis, the result would be contiguous and not lie like x
        call = Call("movedim", Call(layer_norm, Call("movedim", norm.x, -1, 1), *operands, dtype=dtype), 1, -1)
    reason = None if follows_depthwise(norm.x) else why_not_alone(result, inductor)
    # Autocast gives PyTorch's layer norm a float32 copy to keep.
    kept = [] if is_call and x.dtype == example_of(result).dtype else [norm.x]
    yield Block(
        "layer norm + cast" if retyped else "layer norm", norm.nodes, {result: call}, kept, retyped, reason=reason
    )


def _cast_after(result: fx.Node) -> tuple[list[fx.Node], torch.dtype]:
    """The nodes whose dtype nobody sees, since their one reader narrows it, and the dtype that the result may have."""
    nodes, dtype = [result], example_of(result).dtype
    while (user := sole_user(nodes[-1])) is not None and is_tensor(user) and source_of(user) is nodes[-1]:
        if calls(user, *REARRANGEMENTS) and example_of(user).dtype == dtype:
            nodes.append(user)
            continue
        narrows = dtype == torch.float32 and example_of(user).dtype in HALVES
        if narrows and (is_cast(user) or (calls(user, "linear", *CONVOLUTIONS) and autocast_at(user))):
            return nodes, example_of(user).dtype
        break
    return [], dtype


def _called(node: fx.Node) -> _LayerNorm | None:
    if not (calls(node, "layer_norm") and is_tensor(node) and is_tensor(source := source_of(node))):
        return None
    shape, weight, bias, eps = arguments_of(node, normalized_shape=None, weight=None, bias=None, eps=1e-5)
    if not isinstance(shape, Sequence) or len(shape) != 1 or is_tensor(eps) or example_of(source).ndim < 2:
        return None
    x, dtypes = example_of(source), {example_of(one).dtype for one in (weight, bias) if one is not None}
    may_mix = torch.float64 not in {x.dtype, *dtypes} and bool(x.is_cuda and autocast_at(node))
    if dtypes <= {x.dtype} or may_mix or (x.is_cpu and x.dtype in HALVES and dtypes == {torch.float32}):
        return _LayerNorm((node,), source, x.ndim - 1, eps, weight, bias)
    return None


def _written_out(node: fx.Node) -> _LayerNorm | None:
    """(x - mean) / sqrt(variance + eps), or times rsqrt, and then perhaps a weight and a bias."""
    if not ((calls(node, "truediv", "div") or is_product(node)) and len(node.args) == 2 and not node.kwargs):
        return None
    centred: Any = node.args[0]
    root: Any = node.args[1]
    if not (calls(root, "rsqrt" if is_product(node) else "sqrt") and calls(total := source_of(root), "add")):
        return None
    if not is_addition(total) or not isinstance(eps := arguments_of(total, other=None)[0], float):
        return None
    if (
        (first := _centred(centred)) is None
        or (second := _variance(total.args[0])) is None
        or first[1:3] != second[1:3]
    ):
        return None
    norm = first._replace(nodes=(*dict.fromkeys(first.nodes + second.nodes), total, root, node), eps=eps)
    for field, is_step in (("weight", is_product), ("bias", is_addition)):
        user = sole_user(norm.nodes[-1])
        if user is None or not is_step(user) or not _lies_along(vector := other_operand(user, norm.nodes[-1]), norm):
            break
        flat = Call("flatten", vector) if example_of(vector).ndim > 1 else vector
        fields: dict[str, Any] = {"nodes": (*norm.nodes, user), field: flat}
        norm = norm._replace(**fields)
    return norm


def _lies_along(vector: Any, norm: _LayerNorm) -> bool:
    shape = traced_shape(norm.x)
    wanted = tuple(size if axis == norm.dim else 1 for axis, size in enumerate(shape))
    return is_tensor(vector) and (1,) * (len(shape) - example_of(vector).ndim) + traced_shape(vector) == wanted


def _centred(node: Any) -> _LayerNorm | None:
    if not (calls(node, "sub") and len(node.args) == 2 and not node.kwargs):
        return None
    mean = _statistic(node.args[1], "mean")
    return mean._replace(nodes=(*mean.nodes, node)) if mean is not None and mean.x is node.args[0] else None


def _variance(node: Any) -> _LayerNorm | None:
    if (mean := _statistic(node, "mean")) is None:
        return _statistic(node, "var")
    square = mean.x
    if not (calls(square, "square") or (calls(square, "pow") and square.args[1:] == (2,))):
        return None
    if (centred := _centred(source_of(square))) is None or centred.dim != mean.dim:
        return None
    return centred._replace(nodes=(*centred.nodes, square, *mean.nodes))


def _statistic(node: Any, name: str) -> _LayerNorm | None:
    """The "mean" or the biased "var" over one axis, which it keeps."""
    nodes: tuple[fx.Node, ...] = (node,)
    if calls(node, "getitem") and calls(node.args[0], "var_mean") and node.args[1] == ("var", "mean").index(name):
        nodes = node.args[0], node
    elif not calls(node, name):
        return None
    call = nodes[0]
    if calls(call, "mean"):
        (dim, keepdim), is_biased = arguments_of(call, dim=None, keepdim=False), True
    else:
        dim, unbiased, keepdim, correction = arguments_of(call, dim=None, unbiased=True, keepdim=False, correction=1)
        is_biased = unbiased is False or correction == 0
    dim = dim[0] if isinstance(dim, Sequence) and len(dim) == 1 else dim
    if (
        type(dim) is not int
        or not (keepdim and is_biased and is_tensor(x := source_of(call)))
        or "dtype" in call.kwargs
    ):
        return None
    return _LayerNorm(nodes, x, dim % example_of(x).ndim, None) if example_of(x).ndim > 1 else None
