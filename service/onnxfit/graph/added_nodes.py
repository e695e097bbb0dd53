"""Nodes that are added to a working copy of a graph, never to the user's file."""

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from onnxfit.graph.ir import Node, Program
from onnxfit.graph.stored import Array


class AddedNodes:
    """Each method adds a node, and returns the name of its result.

    onnxruntime runs them in the opset of the file, so a new one must mean the same in every opset.
    """

    def __init__(self, program: Program, prefix: str) -> None:
        self.program, self.prefix = program, prefix
        self.nodes: list[Node] = []
        self._taken_in = 0

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        protos = [helper.make_attribute(name, _storable(value)) for name, value in attributes.items()]
        return self.repeat(Node(op_type, [], [""], 13, attributes=attributes, attribute_protos=protos), list(inputs))

    def constant(self, values: Array) -> str:
        return self.add("Constant", value=values)

    def repeat(self, node: Node, inputs: list[str], result: int = 0) -> str:
        """A copy of `node` on other inputs. `result` picks among its outputs."""
        outputs = [f"{self.prefix}.{len(self.nodes)}.{position}" for position in range(len(node.outputs))]
        self.nodes.append(replace(node, name="", inputs=inputs, outputs=outputs))
        return outputs[result]

    def take_in(self) -> None:
        """Make the nodes so far a part of `program`, so that patterns are found among them too."""
        if fresh := self.nodes[self._taken_in :]:
            self.program, self._taken_in = self.program.extended(fresh), len(self.nodes)


def _storable(value: Any) -> Any:
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
