"""The graph operator, for a convolution's three passes. adapters/tensorflow/operator.cpp explains its attributes."""

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from chanwise import _core

_core.register_tensorflow_operator()

_PASSES = {"input": "grad_input", "weight": "grad_weight", "output": "forward"}  # by their result


def run_pass(call: str, orders: Mapping[str, str], operands: Mapping[str, Any], like: Any = None) -> Any:
    """The one of the three arrays that `operands` lacks. It has the shape of `like`, or the one that follows."""
    (result,) = _PASSES.keys() - operands.keys()
    roles = " ".join(f"{name}:{orders[name]}" for name in (*operands, result))
    shape = tf.constant([], tf.int64) if like is None else tf.shape(like, tf.int64)
    tensors = list(operands.values())
    made = _node(f"{call} pass={_PASSES[result]}", roles, tensors[0].dtype)(*tensors, shape)
    made.set_shape(None if like is None else like.shape)
    return made


@functools.cache
def _node(call: str, roles: str, dtype: Any) -> Any:
    """In a function, which is TensorFlow's public way to run an operator eagerly and to have a tape record it.

    It is traced here, as `tf.config.run_functions_eagerly` would otherwise run it without a graph.
    """
    value = tf.compat.v1.AttrValue

    def chanwise(first: Any, second: Any, shape: Any) -> Any:
        attributes = {"N": value(i=2), "T": value(type=dtype.as_datatype_enum)}
        attributes |= {"call": value(s=call.encode()), "roles": value(s=roles.encode())}
        graph = tf.compat.v1.get_default_graph()
        return graph.create_op("Chanwise", [first, second, shape], attrs=attributes).outputs[0]

    signature = [tf.TensorSpec(None, dtype), tf.TensorSpec(None, dtype), tf.TensorSpec([None], tf.int64)]
    return tf.function(chanwise, autograph=False).get_concrete_function(*signature)


@tf.RegisterGradient("Chanwise")  # type: ignore[untyped-decorator]
def _gradients(operation: Any, gradient: Any) -> list[Any]:
    """Each pass is linear in either operand, so its gradients are the other two passes."""
    call = operation.get_attr("call").decode().rpartition(" pass=")[0]
    orders = dict(role.split(":") for role in operation.get_attr("roles").decode().split())
    (one, other, result), (first, second, _) = orders, operation.inputs
    gradient = tf.convert_to_tensor(gradient)  # it may be sparse
    return [
        run_pass(call, orders, {other: second, result: gradient}, like=first),
        run_pass(call, orders, {one: first, result: gradient}, like=second),
        None,
    ]
