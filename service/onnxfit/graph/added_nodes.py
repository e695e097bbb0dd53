"""Nodes that are added to a working copy of a graph, never to the user's file."""

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from onnxfit.graph.ir import ROUNDING, Node, Program
from onnxfit.graph.stored import Array


class AddedNodes:
    """A builder of extra nodes for a program.

    `add`, `constant` and `repeat` each add one, and return its output's name.

    onnxruntime runs the nodes in the opset of the file, so use only operators that mean the same in every opset.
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
        """Add a copy of `node` with other inputs. `result` is the index of the output whose name is returned."""
        if node.domain == ROUNDING:  # its range is for the value that it had, so the copy does not round
            node, inputs = Node("Identity", [], node.outputs, 16), inputs[:1]
        outputs = [f"{self.prefix}.{len(self.nodes)}.{position}" for position in range(len(node.outputs))]
        self.nodes.append(replace(node, name="", inputs=inputs, outputs=outputs))
        return outputs[result]

    def take_in(self) -> None:
        """Append the nodes added so far to `self.program`, so that pattern matching sees them too."""
        if fresh := self.nodes[self._taken_in :]:
            self.program = self.program.extended(fresh)
            self._taken_in = len(self.nodes)


def _storable(value: Any) -> Any:
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
