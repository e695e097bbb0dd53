"""Models with bodies, sequences and optionals, written in ONNX's text format."""

import numpy as np
from onnx import numpy_helper, parser

from tests.runtime.ops.forms.one_node import floats


def parsed(graph, opset=18, **initializers):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in initializers.items())
    return model


def on_a_sequence(call, result="seq(float[])", **constants):
    model = parsed(f"sequence (seq(float[2, 3]) s) => ({result} y) {{ y = {call} }}", **constants)
    return model, {"s": [floats(2, 3, seed=seed) for seed in range(3)]}


CONTROL_EXAMPLES = [
    (
        parsed(
            """If (bool c, float[3] x) => (float[3] y) {
                y = If <then_branch = a () => (float[3] p) { p = Sin(x) },
                        else_branch = b () => (float[3] q) { q = Cos(x) }> (c)
            }"""
        ),
        {"c": np.array(False), "x": floats(3)},
    ),
    on_a_sequence("ConcatFromSequence <axis = -1> (s)", "float[2, 9]"),
    on_a_sequence("ConcatFromSequence <axis = -1, new_axis = 1> (s)", "float[2, 3, 3]"),
    on_a_sequence("SequenceAt(s, at)", "float[2, 3]", at=np.array(-2)),
    on_a_sequence("SequenceErase(s)"),
    on_a_sequence("SequenceErase(s, at)", at=np.array(1, np.int32)),
    on_a_sequence("SequenceInsert(s, t)", t=floats(4)),
    on_a_sequence("SequenceInsert(s, t, at)", t=floats(4), at=np.array(-1)),
    on_a_sequence("SequenceLength(s)", "int64"),
    (parsed("empty () => (seq(float) y) { y = SequenceEmpty() }"), {}),
    (parsed("pair (float[3] x) => (seq(float[3]) y) { y = SequenceConstruct(x, x) }"), {"x": floats(3)}),
    (parsed("optional (float[3] x) => (optional(float[3]) y) { y = Optional(x) }"), {"x": floats(3)}),
]
