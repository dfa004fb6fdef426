"""What the float64 reference makes of a problem's operands, and how far a result may be from that."""

from typing import Any

import numpy as np

from chanwise import _core
from chanwise._bench.operands import Operand, Operands, Values
from chanwise._options.problem_line import Fields, fields_of, line_of

# The spacing of each type's numbers near 1 and near 0, and its largest one.
_FORMATS = {
    "float16": (2.0**-10, 2.0**-24, 65504.0),
    "bfloat16": (2.0**-7, 2.0**-133, 255 * 2.0**120),
    "float32": (2.0**-23, 2.0**-149, float(np.finfo(np.float32).max)),
    "float64": (2.0**-52, 2.0**-1074, float(np.finfo(np.float64).max)),
}


class Expected:
    """If `sampled`, of only a few channels and images, as far as those are independent."""

    def __init__(self, problem: _core.Problem, operands: Operands, sampled: bool) -> None:
        fields = {key: value for key, value in fields_of(problem).items() if "." not in key}
        self._indices = _sample(fields, operands) if sampled else dict.fromkeys(operands, ...)
        parts = {slot: operand.read(self._indices[slot]) for slot, operand in operands.items()}
        self._is_quantized = fields[""] == "depthwise" and fields["dtype"] == "int8"
        if self._is_quantized:
            self._answers = [{2: _quantized(fields, parts, operands[2].view.dtype.name)}]
            return
        if "labels" in fields:
            fields["labels"] = "int32"
        if "outputs" in fields:
            fields |= {"outputs": str(parts[2].shape[1])} | (
                {"groups": str(len(parts[1]))} if "groups" in fields else {}
            )
        readings = _rectified(parts, operands[0].view.dtype.name) if fields[""] == "fused_wgrad" else [parts]
        fields.pop("innermost", None)
        fields |= {"input": "x".join(map(str, parts[0].shape)), "dtype": "float64", "layout": "first"}
        self._answers = [_reference(fields, reading) for reading in readings]

        signed = ("alpha", "beta", "gamma", "value")
        linear = {
            key: value.removeprefix("-") if key in signed else value
            for key, value in fields.items()
            if key not in ("activation", "derivative")
        }
        sizes = {slot: part if operands[slot].is_indices else np.abs(part) for slot, part in readings[0].items()}
        if "activation" in fields:  # it can make a finite result of an infinite sum
            sizes = {slot: np.nan_to_num(part, posinf=0) for slot, part in sizes.items()}
        if fields.get("measure") == "difference":
            sizes[1] = -sizes[1]  # so that no difference is small, and all have one sign
        self._magnitudes = {slot: np.abs(part) for slot, part in _reference(linear, sizes).items()}
        if "activation" in fields:  # it has rounding errors of its own
            self._magnitudes = {slot: part + np.abs(self._answers[0][slot]) for slot, part in self._magnitudes.items()}

    def error_of(self, results: Operands, algorithm: str) -> float:
        """The worst error, as a share of its bound: one rounding, plus the documented error of its sum."""
        return min(self._error_from(answer, results, algorithm) for answer in self._answers)

    def _error_from(self, answer: dict[int, Values], results: Operands, algorithm: str) -> float:
        shares = [0.0]
        for slot, result in results.items():
            dtype = result.view.dtype.name
            if self._is_quantized:  # within 0.001 of a tie, either neighbour will do
                shares.append(np.max(np.abs(result.read(self._indices[slot]) - answer[slot]), initial=0) / 0.501)
                continue
            if dtype not in _FORMATS:  # integers are exact, and their sums wrap around
                same = np.array_equal(
                    result.elements()[self._indices[slot]], answer[slot].astype(np.int64).astype(dtype)
                )
                shares.append(0 if same else np.inf)
                continue
            relative, absolute, largest = _FORMATS[dtype]
            got, want = result.read(self._indices[slot]), answer[slot]
            is_split = algorithm.endswith("_split")
            summing = 2.0 ** (-15 if is_split else -48 if dtype == "float64" else -19)
            # An activation can make a finite result of an infinite sum.
            bound = relative * np.abs(want) + absolute + summing * np.nan_to_num(self._magnitudes[slot], posinf=0)
            with np.errstate(over="ignore", invalid="ignore"):
                # What is beyond the type's range rightly overflows.
                share = np.abs(np.clip(got, -largest, largest) - np.clip(want, -largest, largest)) / bound
            alike = (got == want) | (np.isnan(got) & np.isnan(want))
            shares.append(np.max(np.where(np.isfinite(want), share, np.where(alike, 0, np.inf)), initial=0))
        return float(np.nan_to_num(np.max(shares), nan=np.inf, posinf=np.inf))


