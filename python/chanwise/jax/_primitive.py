"""The one JAX primitive, which runs any Operation, and its rules for every transformation."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import dispatch
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from chanwise.jax import _sharding
from chanwise.jax._operation import KINDS, Arrays, Call, Operation, Types


def apply(operation: Operation, operands: Mapping[str, jax.Array | None], results: Types) -> Arrays:
    """Computes results of the given shapes and dtypes. Operands that are None are left out."""
    given = {name: array for name, array in operands.items() if array is not None}
    types = tuple((name, jax.ShapeDtypeStruct(like.shape, like.dtype)) for name, like in results.items())
    call = Call(operation, tuple(given), types)
    return call.by_result(_primitive.bind(*_sharding.agreeing(call, list(given.values())), call=call))


def bilinear_jvp(operation: Operation, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
    """For an operation whose one result is linear in each operand."""
    (name,) = results
    terms = [apply(operation, operands | {key: tangent}, results)[name] for key, tangent in tangents.items()]
    return {name: functools.reduce(jnp.add, terms)}


@functools.partial(jax.jit, static_argnames="call")
def _compiled(*operands: jax.Array, call: Call) -> Any:
    return _primitive.bind(*operands, call=call)


def _eager(*operands: jax.Array, call: Call) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, call=call)


def _abstract(*operands: Any, call: Call) -> list[Any]:
    call.operation.problem(call.by_operand(operands), dict(call.results))  # raises if it is invalid
    return _sharding.result_types(call, operands)


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    results = _primitive.bind(*operands, call=call)
    moving = {name: tangent for name, tangent in call.by_operand(tangents).items() if type(tangent) is not ad.Zero}
    changes = call.operation.jvp(call.by_operand(operands), call.by_result(results), moving)
    return results, [changes[name] for name, _ in call.results]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[jax.Array | None]:
    named = call.by_operand(operands)
    unknown = {name: operand.aval for name, operand in named.items() if ad.is_undefined_primal(operand)}
    known = {name: operand for name, operand in named.items() if name not in unknown}
    found = call.operation.transpose(known, unknown, call.by_result(map(ad.instantiate_zeros, cotangents)))
    return [found[name] if name in unknown else None for name in call.operands]


def _vmap(operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    """The mapped axis makes more images if it can, which moves no data; else more channels; else a loop."""
    named = call.by_operand(operands)
    mapped = {
        name: jnp.moveaxis(named[name], axis, 0) for name, axis in call.by_operand(axes).items() if axis is not None
    }
    shared = {name: array for name, array in named.items() if name not in mapped}
    types = dict(call.results)
    kind = next((kind for kind in KINDS if _can_merge(call, kind, mapped)), None)
    if kind is None:
        results = jax.lax.map(lambda one: apply(call.operation, shared | one, types), mapped)
    else:
        results = _merged(call, kind, shared, mapped)
    return [results[name] for name in types], [0] * len(types)


def _can_merge(call: Call, kind: str, mapped: Arrays) -> bool:
    if any(call.operation.axis(name, kind) is None for name in (*mapped, *dict(call.results))):
        return False
    # No sharding describes the product with an axis that is sharded already.
    axes = ((array, call.axis(name, kind, array.ndim - 1)) for name, array in mapped.items())
    return not any(axis is not None and jax.typeof(array).sharding.spec[axis + 1] for array, axis in axes)


def _merged(call: Call, kind: str, shared: Arrays, mapped: Arrays) -> Arrays:
    count = len(next(iter(mapped.values())))

    def longer(shape: Sequence[int], axis: int) -> tuple[int, ...]:
        return (*shape[:axis], count * shape[axis], *shape[axis + 1 :])

    operands = shared | mapped
    for name, array in operands.items():
        stack = array if name in mapped else jnp.broadcast_to(array, (count, *array.shape))
        if (axis := call.axis(name, kind, stack.ndim - 1)) is not None:
            operands[name] = jnp.moveaxis(stack, 0, axis).reshape(longer(stack.shape[1:], axis))
    types = dict(call.results)
    axes: dict[str, Any] = {name: call.axis(name, kind, like.ndim) for name, like in types.items()}
    wanted = {name: like.update(shape=longer(like.shape, axes[name])) for name, like in types.items()}
    results = apply(call.operation, operands, wanted)
    for name, axis in axes.items():
        shape = types[name].shape
        results[name] = jnp.moveaxis(results[name].reshape(*shape[:axis], count, *shape[axis:]), axis, 0)
    return results


_primitive = Primitive("chanwise")
_primitive.multiple_results = True
_primitive.def_impl(_eager)
_primitive.def_abstract_eval(_abstract)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _vmap
mlir.register_lowering(_primitive, mlir.lower_fun(_sharding.run))
# custom_partitioning needs the devices as it is lowered, and JAX cannot see it coming in a rule for lowering.
dispatch.prim_requires_devices_during_lowering.add(_primitive)
