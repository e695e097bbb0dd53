"""Ties the copies of a weight that is stored once for each row of a fixed batch, as a class token may be."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from onnxfit.graph.ir import Node, Program
from onnxfit.graph.roles import Role
from onnxfit.graph.stored import StoredLiteral
from onnxfit.graph.weights import Weight


def copied_weights(weights: Iterable[Weight], fixed_rows: int | None) -> list[str]:
    """List the weights that hold the same values once for each row of a fixed batch."""
    names = []
    for weight in weights:
        shape = weight.stored.shape
        if (fixed_rows or 1) > 1 and len(shape) > 1 and shape[0] == fixed_rows and weight.role is not Role.MATRIX:
            values = weight.stored.read()
            if (values == values[0]).all():
                names.append(weight.name)
    return names


def tie_copies(program: Program, names: list[str]) -> Program:
    """Read each weight as the mean of its copies, so that all get one gradient and a row's place stays irrelevant."""
    stored = dict(program.stored)
    nodes = []
    for name in names:
        stored[f"{name}::shape"] = StoredLiteral(np.array(stored[name].shape))
        nodes.append(Node("ReduceMean", [name], [f"{name}::mean"], 13, attributes={"axes": [0]}))
        nodes.append(Node("Expand", [f"{name}::mean", f"{name}::shape"], [f"{name}::tied"], 13))
    for node in program.graph.nodes:
        inputs = [f"{name}::tied" if name in names else name for name in node.inputs]
        if inputs != node.inputs:
            node = replace(node, inputs=inputs)
        nodes.append(node)
    return Program(replace(program.graph, nodes=nodes), stored)
