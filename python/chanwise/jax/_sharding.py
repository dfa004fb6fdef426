"""A Call on several devices. Each takes its share of the batch and the channels, and all other axes whole.

Shardings are part of an array's type on a mesh's explicit axes, and are left to the compiler on its automatic ones.
Both come to the same division of the work. Inside shard_map that is the caller's, and only the types need care.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from chanwise.jax._operation import KINDS, Call

Division: TypeAlias = dict[str, tuple[str, ...]]  # the mesh axes that share out each of the KINDS


def agreeing(call: Call, operands: list[jax.Array]) -> list[jax.Array]:
    """The operands, with types that agree on the division. Transposing these casts sums and reshards the gradients."""
    types = [jax.typeof(operand) for operand in operands]
    mesh = _mesh_of(types)
    if mesh.empty:
        return operands
    division = _division(call, mesh, types)
    varying = frozenset[str]().union(*map(_varying, types))
    agreed = []
    for name, operand, given in zip(call.operands, operands, types, strict=True):
        if missing := tuple(axis for axis in mesh.axis_names if axis in varying - _varying(given)):
            operand = jax.lax.pcast(operand, missing, to="varying")
        wanted = _sharding(call, mesh, division, name, given.ndim)
        agreed.append(operand if wanted.spec == given.sharding.spec else jax.sharding.reshard(operand, wanted))
    return agreed


def result_types(call: Call, operands: Sequence[Any]) -> list[Any]:
    mesh = _mesh_of(operands)
    division = _division(call, mesh, operands)
    return [
        operands[0].update(like.shape, like.dtype, False, sharding=_sharding(call, mesh, division, name, like.ndim))
        for name, like in call.results
    ]


def run(*operands: jax.Array, call: Call) -> list[jax.Array]:
    """What the primitive is lowered to."""
    types = [jax.typeof(operand) for operand in operands]

    def whole(*arrays: jax.Array) -> list[jax.Array]:
        return _run_shard(call, arrays, [like for _, like in call.results])

    if _mesh_of(types).manual_axes:
        return whole(*operands)
    divisible: Any = custom_partitioning(whole)
    rule, factors = _rule(call, types)
    divisible.def_partition(lambda *layout: _partition(call, *layout), sharding_rule=rule, **factors)
    return list(divisible(*operands))


def _run_shard(call: Call, operands: Sequence[jax.Array], types: Sequence[Any]) -> list[jax.Array]:
    results = call.operation.run(call.by_operand(operands), call.by_result(types))
    return [results[name] for name, _ in call.results]


def _partition(call: Call, mesh: Any, operands: Sequence[Any], _results: Any) -> tuple[Any, ...]:
    """The compiler's question: given how the operands lie, what does a device run, and on which shards?"""
    division = _division(call, mesh, operands)
    reads = [_sharding(call, mesh, division, name, like.ndim) for name, like in call.by_operand(operands).items()]
    writes = {name: _sharding(call, mesh, division, name, like.ndim) for name, like in call.results}
    types = [like.update(shape=writes[name].shard_shape(like.shape)) for name, like in call.results]

    def total(name: str, part: jax.Array) -> Any:
        summed = [axis for kind in KINDS if call.axis(name, kind, part.ndim) is None for axis in division[kind]]
        return jax.lax.psum(part, tuple(summed))

    def on_device(*shards: jax.Array) -> list[jax.Array]:
        # JAX traces this under the caller's mesh, whose explicit axes would put a sharding inside the sums.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh.update(axis_types=(AxisType.Auto,) * len(mesh.shape))):
            return [total(*result) for result in call.by_result(_run_shard(call, shards, types)).items()]

    return mesh, on_device, list(writes.values()), tuple(reads)


def _division(call: Call, mesh: Any, operands: Sequence[Any]) -> Division:
    """Follows the first operand that is sharded in a way that fits all arrays. The batch has the first pick."""
    division: Division = {}
    for kind in KINDS:
        taken = {axis for axes in division.values() for axis in axes}
        parts = _parts(call, kind, operands)
        division[kind] = ()
        for name, like in call.by_operand(operands).items():
            axis = call.axis(name, kind, like.ndim)
            entry = () if axis is None else like.sharding.spec[axis] or ()
            offer = tuple(item for item in ((entry,) if isinstance(entry, str) else entry) if item not in taken)
            if offer and parts % math.prod(mesh.shape[item] for item in offer) == 0:
                division[kind] = offer
                break
    return division


def _parts(call: Call, kind: str, operands: Sequence[Any]) -> int:
    """How many images or channels there are."""
    arrays = (*call.by_operand(operands).items(), *call.results)
    axes = ((like, call.axis(name, kind, like.ndim)) for name, like in arrays)
    return math.gcd(*(like.shape[axis] for like, axis in axes if axis is not None))


def _sharding(call: Call, mesh: Any, division: Division, name: str, rank: int) -> NamedSharding:
    entries = {call.axis(name, kind, rank): division[kind] for kind in KINDS}
    return NamedSharding(mesh, PartitionSpec(*(entries.get(axis) or None for axis in range(rank))))


def _rule(call: Call, operands: Sequence[Any]) -> tuple[str, dict[str, int]]:
    """Tells the compiler which axes correspond, in the manner of einsum, with the sizes that the rule leaves open."""
    factors = {}

    def term(side: str, name: str, shape: Sequence[int]) -> str:
        fields = [f"{side}_{name}_{axis}" for axis in range(len(shape))]
        for kind in KINDS:
            axis, parts = call.axis(name, kind, len(shape)), _parts(call, kind, operands)
            if axis is None or parts < 2:
                continue
            if shape[axis] > parts:
                factors[fields[axis]] = shape[axis] // parts
            fields[axis] = f"({kind} {fields[axis]})" if shape[axis] > parts else kind
        return " ".join(fields)

    reads = ", ".join(term("operand", name, like.shape) for name, like in call.by_operand(operands).items())
    writes = ", ".join(term("result", name, like.shape) for name, like in call.results)
    return f"{reads} -> {writes}", factors


def _mesh_of(types: Sequence[Any]) -> Any:
    return max((like.sharding.mesh for like in types), key=lambda mesh: not mesh.empty)


def _varying(like: Any) -> frozenset[str]:
    """The axes of a shard_map along which a value differs. Older releases of JAX call them `vma`."""
    return frozenset(like.manual_axis_type.varying if hasattr(like, "manual_axis_type") else like.vma)
