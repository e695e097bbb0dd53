"""Recognises the activation that ends a graph, and adds nodes that give a loss what lies before it.

A loss on probabilities is the same number as a loss on their logits, but only the latter keeps its gradient once the
probabilities round to 0 or 1.
"""

from dataclasses import replace
from typing import Literal

import numpy as np

from onnxfit.graph.added_nodes import AddedNodes
from onnxfit.graph.ir import ML, Node, Program
from onnxfit.graph.outputs.decomposed_activations import log_normalised, normalised, sigmoid_exponent, unguarded
from onnxfit.graph.outputs.ranges import range_of
from onnxfit.graph.stored import FLOAT_TYPES

Activation = Literal["softmax", "log_softmax", "sigmoid", "bounded"]

_REARRANGING = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Gather"})
_ACTIVATIONS: dict[str, Activation] = {
    "Softmax": "softmax",
    "LogSoftmax": "log_softmax",
    "Sigmoid": "sigmoid",
    "QLinearSoftmax": "softmax",
    "QLinearSigmoid": "sigmoid",
    "SOFTMAX": "softmax",
    "LOGISTIC": "sigmoid",
}


def activation_of(program: Program, name: str) -> Activation | None:
    """Return the activation that produces this value, if any.

    `bounded` is any other ending that gives numbers from 0 to 1.
    """
    source = name
    node = program.producers.get(source)
    while node and (_passes_on(node) or node.op_type in ("QuantizeLinear", "DequantizeLinear")):
        source = node.inputs[0]
        node = program.producers.get(source)
    if node is None:
        return None
    last = node.outputs[0]
    trial = AddedNodes(program, name)  # discarded: it only shows whether the activation can be undone
    if known := _ACTIVATIONS.get(node.attributes.get("post_transform", node.op_type)):
        return known
    if node.op_type == "Clip":  # of anything but probabilities, it only limits a regression
        inner = activation_of(program, node.inputs[0])
        return "bounded" if inner in ("softmax", "sigmoid") else None
    if node.op_type == "If":  # onnxruntime gives no value from inside a branch, so its logits are out of reach
        place = node.outputs.index(source)
        if any(place >= len(branch.outputs) for branch in node.subgraphs.values()):  # a damaged file
            return None
        endings = {activation_of(program, branch.outputs[place]) for branch in node.subgraphs.values()}
        return "bounded" if endings <= {"sigmoid", "bounded"} else None
    if log_normalised(program, last):
        return "log_softmax"
    if node.op_type == "Log":
        inner = activation_of(program, unguarded(program, node.inputs[0]))
        return "log_softmax" if inner == "softmax" else None
    if node.op_type == "Exp":
        inner = activation_of(program, node.inputs[0])
        return "softmax" if inner == "log_softmax" else None
    if (normalised(program, last) or _joins_complements(program, node)) and logarithm(trial, last):
        return "softmax"
    if logits(trial, last):
        return "sigmoid"
    return "bounded" if range_of(program, last).is_unit else None


def unzipped(program: Program, name: str) -> str:
    """Return the tensor that a ZipMap turns into this value's dictionaries, or else the value itself."""
    source = program.producers.get(program.origin(name))
    return source.inputs[0] if source and source.op_type == "ZipMap" else name


def logits(added: AddedNodes, name: str) -> str | None:
    """Return the logits whose sigmoid is this value, adding nodes as needed. Returns None if it is not a sigmoid."""
    program = added.program
    name = unzipped(program, name)
    node = program.producers.get(name)
    if node is None:
        return None
    if node.op_type == "Sigmoid":
        return node.inputs[0]
    if spelt := sigmoid_exponent(program, name):
        exponent, is_negated = spelt
        return added.add("Neg", exponent) if is_negated else exponent
    if node.attributes.get("post_transform") == "LOGISTIC":
        return _raw_scores(added, node)
    if node.op_type == "Sub" and program.number(node.inputs[0]) == 1:
        inner = logits(added, node.inputs[1])  # 1 - sigmoid(x) is sigmoid(-x)
        return inner and added.add("Neg", inner)
    if node.op_type == "Concat":
        parts = [part for each in node.inputs if (part := logits(added, each))]
        return added.repeat(node, parts) if len(parts) == len(node.inputs) else None
    if _passes_on(node):
        inner = logits(added, node.inputs[0])
        return inner and added.repeat(node, [inner, *node.inputs[1:]])
    return None


def logarithm(added: AddedNodes, name: str) -> str | None:
    """Return the logarithm of these probabilities, adding nodes as needed, or None if the graph does not allow it.

    It may be off by a constant for each row, which cross-entropy does not see. For a value that already is the Log of
    probabilities, it is the same numbers with a gradient that stays finite.
    """
    program = added.program
    name = unzipped(program, name)
    node = program.producers.get(name)
    if node is None:
        return None
    if node.op_type == "Softmax":
        return added.repeat(replace(node, op_type="LogSoftmax"), node.inputs)
    if node.op_type == "Exp":
        return node.inputs[0]
    if node.op_type == "Log":
        return logarithm(added, unguarded(program, node.inputs[0]))
    if node.attributes.get("post_transform") == "SOFTMAX":
        return _raw_scores(added, node)
    if parts := normalised(program, name):
        return logarithm(added, parts)
    if scores := log_normalised(program, name):
        return scores
    if _passes_on(node):
        inner = logarithm(added, node.inputs[0])
        return inner and added.repeat(node, [inner, *node.inputs[1:]])
    raw = logits(added, name)
    # log(sigmoid(x)) is -softplus(-x).
    return raw and added.add("Neg", added.add("Softplus", added.add("Neg", raw)))


def _raw_scores(added: AddedNodes, node: Node) -> str | None:
    """Add a copy of a classifier of `ai.onnx.ml` without its `post_transform`, and return its scores."""
    if node.domain != ML or node.op_type not in ("LinearClassifier", "TreeEnsembleClassifier"):
        return None
    attributes = node.attributes | {"post_transform": "NONE"}
    protos = [each for each in node.attribute_protos if each.name != "post_transform"]
    copy = replace(node, attributes=attributes, attribute_protos=protos)
    # Both `p` and `1 - p` lead here, and one copy serves both.
    earlier = (each.outputs[1] for each in added.nodes if (each.op_type, each.inputs) == (node.op_type, node.inputs))
    raw = next(earlier, None) or added.repeat(copy, node.inputs, result=1)
    if node.op_type == "LinearClassifier" or any(node.attributes.get("class_ids", ())):
        return raw
    # With one score for two classes, what onnxruntime gives for the first depends on the signs of the leaf values.
    second = added.add("Gather", raw, added.constant(np.array([1])), axis=1)
    return added.add("Mul", second, added.constant(np.array([-1, 1], np.float32)))


def _passes_on(node: Node) -> bool:
    """Whether the node only rearranges or retypes its first input."""
    retypes = node.op_type == "Cast" and node.attributes["to"] in FLOAT_TYPES
    return retypes or node.op_type in _REARRANGING or node.op_type == "ZipMap"


def _joins_complements(program: Program, node: Node) -> bool:
    """Whether it joins a probability and one minus that."""
    if node.op_type != "Concat" or len(node.inputs) != 2:
        return False
    differences = [
        producer for name in node.inputs if (producer := program.producers.get(name)) and producer.op_type == "Sub"
    ]
    return any(
        program.number(difference.inputs[0]) == 1 and difference.inputs[1] in node.inputs for difference in differences
    )
