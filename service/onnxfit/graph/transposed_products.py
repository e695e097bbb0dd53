"""Spares onnxruntime the transposing of a large weight in every run, as a decoder's tied last layer would need."""

import math

from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxfit.graph.ir import MICROSOFT
from onnxfit.graph.protos import opsets_of, plain_domain, prune

_LARGE = 2**20  # numbers


def with_transposed_products(model: ModelProto) -> ModelProto:
    """Return the model with each `x @ Transpose(weight)` as one node, which reads the weight where it lies."""
    large = {
        tensor.name
        for tensor in model.graph.initializer
        if tensor.data_type == TensorProto.FLOAT and len(tensor.dims) == 2 and math.prod(tensor.dims) >= _LARGE
    }
    if not large:
        return model
    weights = {node.output[0]: node.input[0] for node in model.graph.node if _transposes_one_of(node, large)}
    if not weights:
        return model
    copy = ModelProto()
    copy.CopyFrom(model)
    for node in copy.graph.node:
        if _is(node, "MatMul", inputs=2) and node.input[1] in weights:
            node.domain, node.op_type, node.input[1] = MICROSOFT, "FusedMatMul", weights[node.input[1]]
            node.attribute.append(helper.make_attribute("transB", 1))
    if MICROSOFT not in opsets_of(copy.opset_import):
        copy.opset_import.add(domain=MICROSOFT, version=1)
    prune(copy.graph)
    return copy


def _transposes_one_of(node: NodeProto, matrices: set[str]) -> bool:
    if not _is(node, "Transpose", inputs=1) or node.input[0] not in matrices:
        return False
    return all(list(attribute.ints) == [1, 0] for attribute in node.attribute)


def _is(node: NodeProto, op_type: str, inputs: int) -> bool:
    return (plain_domain(node.domain), node.op_type, len(node.input), len(node.output)) == ("", op_type, inputs, 1)
