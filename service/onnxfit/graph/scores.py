"""Recognises the activation that ends a graph, and adds nodes that give a loss what lies before it.

A loss on probabilities is the same number as a loss on their logits, but only the latter keeps its gradient once the
probabilities round to 0 or 1. The added nodes go into working copies only, never into the user's file.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from onnx import helper, numpy_helper

from onnxfit.graph.ir import ML, Node, Program
from onnxfit.graph.stored import FLOAT_TYPES

Activation = Literal["softmax", "log_softmax", "sigmoid", "bounded"]
Form = Literal["values", "log_probabilities", "logits"]

_REARRANGING = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Gather"})
_ACTIVATIONS: dict[str, Activation] = {
    "Softmax": "softmax",
    "LogSoftmax": "log_softmax",
    "Sigmoid": "sigmoid",
    "HardSigmoid": "bounded",
    "QLinearSoftmax": "softmax",
    "QLinearSigmoid": "sigmoid",
    "SOFTMAX": "softmax",
    "LOGISTIC": "sigmoid",
}


@dataclass(frozen=True)
class Reading:
    """A graph output in the form that a loss wants."""

    output: str
    form: Form = "values"

    @property
    def name(self) -> str:
        return f"{self.output}::{self.form}"


def final_activation(program: Program, output: str) -> Activation | None:
    """`bounded` is any other ending that gives numbers from 0 to 1."""
    node = program.producers.get(output)
    while node and (_passes_on(node) or node.op_type in ("QuantizeLinear", "DequantizeLinear")):
        node = program.producers.get(node.inputs[0])
    if node is None:
        return None
    if node.op_type == "Clip" and final_activation(program, node.inputs[0]) in ("softmax", "sigmoid"):
        return "bounded"
    if node.op_type == "Log" and final_activation(program, node.inputs[0]) == "softmax":
        return "log_softmax"
    normalises = node.op_type in ("Normalizer", "Div") or _joins_complements(program, node)
    if normalises and nodes_for(program, Reading(output, "log_probabilities")):
        return "softmax"  # scikit-learn's ways to make probabilities that sum to 1
    if node.op_type == "Concat" and nodes_for(program, Reading(output, "logits")):
        return "sigmoid"
    return _ACTIVATIONS.get(node.attributes.get("post_transform", node.op_type))


def nodes_for(program: Program, reading: Reading) -> list[Node] | None:
    """Nodes that compute `reading.name`, or None if the graph does not end in a way that allows it."""
    builder = _Builder(program, reading.name)
    follow = {"values": builder.values, "log_probabilities": builder.logarithm, "logits": builder.logits}
    found = follow[reading.form](reading.output)
    return None if found is None else [*builder.nodes, Node("Identity", [found], [reading.name], opset=16)]


def is_mirrored(program: Program, node: Node) -> bool:
    """Whether a linear classifier holds one row of weights and its negative, as scikit-learn writes two classes."""
    labels = [each for name, each in node.attributes.items() if name.startswith("classlabels_") and each]
    if node.op_type != "LinearClassifier" or not labels or len(labels[0]) != 2 or not all(node.inputs[1:]):
        return False
    held = [program.stored[name].read() for name in node.inputs[1:]]
    return held[1].size == 2 and all(np.array_equal(*(each.reshape(2, -1) * [[1], [-1]])) for each in held)


def _passes_on(node: Node) -> bool:
    retypes = node.op_type == "Cast" and node.attributes["to"] in FLOAT_TYPES
    return retypes or node.op_type in _REARRANGING or node.op_type == "ZipMap"


def _joins_complements(program: Program, node: Node) -> bool:
    """Whether it joins a probability and one minus that."""
    if node.op_type != "Concat" or len(node.inputs) != 2:
        return False
    differences = [maker for name in node.inputs if (maker := program.producers.get(name)) and maker.op_type == "Sub"]
    return any(program.number(each.inputs[0]) == 1 and each.inputs[1] in node.inputs for each in differences)


class _Builder:
    def __init__(self, program: Program, prefix: str) -> None:
        self.program, self.prefix = program, prefix
        self.nodes: list[Node] = []

    def values(self, name: str) -> str:
        """The tensor itself, or the one that a ZipMap turns into dictionaries."""
        source = self.program.producers.get(self.program.origin(name))
        return source.inputs[0] if source and source.op_type == "ZipMap" else name

    def logits(self, name: str) -> str | None:
        """What a sigmoid turns into this value."""
        node = self.program.producers.get(self.values(name))
        if node is None:
            return None
        if node.op_type == "Sigmoid":
            return node.inputs[0]
        if node.attributes.get("post_transform") == "LOGISTIC":
            return self._raw_scores(node)
        if node.op_type == "Sub" and self.program.number(node.inputs[0]) == 1:
            return (inner := self.logits(node.inputs[1])) and self._add("Neg", [inner])
        if node.op_type == "Concat":
            parts = [part for each in node.inputs if (part := self.logits(each))]
            return self._repeat(node, parts) if len(parts) == len(node.inputs) else None
        if _passes_on(node):
            return (inner := self.logits(node.inputs[0])) and self._repeat(node, [inner, *node.inputs[1:]])
        return None

    def logarithm(self, name: str) -> str | None:
        """The logarithm of probabilities, up to a constant for each row. Cross-entropy does not see that constant."""
        node = self.program.producers.get(self.values(name))
        if node is None:
            return None
        if node.op_type == "Softmax":
            return self._repeat(node, node.inputs, op_type="LogSoftmax")
        if node.attributes.get("post_transform") == "SOFTMAX":
            return self._raw_scores(node)
        if node.op_type == "Normalizer" or (node.op_type == "Div" and self._is_sum_of(*node.inputs[::-1])):
            return self.logarithm(node.inputs[0]) if node.attributes.get("norm", "L1") == "L1" else None
        if _passes_on(node):
            return (inner := self.logarithm(node.inputs[0])) and self._repeat(node, [inner, *node.inputs[1:]])
        if _joins_complements(self.program, node):
            parts = [part for each in node.inputs if (part := self.logarithm(each))]
            return self._repeat(node, parts) if len(parts) == 2 else None
        logits = self.logits(name)
        return logits and self._add("Neg", [self._add("Softplus", [self._add("Neg", [logits])])])

    def _raw_scores(self, node: Node) -> str | None:
        if node.domain != ML or node.op_type != "LinearClassifier":
            return None
        copy = Node(node.op_type, node.inputs, [f"{self._next()}.label", self._next()], node.opset, ML)
        copy.attributes = node.attributes | {"post_transform": "NONE"}
        copy.attribute_protos = [each for each in node.attribute_protos if each.name != "post_transform"]
        self.nodes.append(copy)
        if not is_mirrored(self.program, node):
            return copy.outputs[1]
        # Both rows get opposite gradients this way, so the two probabilities still sum to 1 after training.
        halves = self._add("Constant", [], value=np.array([[0.5, -0.5], [-0.5, 0.5]], np.float32))
        return self._add("MatMul", [copy.outputs[1], halves])

    def _is_sum_of(self, total: str, name: str) -> bool:
        node = self.program.producers.get(total)
        if node is None or node.op_type != "ReduceSum":
            return False
        absolute = self.program.producers.get(node.inputs[0])
        return node.inputs[0] == name or (
            absolute is not None and (absolute.op_type, absolute.inputs) == ("Abs", [name])
        )

    def _next(self) -> str:
        return f"{self.prefix}.{len(self.nodes)}"

    def _repeat(self, node: Node, inputs: list[str], op_type: str = "") -> str:
        kind, output = op_type or node.op_type, self._next()
        self.nodes.append(Node(kind, inputs, [output], node.opset, "", "", node.attributes, node.attribute_protos))
        return output

    def _add(self, op_type: str, inputs: list[str], **tensors: Any) -> str:
        protos = [helper.make_attribute(name, numpy_helper.from_array(value)) for name, value in tensors.items()]
        return self._repeat(Node(op_type, [], [], 13, attributes=tensors, attribute_protos=protos), inputs)