def _rectified(parts: dict[int, Values], dtype: str) -> list[dict[int, Values]]:
    """A fused weight gradient's operands with the scale and bias applied, in each way that a kernel may round them."""
    relative, absolute, _ = _FORMATS[dtype]
    # Where the bias cancels the product, float64 would keep fewer bits than a kernel's fused multiply-add.
    exact = np.maximum(parts[0].astype(np.longdouble) * parts[3][:, None, None] + parts[4][:, None, None], 0)
    readings = []
    for arithmetic in (np.float64, np.float32) if dtype.endswith("16") else (np.float64,):
        t = exact.astype(arithmetic).astype(np.float64)
        spacing = np.maximum(np.ldexp(relative, np.frexp(t)[1] - 1), absolute)
        rounded = np.round(t / spacing) * spacing
        readings.append(parts | {0: rounded, 3: np.ones_like(parts[3]), 4: np.zeros_like(parts[4])})
    return readings


def _quantized(fields: Fields, parts: dict[int, Values], dtype: str) -> Values:
    """The result of an int8 convolution, saturated but not rounded."""
    x, w, z, y = (float(fields.get(f"{name}_scale", 1)) for name in ("input", "weight", "residual", "output"))
    own = parts.get(9, np.ones(len(parts[1])))
    weighted = {slot: (parts[slot].T * own).T if slot in (1, 3) else parts[slot] for slot in parts if slot != 9}
    real = {key: value for key, value in fields.items() if "_scale" not in key}
    real |= {"input": "x".join(map(str, parts[0].shape)), "dtype": "float64", "layout": "first"}
    real |= {"alpha": repr(x * w), "beta": repr(x * w), "gamma": repr(z)}
    saturated: Values = np.clip(_reference(real, weighted)[2] / y, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return saturated


def _reference(fields: Fields, parts: dict[int, Values]) -> dict[int, Values]:
    arrays = {slot: part.copy() for slot, part in parts.items()}
    addresses = [arrays[slot].ctypes.data if slot in arrays else 0 for slot in range(max(arrays) + 1)]
    _core.Plan(_core.parse_problem(line_of(fields)), None, "reference").run(addresses, 0, 0)
    return arrays


def _sample(fields: Fields, operands: Operands) -> dict[int, Any]:
    if fields[""] == "norm":
        return dict.fromkeys(operands, ...)
    if fields[""] in ("correlation", "sliding_window", "pad"):
        first_axis_is_padded = fields[""] == "pad" and fields.get("padding", "0").split("x")[0] != "0"
        return dict.fromkeys(operands, ... if first_axis_is_padded else slice(-1, None))
    if "outputs" in fields:
        return _sample_mixed(fields, operands)
    image_count, channel_count = operands[0].view.shape[:2]
    images_mix = any(one.is_indices or (one.written and _is_per_filter(one)) for one in operands.values())

    def index_of(operand: Operand) -> Any:
        if operand.is_indices:
            return ...
        shape = operand.view.shape
        multiplier = shape[0 if _is_per_filter(operand) else 1] // channel_count
        channels = [channel * multiplier + offset for channel in _spread(channel_count) for offset in range(multiplier)]
        if _is_per_filter(operand):
            return channels
        return np.ix_(range(shape[0]) if images_mix else _spread(image_count), channels)

    return {slot: index_of(operand) for slot, operand in operands.items()}


def _sample_mixed(fields: Fields, operands: Operands) -> dict[int, Any]:
    """The last group, with all of what the pass sums over and a little of the rest."""
    x, w, y = (operands[slot] for slot in range(3))
    groups = int(fields.get("groups", 1))
    (images, inputs, *_), outputs = x.view.shape, y.view.shape[1]
    own_inputs: Any = range(inputs // groups) if y.written else _spread(inputs // groups)
    own_outputs: Any = range(outputs // groups) if x.written else _spread(outputs // groups)
    batch = range(images) if w.written else [images - 1]
    of_x = np.ix_(batch, np.add(own_inputs, inputs - inputs // groups))
    of_y = np.ix_(batch, np.add(own_outputs, outputs - outputs // groups))
    if fields[""] == "fused_wgrad":
        of_w = np.ix_(own_outputs, own_inputs)
        return {0: of_x, 1: of_w, 2: of_y, 3: own_inputs, 4: own_inputs, 5: of_w}
    axes: list[Any] = [range(size) for size in w.view.shape[-6:]]
    axes[2], axes[5] = own_inputs, own_outputs
    return {0: of_x, 1: np.ix_(*([[groups - 1]] if "groups" in fields else []), *axes), 2: of_y}


def _is_per_filter(operand: Operand) -> bool:
    return "weight" in operand.name or len(operand.view.shape) == 1


def _spread(count: int) -> list[int]:
    return sorted({0, count // 2, count - 1})
