"""Takes out the noise that a graph adds after its last layer, as a policy does to sample an action."""

from typing import Any

import numpy as np

from onnxfit.graph.added_nodes import AddedNodes
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.outputs.activation import activation_of
from onnxfit.graph.roles import CARRIERS, Role, role_of

_DRAWING = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def without_noise(added: AddedNodes, name: str) -> str:
    """The value as it is when each draw is its mean. Noise that passes through a layer is part of the model."""
    program = added.program
    if not (means := noise_means(program)):
        return name
    quiet: dict[str, str] = {}
    for node in program.graph.pruned([name]).nodes:
        if node.outputs[0] in means or _is_layer(node):
            continue
        if signal := _signal(program, node, means) or _soft_sample(program, node, quiet):
            quiet[node.outputs[0]] = quiet.get(signal, signal)
        elif not quiet.keys().isdisjoint(node.inputs):
            added.repeat(node, [quiet.get(each, each) for each in node.inputs])
            quiet.update(zip(node.outputs, added.nodes[-1].outputs, strict=True))
            quiet.pop("", None)
    added.take_in()
    return quiet.get(name, name)


def noise_means(program: Program) -> dict[str, float]:
    """The values that are nothing but noise, each with its mean."""
    means: dict[str, float] = {}
    for node in program.graph.nodes:
        if node.op_type in _DRAWING:
            given = node.attributes
            middle = (given.get("low", 0.0) + given.get("high", 1.0)) / 2
            means[node.outputs[0]] = middle if "Uniform" in node.op_type else given.get("mean", 0.0)
        elif not means.keys().isdisjoint(node.inputs) and (mean := _mean_after(program, node, means)) is not None:
            means[node.outputs[0]] = mean
    return means


def _mean_after(program: Program, node: Node, means: dict[str, float]) -> float | None:
    operands = [means.get(name, _fill(program, name)) for name in node.inputs]
    first, last = operands[0], operands[-1]
    if node.op_type == "Mul" and 0 in (means.get(name) for name in node.inputs):
        return 0.0
    if first is None:
        return None
    if node.op_type == "Log":  # Gumbel noise is not centred, but it shifts the scores of all classes alike
        return 0.0 if node.inputs[0] in means else None
    if node.op_type in CARRIERS or node.op_type in ("Clip", "Max"):
        return (-first if node.op_type == "Neg" else first) if node.inputs[0] in means else None
    if node.op_type == "Div" and node.inputs[1] not in means:
        return first / last if last else None if first else 0.0
    if last is None:
        return None
    return {"Add": first + last, "Sub": first - last, "Mul": first * last}.get(node.op_type)


def _fill(program: Program, name: str) -> Any:
    """The one number that a value is made of. None for any other value."""
    node = program.producers.get(name)
    if node and node.op_type == "ConstantOfShape":
        return np.ravel(node.attributes.get("value", 0.0))[0].item()
    return program.number(name)


def _signal(program: Program, node: Node, means: dict[str, float]) -> str | None:
    """The input that the node adds centred noise to, or divides by exponential noise to sample a class."""
    if node.op_type not in ("Add", "Sum", "Sub", "Div") or len(node.inputs) != 2:
        return None
    first, second = node.inputs
    if means.get(second) == 0:
        return first if node.op_type != "Div" or activation_of(program, first) else None
    return second if node.op_type in ("Add", "Sum") and means.get(first) == 0 else None


def _soft_sample(program: Program, node: Node, quiet: dict[str, str]) -> str | None:
    """The `soft` of `hard - soft + soft`, with which a Gumbel-softmax gives one class and keeps a gradient."""
    if node.op_type != "Add":
        return None
    for difference, soft in (node.inputs, node.inputs[::-1]):
        maker = program.producers.get(difference)
        cancels = maker is not None and maker.op_type == "Sub" and program.origin(maker.inputs[1]) == soft
        if cancels and soft in quiet and activation_of(program, soft) == "softmax":
            return soft
    return None


def _is_layer(node: Node) -> bool:
    multiplies = any(role_of(node, position) is Role.MATRIX for position in range(1, len(node.inputs)))
    return multiplies or bool(node.subgraphs)
