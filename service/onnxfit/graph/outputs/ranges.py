"""Works out the range that a graph confines a value to, whatever its inputs and its layers' weights are."""

import math
from functools import cache
from typing import NamedTuple

from onnxfit.graph.ir import Node, Program
from onnxfit.graph.outputs.decomposed_activations import clip_bounds, log_normalised, normalised, sigmoid_exponent
from onnxfit.graph.stored import FLOAT_TYPES, is_float


class ValueRange(NamedTuple):
    """A closed interval. It is unbounded by default."""

    low: float = -math.inf
    high: float = math.inf

    @property
    def is_unit(self) -> bool:
        """Whether it lies within 0 to 1, but for rounding."""
        return self.low >= -1e-6 and self.high <= 1 + 1e-6


_UNIT, _POSITIVE = ValueRange(0, 1), ValueRange(0)
_OF_OPERATORS = {
    **dict.fromkeys(("Softmax", "Sigmoid", "HardSigmoid", "SOFTMAX", "SOFTMAX_ZERO", "LOGISTIC"), _UNIT),
    **dict.fromkeys(("Relu", "Softplus", "Exp", "Abs", "Sqrt"), _POSITIVE),
    "Tanh": ValueRange(-1, 1),
    "LogSoftmax": ValueRange(high=0),
}
_WITHIN_FIRST_INPUT = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "ZipMap"}
    | {"ArrayFeatureExtractor", "ReduceMean", "ReduceMax", "ReduceMin", "GlobalAveragePool", "GlobalMaxPool"}
)
_DEEPEST = 32


def range_of(program: Program, name: str) -> ValueRange:
    """Return bounds on a value.

    Of stored tensors only single numbers and calibration tables count, since the others may be learned.
    """

    @cache
    def find(name: str, depth: int) -> ValueRange:
        if isinstance(number := program.number(name), int | float):
            return ValueRange(number, number)
        node = program.producers.get(name)
        if node is None or not node.inputs or depth == _DEEPEST:
            return ValueRange()
        if parts := normalised(program, name):
            return _UNIT if find(parts, depth + 1).low >= 0 else ValueRange()
        if known := _by_pattern(program, node):
            return known
        is_cast = node.op_type == "Cast" and node.attributes.get("to") in FLOAT_TYPES
        interpolates = node.op_type in ("Resize", "Upsample") and node.attributes.get("mode") != "cubic"
        if is_cast or interpolates or node.op_type in _WITHIN_FIRST_INPUT:
            return find(node.inputs[0], depth + 1)
        if node.op_type == "Clip":
            low, high = clip_bounds(program, node)
            return ValueRange(*(min(max(each, low), high) for each in find(node.inputs[0], depth + 1)))
        if node.op_type in ("Concat", "Mean", "Max", "Min", "Add", "Sum", "Sub", "Mul", "Div"):
            return _combined(node.op_type, [find(each, depth + 1) for each in node.inputs])
        return ValueRange()

    return find(name, 0)


def _by_pattern(program: Program, node: Node) -> ValueRange | None:
    """Return the range that an activation or a calibration table has, whatever its input is."""
    name = node.outputs[0]
    if sigmoid_exponent(program, name) or (node.op_type == "Exp" and log_normalised(program, node.inputs[0])):
        return _UNIT
    if node.op_type in ("Gather", "ArrayFeatureExtractor") and (table := program.stored.get(node.inputs[0])):
        picker = program.producers.get(node.inputs[-1])
        if picker and picker.op_type == "ArgMin" and is_float(table.dtype) and math.prod(table.shape):
            values = table.read()
            return ValueRange(float(values.min()), float(values.max()))
    return _OF_OPERATORS.get(str(node.attributes.get("post_transform", node.op_type)))


def _combined(op_type: str, parts: list[ValueRange]) -> ValueRange:
    lows, highs = [part.low for part in parts], [part.high for part in parts]
    first, last = parts[0], parts[-1]
    match op_type:
        case "Add" | "Sum":
            return ValueRange(sum(lows), sum(highs))
        case "Sub":
            return ValueRange(first.low - last.high, first.high - last.low)
        case "Mul":
            return _product(first, last)
        case "Div":
            if 0 < last.low <= last.high:
                return _product(first, ValueRange(1 / last.high, 1 / last.low))
            return ValueRange()
    return ValueRange(min(lows), max(highs))


def _product(first: ValueRange, second: ValueRange) -> ValueRange:
    corners = [a * b if a and b else 0.0 for a in first for b in second]  # 0 times infinity is 0 here
    return ValueRange(min(corners), max(corners))
