"""Has onnxruntime compute integer products exactly, on every processor.

On x86 without VNNI, it adds pairs of products with signed weights in 16 bits, which may overflow. Products of unsigned
levels never do, and adding 128 to both a level and its zero point changes no result.
"""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnxfit.graph.ir import Program
from onnxfit.graph.quantised.quantisers import constant

_SHIFT = "::unsigned_shift"
# For each operator, the positions of each integer operand and of its zero point. None stands for its result.
_OPERANDS: dict[str, list[tuple[int | None, int]]] = {
    **{kind: [(0, 2), (1, 3)] for kind in ("MatMulInteger", "ConvInteger")},
    **{kind: [(0, 2), (3, 5), (None, 7)] for kind in ("QLinearMatMul", "QLinearConv")},
    "QGemm": [(0, 2), (3, 5), (None, 8)],
    "DynamicQuantizeMatMul": [(1, 3)],
    "MatMulIntegerToFloat": [(0, 4), (1, 5)],
    "QAttention": [(1, 7)],
    "DynamicQuantizeLSTM": [(1, 9), (2, 11)],
}


def make_products_exact(model: ModelProto, as_written: Program) -> None:
    """Edit a working copy of a model, so that the integer products of its main graph take only unsigned levels."""
    nodes = [helper.make_node("Constant", [], [_SHIFT], value=numpy_helper.from_array(np.array(128, np.int32)))]
    for place, node in enumerate(model.graph.node):
        after: list[NodeProto] = []
        for levels, zero in _OPERANDS.get(node.op_type, ()):
            node.input.extend([""] * (zero + 1 - len(node.input)))
            typed = node.input[zero] or (levels is not None and node.input[levels])
            if not typed or not _is_signed(as_written, typed):
                continue
            prefix = f"::unsigned_{place}_{zero}"
            nodes += _shifted(node.input[zero], f"{prefix}_zero", "Add", TensorProto.UINT8)
            node.input[zero] = f"{prefix}_zero"
            if levels is None:
                after = _shifted(prefix, node.output[0], "Sub", TensorProto.INT8)
                node.output[0] = prefix
            else:
                nodes += _shifted(node.input[levels], prefix, "Add", TensorProto.UINT8)
                node.input[levels] = prefix
        nodes += [node, *after]
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def _is_signed(program: Program, name: str) -> bool:
    values = program.stored.get(name) or constant(program, name)
    return values is not None and values.dtype == np.int8


def _shifted(source: str, result: str, op_type: str, kind: int) -> list[NodeProto]:
    """Make the nodes that add or subtract 128. A `source` that is left out is 0."""
    if not source:
        return [helper.make_node("Cast", [_SHIFT], [result], to=kind)]
    wide, shifted = f"{result}::wide", f"{result}::shifted"
    return [
        helper.make_node("Cast", [source], [wide], to=TensorProto.INT32),
        helper.make_node(op_type, [wide, _SHIFT], [shifted]),
        helper.make_node("Cast", [shifted], [result], to=kind),
    ]
