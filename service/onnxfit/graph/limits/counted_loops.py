"""Enforces the limit on loop trips at run time. onnxruntime has none, so the copy that it runs counts its own trips."""

from typing import Any
from uuid import uuid4

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper, inliner, numpy_helper

from onnxfit.graph.protos import all_nodes, graphs_in, plain_domain
from onnxfit.system.model_limits import granted_limits

_MARKER_INDEX = 7_310_582_946_021  # an index out of range, which both onnxruntime and NumPy repeat in their error


def with_counted_loops(model: ModelProto) -> ModelProto:
    """Return the model with nodes that fail once a loop passes the limit.

    It may change `model` in place.

    In nested loops, a trip's number is multiplied by those of the loops around it.
    """
    if not any(map(_is_loop, all_nodes(model))):
        return model
    if model.functions:
        model = inliner.inline_local_functions(model)  # or a function's loops would not see those around the call
    bodies: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    for body in bodies:
        _count_in(body, None)
    return model


def stopped_a_loop(error: BaseException | None) -> bool:
    """Whether this error, or one of its causes, was raised by a loop's counter."""
    return error is not None and (str(_MARKER_INDEX) in str(error) or stopped_a_loop(error.__cause__))


def _is_loop(node: NodeProto) -> bool:
    return (plain_domain(node.domain), node.op_type) == ("", "Loop")


def _count_in(body: GraphProto | FunctionProto, outer_trips: str | None) -> None:
    """Add a counter to each loop in `body`. `outer_trips` names the count of the loops around it."""
    for position, node in reversed(list(enumerate(body.node))):
        is_loop = _is_loop(node)
        for graph in graphs_in(node.attribute):
            trips = outer_trips
            if is_loop and graph.input:
                trips = _add_counter(graph, outer_trips)
            _count_in(graph, trips)
            if is_loop and graph.output:
                after = _NodeBuilder()
                graph.output[0].name = after.single(graph.output[0].name)
                graph.node.extend(after.made)
        if is_loop:
            before = _NodeBuilder()
            for at, name in enumerate(node.input[:2]):
                node.input[at] = name and before.single(name)
            before.insert(body, position)


def _add_counter(body: GraphProto, outer_trips: str | None) -> str:
    """Add nodes to a loop's body that fail past the limit, and return the name of the count.

    It uses only operators that take int64 in every opset.
    """
    nodes = _NodeBuilder()
    trips = nodes.add("Add", body.input[0].name, 1)
    if outer_trips:
        trips = nodes.add("Mul", trips, outer_trips)
    passed = nodes.add("Div", trips, min(granted_limits().max_loop_trips, 2**62) + 1)  # 0, then 1
    # ONNX has no assertion, so an index out of range stands in for one.
    nodes.add("Gather", [0], nodes.add("Mul", passed, _MARKER_INDEX))
    nodes.insert(body, 0)
    return trips


class _NodeBuilder:
    """A builder of nodes whose names are random, so that they cannot clash with a model's."""

    def __init__(self) -> None:
        self.made: list[NodeProto] = []

    def add(self, operator: str, *inputs: str | int | list[int], **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = uuid4().hex
        self.made.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def single(self, name: str) -> str:
        """Pass a value on, failing unless it has one element. onnxruntime crashes on an empty count or condition."""
        return self.add("Reshape", self.add("Reshape", name, [1]), self.add("Shape", name))

    def insert(self, body: GraphProto | FunctionProto, position: int) -> None:
        for node in reversed(self.made):
            body.node.insert(position, node)

    def _constant(self, numbers: int | list[int]) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(numbers, np.int64)))
