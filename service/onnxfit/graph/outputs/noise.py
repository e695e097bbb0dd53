"""Takes out the noise that a graph adds after its last layer, as a policy does to sample an action."""

from typing import Any

import numpy as np

from onnxfit.graph.added_nodes import AddedNodes
from onnxfit.graph.ir import Node, Program, once_per_program
from onnxfit.graph.outputs.activation import activation_of
from onnxfit.graph.roles import CARRIERS, Role, role_of

_RANDOM_OPERATORS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def without_noise(added: AddedNodes, name: str) -> str:
    """Return a value like `name` in which each random draw is replaced by its mean, adding nodes as needed.

    Noise that passes through a layer is part of the model, and stays.
    """
    program = added.program
    if not (means := noise_means(program)):
        return name
    denoised: dict[str, str] = {}
    for node in program.graph.pruned([name]).nodes:
        if node.outputs[0] in means or _is_layer(node):
            continue
        if signal := _signal(program, node, means) or _soft_sample(program, node, denoised):
            denoised[node.outputs[0]] = denoised.get(signal, signal)
        elif not denoised.keys().isdisjoint(node.inputs):
            added.repeat(node, [denoised.get(source, source) for source in node.inputs])
            denoised.update(zip(node.outputs, added.nodes[-1].outputs, strict=True))
            denoised.pop("", None)
    added.take_in()
    return denoised.get(name, name)


@once_per_program
def noise_means(program: Program) -> dict[str, float]:
    """Return the values that are pure noise, each with its mean."""
    means: dict[str, float] = {}
    for node in program.graph.nodes:
        if node.op_type in _RANDOM_OPERATORS:
            given = node.attributes
            if "Uniform" in node.op_type:
                means[node.outputs[0]] = (given.get("low", 0.0) + given.get("high", 1.0)) / 2
            else:
                means[node.outputs[0]] = given.get("mean", 0.0)
        elif not means.keys().isdisjoint(node.inputs) and (mean := _mean_after(program, node, means)) is not None:
            means[node.outputs[0]] = mean
    return means


def _mean_after(program: Program, node: Node, means: dict[str, float]) -> float | None:
    """Return the mean of the node's result, if that is still pure noise."""
    operands = [means.get(name, _fill(program, name)) for name in node.inputs]
    first, last = operands[0], operands[-1]
    if node.op_type == "Mul" and 0 in (means.get(name) for name in node.inputs):
        return 0.0
    if first is None:
        return None
    if node.op_type == "Log":  # Gumbel noise is not centred, but it shifts the scores of all classes alike
        return 0.0 if node.inputs[0] in means else None
    if node.op_type in CARRIERS or node.op_type in ("Clip", "Max"):
        if node.inputs[0] not in means:
            return None
        return -first if node.op_type == "Neg" else first
    if node.op_type == "Div" and node.inputs[1] not in means:
        if last:
            return first / last
        return 0.0 if first == 0 else None
    if last is None:
        return None
    return {"Add": first + last, "Sub": first - last, "Mul": first * last}.get(node.op_type)


def _fill(program: Program, name: str) -> Any:
    """Return the one number that a constant is filled with, or None for any other value."""
    node = program.producers.get(name)
    if node and node.op_type == "ConstantOfShape":
        return np.ravel(node.attributes.get("value", 0.0))[0].item()
    return program.number(name)


def _signal(program: Program, node: Node, means: dict[str, float]) -> str | None:
    """Return the input that the node adds centred noise to, or divides by exponential noise to sample a class."""
    if node.op_type not in ("Add", "Sum", "Sub", "Div") or len(node.inputs) != 2:
        return None
    first, second = node.inputs
    if means.get(second) == 0:
        if node.op_type == "Div" and not activation_of(program, first):
            return None
        return first
    if node.op_type in ("Add", "Sum") and means.get(first) == 0:
        return second
    return None


def _soft_sample(program: Program, node: Node, denoised: dict[str, str]) -> str | None:
    """Return the `soft` of `hard - soft + soft`, the straight-through form of a Gumbel-softmax."""
    if node.op_type != "Add":
        return None
    for difference, soft in (node.inputs, node.inputs[::-1]):
        producer = program.producers.get(difference)
        cancels = producer is not None and producer.op_type == "Sub" and program.origin(producer.inputs[1]) == soft
        if cancels and soft in denoised and activation_of(program, soft) == "softmax":
            return soft
    return None


def _is_layer(node: Node) -> bool:
    multiplies = any(role_of(node, position) is Role.MATRIX for position in range(1, len(node.inputs)))
    return multiplies or bool(node.subgraphs)
