"""onnxruntime has no limit on a loop's trips, so the copy that it runs counts them itself, and fails past the limit."""

from typing import Any
from uuid import uuid4

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper, inliner, numpy_helper

from onnxfit.graph.protos import all_nodes, graphs_in, plain_domain
from onnxfit.system.model_limits import granted_limits

_SIGNAL = 7_310_582_946_021  # an index out of range, which both onnxruntime and NumPy repeat in their error


def with_counted_loops(model: ModelProto) -> ModelProto:
    """It may change `model`. A trip counts as its number, times those of the trips of the loops around it."""
    if not any(map(_is_loop, all_nodes(model))):
        return model
    if model.functions:
        model = inliner.inline_local_functions(model)  # or a function's loops would not see those around the call
    bodies: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    for body in bodies:
        _count_in(body, None)
    return model


def stopped_a_loop(error: BaseException | None) -> bool:
    return error is not None and (str(_SIGNAL) in str(error) or stopped_a_loop(error.__cause__))


def _is_loop(node: NodeProto) -> bool:
    return (plain_domain(node.domain), node.op_type) == ("", "Loop")


def _count_in(body: GraphProto | FunctionProto, outer_trips: str | None) -> None:
    for position, node in reversed(list(enumerate(body.node))):
        is_loop = _is_loop(node)
        for graph in graphs_in(node.attribute):
            _count_in(graph, _add_counter(graph, outer_trips) if is_loop and graph.input else outer_trips)
            if is_loop and graph.output:
                after = _Nodes()
                graph.output[0].name = after.single(graph.output[0].name)
                graph.node.extend(after.made)
        if is_loop:
            before = _Nodes()
            for at, name in enumerate(node.input[:2]):
                node.input[at] = name and before.single(name)
            before.insert(body, position)


def _add_counter(body: GraphProto, outer_trips: str | None) -> str:
    """Returns the name of the count. The operators are ones that take int64 in every opset."""
    nodes = _Nodes()
    trips = nodes.add("Add", body.input[0].name, 1)
    if outer_trips:
        trips = nodes.add("Mul", trips, outer_trips)
    passed = nodes.add("Div", trips, min(granted_limits().max_loop_trips, 2**62) + 1)  # 0, then 1
    nodes.add("Gather", [0], nodes.add("Mul", passed, _SIGNAL))
    nodes.insert(body, 0)
    return trips


class _Nodes:
    """New nodes, with names that no model can know."""

    def __init__(self) -> None:
        self.made: list[NodeProto] = []

    def add(self, operator: str, *inputs: str | int | list[int], **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.made.append(helper.make_node(operator, names, [output := uuid4().hex], **attributes))
        return output

    def single(self, name: str) -> str:
        """The same value, if it has one element. onnxruntime crashes on a count or a condition that has none."""
        return self.add("Reshape", self.add("Reshape", name, [1]), self.add("Shape", name))

    def insert(self, body: GraphProto | FunctionProto, position: int) -> None:
        for node in reversed(self.made):
            body.node.insert(position, node)

    def _constant(self, numbers: int | list[int]) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(numbers, np.int64)))
