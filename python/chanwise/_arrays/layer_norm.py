"""Layer norm over the channels and its gradients, on the arrays of any library."""

from chanwise._arrays.call import Array, Call, Result, check_gradient
from chanwise._options.geometry import real


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """Gives the channels of each pixel of `x`, of shape (N, C, ...), the mean 0 and the variance 1.

    It then multiplies them by `weight` and adds `bias`, both of shape (C,). These, and `out`, may have other dtypes.
    """
    call = Call("x", x)
    operands = {"input": call.first} | {
        name: call.read_optional(name, array) for name, array in (("weight", weight), ("bias", bias))
    }
    fields = {"": "layer_norm", "epsilon": real("eps", eps), "output.dtype": call.dtype_name_of("out", out)}
    y: Array = call.run(fields, operands, [Result("output", call.channels_last)], out, algorithm)[0]
    return y


def layer_norm_grad(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    eps: float = 1e-5,
    *,
    out: tuple[Array, Array, Array] | None = None,
    algorithm: str | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients of `layer_norm` for `x`, the weight and the bias, given the gradient `dy` of its result.

    The last two have the dtype of `weight`, or else that of `x`.
    """
    call = Call("x", x)
    output = call.read("dy", dy)
    check_gradient(output, call.first.view.shape)
    operands = {"input": call.first, "weight": call.read_optional("weight", weight), "output": output}
    fields = {"": "layer_norm", "pass": "backward", "grad_weight": True, "grad_bias": True, "epsilon": real("eps", eps)}
    results = [Result("grad_input", call.channels_last), Result("grad_weight"), Result("grad_bias")]
    dx, dweight, dbias = call.run(fields, operands, results, out, algorithm)
    return dx, dweight, dbias
